//! Checks a stream's stored history, a stretch at a time: checksums, hashes and signatures.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Mark, Place, Position, ProofVerifier, Statement, StreamRef, StreamState};

use crate::base::error::{Result, StoreError};
use crate::engine::rows::Rows;
use crate::tables::history::commit_index::HistoryEntry;
use crate::tables::history::missing::Missing;
use crate::tables::trust::keys::KnownKeys;

const PAGE: usize = 256;
/// One step ends after this many runs or bytes. It counts every fault, and describes this many.
const STEP_RUNS: u64 = 8192;
const STEP_BYTES: u64 = 64 << 20;
const FAULTS: usize = 1024;

/// Runs that cannot be read, or are not what they should be: those that end after `from` and at or before `to`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fault {
    pub from: Place,
    pub to: Place,
    pub what: String,
}

/// What has been checked of one stream. The default is nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verified {
    pub deltas: u64,
    pub records: u64,
    /// False if the host's key is not known, so that only checksums and hashes could be checked.
    pub signed: bool,
    /// The first 1,024.
    pub faults: Vec<Fault>,
    /// The mark after the last run.
    reached: Option<Mark>,
    pub is_done: bool,
}

impl Verified {
    /// The version through which it has come.
    pub fn version(&self) -> u64 {
        self.reached.map_or(0, |mark| mark.place.version)
    }

    fn fault(&mut self, from: Place, to: Mark, what: String) {
        match self.faults.last_mut().filter(|last| last.to == from) {
            Some(last) => last.to = to.place,
            None => self.faults.push(Fault { from, to: to.place, what }),
        }
        self.faults.truncate(FAULTS);
        self.reached = Some(to);
    }
}

struct Checker<'a> {
    stream: &'a StreamRef,
    head: &'a StreamState,
    keys: &'a KnownKeys,
    notices: ProofVerifier,
}

impl Rows {
    /// Takes a step in checking that the runs of `stream` that should be here lead to `head`, each under its host's
    /// notice, and under its origin's seal, as far as `keys` knows those servers.
    pub fn verify_some(
        &self,
        stream: &StreamRef,
        head: &StreamState,
        keys: &KnownKeys,
        so_far: &mut Verified,
    ) -> Result<()> {
        let notices = keys.checker(&stream.host);
        so_far.signed = !keys.of(&stream.host).is_empty();
        let (mut checker, mut runs, mut bytes) = (Checker { stream, head, keys, notices }, 0, 0);
        while runs < STEP_RUNS && bytes < STEP_BYTES && !so_far.is_done {
            // Anew for each page, since a trim may pass it meanwhile.
            let (missing, mark) = (self.missing(stream)?, so_far.reached.unwrap_or(StreamState::start(stream).mark));
            let from = missing.skip(mark.place);
            if from >= head.mark.place {
                if mark.place >= head.mark.place && mark != head.mark {
                    so_far.fault(head.mark.place, head.mark, fault(stream, &mark, "it does not lead to the head"));
                }
                so_far.is_done = true;
                break;
            }
            let positions = self.history_after(stream, from, PAGE)?;
            if positions.is_empty() && self.missing(stream)? == missing {
                so_far.fault(mark.place, head.mark, fault(stream, &mark, "a run is missing"));
            }
            for position in positions {
                runs += 1;
                match self.verify_at(position, &mut checker, &missing, so_far)? {
                    Some(length) if bytes < STEP_BYTES => bytes += length,
                    _ => break,
                }
            }
        }
        Ok(())
    }

    /// Gives the run's length, or `None` if the next has to be looked up anew.
    fn verify_at(
        &self,
        position: Position,
        checker: &mut Checker<'_>,
        missing: &Missing,
        so_far: &mut Verified,
    ) -> Result<Option<u64>> {
        let (stream, mark) = (checker.stream, so_far.reached.unwrap_or(StreamState::start(checker.stream).mark));
        let entry = match self.load_history(position) {
            Ok(Some(entry)) if mark.place < checker.head.mark.place && !missing.hides(&entry.run) => entry,
            Ok(_) => return Ok(None),
            Err(StoreError::Damaged(_))
                if missing.skip(mark.place) > mark.place && self.is_given_up(stream, position)? =>
            {
                return Ok(None);
            }
            Err(error @ StoreError::Damaged(_)) => {
                let (from, to) = match self.history_if_kept(position) {
                    Ok(Some(entry)) => (entry.run.placement.before.place, entry.run.after),
                    _ => {
                        let section = self.sections_after(stream, missing.skip(mark.place), 1)?.pop();
                        section.map_or((mark.place, checker.head.mark), |section| (section.before, section.after))
                    }
                };
                so_far.fault(from, to, error.to_string());
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let before = entry.run.placement.before;
        if before != mark
            && self.missing(stream)?.skip(mark.place)
                < before.place.max(Place { index: mark.place.index + 1, ..mark.place })
        {
            so_far.fault(mark.place, before, fault(stream, &mark, "a run is missing or out of place"));
        }
        match self.verify_run(&entry, checker, so_far) {
            Ok(()) => so_far.reached = Some(entry.run.after),
            Err(what) => so_far.fault(before.place, entry.run.after, fault(stream, &before, what)),
        }
        Ok(Some(entry.run.payload.length()))
    }

    fn verify_run(
        &self,
        entry: &HistoryEntry,
        checker: &mut Checker<'_>,
        so_far: &mut Verified,
    ) -> Result<(), &'static str> {
        let (stream, placement) = (checker.stream, &entry.run.placement);
        let ensure = |holds: bool, otherwise| holds.then_some(()).ok_or(otherwise);
        let run = self.read_run(&entry.run).map_err(|_| "a run cannot be decoded")?;
        let after = placement
            .state_after(StreamState { mark: placement.before, life: entry.run.life_before(checker.head) }, &run);
        ensure(run.stream == stream.name && after.mark == entry.run.after, "a run does not match its hash")?;
        let is_signed =
            !so_far.signed || checker.notices.check(Statement::notice(placement, &run, &after), &entry.notice).is_ok();
        ensure(is_signed, "no key known for its host made the signature")?;
        ensure(checker.keys.allow_author(placement, &stream.host, &run), "no key known for its origin made the seal")?;
        for (_, delta) in run.deltas() {
            ensure(delta.check().is_ok(), "a delta's records are not what it says")?;
            so_far.deltas += 1;
            so_far.records += u64::from(delta.records().count());
        }
        Ok(())
    }

    /// All steps at once.
    pub fn verify_stream(&self, stream: &StreamRef, head: &StreamState, keys: &KnownKeys) -> Result<Verified> {
        let mut verified = Verified::default();
        while !verified.is_done {
            self.verify_some(stream, head, keys, &mut verified)?;
        }
        Ok(verified)
    }
}

fn fault(stream: &StreamRef, reached: &Mark, what: &str) -> String {
    StoreError::damaged(format_args!("the history of {stream} after version {} ({what})", reached.place.version))
        .to_string()
}
