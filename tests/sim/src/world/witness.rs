//! The role log. A call or its answer can be lost, and an append can get in long after its caller gave up.

use std::time::Duration;

use tidepost_replicator::member::Input;
use tidepost_replicator::{LogTail, RoleLogError};
use tidepost_wire::{RolePage, ServerName};

use super::machine::Errand;
use super::{Happening, World};
use crate::base::network::PathState;

/// The end of every path to the role log.
pub const WITNESS: &str = "witness";
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) enum LogCall {
    Read,
    Append(LogTail, RolePage),
}

#[derive(Default)]
pub(crate) struct Witness {
    pub(crate) page: RolePage,
    tail: LogTail,
    appends: u64,
    /// The chance that a call is held up until its caller has given up, and that its answer is lost.
    pub(crate) mishaps: f64,
    /// A bug, for the checker to find.
    pub(crate) ignores_the_tail: bool,
}

impl Witness {
    pub(crate) fn put(&mut self, page: RolePage) -> LogTail {
        self.appends += 1;
        (self.page, self.tail) = (page, LogTail(self.appends.to_string()));
        self.tail.clone()
    }
}

impl LogCall {
    fn timed_out(&self) -> Errand {
        let error = RoleLogError("no answer".into());
        Errand::Tell(if let Self::Read = self { Input::LogRead(Err(error)) } else { Input::LogAppended(Err(error)) })
    }
}

impl World {
    /// The time that the way to the log takes, unless it is cut.
    fn way_to_log(&mut self, name: &ServerName) -> Option<Duration> {
        let path = *self.network.path(name, &WITNESS.parse().unwrap());
        (path.state == PathState::Open).then(|| path.delay + path.jitter.mul_f64(self.rng.f64()))
    }

    pub(super) fn call_log(&mut self, name: &ServerName, call: LogCall) {
        let (way, life) = (self.way_to_log(name), self.machine(name).lives);
        match way {
            None => self.errand(name, PATIENCE, call.timed_out()),
            Some(_) if self.rng.f64() < self.cluster.witness.mishaps => {
                self.errand(name, PATIENCE, call.timed_out());
                let at = self.now + PATIENCE.mul_f64(3.0 * self.rng.f64());
                self.schedule(at, name, Happening::AtWitness(None, call));
            }
            Some(way) => self.schedule(self.now + way, name, Happening::AtWitness(Some(life), call)),
        }
    }

    /// `life` is that of the caller, unless it has been told that no answer came.
    pub(crate) fn reach_witness(&mut self, name: &ServerName, life: Option<u64>, call: LogCall) {
        let (timed_out, witness) = (call.timed_out(), &mut self.cluster.witness);
        let answer = match call {
            LogCall::Read => Input::LogRead(Ok((witness.tail.clone(), witness.page.clone()))),
            LogCall::Append(tail, page) => {
                Input::LogAppended(Ok((tail == witness.tail || witness.ignores_the_tail).then(|| witness.put(page))))
            }
        };
        self.check_in_sync_set();
        if life == Some(self.machine(name).lives) {
            match self.way_to_log(name).filter(|_| self.rng.f64() >= self.cluster.witness.mishaps) {
                Some(way) => self.errand(name, way, Errand::Tell(answer)),
                None => self.errand(name, PATIENCE, timed_out),
            }
        }
    }
}
