//! Promise 1: what vouches for the disk is an [`Effect`], and is performed only as a [`Durable`] one.

use tidepost_queues::Durable;
use tidepost_wire::{Frame, Position, ServerName};

use super::io::{Action, Changed, ConnectionId, Reply, Ticket};
use crate::api::{Event, Step};
use crate::server::core::link::Vouched;
use crate::server::core::origin::Synced;
use crate::server::core::{Core, exchange_on, peer_on};

/// Something that may be done only after a sync.
#[derive(Debug)]
pub(crate) enum Effect {
    Say(ConnectionId, Frame),
    /// The last frame to a stranger.
    Part(ConnectionId, Frame),
    /// A message of these items may be sent.
    Carry(ConnectionId, Vec<bytes::Bytes>),
    Reply(Ticket, Reply),
    Report(Event),
    /// Our hello and welcome have left, so other frames may follow.
    Open(ConnectionId),
    Ack(ConnectionId, Vouched),
    /// The sent log for this host is on disk so far.
    Queued(ServerName, Synced),
    /// The host's FIFO may be applied up to this entry.
    Admitted {
        end: u64,
    },
    /// The FIFO from `host` is tentative up to this entry.
    Held {
        host: ServerName,
        end: u64,
    },
    /// Notices may be sent for the commit index through here, and these streams have changed.
    Committed(Position, Vec<Changed>),
    /// The next step of forgetting a stream may be taken.
    Erased,
    /// A recovery has ended, unless another has begun.
    Recovered,
}

impl Core {
    /// Performs those whose writes are on disk, and tells whether there were any.
    pub(crate) fn release_effects(&mut self) -> bool {
        let mut any = false;
        while let Some(effect) = self.cx.next_effect() {
            any = true;
            self.perform(effect);
        }
        any
    }

    /// The only road to an ack, a notice or a receipt.
    fn perform(&mut self, effect: Durable<Effect>) {
        let cx = &mut self.cx;
        match effect.into_inner() {
            Effect::Say(connection, frame) => {
                if peer_on(&mut self.peers, connection).is_some() {
                    cx.send(connection, frame);
                }
            }
            Effect::Part(connection, frame) => cx.part(connection, frame),
            Effect::Carry(connection, items) => {
                if let Some(exchange) = exchange_on(&mut self.peers, connection) {
                    exchange.carry(items);
                }
            }
            Effect::Reply(ticket, reply) => cx.act(Action::Reply(ticket, reply)),
            Effect::Report(event) => cx.report(event),
            Effect::Open(connection) => {
                if let Some(exchange) = exchange_on(&mut self.peers, connection) {
                    exchange.opened();
                }
            }
            Effect::Ack(connection, vouched) => {
                if let Some(exchange) = exchange_on(&mut self.peers, connection) {
                    exchange.acknowledge(vouched);
                }
            }
            Effect::Queued(host, synced) => {
                if let Some(host) = self.peers.get_mut(&host) {
                    host.queues.outbox.synced(synced);
                }
            }
            Effect::Admitted { end } => {
                self.shared.fifo.synced(end);
                cx.report(Event::Step(Step::Admitted));
            }
            Effect::Held { host, end } => {
                if let Some(host) = self.peers.get_mut(&host) {
                    host.queues.inbound.synced(cx, end);
                }
            }
            Effect::Committed(position, changed) => {
                cx.committed = position;
                self.mesh.changed(&changed);
                cx.act(Action::Changed(changed));
            }
            Effect::Erased => self.forgetting.is_writing = false,
            Effect::Recovered if cx.store.recovering().is_none() => {
                cx.is_ordering = true;
                cx.report(Event::Recovering(None));
            }
            Effect::Recovered => {}
        }
    }
}
