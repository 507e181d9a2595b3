//! What an operator does to a simulated server's queues: drop or requeue deltas (writes), hold a
//! link closed, forget (delete) a copy of a stream, and give up on a former peer. A drop or a
//! requeue is called an amendment.
//!
//! The simulator's checker must be told of drops, requeues and forgotten copies first, since they
//! excuse what would otherwise be a loss. A `begin_` method only asks, so that a test can crash the
//! server before the answer. This file also has the helpers that pair a request with its reply.

use tidepost_replicator::protocol::{Input, Reply, Ticket};
use tidepost_replicator::{Amended, Amendment, Queue};
use tidepost_wire::DeltaId;

use super::Sim;
use crate::base::submissions::name;
use crate::checker::promise;

impl Sim {
    /// A new ticket, by which a reply is paired with its request.
    pub(super) fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Runs until the ticket has a reply.
    pub(super) fn answer(&mut self, ticket: Ticket) -> Reply {
        self.run_until("a reply", |sim| sim.reply(ticket).is_some());
        self.world.replies[&ticket].clone()
    }

    /// Gives a server a request, and runs until it answers. Returns `None` if the server ends
    /// first.
    pub(super) fn ask(&mut self, server: &str, ticket: Ticket, input: Input) -> Option<Reply> {
        let instance = self.world.servers[&name(server)].instance;
        self.input(server, input);
        let has_ended = |sim: &Self| {
            !sim.is_running(server) || sim.world.servers[&name(server)].instance != instance
        };
        self.run_until("a reply", |sim| sim.reply(ticket).is_some() || has_ended(sim));
        self.world.replies.remove(&ticket)
    }

    /// The ids in one of the server's queues, in its order.
    pub fn ids_in(&self, server: &str, queue: Queue) -> Vec<DeltaId> {
        self.queued(server)
            .iter()
            .filter(|delta| delta.queue == queue)
            .map(|delta| delta.id)
            .collect()
    }

    /// Asks for one step of dropping or requeueing, and does not wait for it.
    pub fn begin_amending(
        &mut self,
        server: &str,
        amendment: Amendment,
        ids: &[DeltaId],
    ) -> Ticket {
        let ticket = self.ticket();
        for id in ids {
            // A delta that the server must refuse to drop is not excused, so its loss is caught.
            if let Some(opened) =
                self.core(server).open_queued(*id).unwrap().filter(|opened| opened.may_drop)
            {
                self.world.checker.amending(amendment, *id, opened.delta.ok().as_ref());
            }
        }
        self.input(server, Input::Amend { ticket, amendment, ids: ids.to_vec(), dry_run: false });
        ticket
    }

    /// Drops or requeues, and runs until that is done.
    pub fn amend(&mut self, server: &str, amendment: Amendment, ids: &[DeltaId]) -> Vec<Amended> {
        let mut results = Vec::new();
        while results.len() < ids.len() && !results.last().is_some_and(Amended::stops_the_rest) {
            let ticket = self.begin_amending(server, amendment, &ids[results.len()..]);
            let Reply::Amended(more) = self.answer(ticket) else {
                panic!("that is no answer to an amendment")
            };
            results.extend(more);
        }
        results
    }

    /// Asks the server to delete its copy, and does not wait for it.
    pub fn begin_forgetting(&mut self, server: &str, stream: &str) -> Ticket {
        let ticket = self.ticket();
        let stream = stream.parse().unwrap();
        self.world.checker.rewinding(&name(server), &stream);
        self.input(server, Input::Forget(ticket, stream));
        ticket
    }

    /// Deletes the server's copy of a stream, and runs until that is synced.
    pub fn forget(&mut self, server: &str, stream: &str) {
        let ticket = self.begin_forgetting(server, stream);
        assert_eq!(self.answer(ticket), Reply::Synced);
    }

    /// Closes the link to a peer and keeps it closed, or lets it open again.
    pub fn hold(&mut self, server: &str, peer: &str, held: bool) {
        self.input(server, Input::Hold(name(peer), held));
    }

    /// Gives up what the server has queued for a former peer.
    pub fn abandon(&mut self, server: &str, former: &str) {
        loop {
            let ticket = self.ticket();
            self.input(server, Input::Abandon(ticket, name(former)));
            if self.answer(ticket) != Reply::Again {
                return;
            }
        }
    }

    /// Requires that the depths in the status, which are counters, agree with a listing of every
    /// queued delta.
    pub fn check_depths(&self, server: &str) {
        let status = self.status(server);
        let queued = self.queued(server);
        let sent = status.peers.iter().map(|peer| (peer.outbound, peer.unsettled));
        let sent =
            sent.chain(status.former_peers.iter().map(|peer| (peer.outbound, peer.unsettled)));
        let (outbound, unsettled) = sent.fold((0, 0), |(a, b), (outbound, unsettled)| {
            (a + outbound.deltas, b + unsettled.deltas)
        });
        let counted = [
            outbound,
            unsettled,
            status.inbound.deltas,
            status.dead.iter().map(|dead| dead.depth.deltas).sum(),
        ];
        let listed = [Queue::Outbound, Queue::Unsettled, Queue::Inbound, Queue::Dead]
            .map(|queue| queued.iter().filter(|delta| delta.queue == queue).count() as u64);
        promise!(7, counted == listed, "{server} counts {counted:?} and lists {listed:?}");
    }
}
