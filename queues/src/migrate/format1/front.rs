//! Reads the *front log* of format 1, a file of 1 MiB with the newest small transactions.
//!
//! A record is its body's length (4 bytes), a checksum (4), and the body: a tag (8) and the row
//! changes. The checksum goes on from that of the record before, and covers the number of
//! transactions before the record. A tag is that number mixed with the random salt that ends the
//! file, so it shows a record beyond a hole.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tidepost_wire::decode;

use super::{FRONT, forget_cached};
use crate::base::error::Result;
use crate::base::transaction::RowChanges;
use crate::system::files::failed;

const FILE_BYTES: usize = 1 << 20;
/// The size of a record's length and checksum.
const HEAD_BYTES: usize = 8;
const TAG_BYTES: usize = 8;
/// The offset at which the records end and the salt begins.
const LOG_BYTES: usize = FILE_BYTES - TAG_BYTES;
/// A tag that is further than this from the count is taken for other bytes.
const NEAR: u64 = 1 << 20;

/// The file as it was found.
pub(super) struct FrontFile {
    bytes: Vec<u8>,
    /// What has become of the file, if it is gone as a whole.
    pub(super) wiped: Option<&'static str>,
}

/// What the file holds beyond the database's transactions.
#[derive(Default)]
pub(super) struct Replay {
    pub(super) changes: RowChanges,
    /// The offset after the last sound record.
    end: usize,
    /// The checksum of that record.
    checksum: u32,
    /// The number of transactions that can be read, with the database's.
    pub(super) count: u64,
    /// The number of transactions that there were at least.
    pub(super) reached: u64,
    /// Whether there are signs of a record that follows the readable ones.
    pub(super) has_hole: bool,
}

impl FrontFile {
    pub(super) fn read(data: &Path) -> Result<Self> {
        let path = data.join(FRONT);
        let mut bytes = Vec::with_capacity(FILE_BYTES);
        let read = File::open(&path).and_then(|file| {
            forget_cached(&file)?;
            file.take(FILE_BYTES as u64).read_to_end(&mut bytes)
        });
        let wiped = match read {
            Ok(FILE_BYTES) => bytes.iter().all(|byte| *byte == 0).then_some("holds only zeros"),
            Ok(_) => Some("is too short"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Some("is missing"),
            Err(error) => return Err(failed("read", &path)(error)),
        };
        bytes.resize(FILE_BYTES, 0);
        Ok(Self { bytes, wiped })
    }

    /// Reads the records that follow a database with `count` transactions.
    pub(super) fn replay(&self, count: u64) -> Replay {
        let mut seen = Replay { count, ..Replay::default() };
        while self.take_record(&mut seen).is_some() {}
        let salt = self.salt();
        let near = |tag: &[u8]| {
            let tagged = u64::from_be_bytes(tag.try_into().ok()?) ^ salt?;
            (tagged.abs_diff(seen.count) < NEAR).then_some(tagged)
        };
        let rest = self.bytes.get(seen.end + HEAD_BYTES..LOG_BYTES).unwrap_or_default();
        let (next, rest) = rest.split_at(TAG_BYTES.min(rest.len()));
        // No count is high enough to change a tag's first byte, so that is the salt's.
        let starts =
            salt.into_iter().flat_map(|salt| memchr::memchr_iter(salt.to_be_bytes()[0], rest));
        let tags = starts.filter_map(|start| rest.get(start..start + TAG_BYTES));
        // A record was written only once all before it were synced. The next one's tag may be torn.
        let later = tags.filter_map(near).max().filter(|later| *later > seen.count);
        let has_hole = near(next).map_or(later.is_some(), |next| next == seen.count);
        Replay { reached: later.unwrap_or(seen.count), has_hole, ..seen }
    }

    /// Adds the next record to `seen`, if there is a sound one.
    fn take_record(&self, seen: &mut Replay) -> Option<()> {
        let (length, rest) = self.bytes[seen.end..LOG_BYTES].split_first_chunk()?;
        let (stated, rest) = rest.split_first_chunk()?;
        let body = rest.get(..u32::from_be_bytes(*length) as usize)?;
        let mut hasher = crc32fast::Hasher::new_with_initial(seen.checksum);
        hasher.update(&seen.count.to_be_bytes());
        hasher.update(body);
        let checksum = hasher.finalize();
        if checksum.to_be_bytes() != *stated {
            return None;
        }
        seen.changes.extend(decode::<RowChanges>(body.get(TAG_BYTES..)?).ok()?);
        seen.end += HEAD_BYTES + body.len();
        seen.checksum = checksum;
        seen.count += 1;
        Some(())
    }

    /// The salt, unless it was zeroed. Its top bit is always set.
    fn salt(&self) -> Option<u64> {
        self.bytes.last_chunk().map(|salt| u64::from_be_bytes(*salt)).filter(|salt| salt >> 63 == 1)
    }
}
