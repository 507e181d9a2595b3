//! Erasing kept deltas (writes) between this server and an endpoint, a peer that is reached through
//! relays or bundle files.
//!
//! As a host, this server announces which of the endpoint's deltas it has trimmed or deleted. As an
//! origin, it erases what the endpoint has announced, and announces the same list as done. The work
//! is that of a link, with announcements in place of frames, and is left to the link while there is
//! one.

use std::mem;
use std::time::Duration;

use tidepost_queues::{Result, Store};
use tidepost_wire::{AnnouncementBody, Erasure, ServerName};

use crate::server::core::base::{Effects, Env};
use crate::server::core::host::ErasureSender;
use crate::server::core::mesh::routing::Announcements;
use crate::server::core::origin::KeptEraser;
use crate::server::core::peer::Peer;

/// The state of erasing with one endpoint, in both directions. It is only in memory.
#[derive(Default)]
pub(super) struct Erasures {
    sender: ErasureSender,
    /// The endpoint's last confirmation that `sender` has been given.
    confirmed: Vec<Erasure>,
    eraser: KeptEraser,
    /// The endpoint's last list that `eraser` has been given.
    asked: Vec<Erasure>,
}

impl Erasures {
    /// Takes one step in each direction.
    pub(super) fn step(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peer: &mut Peer,
        announcements: &mut Announcements,
    ) -> Result<()> {
        if peer.exchange().is_some() {
            *self = Self::default();
            return Ok(());
        }
        let queues = &mut peer.queues;
        let knew_erasing =
            mem::replace(&mut queues.knows_erasing, announcements.knows_erasing(&queues.peer));
        if knew_erasing != queues.knows_erasing || !store.is_ordering() {
            self.sender = ErasureSender::default();
        }
        if queues.knows_erasing && store.is_ordering() {
            self.step_as_host(store, env, out, &queues.peer, announcements)?;
        } else if !queues.knows_erasing && announcements.route_card(&queues.peer).is_some() {
            self.sender.drop_excess(&mut store.host(), &queues.peer)?;
        }

        let asked = announcements.erasures_asked(&queues.peer, env.name());
        if asked != self.asked {
            self.asked = asked.to_vec();
            self.eraser.asked(asked.to_vec());
        }
        if let Some(done) = self.eraser.step(&mut store.origin(), env, out, &mut queues.outbox)? {
            announcements.post(AnnouncementBody::Erased(queues.peer.clone(), done));
        }
        Ok(())
    }

    fn step_as_host(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        origin: &ServerName,
        announcements: &mut Announcements,
    ) -> Result<()> {
        let done = announcements.erasures_done(origin, env.name());
        if done != self.confirmed {
            self.confirmed = done.to_vec();
            self.sender.confirmed(&mut store.host(), origin, done)?;
        }
        if let Some(page) = self.sender.next_page(store, origin, env.elapsed())? {
            // The origin announces nothing new for a page that it has confirmed before, so the
            // confirmation that is here is looked at again.
            self.confirmed.clear();
            out.work_again();
            announcements.post(AnnouncementBody::Erase(origin.clone(), page));
        }
        Ok(())
    }

    /// Has the next step announce all that is owed, without the usual pause.
    pub(super) fn hurry(&mut self) {
        self.sender.hurry();
    }

    /// When [`Self::step`] next has something to do, on the monotonic clock.
    pub(super) fn due(&self) -> Option<Duration> {
        self.sender.due().into_iter().chain(self.eraser.due()).min()
    }
}
