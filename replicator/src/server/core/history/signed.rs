//! Checking a committed run that comes with its notice: from a relay, in a bundle, or in a peer's answer.

use bytes::Bytes;
use tidepost_queues::{Extent, HistoryEntry, Result, Rows, StoredRun};
use tidepost_wire::{
    AppliedRun, CommitProof, Life, Mark, NoticedRun, Placement, ProofVerifier, Run, Start, Statement, StreamRef,
    StreamState, limits,
};

use super::classify::{Arriving, Fit, Identity, classify};
use crate::server::core::base::{Env, PeerError, ensure};

/// A run that its host has signed for.
pub(crate) struct SignedRun {
    pub(crate) stream: StreamRef,
    pub(crate) placement: Placement,
    pub(crate) start: Option<Start>,
    pub(crate) bytes: Bytes,
    pub(crate) after: StreamState,
    pub(crate) run: Run,
    pub(crate) before: StreamState,
    pub(crate) notice: CommitProof,
}

/// Checks each, under any key that the host has had.
pub(crate) fn signed(env: &Env, stream: &StreamRef, runs: Vec<NoticedRun>) -> Result<Vec<SignedRun>, PeerError> {
    let mut host = env.keys.checker(&stream.host);
    runs.into_iter().map(|run| SignedRun::check(env, &mut host, stream, run)).collect()
}

impl SignedRun {
    pub(crate) fn check(
        env: &Env,
        host: &mut ProofVerifier,
        stream: &StreamRef,
        noticed: NoticedRun,
    ) -> Result<Self, PeerError> {
        let NoticedRun { applied: AppliedRun { placement, start, run: bytes }, life, notice } = noticed;
        let (run, place) = (Run::from_bytes(&bytes)?, placement.before.place);
        ensure(place.index.max(place.version).max(placement.lamport) < limits::LAMPORT, "a run's place is impossible")?;
        ensure(run.stream == stream.name && run.deltas().next().is_some(), "a run is not what was asked for")?;
        let before = StreamState { mark: placement.before, life };
        let after = placement.state_after(before.clone(), &run);
        host.check(Statement::notice(&placement, &run, &after), &notice)?;
        if !env.keys.allow_author(&placement, &stream.host, &run) {
            let detail =
                format!("no key known here for {} sealed its deltas in {stream}; check that key", placement.origin);
            return Err(PeerError::Link { reason: "bad_seal", detail });
        }
        Ok(Self { stream: stream.clone(), placement, start, bytes, after, run, before, notice })
    }

    pub(crate) fn life_before(&self) -> Option<Life> {
        self.before.life.clone()
    }

    /// Classifies the run against a history that ends at `head`. With `may_skip`, the stream may
    /// go on with it after a gap.
    pub(crate) fn classify(&self, rows: &Rows, head: &Mark, may_skip: bool) -> Result<Fit> {
        let identity = Identity::End(&self.after.mark);
        classify(rows, head, &Arriving { stream: &self.stream, placement: &self.placement, may_skip, identity })
    }

    /// Whether all that came before it was of an earlier incarnation, or held no record.
    pub(crate) fn lacks_nothing(&self) -> bool {
        let before = self.placement.before.place;
        before.since != self.after.mark.place.since || before.version == 0
    }

    pub(crate) fn entry(&self, env: &Env, payload: Extent) -> HistoryEntry {
        let (stream, placement, withheld) =
            (self.stream.clone(), self.placement.clone(), self.run.empty_slots().collect());
        let run = StoredRun { stream, placement, after: self.after.mark, payload, withheld, at_hand: None };
        HistoryEntry { run, notice: self.notice.clone(), time: env.steady() }
    }
}
