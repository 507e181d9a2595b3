//! Handing each effect whose writes have been synced to the part that waits for it.
//!
//! Effects are released in the order in which they were asked for. One that is for a connection or
//! a peer which has gone meanwhile is dropped.

use super::Core;
use super::connections::{exchange_on, peer_on};
use crate::api::{Event, Step};
use crate::server::core::base::{Milestone, Released};

impl Core {
    /// Carries out all effects whose writes are on disk, and tells whether there were any.
    pub(super) fn release_effects(&mut self) -> bool {
        let mut any = false;
        while let Some(released) = self.out.release(&self.store) {
            any = true;
            self.perform(released);
        }
        any
    }

    fn perform(&mut self, released: Released) {
        match released {
            Released::Done => {}
            Released::Frame(connection, frame) => {
                if peer_on(&mut self.peers, connection).is_some() {
                    self.out.send_synced(connection, frame);
                }
            }
            Released::Ack(connection, marks) => {
                if let Some(exchange) = exchange_on(&mut self.peers, connection) {
                    exchange.acknowledge(marks);
                }
            }
            Released::Committed(position, changed) => {
                assert!(*position.get() >= self.env.committed(), "the commit index on disk only grows");
                self.env.committed = position;
                self.mesh.changed(changed.get());
                self.out.wake_readers(changed);
            }
            Released::Reached(milestone) => self.reach(milestone),
        }
    }

    fn reach(&mut self, milestone: Milestone) {
        match milestone {
            Milestone::Opened(connection) => {
                if let Some(exchange) = exchange_on(&mut self.peers, connection) {
                    exchange.opened();
                }
            }
            Milestone::ItemsReady(connection, items) => {
                if let Some(exchange) = exchange_on(&mut self.peers, connection) {
                    exchange.carry(items);
                }
            }
            Milestone::Queued(host, marks) => {
                if let Some(host) = self.peers.get_mut(&host) {
                    host.queues.outbox.synced(marks);
                }
            }
            Milestone::Admitted { end } => {
                self.shared.fifo.synced(end);
                self.out.report(Event::Step(Step::Admitted));
            }
            Milestone::Received { host, end } => {
                if let Some(host) = self.peers.get_mut(&host) {
                    host.queues.inbound.synced(&self.store, &mut self.out, end);
                }
            }
            Milestone::Erased => self.forgetting.is_writing = false,
            Milestone::Recovered => {
                if self.store.recovering().is_none() {
                    self.store.recovery().resume_ordering();
                    self.out.report(Event::Recovering(None));
                }
            }
        }
    }
}
