//! A run with its place in a stream, and the history hash that fixes it there.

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

/// What the host decided about a run when it took it in and applied it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub origin: ServerName,
    pub lane: LaneId,
    /// The host's clock on entry.
    pub time: Timestamp,
    /// The stamp of the run's first slot; each later slot's is one more.
    pub lamport: u64,
    /// The history that the run extends.
    pub before: Mark,
    /// Absent when the origin is the host.
    pub authorship: Option<Authorship>,
}

impl Placement {
    /// The Lamport stamp of the delta with this lane number.
    pub fn stamp(&self, run: &Run, number: u64) -> u64 {
        self.lamport + (number - run.first)
    }

    /// Moves `state` past one delta of `run`.
    pub fn advance(&self, state: &mut StreamState, run: &Run, number: u64, delta: &Delta) {
        state.advance(delta, self.chain(&state.mark.hash, run, number, delta));
    }

    /// The state after all of `run`, given the state before it.
    pub fn state_after(&self, mut state: StreamState, run: &Run) -> StreamState {
        run.deltas().for_each(|(number, delta)| self.advance(&mut state, run, number, delta));
        state
    }

    /// The history hash after all of `run`.
    pub fn hash_after(&self, run: &Run) -> Hash {
        run.deltas().fold(self.before.hash, |hash, (number, delta)| self.chain(&hash, run, number, delta))
    }

    /// Checks that the origin sealed `run` for `host`. The host's own runs carry no seal.
    pub fn verify_author(&self, origin_key: &PublicKey, host: &ServerName, run: &Run) -> Result<(), BadSignature> {
        match &self.authorship {
            _ if self.origin == *host => Ok(()),
            Some(authorship) => authorship.verify(origin_key, &self.origin, host, self.lane, run),
            None => Err(BadSignature),
        }
    }

    fn chain(&self, before: &Hash, run: &Run, number: u64, delta: &Delta) -> Hash {
        Fields::hashed_in(Domain::History)
            .hash(before)
            .hash(&delta.hash())
            .text(self.origin.as_str())
            .number(self.lane.0)
            .number(number)
            .number(self.time.0)
            .number(self.stamp(run, number))
            .finish()
    }
}

/// A run on its way from the host to a follower.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppliedRun {
    pub placement: Placement,
    pub start: Option<Start>,
    /// The bytes of a [`Run`].
    pub run: Bytes,
}

/// On a run whose sender will not send what came before it, so that a copy may go on from here.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// What the stream was before the run. The run's notice covers what follows from that.
    pub life: Option<Life>,
    /// The records through this version are gone, even those in the run itself.
    pub floor: u64,
    /// Whether the follower asked to go without them.
    pub is_chosen: bool,
}
