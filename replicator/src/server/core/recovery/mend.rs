//! Replacing the damaged parts of a stream's history with sound runs from a peer.
//!
//! A run is consecutive deltas (writes) to the stream. A repair gives a [`Mender`] the damaged
//! ranges that a check has found, and then each of the peer's answers, whose signatures it has
//! verified. The mender rewrites only the stream's history, and only with runs that end at the same
//! place and hash as those that they replace, so mending never changes what the history says.

use std::collections::VecDeque;
use std::mem;

use serde::{Deserialize, Serialize};
use tidepost_queues::{Fault, HistoryTables, PayloadOwner, Result, Section, StoreError};
use tidepost_wire::{Place, StreamRef};

use crate::server::core::base::Env;
use crate::server::core::history::SignedRun;

/// The mending of one stream.
#[derive(Serialize, Deserialize)]
pub(super) struct Mender {
    /// The damaged ranges that are left. The first one's start moves on as its runs come.
    faults: VecDeque<Fault>,
    /// The consecutive runs that have come so far for an unreadable section of the archive. A
    /// section can be rebuilt only from all of its runs, so a restart meanwhile leaves it damaged.
    #[serde(skip)]
    section_runs: Vec<SignedRun>,
}

impl Mender {
    pub(super) fn new(faults: Vec<Fault>) -> Self {
        Self { faults: faults.into(), section_runs: Vec::new() }
    }

    /// The place after which runs are needed next, or `None` once every range has been tried.
    pub(super) fn wanted_after(&self) -> Option<Place> {
        self.faults.front().map(|fault| fault.from)
    }

    /// Takes the runs that were asked for after [`Self::wanted_after`]. `more` says that the peer
    /// has further runs. A range for which the peer brings nothing is left damaged.
    pub(super) fn take(
        &mut self,
        tables: &mut HistoryTables,
        env: &Env,
        runs: Vec<SignedRun>,
        more: bool,
    ) -> Result<()> {
        let mut fault =
            self.faults.pop_front().expect("runs are asked for only while a range is left");
        let asked_after = fault.from;
        for run in runs {
            let end = run.after.mark.place;
            if asked_after < end && end <= fault.to {
                fault.from = end;
                self.mend(tables, env, run)?;
            }
        }
        if more && asked_after < fault.from && fault.from < fault.to {
            self.faults.push_front(fault);
        } else {
            self.section_runs.clear();
        }
        Ok(())
    }

    /// Stores `run` in place of the one here, if that is the same run or its section is unreadable.
    fn mend(&mut self, tables: &mut HistoryTables, env: &Env, run: SignedRun) -> Result<()> {
        let stream = run.stream.clone();
        let before = run.placement.before;
        // The peer may have trimmed more than this server has.
        let hidden_through = tables.missing(&stream)?.skip(before.place);
        let erased_through = Place { index: 0, ..run.records_from() };
        if run.erased_through() > 0 && hidden_through < erased_through {
            return Ok(());
        }
        let Some(position) = tables.history_after(&stream, before.place, 1)?.pop() else {
            return Ok(());
        };
        match tables.history_entry(position) {
            Ok(Some(ours)) if ours.run.after == run.after.mark => {
                let payload = tables.put_payload(PayloadOwner::History, &run.bytes)?;
                tables.mend_run(position, run.entry(env, payload).run)
            }
            Ok(_) => Ok(()),
            Err(StoreError::Damaged(_)) => {
                let Some(section) = tables.sections_after(&stream, before.place, 1)?.pop() else {
                    return Ok(());
                };
                if self.section_runs.last().is_none_or(|last| last.after.mark != before) {
                    self.section_runs.clear();
                }
                self.section_runs.push(run);
                self.rebuild_if_complete(tables, env, &stream, &section)
            }
            Err(error) => Err(error),
        }
    }

    /// Writes `section` anew, once as many runs have come as it had, and they end where it ended.
    fn rebuild_if_complete(
        &mut self,
        tables: &mut HistoryTables,
        env: &Env,
        stream: &StreamRef,
        section: &Section,
    ) -> Result<()> {
        if (self.section_runs.len() as u64) < section.runs {
            return Ok(());
        }
        let runs = mem::take(&mut self.section_runs);
        if runs.last().is_none_or(|last| last.after.mark != section.after) {
            return Ok(());
        }
        let mut entries = Vec::new();
        for run in &runs {
            let payload = tables.put_payload(PayloadOwner::History, &run.bytes)?;
            entries.push(run.entry(env, payload));
        }
        tables.mend_section(stream, section, entries)
    }
}
