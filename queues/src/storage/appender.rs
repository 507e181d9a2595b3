//! The write path: syncs records in the log, and then shows them to readers.
//!
//! An opening changes nothing, so the first write begins by clearing away what a crash left beyond
//! the log's end. After a write or a sync has failed, the state of the file is unknown, and every
//! later write fails too until the storage is opened again.

use std::ops::RangeInclusive;

use super::entries::Content;
use super::reserve::Claim;
use super::shared::Shared;
use super::view::Recent;
use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::files::FileName;
use crate::log::cursor::{Cursor, LogState};
use crate::log::entry::Changes;
use crate::log::record::Statement;
use crate::log::writer::{LogWriter, NewRecord, Usage};

/// A record to be written, with its meaning.
pub(super) type Appended<'a> = (NewRecord<'a>, Content<'a>);

/// A statement to be written.
pub(super) fn statement(state: LogState, restarts: bool) -> Appended<'static> {
    let statement = Statement { state, restarts };
    (NewRecord::Statement(statement), Content::Statement(statement))
}

/// An entry to be written, whose head encodes `changes`.
pub(super) fn entry<'a>(
    head: &'a [u8],
    payloads: Vec<&'a [u8]>,
    changes: Changes<'a>,
) -> Appended<'a> {
    (NewRecord::Entry { head, payloads }, Content::Entry(changes))
}

/// What must be done before the first write.
pub(super) struct FirstWrite {
    /// Whether the record before the log's end is gone, so that its file cannot be added to.
    pub(super) needs_new_file: bool,
    /// Whether the log is a member's and has been opened as a single server's, which it must state.
    pub(super) leaves_cluster: bool,
    /// The checkpoint files that are in use. Any others were left by a crash.
    pub(super) checkpoint_files: RangeInclusive<u64>,
}

/// Whether the log can be written.
enum Stage {
    Opened(FirstWrite),
    Writing(LogWriter),
    Failed(StoreError),
}

/// The only writer of a storage's log.
pub(super) struct Appender {
    stage: Stage,
}

impl Appender {
    pub(super) fn new(first_write: FirstWrite) -> Self {
        Self { stage: Stage::Opened(first_write) }
    }

    /// Makes every later write fail with this error.
    pub(super) fn fail(&mut self, error: StoreError) {
        self.stage = Stage::Failed(error);
    }

    /// Whether anything has been written since the opening, and nothing has failed.
    pub(super) fn is_writing(&self) -> bool {
        matches!(self.stage, Stage::Writing(_))
    }

    /// The error with which every write now fails, if there is one.
    pub(super) fn failure(&self) -> Option<&StoreError> {
        match &self.stage {
            Stage::Failed(error) => Some(error),
            Stage::Opened(_) | Stage::Writing(_) => None,
        }
    }

    /// How the file that is being written has been used.
    pub(super) fn usage(&self) -> Usage {
        match &self.stage {
            Stage::Writing(writer) => writer.usage(),
            Stage::Opened(_) | Stage::Failed(_) => Usage::default(),
        }
    }

    /// Runs `work` on the writer, and fails for good if it does.
    fn with_writer<T>(
        &mut self,
        shared: &Shared,
        work: impl FnOnce(&mut LogWriter) -> Result<T>,
    ) -> Result<T> {
        if let Stage::Opened(first_write) = &self.stage {
            let started = start(shared, first_write).map_err(|error| explain(shared, error));
            self.stage = started.map_or_else(Stage::Failed, Stage::Writing);
        }
        let result = match &mut self.stage {
            Stage::Writing(writer) => work(writer),
            Stage::Failed(error) => return Err(error.clone()),
            Stage::Opened(_) => unreachable!("the writer has been started"),
        };
        let result = result.map_err(|error| explain(shared, error));
        if let Err(error) = &result {
            self.fail(error.clone());
        }
        result
    }

    /// The point after the last record. This fails if the log cannot be written.
    pub(super) fn end(&mut self, shared: &Shared) -> Result<Cursor> {
        self.with_writer(shared, |writer| Ok(writer.end()))
    }

    /// Fails if the log or the high-water mark has been overwritten since it was last written.
    pub(super) fn check_contents(&mut self, shared: &Shared) -> Result<()> {
        match self.stage {
            Stage::Writing(_) => self.with_writer(shared, |writer| check_contents(shared, writer)),
            Stage::Failed(ref error @ StoreError::Removed(_)) => Err(error.clone()),
            Stage::Opened(_) | Stage::Failed(_) => Ok(()),
        }
    }

    /// Syncs the records with one write and one sync, and applies those that need not wait.
    pub(super) fn append(&mut self, shared: &Shared, records: Vec<Appended<'_>>) -> Result<()> {
        self.with_writer(shared, |writer| append(shared, writer, records))
    }

    /// Syncs a statement in a new file, so that all earlier files can be cleaned.
    pub(super) fn append_in_new_file(
        &mut self,
        shared: &Shared,
        record: Appended<'_>,
    ) -> Result<()> {
        self.with_writer(shared, |writer| {
            writer.seal();
            append(shared, writer, vec![record])
        })
    }

    /// Syncs the first records after a loss, which get sequence numbers above `reached`.
    pub(super) fn append_after_loss(
        &mut self,
        shared: &Shared,
        reached: u64,
        records: Vec<Appended<'_>>,
    ) -> Result<()> {
        self.with_writer(shared, |writer| {
            writer.skip_to(reached);
            append(shared, writer, records)
        })
    }
}

/// The cause of a failed write. A removal explains it better than the write's own error.
fn explain(shared: &Shared, error: StoreError) -> StoreError {
    shared.check_in_place().err().unwrap_or(error)
}

/// Removes all that lies beyond the end of the log, and gives a writer that goes on from there.
fn start(shared: &Shared, first_write: &FirstWrite) -> Result<LogWriter> {
    let files = &shared.files;
    files.check_directory()?;
    let end = shared.view.recent().entries.end();
    for (name, _) in files.list()? {
        let is_left_over = match name {
            FileName::Log(number) => number > end.file,
            FileName::Checkpoint(number) => !first_write.checkpoint_files.contains(&number),
            _ => name == FileName::Spare,
        };
        if is_left_over {
            files.remove(name)?;
        }
    }
    let file = unless_damaged(files.open(FileName::Log(end.file)))?;
    if let Some(file) = &file
        && file.size()?.length > end.offset
    {
        file.truncate(end.offset)?;
        file.sync()?;
    }
    let file = file.filter(|_| !first_write.needs_new_file);
    let mut writer = LogWriter::new(shared.salt, shared.sizes.file_bytes, file, end);
    if first_write.leaves_cluster {
        let state = LogState { membership: None, ..end.state };
        append(shared, &mut writer, vec![statement(state, false)])?;
    }
    Ok(writer)
}

fn check_contents(shared: &Shared, writer: &LogWriter) -> Result<()> {
    let replaced = |name| Err(StoreError::Removed(shared.files.path(name)));
    if !writer.is_intact()? {
        return replaced(FileName::Log(writer.end().file));
    }
    if !shared.high_water.is_intact()? {
        return replaced(FileName::HighWater);
    }
    Ok(())
}

fn append(shared: &Shared, writer: &mut LogWriter, mut records: Vec<Appended<'_>>) -> Result<()> {
    // This comes first, because the write would cover the signs and spoil the files put there.
    check_contents(shared, writer)?;
    let bytes = records.iter().map(|(record, _)| record.bytes()).sum();
    let next_file = writer.needs_new_file(bytes, &shared.next_file).then_some(&shared.next_file);
    if next_file.is_some() {
        // A file is created by its path, which must not lead into another directory by now.
        shared.files.check_directory()?;
        if !matches!(records[0].0, NewRecord::Statement(_)) {
            records.insert(0, statement(writer.end().state, false));
        }
    }
    let (records, contents): (Vec<_>, Vec<_>) = records.into_iter().unzip();
    let applied = shared.view.recent().entries.applied().number;
    let batch =
        shared.reserve.retry(Claim::Log, || writer.lay_out(&records, next_file, applied))?;
    shared.reserve.retry(Claim::Log, || batch.write())?;
    let placed = writer.sync(batch)?;
    {
        let Recent { entries, unflushed, .. } = &mut *shared.view.recent_mut();
        for (placed, content) in placed.into_iter().zip(contents) {
            entries.note(placed, content, unflushed);
        }
    }
    mark_high_water(shared)?;
    // This comes after the sync, so that a removal at any earlier moment is seen.
    shared.check_in_place()
}

/// Writes how far the log is synced and applied to the high-water mark.
pub(super) fn mark_high_water(shared: &Shared) -> Result<()> {
    shared.reserve.retry(Claim::Log, || {
        shared.high_water.update(|mark| {
            let recent = shared.view.recent();
            mark.sequence = recent.entries.end().sequence;
            mark.applied = recent.entries.applied().number;
        })
    })
}
