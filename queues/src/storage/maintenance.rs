//! The storage's background work, in bounded steps: preparing the log's next file, flushing,
//! erasing, cleaning, and keeping the index and the checkpoint compact.
//!
//! It takes the time as an argument, so that a thread or the simulator can drive it. An *erasure*
//! wipes all records that have been released so far from every file. It begins a new log file and
//! flushes, so that every older file can be cleaned, and ends when none has dead records left.

use std::sync::Mutex;
use std::time::Duration;

use super::appender::{Appender, statement};
use super::cleaner::Cleaner;
use super::policy::{Circumstances, Job, choose, needs_erasing};
use super::saver::Saver;
use super::shared::{Shared, lock};
use super::sizes::Sizes;
use super::unflushed::Totals;
use crate::base::error::Result;
use crate::base::files::{FileName, PAGE_BYTES};
use crate::base::index::{Compaction, Index};

/// A flush is due after this many entries, which bounds the time that a start takes.
const FLUSH_ENTRIES: u64 = 16 << 10;
/// The storage is quiet if little was written during this time.
const QUIET_AFTER: Duration = Duration::from_secs(2);
/// The least time between two erasures. Each costs some syncs, and ends what a cluster keeps of its
/// log for an absent member.
const ERASE_EVERY: Duration = Duration::from_secs(12);
/// The pause between two files that a busy storage compresses.
const COMPRESS_EVERY: Duration = Duration::from_secs(10);
/// The room that is needed to begin a log file.
const NEW_FILE_BYTES: u64 = 4 * PAGE_BYTES;
/// The number of the newest log files that stay in the page cache.
const CACHED_FILES: u64 = 5;

/// Whether there are `times` as many unflushed changes as make a flush due.
pub(super) fn is_flush_due(totals: Totals, sizes: Sizes, times: u64) -> bool {
    totals.index_bytes >= times * sizes.flush_rows()
        || totals.log_bytes >= times * sizes.flush_log()
        || totals.entries >= times * FLUSH_ENTRIES
}

/// How hard a step tries. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// The step does what is due.
    Routine,
    /// The step begins an erasure that has been asked for, without the usual pause.
    Erase,
    /// The step frees all the space that is worth freeing.
    Reclaim,
    /// The step compresses whatever has not been, and rewrites the index and the checkpoint.
    Compress,
}

/// The state of the background work. Whoever holds it may write to the index and the checkpoint.
pub(super) struct Maintenance {
    pub(super) saver: Saver,
    pub(super) cleaner: Cleaner,
    /// When the present period of watching the writes began, and the bytes written by then.
    watching_since: Option<(Duration, u64)>,
    is_quiet: bool,
    /// The erasure that is under way, as the last log file that it covers.
    pub(super) erasing: Option<u64>,
    /// When the next erasure may begin.
    erase_at: Duration,
    /// When a busy storage next compresses a file. `None` until the first step.
    compress_at: Option<Duration>,
    /// The log files before this one have been dropped from the page cache.
    cached_from: u64,
    /// Whether the disk was short of space at the last step.
    is_short: bool,
    /// Of the bytes written since the opening, those that cleaning has finished with.
    pub(super) cleaned_bytes: u64,
}

impl Maintenance {
    pub(super) fn new(shared: &Shared, saver: Saver) -> Self {
        Self {
            saver,
            cleaner: Cleaner::new(shared),
            watching_since: None,
            is_quiet: false,
            erasing: None,
            erase_at: Duration::ZERO,
            compress_at: None,
            cached_from: shared.first_replayed_file(),
            is_short: false,
            cleaned_bytes: 0,
        }
    }

    /// The last log file whose entries a member should give up if no connected member needs them,
    /// because an erasure or a lack of space waits for that.
    pub(super) fn wanted_through(&self) -> u64 {
        if self.is_short { u64::MAX } else { self.erasing.unwrap_or(0) }
    }

    /// Whether a later step may find work although nothing more is written.
    pub(super) fn is_waiting(&self, shared: &Shared) -> bool {
        !self.is_quiet
            || self.saver.erase_through.is_some()
            || shared.view.recent().unflushed.erases
    }

    /// Does a little of each kind of work that is due, and returns whether there was any.
    /// `written_bytes` is the size of all entries since the opening.
    pub(super) fn step(
        &mut self,
        shared: &Shared,
        appender: &Mutex<Appender>,
        now: Duration,
        written_bytes: u64,
        effort: Effort,
    ) -> Result<bool> {
        let end = lock(appender).end(shared)?;
        shared.check_in_place()?;
        self.saver.finish(shared)?;
        self.watch(shared.sizes, now, written_bytes);
        self.is_short = shared.is_short_of_space()?;
        let is_thorough = effort >= Effort::Reclaim;
        let has_leisure = effort == Effort::Routine && (self.is_quiet || self.is_short);
        let is_tidying = is_thorough || has_leisure;
        let compress_at = *self.compress_at.get_or_insert(now + COMPRESS_EVERY);
        let may_compress = effort == Effort::Compress
            || has_leisure
            || (effort == Effort::Routine && now >= compress_at);

        let wanted_zeros = lock(appender).usage().wanted_zeros();
        match wanted_zeros.map(|bytes| bytes.min(shared.sizes.file_bytes)) {
            _ if is_thorough || self.is_short => shared.next_file.empty()?,
            Some(bytes) if shared.next_file.ready_bytes() < Some(1) => {
                shared.next_file.prepare_zeroed(bytes)?;
            }
            _ if !self.is_quiet && written_bytes > 0 => shared.next_file.prepare_empty()?,
            _ => {}
        }
        self.uncache_old_files(shared, end.file);

        // The journal is looked at first, since it may let go of its files during the step.
        let is_journal_in_the_way =
            shared.view.recent().entries.first_file() < shared.first_replayed_file();
        let mut has_worked = self.flush_if_due(shared, appender, now, effort, is_tidying)?;
        has_worked |= self.clean(shared, now, is_tidying, may_compress)?;
        if has_leisure && !has_worked && !is_journal_in_the_way {
            self.cleaned_bytes = written_bytes;
        }
        let compaction = match effort {
            Effort::Compress => Compaction::Complete,
            _ if is_tidying => Compaction::Tidy,
            _ => Compaction::Routine,
        };
        has_worked |= shared.view.index().compact(shared.files.free_bytes()?, compaction)?;
        has_worked |= self.saver.renew_some(shared, compaction)?;
        shared.reserve.refill()?;
        Ok(has_worked)
    }

    /// Decides, at the end of each period, whether the storage has been quiet.
    fn watch(&mut self, sizes: Sizes, now: Duration, written_bytes: u64) {
        let (since, before) = *self.watching_since.get_or_insert((now, written_bytes));
        let is_little = written_bytes - before < sizes.worth_tidying();
        if !is_little || now >= since + QUIET_AFTER {
            self.is_quiet = is_little;
            self.watching_since = Some((now, written_bytes));
        }
    }

    /// Most bytes are read once, just after they are written. Giving their pages back lets the next
    /// writes use them again, which is quicker than taking new ones and pushes nothing else out.
    fn uncache_old_files(&mut self, shared: &Shared, last_file: u64) {
        while self.cached_from + CACHED_FILES <= last_file {
            if let Ok(file) = shared.files.open(FileName::Log(self.cached_from))
                && file.size().is_ok_and(|size| size.length >= shared.sizes.file_bytes)
            {
                file.uncache();
            }
            self.cached_from += 1;
        }
    }

    /// Flushes if enough has gathered, or if an erasure or tidying needs the log's files passed.
    fn flush_if_due(
        &mut self,
        shared: &Shared,
        appender: &Mutex<Appender>,
        now: Duration,
        effort: Effort,
        is_tidying: bool,
    ) -> Result<bool> {
        let (totals, erases) = {
            let recent = shared.view.recent();
            (recent.unflushed.totals, recent.unflushed.erases)
        };
        let replay_from = self.saver.saved().marker.replay_from;
        let is_asked_to_erase = erases || self.saver.erase_through > self.erasing;
        // A failed write to the log would fail every later commit too.
        let can_begin_file = shared.room_for_the_log()? >= NEW_FILE_BYTES;
        let begins_erasing = is_asked_to_erase
            && can_begin_file
            && (now >= self.erase_at || effort >= Effort::Erase);
        let mut worth = shared.sizes.worth_tidying();
        if effort >= Effort::Reclaim {
            worth /= 16;
        }
        let has_long_tail = is_tidying && replay_from.offset + totals.log_bytes >= worth;

        if begins_erasing || (has_long_tail && can_begin_file) {
            let mut appender = lock(appender);
            let end = appender.end(shared)?;
            // A file that holds only its first statement has nothing to clean.
            let is_empty = end.start == 0;
            if !is_empty {
                appender.append_in_new_file(shared, statement(end.state, false))?;
            }
            if begins_erasing {
                // No entry can be written meanwhile, so all that asked are in the files covered.
                shared.view.recent_mut().unflushed.erases = false;
                self.erasing = Some(end.file - u64::from(is_empty));
                self.saver.erase_through = self.erasing;
                self.erase_at = now + ERASE_EVERY;
            }
        }
        let is_due = is_flush_due(totals, shared.sizes, 1)
            || has_long_tail
            || (is_tidying && totals.released_bytes >= worth)
            || begins_erasing
            || self.erasing.is_some_and(|through| replay_from.file <= through);
        Ok(is_due && self.saver.flush(shared)?)
    }

    /// Cleans one file if any needs it, and ends the erasure once it has nothing left to wipe.
    fn clean(
        &mut self,
        shared: &Shared,
        now: Duration,
        is_tidying: bool,
        may_compress: bool,
    ) -> Result<bool> {
        let room = shared.sizes.file_bytes.min(shared.files.free_bytes()? / 2);
        let circumstances = Circumstances {
            is_tidying,
            may_compress,
            erase_through: self.erasing,
            may_move: room >= shared.sizes.block(),
        };
        let first_needed =
            shared.first_replayed_file().min(shared.view.recent().entries.first_file());
        let catalog = shared.catalog();
        let holds = shared.holds();
        let may_change = |name: FileName| {
            !matches!(name, FileName::Log(number) if number >= first_needed) && !holds.cover(name)
        };
        let all = || catalog.files().iter().map(|(name, file)| (*name, file));
        let files: Vec<_> = all().filter(|(name, _)| may_change(*name)).collect();
        let job = choose(&files, shared.sizes, circumstances);
        if let Some(through) = self.erasing
            && through < first_needed
            && !all().any(|(name, file)| needs_erasing(name, file, through))
            && job.is_none_or(|(_, job)| job != Job::Truncate)
        {
            self.erasing = None;
            self.saver.erase_through.take_if(|asked| *asked <= through);
        }
        drop(holds);
        drop(catalog);

        let Some(job) = job else { return Ok(false) };
        if job.1 == Job::Compress {
            self.compress_at = Some(now + COMPRESS_EVERY);
        }
        self.cleaner.run(shared, &mut self.saver, job, room)?;
        Ok(true)
    }
}
