//! Looks at the logs before they are opened, so that no acknowledged transaction goes missing in silence.
//!
//! A torn last write is cut. Anything more is a rollback: it goes on record as a loss, with the
//! files kept as evidence, or else it is refused with the files as they were.

use std::fs;
use std::path::{Path, PathBuf};

use super::database::{self, Database};
use super::evidence::Evidence;
use super::front::{self, FrontFile, FrontLog};
use super::high_water::{self, HighWater};
use super::journal::Journals;
use super::{Opening, manifests};
use crate::base::disk::RowChanges;
use crate::base::error::{Result, StoreError};
use crate::base::loss::Loss;

/// The operator's word that the next start may go on with what is left. It counts once.
const ACCEPT_LOSS: &str = "accept-loss";

/// Transactions that are missing, or may be.
struct Rollback {
    /// How many there were at least.
    reached: u64,
    /// The file to blame.
    file: String,
    /// What became of it, if it is gone as a whole. Then nobody can tell how much is missing.
    wiped: Option<&'static str>,
}

struct Guard<'a> {
    data: &'a Path,
    opening: Opening,
    high_water: &'a HighWater,
    journals: Journals,
    front: FrontFile,
}

/// Gives the database, the front log, and the rows that wait in that.
pub(super) fn open(
    data: &Path,
    opening: Opening,
    high_water: &HighWater,
) -> Result<(Database, FrontLog, RowChanges)> {
    let rows = data.join(database::DIRECTORY);
    manifests::check(&rows)?;
    let mut journals = Journals::survey(&rows)?;
    // The last batch was never seen to be synced.
    if journals.count > Some(high_water.reached()) {
        journals.forget_cached()?;
        journals = Journals::survey(&rows)?;
    }
    let opened =
        Guard { data, opening, high_water, journals, front: FrontFile::read(data)? }.open()?;
    let consent = data.join(ACCEPT_LOSS);
    if opening.serves && consent.exists() {
        let removed = fs::remove_file(&consent).and_then(|()| super::sync(data));
        removed
            .map_err(|error| StoreError::io(format_args!("remove {}", consent.display()), error))?;
    }
    Ok(opened)
}

impl Guard<'_> {
    fn open(self) -> Result<(Database, FrontLog, RowChanges)> {
        let foreseen = self.rollback(self.journals.count);
        foreseen.iter().try_for_each(|rollback| self.permit(rollback))?;
        let is_only_torn = foreseen.is_none() && self.journals.count.is_some();
        let evidence = (self.journals.unsound_at.is_some() && !is_only_torn)
            .then(|| self.keep())
            .transpose()?;
        let (database, rollback) = match self.open_database(evidence.is_some()) {
            Ok(opened) => opened,
            // If they cannot be put back, the evidence stays.
            Err(error) => return self.put_back(evidence).and(Err(error)),
        };
        let count = database.count()?;
        let Some(Rollback { reached, .. }) = rollback else {
            // The tables had all that the journal has lost. The next start must see that in the journal.
            if self.journals.count.is_some_and(|in_journal| in_journal < count) {
                database.commit(std::iter::empty(), count)?;
            }
            evidence.into_iter().for_each(Evidence::discard);
            let (front, waiting) = self.front.open(count)?;
            return Ok((database, front, waiting));
        };
        evidence.map_or_else(|| self.keep(), Ok)?;
        // From here a crash leaves a rollback that the next start finds again, until the loss is on record.
        self.high_water.raise(reached)?;
        let (mut front, mut rows) = self.front.open_wiping_the_rest(count)?;
        rows.extend(Loss::RolledBack.as_rows());
        database.commit(rows.iter(), reached + 1)?;
        front.start_again(reached + 1);
        self.high_water.mark(reached + 1)?;
        Ok((database, front, RowChanges::new()))
    }

    fn open_database(&self, has_evidence: bool) -> Result<(Database, Option<Rollback>)> {
        if has_evidence {
            self.high_water.raise(self.journals.beyond)?;
        }
        self.journals.cut()?;
        let database = Database::open(self.data)?;
        let rollback = self.rollback(Some(database.count()?));
        if !database.is_consistent()? {
            let rows = self.data.join(database::DIRECTORY);
            let file =
                if self.journals.unsound_at.is_some() { &self.journals.newest } else { &rows }
                    .display();
            let how = "some tables have rows of commits that the others have lost";
            return Err(StoreError::damaged(format_args!("{file} ({how})")));
        }
        rollback.iter().try_for_each(|rollback| self.permit(rollback))?;
        Ok((database, rollback))
    }

    /// What is missing if the database holds `count` transactions. Without that, what is missing in any case.
    fn rollback(&self, count: Option<u64>) -> Option<Rollback> {
        let (journal, front) = (self.journals.newest.display(), self.data.join(front::FILE));
        let seen = count.map(|count| self.front.replay(count));
        let reached = self.high_water.reached().max(self.journals.beyond);
        let reached = reached.max(seen.as_ref().map_or(0, |seen| seen.reached));
        if let Some(how) = self.front.wiped {
            return Some(Rollback { reached, file: front.display().to_string(), wiped: Some(how) });
        }
        if seen.as_ref().map_or(self.journals.beyond == 0, |seen| seen.count >= reached) {
            return None;
        }
        let (file, wiped) = match seen {
            _ if self.journals.unsound_at.is_some() => (journal.to_string(), None),
            Some(seen) if seen.has_hole => (front.display().to_string(), None),
            Some(seen) if self.journals.count.is_none() && Some(seen.count) == count => {
                (journal.to_string(), Some("holds nothing"))
            }
            _ => (format!("{journal} or {}", front.display()), None),
        };
        Some(Rollback { reached, file, wiped })
    }

    fn permit(&self, Rollback { reached, file, wiped }: &Rollback) -> Result<()> {
        let consent = self.data.join(ACCEPT_LOSS);
        let would_serve = consent.exists() || (self.opening.has_peers && wiped.is_none());
        let remedy = match would_serve {
            true if self.opening.serves => return Ok(()),
            true => "start `tidepost serve`, which keeps the evidence and takes what is missing from the peers; or \
                     `tidepost restore` a backup into a fresh directory"
                .into(),
            false => format!(
                "`tidepost restore` a backup into a fresh directory; or move {} aside and let the peers, if there \
                 are any, refill it; or, to go on with what is left, create the file {} and start `tidepost serve`",
                self.data.display(),
                consent.display()
            ),
        };
        Err(match wiped {
            Some(how) => StoreError::Wiped { file: file.clone(), how, remedy },
            None => StoreError::RolledBack { file: file.clone(), reached: *reached, remedy },
        })
    }

    fn keep(&self) -> Result<Evidence> {
        let files: [PathBuf; 3] = [
            self.journals.newest.clone(),
            self.data.join(front::FILE),
            self.data.join(high_water::FILE),
        ];
        Evidence::of(self.data, &files)
    }

    fn put_back(&self, evidence: Option<Evidence>) -> Result<()> {
        self.journals.put_back(
            evidence.as_ref().map(|evidence| evidence.copy_of(&self.journals.newest)).as_deref(),
        )?;
        evidence.map_or(Ok(()), |evidence| self.high_water.put_back().map(|()| evidence.discard()))
    }
}
