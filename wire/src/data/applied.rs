//! A run of deltas after its host has applied it, and the hash chain over a stream's history.
//!
//! A run is consecutive deltas (writes) from one origin server for one stream. The stream's host,
//! the one server that orders it, applies the run: it accepts or rejects each delta and gives the
//! run a [`Placement`]. Unlike in Raft, that comes before the commit. A placement has the history
//! that the run extends, a time and Lamport stamps. Hosts, followers and checks of stored data all
//! compute the history hash from the run and its placement with the code here, so equal hashes mean
//! equal histories. What is hashed must never change.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::batch::Authorship;
use super::delta::Delta;
use super::run::Run;
use super::stream::{Life, Mark, StreamState};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::id::{LaneId, Timestamp};
use crate::base::key::{BadSignature, PublicKey};
use crate::base::name::ServerName;

/// Where a run came from, and where its host put it in the stream's history.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub origin: ServerName,
    /// The origin's sequence of deltas for this host, in which the run's deltas are numbered.
    pub lane: LaneId,
    /// The time on the host's wall clock when the run entered its inbound queue.
    pub time: Timestamp,
    /// The Lamport stamp of the run's first slot. Each later slot's stamp is one more.
    pub lamport: u64,
    /// The end of the history that the run extends.
    pub before: Mark,
    /// The proof that the origin signed the run. Absent when the origin is the host.
    pub authorship: Option<Authorship>,
}

impl Placement {
    /// The Lamport stamp of the delta with this lane number, which must lie in `run`.
    pub fn lamport_of(&self, run: &Run, number: u64) -> u64 {
        self.lamport + (number - run.first)
    }

    /// Moves `state` past one delta of `run`.
    pub fn advance(&self, state: &mut StreamState, run: &Run, number: u64, delta: &Delta) {
        state.advance(delta, self.chain(&state.mark.hash, run, number, delta));
    }

    /// The state after all of `run`, given the state before it.
    pub fn state_after(&self, mut state: StreamState, run: &Run) -> StreamState {
        for (number, delta) in run.deltas() {
            self.advance(&mut state, run, number, delta);
        }
        state
    }

    /// The history hash after all of `run`.
    pub fn hash_after(&self, run: &Run) -> Hash {
        run.deltas()
            .fold(self.before.hash, |hash, (number, delta)| self.chain(&hash, run, number, delta))
    }

    /// Takes the erased deltas off the front of a committed run, for a server that cannot decode
    /// them. They become withheld, and this placement then begins after them. `state` is the stream
    /// before the run, and is moved past them too.
    ///
    /// The history hash after the run and the origin's seal stay valid. The commit notice does not.
    pub fn pass_erased(&mut self, state: &mut StreamState, run: &mut Run) {
        let erased = run.deltas().filter(|(_, delta)| delta.records().is_erased());
        let Some((last, _)) = erased.last() else { return };
        let mut passed = Vec::new();
        for (number, delta) in run.deltas().take_while(|(number, _)| *number <= last) {
            self.advance(state, run, number, delta);
            passed.push(number);
        }
        run.withhold(&passed);
        self.before = state.mark;
    }

    /// Checks that the origin sealed (signed) `run` for `host`. The host's own runs carry no seal.
    pub fn verify_author(
        &self,
        origin_key: &PublicKey,
        host: &ServerName,
        run: &Run,
    ) -> Result<(), BadSignature> {
        if self.origin == *host {
            return Ok(());
        }
        let authorship = self.authorship.as_ref().ok_or(BadSignature)?;
        authorship.verify(origin_key, &self.origin, host, self.lane, run)
    }

    /// The history hash after one delta, given the hash `before` it.
    fn chain(&self, before: &Hash, run: &Run, number: u64, delta: &Delta) -> Hash {
        Fields::hashed_in(Domain::History)
            .hash(before)
            .hash(&delta.hash())
            .text(self.origin.as_str())
            .number(self.lane.0)
            .number(number)
            .number(self.time.0)
            .number(self.lamport_of(run, number))
            .finish()
    }
}

/// A run on its way from the host to a follower.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppliedRun {
    pub placement: Placement,
    /// Present if the sender will not send the history before this run.
    pub start: Option<ResumePoint>,
    /// An encoded [`Run`](crate::Run).
    pub run: Bytes,
}

/// What a follower needs to go on from a run without the history before it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResumePoint {
    /// What the stream was before the run. The run's commit notice covers the state that follows
    /// from this, so a false value is detected.
    pub life: Option<Life>,
    /// The records through this version are gone, even those in the run itself.
    pub floor: u64,
    /// Whether the follower asked to go without the earlier records.
    pub is_chosen: bool,
}
