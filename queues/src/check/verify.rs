//! Verifies one stream's stored history against its checksums, its hash chain and its signatures.
//!
//! History is a sequence of *runs*, each of consecutive deltas (writes). A *place* is a point in
//! that history, and a *mark* is a place with the hash there. Every run that should be here must
//! follow the one before, and lead to the stream's head. It must be signed by its *origin*, where
//! it was submitted, and have a signed *commit notice* from its *host*, the server that ordered it.
//! A signature is not checked if no key is known for its server.
//!
//! The check only reads. It works in bounded steps, and may run on another thread while the server
//! appends, deletes and archives history. Damage is collected as faults, and does not stop the
//! check.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Mark, Place, Position, ProofVerifier, Statement, StreamRef, StreamState};

use crate::base::error::{Result, StoreError};
use crate::engine::rows::Rows;
use crate::tables::history::commit_index::HistoryEntry;
use crate::tables::history::missing::Missing;
use crate::tables::trust::keys::KnownKeys;

/// The number of runs whose positions are looked up at a time.
const PAGE: usize = 256;
/// A step ends once it has checked this many runs.
const STEP_RUNS: u64 = 8192;
/// A step ends once it has read this many bytes of payload.
const STEP_BYTES: u64 = 64 << 20;
/// The most faults that are recorded for one stream.
const FAULTS: usize = 1024;

/// A range of history that cannot be read, or is not what it should be: the runs that end after
/// `from` and at or before `to`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fault {
    pub from: Place,
    pub to: Place,
    /// A description for the operator.
    pub what: String,
}

/// The progress and the findings of a check of one stream. The default is the start of a check.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verified {
    /// The number of deltas that were found sound.
    pub deltas: u64,
    /// The number of records in the deltas that were found sound.
    pub records: u64,
    /// Whether signatures were checked. False if the host's key is not known, so that only
    /// checksums and hashes could be.
    pub signed: bool,
    /// The first 1,024 faults, in order. Adjacent ones are merged.
    pub faults: Vec<Fault>,
    /// The mark after the last run that was checked, or `None` before the first.
    reached: Option<Mark>,
    /// Whether the check has reached the head.
    pub is_done: bool,
}

impl Verified {
    /// The version through which the check has come.
    pub fn version(&self) -> u64 {
        self.reached.map_or(0, |mark| mark.place.version)
    }

    /// The mark from which the check of `stream` goes on.
    fn mark(&self, stream: &StreamRef) -> Mark {
        self.reached.unwrap_or_else(|| StreamState::start(stream).mark)
    }

    /// Records a fault, and moves the check past it.
    fn add_fault(&mut self, from: Place, to: Mark, what: String) {
        match self.faults.last_mut().filter(|last| last.to == from) {
            Some(last) => last.to = to.place,
            None => self.faults.push(Fault { from, to: to.place, what }),
        }
        self.faults.truncate(FAULTS);
        self.reached = Some(to);
    }
}

/// What one stream's runs are checked against.
struct Checker<'a> {
    stream: &'a StreamRef,
    /// The durable state to which the history must lead.
    head: &'a StreamState,
    keys: &'a KnownKeys,
    /// The verifier of the host's commit notices.
    notices: &'a mut ProofVerifier,
}

/// The work that one step has done.
#[derive(Default)]
struct Work {
    runs: u64,
    bytes: u64,
}

impl Work {
    fn is_enough(&self) -> bool {
        self.runs >= STEP_RUNS || self.bytes >= STEP_BYTES
    }
}

impl Rows {
    /// Takes one step in checking that the history of `stream` leads to `head`, and adds the
    /// findings to `so_far`. Signatures are checked for the servers that `keys` knows.
    pub fn verify_some(
        &self,
        stream: &StreamRef,
        head: &StreamState,
        keys: &KnownKeys,
        so_far: &mut Verified,
    ) -> Result<()> {
        let notices = &mut keys.verifier(&stream.host);
        self.verify_on(Checker { stream, head, keys, notices }, so_far, &mut Work::default())
    }

    /// Checks streams from their starts, in order and in one step. It stops before the first that
    /// is not sound. The last result may be unfinished.
    pub fn verify_while_sound<'a>(
        &self,
        heads: impl IntoIterator<Item = (&'a StreamRef, &'a StreamState)>,
        keys: &KnownKeys,
    ) -> Vec<Verified> {
        // Streams that were written at the same time share signatures.
        let mut verifiers = BTreeMap::new();
        let mut work = Work::default();
        let mut sound = Vec::new();
        for (stream, head) in heads {
            let notices = verifiers
                .entry(&stream.host)
                .or_insert_with(|| keys.verifier(&stream.host).remembering(STEP_RUNS as usize));
            let mut verified = Verified::default();
            let checker = Checker { stream, head, keys, notices };
            if work.is_enough()
                || self.verify_on(checker, &mut verified, &mut work).is_err()
                || !verified.faults.is_empty()
            {
                break;
            }
            sound.push(verified);
        }
        sound
    }

    /// Goes on with a check until it is done, or the step has done enough `work`.
    fn verify_on(
        &self,
        mut checker: Checker<'_>,
        so_far: &mut Verified,
        work: &mut Work,
    ) -> Result<()> {
        let Checker { stream, head, keys, .. } = checker;
        so_far.signed = !keys.of(&stream.host).is_empty();
        while !work.is_enough() && !so_far.is_done {
            // Read again for each page, since a trim may overtake the check.
            let missing = self.missing(stream)?;
            let mark = so_far.mark(stream);
            let from = missing.skip(mark.place);
            if from >= head.mark.place {
                if mark.place >= head.mark.place && mark != head.mark {
                    so_far.add_fault(
                        head.mark.place,
                        head.mark,
                        describe(stream, &mark, "it does not lead to the head"),
                    );
                }
                so_far.is_done = true;
                break;
            }
            let positions = self.history_after(stream, from, PAGE)?;
            if positions.is_empty() && self.missing(stream)? == missing {
                so_far.add_fault(
                    mark.place,
                    head.mark,
                    describe(stream, &mark, "a run is missing"),
                );
            }
            for position in positions {
                work.runs += 1;
                match self.verify_at(position, &mut checker, &missing, so_far)? {
                    Some(length) if work.bytes < STEP_BYTES => work.bytes += length,
                    _ => break,
                }
            }
        }
        Ok(())
    }

    /// Checks the run at `position`. Returns the length of its payload, or `None` if the run was
    /// skipped or unreadable, so that the caller must look up the next positions again.
    fn verify_at(
        &self,
        position: Position,
        checker: &mut Checker<'_>,
        missing: &Missing,
        so_far: &mut Verified,
    ) -> Result<Option<u64>> {
        let stream = checker.stream;
        let mark = so_far.mark(stream);
        let entry = match self.load_history(position) {
            Ok(Some(entry))
                if mark.place < checker.head.mark.place && !missing.hides(&entry.run) =>
            {
                entry
            }
            Ok(_) => return Ok(None),
            Err(StoreError::Damaged(_))
                if missing.skip(mark.place) > mark.place
                    && self.is_given_up(stream, position)? =>
            {
                return Ok(None);
            }
            Err(error @ StoreError::Damaged(_)) => {
                let (from, to) = match self.history_entry(position) {
                    Ok(Some(entry)) => (entry.run.placement.before.place, entry.run.after),
                    _ => {
                        let section =
                            self.sections_after(stream, missing.skip(mark.place), 1)?.pop();
                        section.map_or((mark.place, checker.head.mark), |section| {
                            (section.before, section.after)
                        })
                    }
                };
                so_far.add_fault(from, to, error.to_string());
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let before = entry.run.placement.before;
        if before != mark {
            // A jump is allowed only over history that is recorded as missing.
            let next = Place { index: mark.place.index + 1, ..mark.place };
            if self.missing(stream)?.skip(mark.place) < before.place.max(next) {
                so_far.add_fault(
                    mark.place,
                    before,
                    describe(stream, &mark, "a run is missing or out of place"),
                );
            }
        }
        match self.verify_run(&entry, checker, missing, so_far) {
            Ok(()) => so_far.reached = Some(entry.run.after),
            Err(what) => {
                so_far.add_fault(before.place, entry.run.after, describe(stream, &before, what))
            }
        }
        Ok(Some(entry.run.payload.length()))
    }

    /// Checks one run's hash, signatures and records, and counts its deltas. The error says which
    /// check failed.
    fn verify_run(
        &self,
        entry: &HistoryEntry,
        checker: &mut Checker<'_>,
        missing: &Missing,
        so_far: &mut Verified,
    ) -> Result<(), &'static str> {
        let stream = checker.stream;
        let placement = &entry.run.placement;
        let ensure = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        let run = self.read_run(&entry.run).map_err(|_| "a run cannot be decoded")?;
        let after = placement.state_after(
            StreamState { mark: placement.before, life: entry.run.life_before(checker.head) },
            &run,
        );
        ensure(
            run.stream == stream.name && after.mark == entry.run.after,
            "a run does not match its hash",
        )?;
        let is_signed = !so_far.signed
            || checker
                .notices
                .check(Statement::notice(placement, &run, &after), &entry.notice)
                .is_ok();
        ensure(is_signed, "no key known for its host made the signature")?;
        ensure(
            checker.keys.allow_author(placement, &stream.host, &run),
            "no key known for its origin made the seal",
        )?;
        // A trim may have overtaken the check, so the holes are read again before this is a fault.
        let erased_through = run.erased_through(entry.run.after.place);
        let hides_erased = |missing: &Missing| {
            missing.hides(&entry.run)
                || missing.missing_before(&entry.run).unwrap_or(0) >= erased_through
        };
        ensure(
            hides_erased(missing) || self.missing(stream).is_ok_and(|now| hides_erased(&now)),
            "records are erased that were not trimmed",
        )?;
        for (_, delta) in run.deltas().filter(|(_, delta)| !delta.records().is_erased()) {
            ensure(delta.check().is_ok(), "a delta's records are not what it says")?;
            so_far.deltas += 1;
            so_far.records += u64::from(delta.records().count());
        }
        Ok(())
    }

    /// Checks the whole history of `stream`, taking all the steps at once.
    pub fn verify_stream(
        &self,
        stream: &StreamRef,
        head: &StreamState,
        keys: &KnownKeys,
    ) -> Result<Verified> {
        let mut verified = Verified::default();
        while !verified.is_done {
            self.verify_some(stream, head, keys, &mut verified)?;
        }
        Ok(verified)
    }
}

/// The text of a fault that begins at the mark `reached`.
fn describe(stream: &StreamRef, reached: &Mark, what: &str) -> String {
    StoreError::damaged(format_args!(
        "the history of {stream} after version {} ({what})",
        reached.place.version
    ))
    .to_string()
}
