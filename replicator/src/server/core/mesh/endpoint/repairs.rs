//! The repairs of damaged or broken streams from one endpoint: a peer that is reached through
//! relays or bundle files.
//!
//! Each [`Repair`] asks the endpoint for runs of its stream, as over a link. One question, which
//! travels in our signed status, asks for all the streams of one host, and its answer comes in a
//! signed envelope. A round trip may take days, so the repairs are stored with every step, in the
//! transaction that has the step's effects.
//!
//! The history here may change while a question is under way. What a repair has found of a fork
//! counts only while the stream is still broken and ends where it did, or the repair would cut off
//! the wrong records. A repair that has failed stays on record until its stream is repaired in
//! another way, since nobody may have been watching.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_queues::{MeshTables, Result, Store};
use tidepost_wire::{Answer, Mark, Question, Serial, ServerName, StreamRef, decode, encode};

use crate::api::{PendingRepair, RepairError};
use crate::server::core::base::{Effects, Env, PeerError};
use crate::server::core::recovery::Repair;

/// The most repairs from one endpoint that are under way, and the most failures that are kept.
const MAX_REPAIRS: usize = 256;

/// The repairs from one endpoint. The order of the fields is part of the disk format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Repairs {
    /// At most one for each stream.
    under_way: Vec<StoredRepair>,
    /// The streams whose repairs have failed, oldest first, each with the reason.
    failed: Vec<(StreamRef, String)>,
    /// The question that waits for its answer, with the serial that the answer must carry.
    question: Option<(Serial, Question)>,
}

#[derive(Serialize, Deserialize)]
struct StoredRepair {
    repair: Repair,
    /// Where the stream ended after the repair's last step, if it has taken one.
    head: Option<Mark>,
}

impl StoredRepair {
    /// Starts the search for the fork again if the stream has changed, and tells whether it has.
    fn restart_if_outdated(&mut self, store: &Store) -> Result<bool> {
        let stream = self.repair.stream();
        let is_outdated = self.repair.is_at_fork()
            && (!store.is_broken(stream)? || self.head != Some(store.stream_state(stream)?.mark));
        if is_outdated {
            self.repair.search_again();
        }
        Ok(is_outdated)
    }

    fn note_head(&mut self, store: &Store) -> Result<()> {
        self.head = Some(store.stream_state(self.repair.stream())?.mark);
        Ok(())
    }
}

impl Repairs {
    /// Reads the repairs from `peer`. A row that cannot be decoded counts as none.
    pub(super) fn load(store: &Store, peer: &ServerName) -> Result<Self> {
        Ok(store.mesh_repairs(peer)?.and_then(|row| decode(&row).ok()).unwrap_or_default())
    }

    fn save(&self, tables: &mut MeshTables, peer: &ServerName) {
        let is_empty = self.under_way.is_empty() && self.failed.is_empty();
        tables.set_mesh_repairs(peer, (!is_empty).then(|| encode(self)));
    }

    pub(super) fn question(&self) -> Option<&(Serial, Question)> {
        self.question.as_ref()
    }

    pub(crate) fn is_under_way(&self, stream: &StreamRef) -> bool {
        self.under_way.iter().any(|stored| stored.repair.stream() == stream)
    }

    pub(crate) fn statuses(&self) -> Vec<PendingRepair> {
        let under_way = self.under_way.iter().map(|stored| (stored.repair.stream(), None));
        let failed = self.failed.iter().map(|(stream, why)| (stream, Some(why.clone())));
        let status =
            |(stream, failure): (&StreamRef, _)| PendingRepair { stream: stream.clone(), failure };
        under_way.chain(failed).map(status).collect()
    }

    /// Adds a repair of a stream that has none. The open question is given up, so that the next one
    /// asks for this stream too.
    pub(super) fn begin(
        &mut self,
        tables: &mut MeshTables,
        peer: &ServerName,
        repair: Repair,
    ) -> Result<(), RepairError> {
        debug_assert!(!self.is_under_way(repair.stream()), "a stream has one repair at a time");
        if self.under_way.len() == MAX_REPAIRS {
            return Err(RepairError::Busy);
        }
        self.under_way.push(StoredRepair { repair, head: None });
        self.question = None;
        self.save(tables, peer);
        Ok(())
    }

    /// Drops the repair of `stream`, if there is one, and the question that asks for it.
    pub(super) fn cancel(
        &mut self,
        tables: &mut MeshTables,
        peer: &ServerName,
        stream: &StreamRef,
    ) {
        if self.is_under_way(stream) {
            self.under_way.retain(|stored| stored.repair.stream() != stream);
            self.question = None;
            self.save(tables, peer);
        }
        self.forget_failure(tables, peer, stream);
    }

    pub(super) fn forget_failure(
        &mut self,
        tables: &mut MeshTables,
        peer: &ServerName,
        stream: &StreamRef,
    ) {
        if self.failed.extract_if(.., |(failed, _)| failed == stream).count() > 0 {
            self.save(tables, peer);
        }
    }

    /// Gives up the open question, so that the next step looks at each repair again.
    pub(super) fn withdraw_question(&mut self) {
        self.question = None;
    }

    /// Does the work that needs no answer and asks the next question, unless one is open. Returns
    /// whether there is a new question.
    pub(super) fn step(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peer: &ServerName,
    ) -> Result<bool> {
        // A recovery may yet change any history here.
        if self.under_way.is_empty() || self.question.is_some() || !store.is_ordering() {
            return Ok(false);
        }
        let before = encode(self);
        let mut merged = None;
        for stored in &mut self.under_way {
            if store.is_forgetting(stored.repair.stream())? {
                continue;
            }
            stored.restart_if_outdated(store)?;
            let question = stored.repair.work(&mut store.recovery(), env, out)?;
            stored.note_head(store)?;
            match (&mut merged, question) {
                (None, question) => merged = question,
                (
                    Some(Question::Runs { host, after }),
                    Some(Question::Runs { host: of, after: more }),
                ) if *host == of => {
                    after.extend(more);
                }
                // The streams of the other host are asked for later.
                _ => {}
            }
        }
        self.remove_ended();
        self.question = merged.map(|question| (store.mesh().next_serial(env.now.wall), question));
        if encode(self) != before {
            self.save(&mut store.mesh(), peer);
            out.work_again();
        }
        Ok(self.question.is_some())
    }

    /// Takes the encoded answer to the open question. A stream that it has no room for is asked for
    /// again, and a repair whose runs do not verify fails.
    pub(super) fn take_answer(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peer: &ServerName,
        encoded: &Bytes,
    ) -> Result<()> {
        let Some((_, Question::Runs { host, after })) = self.question.take() else { return Ok(()) };
        let answers = match decode(encoded) {
            Ok(Answer::Runs(streams)) if !streams.is_empty() => {
                streams.into_iter().map(|runs| Ok(Answer::Runs(vec![runs]))).collect()
            }
            _ => vec![Err(PeerError::protocol("an answer is not for its question"))],
        };
        for ((name, _), answer) in after.iter().zip(answers) {
            let stream = name.at(&host);
            let mut all = self.under_way.iter_mut();
            let Some(stored) = all.find(|stored| *stored.repair.stream() == stream) else {
                continue;
            };
            if !store.is_ordering() || stored.restart_if_outdated(store)? {
                continue;
            }
            match answer
                .and_then(|answer| stored.repair.take(&mut store.recovery(), env, out, answer))
            {
                Ok(()) => stored.note_head(store)?,
                Err(PeerError::Store(error)) => return Err(error),
                Err(PeerError::Link { reason, detail }) => {
                    let why = format!("the answer of {peer} was refused: {detail}");
                    out.report_refusal(Some(peer), reason, detail);
                    stored.repair.end(store, out, Err(RepairError::Failed(why)));
                }
            }
        }
        self.remove_ended();
        self.save(&mut store.mesh(), peer);
        Ok(())
    }

    /// Removes the repairs that are over, and keeps why any of them failed.
    fn remove_ended(&mut self) {
        for StoredRepair { repair, .. } in self.under_way.extract_if(.., |it| it.repair.has_ended())
        {
            if let Some(error) = repair.error() {
                self.failed.push((repair.stream().clone(), error.to_string()));
            }
        }
        self.failed.drain(..self.failed.len().saturating_sub(MAX_REPAIRS));
    }
}
