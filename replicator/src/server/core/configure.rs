//! Putting settings in force, at the start and on a reload.

use std::collections::BTreeSet;
use std::mem;

use tidepost_queues::{Result, Until};
use tidepost_wire::{Frame, Goodbye, ServerName};

use super::{Core, Mode};
use crate::server::core::base::{Action, Effect};
use crate::server::core::mesh::Mesh;
use crate::server::core::peer::Peer;

const BROKEN_IN_PAGE: usize = 1000;

impl Core {
    /// To be called whenever the given settings, our key, or what has been learned of peers has changed.
    pub(super) fn configure(&mut self) -> Result<()> {
        self.seal_all()?;
        let lineages = [&self.cx.lineages[..], std::slice::from_ref(&self.cx.lineage)].concat();
        let settings = self.trust.resolve(&mut self.cx)?;
        let hello_changed = mem::replace(&mut self.cx.settings, settings.clone()).max_delta != settings.max_delta;
        self.cx.act(Action::Configured(settings.clone().into(), self.cx.lineage.clone()));
        let retried = self.retry_streams_that_await_a_key()?;

        let (cx, shared) = (&mut self.cx, &mut self.shared);
        for (name, mut peer) in self.peers.extract_if(.., |name, _| !settings.peers.contains_key(name)) {
            peer.leave(
                cx,
                shared,
                Goodbye::Refused("it has removed this server from its peers".into()),
                "it was removed",
            );
            shared.waiters.host_is_away(cx, &name);
        }
        for (name, wanted) in &settings.peers {
            let peer = match self.peers.remove(name) {
                Some(peer) if peer.queues.settings == *wanted && !hello_changed && !retried.contains(name) => peer,
                Some(mut peer) => peer.configure(cx, shared, wanted).map(|()| peer)?,
                None => Peer::load(cx, name, wanted).inspect(|_| cx.await_new_peer(name, self.is_configured))?,
            };
            let queues = &mut self.peers.entry(name.clone()).or_insert(peer).queues;
            queues.outbox.reconsider_kept();
            queues.outcomes = cx.keys.checker(name);
            if retried.contains(name) {
                queues.inbound.forget_cursor(cx);
            }
        }
        let learned: Vec<_> =
            cx.lineages.iter().chain([&cx.lineage]).filter(|lineage| !lineages.contains(lineage)).cloned().collect();
        for connection in self.peers.values().filter_map(Peer::link) {
            learned.iter().for_each(|lineage| cx.after_sync(Effect::Say(connection, Frame::Lineage(lineage.clone()))));
        }
        self.with_mesh(Mesh::configure)?;
        self.is_configured = true;
        self.sweep.restart();
        self.load_former_outboxes()
    }

    /// Gives their hosts. If the key is still wrong, they break again.
    fn retry_streams_that_await_a_key(&mut self) -> Result<BTreeSet<ServerName>> {
        let (cx, mut hosts, mut after) = (&mut self.cx, BTreeSet::new(), None);
        while self.mode == Mode::Serve
            && let page = cx.store.broken_after(after.as_ref(), BROKEN_IN_PAGE)?
            && !page.is_empty()
        {
            for broken in page {
                if broken.until == Until::Reconfigured && cx.settings.peers.contains_key(&broken.stream.host) {
                    cx.store.unmark_broken(&broken.stream)?;
                    cx.tell_of_change(&broken.stream);
                    hosts.insert(broken.stream.host.clone());
                }
                after = Some(broken.stream);
            }
        }
        Ok(hosts)
    }
}
