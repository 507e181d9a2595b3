//! Creates a storage, and opens one after a clean stop or a crash.
//!
//! An opening brings the index level with the checkpoint, and replays the log from there. It writes
//! only to the index, unless the log has lost acknowledged records and the caller agrees to go on.
//! The damaged files are then kept as evidence, and the loss is put on record.

use std::sync::Arc;

use tidepost_wire::DiskId;

use super::appender::{Appender, FirstWrite, entry, statement};
use super::catalog::Catalog;
use super::checkpoint::{Frame, Marker};
use super::held_back::HeldBack;
use super::piece_reader::PieceReader;
use super::rebuild::{Saved, catch_up, last_sound_save, rebuild};
use super::replay::{Replayed, Rollback, replay};
use super::reserve::Reserve;
use super::saver::Saver;
use super::shared::Shared;
use super::sizes::Sizes;
use super::view::{Recent, View};
use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::files::{FileName, FileSize, Files};
use crate::base::index::Index;
use crate::base::loss::Loss;
use crate::base::transaction::Transaction;
use crate::log::cursor::{Cursor, LogState, Membership};
use crate::log::entry::Changes;
use crate::log::high_water::HighWater;
use crate::log::next_file::NextFile;
use crate::log::record::Statement;
use crate::log::writer::{LogWriter, NewRecord};

/// What a storage is opened on.
pub struct Parts {
    pub files: Arc<dyn Files>,
    /// The index. It may be empty or damaged, and is then rebuilt.
    pub index: Box<dyn Index>,
    pub sizes: Sizes,
    /// Whether the directory is that of a cluster's member. If it was and is no longer, all entries
    /// in its log are applied.
    pub is_member: bool,
    /// A number that differs at each opening.
    pub random: u64,
}

/// The result of an opening.
pub(super) struct Opened {
    pub(super) shared: Shared,
    pub(super) appender: Appender,
    pub(super) saver: Saver,
    /// The damage that the opening has mended.
    pub(super) mended: Vec<String>,
    /// The file and the size of a torn write at the log's end, if there is one.
    pub(super) torn: Option<(FileName, u64)>,
}

/// Writes an empty storage, in place of whatever the files and the index hold.
pub(super) fn create(parts: &mut Parts) -> Result<()> {
    let files = &parts.files;
    let salt = parts.random;
    HighWater::new(files.create(FileName::HighWater)?).update(|_| {})?;
    let next_file = NextFile::new(files.clone(), 1);
    let mut writer = LogWriter::new(salt, parts.sizes.file_bytes, None, Cursor::origin());
    let first = [NewRecord::Statement(Statement { state: LogState::default(), restarts: true })];
    let batch = writer.lay_out(&first, Some(&next_file), 0)?;
    batch.write()?;
    writer.sync(batch)?;
    let marker = Marker {
        salt,
        saves: 1,
        replay_from: writer.end(),
        first_kept_file: 1,
        erase_through: None,
        first_file: 1,
        file: 1,
        renew_from: None,
        renewed_bytes: 0,
        renewed_index_bytes: 0,
    };
    let frame = Frame {
        marker: marker.clone(),
        clears: true,
        copied: Default::default(),
        own: Default::default(),
        rows: Default::default(),
    };
    let bytes = frame.encode()?;
    let file = files.create(FileName::Checkpoint(1))?;
    file.write(0, &[&bytes])?;
    file.sync()?;
    parts.index.clear()?;
    parts.index.ingest(&[&Saved { marker, end: bytes.len() as u64 }.as_rows()])
}

/// Opens a storage. If its log has rolled back, `permit` decides whether to go on.
pub(super) fn open(parts: Parts, permit: &dyn Fn(&Rollback) -> Result<()>) -> Result<Opened> {
    let Parts { files, index, sizes, is_member, random } = parts;
    let high_water = unless_damaged(files.open(FileName::HighWater))?;
    let high_water =
        HighWater::new(high_water.map_or_else(|| files.create(FileName::HighWater), Ok)?);
    let mark = high_water.found();
    let listed = files.list()?;
    let size_of = |wanted| listed.iter().find(|(name, _)| *name == wanted).map(|(_, size)| *size);
    let reserve_bytes = size_of(FileName::Reserve).map_or(0, |size| size.length);
    if size_of(FileName::Reserve).is_some() {
        // Otherwise a wrong permission would show only once the disk is full.
        files.open(FileName::Reserve)?;
    }
    let reserve = Reserve::new(files.clone(), sizes.reserve_bytes, reserve_bytes);

    let mut mended = Vec::new();
    let mut index = HeldBack::new(index);
    let Loaded { saved, catalog, is_checkpoint_damaged } = index
        .fill(&reserve, |index| load_index(&*files, index, mark.saves, &listed, &mut mended))?;
    let marker = &saved.marker;
    let is_checkpoint_whole = !is_checkpoint_damaged
        && (marker.first_file..marker.file)
            .all(|number| size_of(FileName::Checkpoint(number)).is_some())
        && size_of(FileName::Checkpoint(marker.file)).is_some_and(|size| size.length >= saved.end);
    if !is_checkpoint_whole {
        mended.push("checkpoint/ was damaged, and is made again from the index".into());
    }

    let last_file = listed.iter().filter_map(|(name, _)| log_number(*name)).max().unwrap_or(0);
    let Replayed { mut entries, mut unflushed, rollback, corrected, torn_bytes } =
        replay(&*files, marker, mark, last_file)?;
    mended.extend(corrected.iter().map(|place| format!("a flipped bit in {place} was corrected")));
    let end = entries.end();
    let leaves_cluster = !is_member && end.state.membership.is_some();
    if leaves_cluster {
        // Any of these entries may have been acknowledged, and the others do no harm.
        entries.apply_through(u64::MAX, &mut unflushed);
    }
    let first_write = FirstWrite {
        needs_new_file: rollback.as_ref().is_some_and(|rollback| rollback.wiped.is_some()),
        leaves_cluster: leaves_cluster && rollback.is_none(),
        checkpoint_files: marker.first_file..=marker.file,
    };
    let recent = Recent { entries, unflushed, flushing: None };
    let shared = Shared {
        view: View::new(recent, index, PieceReader::new(files.clone())),
        next_file: NextFile::new(files.clone(), end.file + 1),
        salt: marker.salt,
        first_replayed_file: marker.replay_from.file.into(),
        catalog: catalog.into(),
        holds: Default::default(),
        least_free: 0.into(),
        files,
        sizes,
        high_water,
        reserve,
    };
    let mut appender = Appender::new(first_write);
    let mut saver = Saver::new(saved, !is_checkpoint_whole);
    if let Some(rollback) = rollback {
        permit(&rollback)?;
        let evidence = listed
            .iter()
            .map(|(name, _)| *name)
            .filter(|name| *name == FileName::HighWater || log_number(*name) >= Some(end.file));
        shared.files.keep_as_evidence(&evidence.collect::<Vec<_>>())?;
        if rollback.wiped.is_some() {
            // A missing file would be taken for one that was removed while it was in use.
            if size_of(FileName::Log(end.file)).is_none() {
                shared.files.create(FileName::Log(end.file))?;
            }
        }
        record_loss(&shared, &mut appender, &rollback, is_member.then_some(DiskId(random)))?;
        // The damaged part of the log must not be needed again.
        saver.flush(&shared)?;
    }
    let torn = (torn_bytes > 0).then_some((FileName::Log(end.file), torn_bytes));
    Ok(Opened { shared, appender, saver, mended, torn })
}

fn log_number(name: FileName) -> Option<u64> {
    if let FileName::Log(number) = name { Some(number) } else { None }
}

/// An index that is ready for use.
struct Loaded {
    saved: Saved,
    catalog: Catalog,
    is_checkpoint_damaged: bool,
}

/// Brings the index level with the checkpoint, which has had `saves` at least, and reads its
/// catalog of files.
fn load_index(
    files: &dyn Files,
    index: &mut dyn Index,
    saves: u64,
    listed: &[(FileName, FileSize)],
    mended: &mut Vec<String>,
) -> Result<Loaded> {
    let mut listed = listed.to_vec();
    listed.retain(|(name, _)| matches!(name, FileName::Log(_) | FileName::Segment(_)));
    let load = |index: &dyn Index, saved, is_checkpoint_damaged| {
        Ok(Loaded { saved, catalog: Catalog::load(index, &listed)?, is_checkpoint_damaged })
    };
    let loaded = catch_up(files, index, saves).and_then(|saved| load(index, saved, false));
    let Err(StoreError::Damaged(cause)) = loaded else { return loaded };
    let last = match last_sound_save(files, saves, &cause) {
        // Only the crash speaks against the index, which is now the one copy of the rows.
        Err(StoreError::Damaged(_)) if index.was_interrupted() => {
            index.accept_interrupted()?;
            return load(index, catch_up(files, index, saves)?, true);
        }
        last => last?,
    };
    rebuild(files, index, &last)?;
    if !index.was_interrupted() {
        mended.push(format!("{cause} was damaged, and the index was rebuilt from the checkpoint"));
    }
    load(index, last, false)
}

/// Cuts the log at its hole, and records that acknowledged data may be missing. A member of a
/// cluster does that by taking the `new_disk` id, and a single server with a row that makes it
/// recover from its peers.
fn record_loss(
    shared: &Shared,
    appender: &mut Appender,
    rollback: &Rollback,
    new_disk: Option<DiskId>,
) -> Result<()> {
    let end = shared.view.recent().entries.end();
    let membership =
        end.state.membership.zip(new_disk).map(|(old, disk)| Membership { disk, ..old });
    let mut records = vec![statement(LogState { membership, ..end.state }, false)];
    let loss = Transaction::of_rows(Loss::RolledBack.as_rows());
    let changes = Changes::of(&loss);
    let head = changes.to_head(0);
    if membership.is_none() {
        records.push(entry(&head, Vec::new(), changes));
    }
    // Until the last of these records is synced, each start finds the rollback again.
    let reached = rollback.reached.max(end.sequence);
    shared.high_water.update(|mark| mark.sequence = reached + records.len() as u64)?;
    shared.high_water.sync()?;
    appender.append_after_loss(shared, reached, records)
}
