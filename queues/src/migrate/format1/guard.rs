//! Looks at the logs of format 1 before fjall opens them, so that no acknowledged transaction goes
//! missing in silence.
//!
//! A torn last write is cut off. Anything more is a *rollback*: it goes on record as a loss, with
//! the files kept as evidence, or else it is refused with the files as they were.

use std::path::Path;

use super::database::Database;
use super::fjall_journal::Journals;
use super::front::FrontFile;
use super::high_water::HighWater;
use super::{FRONT, ROWS, manifests};
use crate::base::error::{Result, StoreError};
use crate::base::loss::Loss;
use crate::base::transaction::RowChanges;
use crate::system::evidence::Evidence;

/// Decides whether to go on although a file lacks some of a number of transactions. The last
/// argument says what became of the file, if it is gone as a whole.
pub(crate) type Permit<'a> = &'a dyn Fn(&str, u64, Option<&'static str>) -> Result<()>;

/// Transactions that are missing, or may be.
struct Rollback {
    /// How many there were at least.
    reached: u64,
    /// The file to blame.
    file: String,
    /// What became of the file, if it is gone as a whole. Nobody can then tell how much is missing.
    wiped: Option<&'static str>,
}

/// The logs as they were found.
struct Logs {
    high_water: HighWater,
    journals: Journals,
    /// Copies of the logs, if more than a torn write may have been cut off.
    evidence: Option<Evidence>,
}

/// A database whose logs have been checked.
pub(super) struct Guarded {
    pub(super) database: Database,
    /// The changes that the database lacks.
    pub(super) newer_rows: RowChanges,
    has_rolled_back: bool,
    logs: Logs,
}

pub(super) fn open(data: &Path, permit: Permit<'_>) -> Result<Guarded> {
    let rows = data.join(ROWS);
    manifests::check(&rows)?;
    let high_water = HighWater::open(data)?;
    let mut journals = Journals::survey(&rows)?;
    // The last batch was never seen to be synced.
    if journals.count > Some(high_water.reached()) {
        journals.forget_cached()?;
        journals = Journals::survey(&rows)?;
    }
    let front = FrontFile::read(data)?;
    let mut logs = Logs { high_water, journals, evidence: None };
    let permit = |rollback: &Option<Rollback>| match rollback {
        Some(Rollback { reached, file, wiped }) => permit(file, *reached, *wiped),
        None => Ok(()),
    };

    let foreseen = logs.rollback(data, &front, logs.journals.count);
    permit(&foreseen)?;
    let is_only_torn = foreseen.is_none() && logs.journals.count.is_some();
    if logs.journals.unsound_at.is_some() && !is_only_torn {
        logs.keep_evidence(data)?;
        logs.high_water.raise(logs.journals.beyond)?;
    }
    let opened = logs.open_database(data).and_then(|(database, count)| {
        let rollback = logs.rollback(data, &front, Some(count));
        permit(&rollback)?;
        Ok((database, count, rollback.is_some()))
    });
    let (database, count, has_rolled_back) = match opened {
        Ok(opened) => opened,
        // If the files cannot be put back, the evidence stays.
        Err(error) => return logs.put_back().and(Err(error)),
    };
    let mut newer_rows = front.replay(count).changes;
    if has_rolled_back {
        logs.keep_evidence(data)?;
        newer_rows.extend(Loss::RolledBack.as_rows());
    } else if let Some(evidence) = logs.evidence.take() {
        // The tables had all that the journal has lost.
        evidence.discard();
    }
    Ok(Guarded { database, newer_rows, has_rolled_back, logs })
}

impl Guarded {
    pub(super) fn evidence_of_loss(&self) -> Option<&Evidence> {
        self.logs.evidence.as_ref().filter(|_| self.has_rolled_back)
    }

    /// Closes the database, and undoes what its opening did to the logs.
    pub(super) fn put_back(self) -> Result<()> {
        drop(self.database);
        self.logs.put_back()
    }
}

impl Logs {
    /// Cuts off the journal's unsound end. Returns the database, and its number of transactions.
    fn open_database(&self, data: &Path) -> Result<(Database, u64)> {
        self.journals.cut()?;
        let database = Database::open(data)?;
        let counts = database.counts()?;
        if counts.iter().any(|count| *count != counts[0]) {
            let rows = data.join(ROWS);
            let file =
                if self.journals.unsound_at.is_some() { &self.journals.newest } else { &rows };
            let how = "some tables have rows of commits that the others have lost";
            return Err(StoreError::damaged(format_args!("{} ({how})", file.display())));
        }
        Ok((database, counts[0]))
    }

    /// What is missing if the database holds `count` transactions. With `None` it is what is
    /// missing in any case.
    fn rollback(&self, data: &Path, front: &FrontFile, count: Option<u64>) -> Option<Rollback> {
        let journal = self.journals.newest.display().to_string();
        let front_path = data.join(FRONT).display().to_string();
        let seen = count.map(|count| front.replay(count));
        let reached = self.high_water.reached().max(self.journals.beyond);
        let reached = reached.max(seen.as_ref().map_or(0, |seen| seen.reached));
        if front.wiped.is_some() {
            return Some(Rollback { reached, file: front_path, wiped: front.wiped });
        }
        if seen.as_ref().map_or(self.journals.beyond == 0, |seen| seen.count >= reached) {
            return None;
        }
        let (file, wiped) = match seen {
            _ if self.journals.unsound_at.is_some() => (journal, None),
            Some(seen) if seen.has_hole => (front_path, None),
            Some(seen) if self.journals.count.is_none() && Some(seen.count) == count => {
                (journal, Some("holds nothing"))
            }
            _ => (format!("{journal} or {front_path}"), None),
        };
        Some(Rollback { reached, file, wiped })
    }

    /// Copies the logs, unless that has been done.
    fn keep_evidence(&mut self, data: &Path) -> Result<()> {
        if self.evidence.is_none() {
            let files =
                [self.journals.newest.clone(), data.join(FRONT), self.high_water.path().to_owned()];
            self.evidence = Some(Evidence::of(data, &files)?);
        }
        Ok(())
    }

    fn put_back(self) -> Result<()> {
        let copy = self.evidence.as_ref().map(|evidence| evidence.copy_of(&self.journals.newest));
        self.journals.put_back(copy.as_deref())?;
        if let Some(evidence) = self.evidence {
            self.high_water.put_back()?;
            evidence.discard();
        }
        Ok(())
    }
}
