//! Putting settings in force, at the start and on a reload.

use std::collections::BTreeSet;
use std::mem;

use tidepost_queues::{Result, Until};
use tidepost_wire::{Goodbye, ServerName};

use super::peer::Peer;
use super::{Core, Mode};
use crate::Settings;

const BROKEN_IN_PAGE: usize = 1000;

impl Core {
    pub(super) fn configure(&mut self, mut settings: Settings) -> Result<()> {
        self.seal_all()?;
        settings.name = self.cx.name().clone();
        settings.peers.remove(&settings.name);
        let hello_changed = mem::replace(&mut self.cx.settings, settings.clone()).max_delta != settings.max_delta;
        let keys = settings.peers.iter().map(|(name, peer)| (name.clone(), peer.key));
        self.cx.keys = self.cx.store.learn_keys(keys.chain([(settings.name.clone(), self.cx.key.public())]))?;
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
            if retried.contains(name) {
                queues.replica.forget_cursor(cx);
            }
        }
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
                    hosts.insert(broken.stream.host.clone());
                }
                after = Some(broken.stream);
            }
        }
        Ok(hosts)
    }
}
