//! Handing each effect whose writes have been synced to the part that waits for it.
//!
//! A part of the protocol that must not act before its writes are on disk leaves an *effect* with
//! `base::effects`: a description of what to do then, such as sending an ack. After the sync the
//! effect comes out here, and the core routes it, because the part's peer or connection may have
//! gone meanwhile. An effect for one that has gone is dropped. Effects are released in the order in
//! which they were asked for. Nothing here waits or does I/O.

use super::Core;
use crate::api::{Event, Step};
use crate::server::core::admin::resume_after_recovery;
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
                if self.peers.on_connection(connection).is_some() {
                    self.out.send_synced(connection, frame);
                }
            }
            Released::Ack(connection, marks) => {
                if let Some(exchange) = self.peers.exchange_on(connection) {
                    exchange.acknowledge(marks);
                }
            }
            Released::Committed(position, changed) => {
                assert!(
                    *position.get() >= self.env.committed(),
                    "the commit index on disk only grows"
                );
                self.env.committed = position;
                // A trim or a delete may have made room in a stream that was full.
                let full_streams = &self.env.full_streams;
                if changed.get().iter().any(|it| full_streams.group_of(&it.stream.name).is_some()) {
                    self.retention.hurry();
                }
                self.mesh.changed(changed.get());
                self.out.wake_readers(changed);
            }
            Released::Reached(milestone) => self.reach(milestone),
        }
    }

    /// Tells one of this server's own parts that its writes are on disk.
    fn reach(&mut self, milestone: Milestone) {
        match milestone {
            Milestone::Opened(connection) => {
                if let Some(exchange) = self.peers.exchange_on(connection) {
                    exchange.opened();
                }
            }
            Milestone::ItemsReady(connection, items) => {
                if let Some(exchange) = self.peers.exchange_on(connection) {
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
            Milestone::Erased => self.forgetting.step_synced(),
            Milestone::Recovered => {
                resume_after_recovery(&mut self.store.recovery(), &mut self.out)
            }
        }
    }
}
