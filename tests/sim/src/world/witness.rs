//! The simulated role log: the outside register with a conditional append, in which a cluster's
//! members record who holds the leader's lease. A real cluster keeps it at a witness server or in
//! etcd. Each append is a page that restates the whole record.
//!
//! An append succeeds only if it names the log's present tail, unless a test has planted a bug. A
//! call or its answer can be lost, and an append can get in long after its caller gave up. This
//! file changes only the role log, and schedules the members' answers and timeouts.

use std::time::Duration;

use tidepost_replicator::member::Input;
use tidepost_replicator::{LogTail, RoleLogError};
use tidepost_wire::{RolePage, ServerName};

use super::machine::MemberTask;
use super::{Task, World};
use crate::base::network::PathState;

/// The role log's name in the network, by which a test cuts or delays the path to it.
pub const WITNESS: &str = "witness";
/// How long a member waits for an answer.
const TIMEOUT: Duration = Duration::from_secs(2);

/// What a member asks of the role log.
pub(crate) enum LogCall {
    Read,
    /// Writes this page, if the log still ends at this tail.
    Append(LogTail, RolePage),
}

/// The state of the role log.
#[derive(Default)]
pub(crate) struct Witness {
    /// The newest page, which is all that a read returns.
    pub(crate) page: RolePage,
    /// A token that changes with every append.
    tail: LogTail,
    /// The number of appends so far, from which the tail is made.
    appends: u64,
    /// The chance that a call is delayed until its caller has given up, and also the chance that an
    /// answer is lost.
    pub(crate) fault_chance: f64,
    /// Whether that chance becomes 1 when the next page is sent.
    pub(crate) fails_from_next_page: bool,
    /// A planted bug: every append is taken, whatever tail it names.
    pub(crate) ignores_the_tail: bool,
}

impl Witness {
    /// Appends a page with no condition, and returns the new tail.
    pub(crate) fn put(&mut self, page: RolePage) -> LogTail {
        self.appends += 1;
        self.page = page;
        self.tail = LogTail(self.appends.to_string());
        self.tail.clone()
    }
}

impl LogCall {
    fn timed_out(&self) -> MemberTask {
        let error = RoleLogError("no answer".into());
        MemberTask::Input(if let Self::Read = self {
            Input::LogRead(Err(error))
        } else {
            Input::LogAppended(Err(error))
        })
    }
}

impl World {
    /// A random one-way delay between a member and the role log, or `None` if the path is cut.
    fn delay_to_log(&mut self, name: &ServerName) -> Option<Duration> {
        let path = *self.network.path(name, &WITNESS.parse().unwrap());
        if path.state != PathState::Open {
            return None;
        }
        Some(path.delay + path.jitter.mul_f64(self.rng.f64()))
    }

    /// Schedules a call's arrival at the role log, or its timeout, or both if it is to arrive late.
    pub(super) fn call_log(&mut self, name: &ServerName, call: LogCall) {
        let witness = &mut self.cluster.witness;
        if matches!(call, LogCall::Append(..)) && std::mem::take(&mut witness.fails_from_next_page)
        {
            witness.fault_chance = 1.0;
        }
        let delay = self.delay_to_log(name);
        let instance = self.machine(name).instances_ended;
        match delay {
            None => self.schedule_for_member(name, TIMEOUT, call.timed_out()),
            Some(_) if self.rng.f64() < self.cluster.witness.fault_chance => {
                self.schedule_for_member(name, TIMEOUT, call.timed_out());
                let at = self.now + TIMEOUT.mul_f64(3.0 * self.rng.f64());
                self.schedule(at, name, Task::AtWitness(None, call));
            }
            Some(delay) => {
                self.schedule(self.now + delay, name, Task::AtWitness(Some(instance), call))
            }
        }
    }

    /// Carries out a call that has arrived. `instance` numbers the life of the member that awaits
    /// the answer, and is `None` if the call has timed out.
    pub(crate) fn reach_witness(
        &mut self,
        name: &ServerName,
        instance: Option<u64>,
        call: LogCall,
    ) {
        let timed_out = call.timed_out();
        let witness = &mut self.cluster.witness;
        let answer = match call {
            LogCall::Read => Input::LogRead(Ok((witness.tail.clone(), witness.page.clone()))),
            LogCall::Append(tail, page) => {
                let is_taken = tail == witness.tail || witness.ignores_the_tail;
                let new_tail = if is_taken { Some(witness.put(page)) } else { None };
                Input::LogAppended(Ok(new_tail))
            }
        };
        self.check_in_sync_set();
        if instance == Some(self.machine(name).instances_ended) {
            match self
                .delay_to_log(name)
                .filter(|_| self.rng.f64() >= self.cluster.witness.fault_chance)
            {
                Some(delay) => self.schedule_for_member(name, delay, MemberTask::Input(answer)),
                None => self.schedule_for_member(name, TIMEOUT, timed_out),
            }
        }
    }
}
