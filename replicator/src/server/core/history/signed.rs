//! Checking a committed run, which is consecutive deltas (writes) to one stream, that comes
//! together with its commit notice.
//!
//! The notice is the signature by which the stream's host, the server that orders it, says that the
//! run has committed at its place. Runs come that way from relays, in bundle files, and in a peer's
//! answer during a recovery or repair. Whoever passed the run on is not trusted. A [`SignedRun`] is
//! made only if the notice is valid and the run's origin, the server that submitted the deltas, has
//! signed them too. The notice alone is enough if the origin is the host, or if no key of the
//! origin is known here. Nothing is written here.

use bytes::Bytes;
use tidepost_queues::{Extent, HistoryEntry, Result, Rows, StoredRun};
use tidepost_wire::{
    AppliedRun, CommitProof, CommittedRun, Life, Mark, Place, Placement, ProofVerifier,
    ResumePoint, Run, Statement, StreamRef, StreamState, limits,
};

use super::classify::{Arriving, Fit, Identity, classify};
use crate::server::core::base::{Env, PeerError, ensure};

/// A run whose commit notice has been verified, and also its origin's signature if a key for that
/// is known here.
pub(crate) struct SignedRun {
    pub(crate) stream: StreamRef,
    pub(crate) placement: Placement,
    /// Present if the sender says that it lacks what came before. No signature covers this.
    pub(crate) start: Option<ResumePoint>,
    /// `run`, encoded as it arrived.
    pub(crate) bytes: Bytes,
    pub(crate) run: Run,
    /// The stream before the run.
    pub(crate) before: StreamState,
    /// The stream after the run. The notice covers this.
    pub(crate) after: StreamState,
    pub(crate) notice: CommitProof,
}

/// Verifies runs of `stream`, each under any key that the stream's host has had.
pub(crate) fn verify_runs(
    env: &Env,
    stream: &StreamRef,
    runs: Vec<CommittedRun>,
) -> Result<Vec<SignedRun>, PeerError> {
    let mut host = env.keys.verifier(&stream.host);
    runs.into_iter().map(|run| SignedRun::check(env, &mut host, stream, run)).collect()
}

impl SignedRun {
    /// Verifies one run of `stream`. `host` has the keys under which its notice is accepted.
    pub(crate) fn check(
        env: &Env,
        host: &mut ProofVerifier,
        stream: &StreamRef,
        noticed: CommittedRun,
    ) -> Result<Self, PeerError> {
        let CommittedRun { applied, life, notice } = noticed;
        let AppliedRun { placement, start, run: bytes } = applied;
        let run = Run::from_bytes(&bytes)?;
        let place = placement.before.place;
        // Counting on from these numbers must not overflow.
        ensure(
            place.index.max(place.version).max(placement.lamport) < limits::LAMPORT,
            "a run's place is impossible",
        )?;
        ensure(
            run.stream == stream.name && run.deltas().next().is_some(),
            "a run is not what was asked for",
        )?;
        let before = StreamState { mark: placement.before, life };
        let after = placement.state_after(before.clone(), &run);
        host.check(Statement::notice(&placement, &run, &after), &notice)?;
        if !env.keys.allow_author(&placement, &stream.host, &run) {
            let detail = format!(
                "no key known here for {} sealed its deltas in {stream}; check that key",
                placement.origin
            );
            return Err(PeerError::Link { reason: "bad_seal", detail });
        }
        Ok(Self { stream: stream.clone(), placement, start, bytes, run, before, after, notice })
    }

    /// Whether the run's commit notice is under one of the keys of `host`.
    pub(crate) fn is_noticed_by(&self, host: &mut ProofVerifier) -> bool {
        host.check(Statement::notice(&self.placement, &self.run, &self.after), &self.notice).is_ok()
    }

    /// What the stream was before the run, or `None` if it did not exist.
    pub(crate) fn life_before(&self) -> Option<Life> {
        self.before.life.clone()
    }

    /// Classifies the run against a history that ends at `head`. With `may_skip`, the stream may
    /// go on with the run after a gap.
    pub(crate) fn classify(&self, rows: &Rows, head: &Mark, may_skip: bool) -> Result<Fit> {
        let identity = Identity::End(&self.after.mark);
        classify(
            rows,
            head,
            &Arriving { stream: &self.stream, placement: &self.placement, may_skip, identity },
        )
    }

    /// Whether a stream that skips to this run loses no record before it. That is so if all before
    /// the run was of an earlier incarnation, or held no record.
    pub(crate) fn lacks_nothing(&self) -> bool {
        let before = self.placement.before.place;
        before.since != self.after.mark.place.since || before.version == 0
    }

    /// The version of the run's last erased record, or 0 if the stream needs none of those. No
    /// signature shows who erased them.
    pub(crate) fn erased_through(&self) -> u64 {
        self.run.erased_through(self.after.mark.place)
    }

    /// The place after which the run has its records: its start, or the end of its erased deltas.
    pub(crate) fn records_from(&self) -> Place {
        let before = self.placement.before.place;
        match self.erased_through() {
            0 => before,
            version => Place { since: self.after.mark.place.since, version, index: before.index },
        }
    }

    /// The run as an entry of the history, once its bytes have been stored at `payload`.
    pub(crate) fn entry(&self, env: &Env, payload: Extent) -> HistoryEntry {
        let run = StoredRun {
            stream: self.stream.clone(),
            placement: self.placement.clone(),
            after: self.after.mark,
            payload,
            withheld: self.run.empty_slots().collect(),
            loaded_payload: None,
        };
        HistoryEntry { run, notice: self.notice.clone(), time: env.steady() }
    }
}
