//! Builds small signed histories of one stream, and commits them to a test server's store, for the
//! unit tests of the code that receives history.
//!
//! Each run (a group of consecutive writes) holds one record. The same records always give the same
//! hashes, so two chains agree up to their first differing record and fork there.

use tidepost_queues::{HistoryEntry, PayloadOwner, StoredRun};
use tidepost_wire::{
    Change, CommitProof, ContentType, Delta, LaneId, Placement, Records, ResumePoint, Run, Slot,
    Statement, StreamRef, StreamState, Timestamp,
};

use super::commit::{Gap, Received, Source, commit_run, move_head};
use crate::server::core::base::testing::{Fixture, key_of};

/// One run of a history, as its host committed it.
pub(crate) struct TestRun {
    pub(crate) stream: StreamRef,
    pub(crate) placement: Placement,
    pub(crate) run: Run,
    pub(crate) after: StreamState,
    pub(crate) notice: CommitProof,
}

impl TestRun {
    /// Writes the run's payload at `server`.
    pub(crate) fn store(&self, server: &mut Fixture) -> StoredRun {
        StoredRun {
            stream: self.stream.clone(),
            placement: self.placement.clone(),
            after: self.after.mark,
            payload: server
                .store
                .history()
                .put_payload(PayloadOwner::History, &self.run.to_bytes())
                .unwrap(),
            withheld: Vec::new(),
            loaded_payload: None,
        }
    }
}

/// A history of `notes@north` with one run for each record.
pub(crate) fn chain(records: &[&'static str]) -> Vec<TestRun> {
    let stream: StreamRef = "notes@north".parse().unwrap();
    let mut state = StreamState::start(&stream);
    let mut runs = Vec::new();
    for (number, record) in (1..).zip(records) {
        let change =
            Change::Append { content_type: ContentType::binary(), create: true, close: false };
        let delta = Delta::new(change, Vec::new(), Records::whole((*record).into()).unwrap());
        let run = Run {
            stream: stream.name.clone(),
            first: number,
            slots: vec![Slot::Delta(delta.into())],
        };
        let placement = Placement {
            origin: stream.host.clone(),
            lane: LaneId(7),
            time: Timestamp(0),
            lamport: number,
            before: state.mark,
            authorship: None,
        };
        state = placement.state_after(state, &run);
        let statement = Statement::notice(&placement, &run, &state);
        let notice = CommitProof::seal(&stream.host, &key_of("north"), &[statement]).remove(0);
        runs.push(TestRun { stream: stream.clone(), placement, run, after: state.clone(), notice });
    }
    runs
}

/// Commits runs as received ones, with a gap before any that does not follow the head.
pub(crate) fn commit(server: &mut Fixture, runs: &[TestRun]) {
    for sample @ TestRun { stream, placement, run, after, notice } in runs {
        let stored = sample.store(server);
        let bytes = stored.payload.length();
        let mut tables = server.store.history();
        let head = tables.stream_state(stream).unwrap().mark;
        let start = ResumePoint { life: after.life.clone(), floor: 0, is_chosen: false };
        let gap = (head != placement.before).then_some(Gap { head: head.place, start });
        let received =
            Received { slots: run.first..=run.last(), records: 1, life: after.life.as_ref(), gap };
        commit_run(
            &mut tables,
            &server.env,
            &mut server.out,
            HistoryEntry { run: stored, notice: notice.clone(), time: server.env.steady() },
            Source::Received(received),
        )
        .unwrap();
        move_head(&mut tables, stream, after.clone(), bytes).unwrap();
    }
}
