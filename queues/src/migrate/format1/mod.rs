//! Reads a data directory of format 1: a fjall database with five keyspaces, the small write-ahead
//! log `front` before it, and at a member of a cluster a journal of its own.
//!
//! - `database` reads the rows, after `manifests` and `fjall_journal` have checked fjall's files.
//! - `front` and `member_journal` read the transactions that the database lacks.
//! - `guard` and `high_water` see that no acknowledged transaction has gone missing.
//!
//! Only a torn or unreadable end of fjall's journal is cut off, and that can be undone.

mod database;
mod fjall_journal;
mod front;
mod guard;
mod high_water;
mod manifests;
mod member_journal;
mod segment;

use std::fs::File;
use std::io;
use std::path::Path;

use bytes::Bytes;
use tidepost_wire::LogId;

use self::guard::Guarded;
pub(super) use self::guard::Permit;
use self::member_journal::OldMember;
pub(super) use self::member_journal::empty_member_journal;
pub(crate) use self::segment::SegmentPiece;
use crate::base::error::Result;
use crate::base::overlay::overlay;
use crate::engine::rows::decode_row;
use crate::system::evidence::Evidence;

/// The table whose one row named the last journal entry that a member had applied.
pub(super) const APPLIED: u8 = 0x32;
/// The directory of the database.
pub(super) const ROWS: &str = "rows";
/// The file of the front log.
pub(super) const FRONT: &str = "front";

/// An open directory of format 1.
pub(super) struct OldDirectory {
    guarded: Guarded,
    /// What its journal says, if the directory is a member's. Its entries are among the rows.
    pub(super) member: Option<OldMember>,
}

impl OldDirectory {
    /// Opens a locked directory. If its logs lack acknowledged transactions, it goes on only if
    /// `permit` agrees, and the rows then include the record of that loss.
    pub(super) fn open(data: &Path, permit: Permit<'_>) -> Result<Self> {
        member_journal::refuse_newer(data)?;
        let mut guarded = guard::open(data, permit)?;
        let applied = match guarded.newer_rows.get(&[APPLIED][..]) {
            Some(value) => value.clone(),
            None => guarded.database.get(&[APPLIED])?,
        };
        let applied = applied.map(|row| decode_row::<LogId>(&[APPLIED], &row)).transpose()?;
        let member = member_journal::read(data, applied, &mut guarded.newer_rows)?;
        Ok(Self { guarded, member })
    }

    /// Every row, in the order of their keys.
    pub(super) fn rows(&self) -> impl Iterator<Item = Result<(Vec<u8>, Bytes)>> {
        overlay(self.guarded.database.rows(), self.guarded.newer_rows.clone())
    }

    /// The copies of the old logs, if those lack acknowledged transactions.
    pub(super) fn evidence_of_loss(&self) -> Option<&Evidence> {
        self.guarded.evidence_of_loss()
    }

    /// Closes the directory, and leaves its files as they were found.
    pub(super) fn put_back(self) -> Result<()> {
        self.guarded.put_back()
    }
}

/// Makes a file be read from the disk itself. After a failed sync, Linux keeps the pages in its
/// cache and calls them clean.
fn forget_cached(file: &File) -> io::Result<()> {
    file.sync_all()?;
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(())
}
