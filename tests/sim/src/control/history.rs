//! What an operator does to the history of a simulation's servers.

use tidepost_replicator::protocol::{Input, Reply, Ticket};
use tidepost_replicator::{Fault, Head, LinkState, RepairError, Retired, Trimmed};

use super::Sim;
use crate::base::submissions::name;

impl Sim {
    pub fn begin_retiring(&mut self, server: &str) -> Ticket {
        let ticket = self.ticket();
        self.input(server, Input::Retire(ticket));
        ticket
    }

    pub fn retire(&mut self, server: &str) -> Retired {
        let ticket = self.begin_retiring(server);
        let Reply::Retired(retired) = self.answer(ticket) else { panic!("that is no answer to a retirement") };
        retired
    }

    /// Asks the server to remove the records through a version, and does not wait for it.
    pub fn begin_trimming(&mut self, server: &str, stream: &str, through: u64, force: bool) -> Ticket {
        let (ticket, stream) = (self.ticket(), stream.parse().unwrap());
        self.world.checker.trimming(&name(server), &stream, through);
        self.input(server, Input::Trim { ticket, stream, through, force, dry_run: false });
        ticket
    }

    pub fn trim(&mut self, server: &str, stream: &str, through: u64, force: bool) -> Trimmed {
        let ticket = self.begin_trimming(server, stream, through, force);
        let Reply::Trimmed(trimmed) = self.answer(ticket) else { panic!("that is no answer to a trim") };
        trimmed
    }

    pub fn head(&self, server: &str, stream: &str) -> Head {
        self.core(server).head(&stream.parse().unwrap(), false).unwrap()
    }

    /// What verifying a stream finds.
    pub fn faults(&self, server: &str, stream: &str) -> Vec<Fault> {
        let (core, head) = (self.core(server), self.head(server, stream));
        core.rows().view().verify_stream(&head.stream, &head.committed, core.keys()).unwrap().faults
    }

    /// One request of the repair of a fork, once there is a link. `None` if the server's run ends before it answers.
    pub fn repair_step(&mut self, server: &str, stream: &str, from: &str) -> Option<Reply> {
        self.run_until("a link", |sim| !sim.is_running(server) || sim.peer_status(server, from).link == LinkState::Up);
        let (ticket, stream) = (self.ticket(), stream.parse().unwrap());
        self.world.checker.rewinding(&name(server), &stream);
        self.ask(server, ticket, Input::Repair { ticket, stream, from: Some(name(from)), faults: Vec::new() })
    }

    /// Verifies and repairs a stream, as the node does it. With no peer it accepts the loss.
    pub fn repair(&mut self, server: &str, stream: &str, from: Option<&str>) -> Result<(), RepairError> {
        let (mut faults, stream) = (self.faults(server, stream), stream.parse().unwrap());
        self.world.checker.rewinding(&name(server), &stream);
        loop {
            if let Some(peer) = from {
                self.run_until("a link", |sim| sim.peer_status(server, peer).link == LinkState::Up);
            }
            let (ticket, stream, from) = (self.ticket(), stream.clone(), from.map(name));
            self.input(server, Input::Repair { ticket, stream, from, faults: faults.clone() });
            match self.answer(ticket) {
                Reply::Repaired(Err(RepairError::NoLink(_))) => {}
                Reply::Repaired(result) => return result.map(drop),
                Reply::Cut(_) => faults.clear(),
                reply => panic!("{reply:?} is no answer to a repair"),
            }
        }
    }
}
