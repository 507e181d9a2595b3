//! Putting settings in force, at the start and on a reload.

use std::collections::BTreeSet;
use std::mem;

use tidepost_queues::{Result, Until};
use tidepost_wire::{Frame, Goodbye, ServerName};

use super::{Core, Mode};
use crate::server::core::base::Effect;
use crate::server::core::peer::Peer;
use crate::server::core::recovery::await_new_peer;

const BROKEN_IN_PAGE: usize = 1000;

impl Core {
    /// To be called whenever the given settings, our key, or what has been learned of peers has changed.
    pub(super) fn configure(&mut self) -> Result<()> {
        self.seal_all()?;
        let lineages = [&self.env.lineages[..], std::slice::from_ref(&self.env.lineage)].concat();
        let settings = self.trust.resolve(&mut self.store.trust(), &mut self.env, &mut self.out)?;
        let hello_changed = mem::replace(&mut self.env.settings, settings.clone()).max_delta != settings.max_delta;
        self.out.configured(&settings, &self.env.lineage);
        let retried = self.retry_streams_that_await_a_key()?;

        let shared = &mut self.shared;
        for (name, mut peer) in self.peers.extract_if(.., |name, _| !settings.peers.contains_key(name)) {
            peer.leave(
                &mut self.store.origin(),
                &self.env,
                &mut self.out,
                shared,
                Goodbye::Refused("it has removed this server from its peers".into()),
                "it was removed",
            );
            shared.waiters.host_is_away(&self.store, &mut self.out, &name);
        }
        for (name, wanted) in &settings.peers {
            let peer = match self.peers.remove(name) {
                Some(peer) if peer.queues.settings == *wanted && !hello_changed && !retried.contains(name) => peer,
                Some(mut peer) => {
                    peer.configure(&mut self.store.origin(), &self.env, &mut self.out, shared, wanted).map(|()| peer)?
                }
                None => Peer::load(&self.store, &self.env, &mut self.out, name, wanted)
                    .inspect(|_| await_new_peer(&mut self.store.recovery(), name, self.is_configured))?,
            };
            let queues = &mut self.peers.entry(name.clone()).or_insert(peer).queues;
            queues.outbox.reconsider_kept();
            queues.outcomes = self.env.keys.checker(name);
            if retried.contains(name) {
                queues.inbound.forget_cursor(&mut self.store.follower());
            }
        }
        let learned: Vec<_> = self
            .env
            .lineages
            .iter()
            .chain([&self.env.lineage])
            .filter(|lineage| !lineages.contains(lineage))
            .cloned()
            .collect();
        for connection in self.peers.values().filter_map(Peer::link) {
            learned.iter().for_each(|lineage| {
                self.out.after_sync(&self.store, Effect::Send(connection, Frame::Lineage(lineage.clone())))
            });
        }
        self.mesh.configure(&mut self.store, &self.env, &mut self.out, &mut self.peers)?;
        self.is_configured = true;
        self.sweep.restart();
        self.load_former_outboxes()
    }

    /// Gives their hosts. If the key is still wrong, they break again.
    fn retry_streams_that_await_a_key(&mut self) -> Result<BTreeSet<ServerName>> {
        let (mut hosts, mut after) = (BTreeSet::new(), None);
        while self.mode == Mode::Serve
            && let page = self.store.broken_after(after.as_ref(), BROKEN_IN_PAGE)?
            && !page.is_empty()
        {
            for broken in page {
                if broken.until == Until::Reconfigured && self.env.settings.peers.contains_key(&broken.stream.host) {
                    self.store.history().unmark_broken(&broken.stream)?;
                    self.out.publish_change(&self.store, &broken.stream);
                    hosts.insert(broken.stream.host.clone());
                }
                after = Some(broken.stream);
            }
        }
        Ok(hosts)
    }
}
