//! What an operator does to a server's stored history: retire it (move old history out of the
//! database), trim it (remove old records), verify it and repair it. A `begin_` method only asks,
//! so that a test can crash the server before the answer. The others run until the server has
//! answered. The simulator's checker is told of a trim or a repair first, because it would
//! otherwise take the missing records for a loss.

use tidepost_replicator::protocol::{Input, Reply, Ticket};
use tidepost_replicator::{Fault, Head, LinkState, RepairError, Retired, Trimmed};

use super::Sim;
use crate::base::submissions::name;

impl Sim {
    /// Asks the server to move its old history into the archive, and does not wait for it.
    pub fn begin_retiring(&mut self, server: &str) -> Ticket {
        let ticket = self.ticket();
        self.input(server, Input::Retire(ticket));
        ticket
    }

    pub fn retire(&mut self, server: &str) -> Retired {
        let ticket = self.begin_retiring(server);
        let Reply::Retired(retired) = self.answer(ticket) else {
            panic!("that is no answer to a retirement")
        };
        retired
    }

    /// Asks the server to remove the records through a version (a record's number in its stream),
    /// and does not wait for it. With `force` it removes even those that a follower has yet to
    /// copy.
    pub fn begin_trimming(
        &mut self,
        server: &str,
        stream: &str,
        through: u64,
        force: bool,
    ) -> Ticket {
        let ticket = self.ticket();
        let stream = stream.parse().unwrap();
        self.world.checker.trimming(&name(server), &stream, through);
        self.input(server, Input::Trim { ticket, stream, through, force, dry_run: false });
        ticket
    }

    pub fn trim(&mut self, server: &str, stream: &str, through: u64, force: bool) -> Trimmed {
        let ticket = self.begin_trimming(server, stream, through, force);
        let Reply::Trimmed(trimmed) = self.answer(ticket) else {
            panic!("that is no answer to a trim")
        };
        trimmed
    }

    /// The end of a stream's committed history at a running server.
    pub fn head(&self, server: &str, stream: &str) -> Head {
        let tentative = false;
        self.core(server).head(&stream.parse().unwrap(), tentative).unwrap()
    }

    /// Verifies a stream, and returns what is wrong with it.
    pub fn faults(&self, server: &str, stream: &str) -> Vec<Fault> {
        let core = self.core(server);
        let head = self.head(server, stream);
        core.rows().view().verify_stream(&head.stream, &head.committed, core.keys()).unwrap().faults
    }

    /// Makes one request of a repair from a peer, once there is a link. Returns `None` if the
    /// server ends before it answers.
    pub fn repair_step(&mut self, server: &str, stream: &str, from: &str) -> Option<Reply> {
        self.run_until("a link", |sim| {
            !sim.is_running(server) || sim.peer_status(server, from).link == LinkState::Up
        });
        let ticket = self.ticket();
        let stream = stream.parse().unwrap();
        self.world.checker.rewinding(&name(server), &stream);
        self.ask(
            server,
            ticket,
            Input::Repair { ticket, stream, from: Some(name(from)), faults: Vec::new() },
        )
    }

    /// Verifies a stream, and asks for its repair from a peer that has no link. Returns `None` if
    /// the server ends before it answers.
    pub fn begin_repair(&mut self, server: &str, stream: &str, from: &str) -> Option<Reply> {
        let faults = self.faults(server, stream);
        let stream = stream.parse().unwrap();
        self.world.checker.rewinding(&name(server), &stream);
        let ticket = self.ticket();
        self.ask(server, ticket, Input::Repair { ticket, stream, from: Some(name(from)), faults })
    }

    /// Verifies and repairs a stream, as the real runtime does. With no peer it accepts the loss of
    /// what is damaged.
    pub fn repair(
        &mut self,
        server: &str,
        stream: &str,
        from: Option<&str>,
    ) -> Result<(), RepairError> {
        let mut faults = self.faults(server, stream);
        let stream = stream.parse().unwrap();
        self.world.checker.rewinding(&name(server), &stream);
        loop {
            if let Some(peer) = from {
                self.run_until("a link", |sim| sim.peer_status(server, peer).link == LinkState::Up);
            }
            let ticket = self.ticket();
            let stream = stream.clone();
            let from = from.map(name);
            self.input(server, Input::Repair { ticket, stream, from, faults: faults.clone() });
            match self.answer(ticket) {
                Reply::Repaired(Err(RepairError::NoLink(_))) => {}
                Reply::Repaired(result) => return result.map(|_| ()),
                // The server has discarded its side of a fork, and must be asked again.
                Reply::Cut(_) => faults.clear(),
                reply => panic!("{reply:?} is no answer to a repair"),
            }
        }
    }
}
