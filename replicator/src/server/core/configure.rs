//! Applying new settings and keys to all the parts of a server that depend on them.
//!
//! This happens at the start, on a reload, when an invited peer joins or is dismissed, and when
//! this server or a peer rotates its key. `admin::trust` decides what the settings are, and
//! `admin::reconfigure` applies them to the peers. This file has only the order of those steps.
//! Writes that have been accepted are signed and stored first, while the old peers and key still
//! hold.

use tidepost_queues::Result;
use tidepost_wire::{Goodbye, Hash, Lineage, Replacement, SecretKey, ServerName};

use super::Core;
use crate::server::core::admin::{
    Reconfiguration, accept_replacement, known_lineages, reconfigure_peers, send_new_lineages,
};
use crate::server::core::revocations::{encrypt_record, record_access};

impl Core {
    /// Works out the settings from those of the operator and the trust tables, and applies them.
    /// Call it whenever the operator's settings, this server's key, or what the trust tables say of
    /// the peers has changed.
    pub(super) fn configure(&mut self) -> Result<()> {
        // Accepted writes that are only in memory must reach the stored queue for their stream's
        // host while that host is still a peer.
        self.seal_all()?;
        let Self { store, env, out, peers, shared, trust, .. } = self;
        let lineages_before: Vec<_> = known_lineages(env).cloned().collect();
        let settings = trust.resolve(store, env, out)?;
        let change = Reconfiguration {
            is_start: !self.is_configured,
            hello_changed: settings.max_delta != env.settings.max_delta,
        };
        env.settings = settings;
        if env.may_write() {
            record_access(&mut store.recovery(), env)?;
        }
        if env.has_links() {
            encrypt_record(store, env)?;
        }
        // The driver, which does the handshakes, learns the new keys before it is asked to close or
        // dial anything.
        out.configured(&env.settings, &env.lineage);
        reconfigure_peers(store, env, out, peers, shared, change)?;
        self.readers.restart(store, env, &mut peers.present);
        send_new_lineages(store, env, out, peers, &lineages_before);
        self.mesh.configure(store, env, out, &mut peers.present)?;
        self.is_configured = true;
        self.retention.restart();
        peers.load_former(store, env, out)
    }

    /// Takes in a lineage, which is a signed chain of one server's keys, and reconfigures if it
    /// proves something new.
    pub(super) fn learn_lineage(&mut self, lineage: Lineage) -> Result<()> {
        let Self { store, env, out, trust, .. } = self;
        // A lineage without a rotation proves nothing.
        if lineage.steps() == 0 || !env.may_write() {
            return Ok(());
        }
        let is_new = trust.learn(&mut store.trust(), env, out, &env.settings, lineage)?;
        if is_new {
            self.configure()?;
        }
        Ok(())
    }

    /// Switches to a new signing key. Links start again under it, and a batch that was signed with
    /// the old key is signed again whenever it is sent.
    pub(super) fn rekey(&mut self, key: SecretKey) -> Result<()> {
        self.seal_all()?;
        self.env.key = key;
        self.store.request_commit();
        for peer in self.peers.present.values_mut() {
            peer.queues.outbox.note_key(&self.env);
        }
        self.restart_links("this server has a new key");
        self.configure()
    }

    /// Takes the place of the lost server that the invite `id` describes.
    pub(super) fn replace(
        &mut self,
        id: &Hash,
        inviter: ServerName,
        replacement: Replacement,
    ) -> Result<()> {
        self.seal_all()?;
        let Self { store, env, out, .. } = self;
        if !accept_replacement(store, env, out, id, inviter, replacement)? {
            return Ok(());
        }
        self.restart_links("this server replaces one that was lost");
        self.configure()
    }

    /// Ends every connection for this `cause`, and dials again at once.
    fn restart_links(&mut self, cause: &str) {
        let Self { store, env, out, peers, shared, .. } = self;
        for peer in peers.present.values_mut() {
            peer.leave(&mut store.origin(), env, out, shared, Goodbye::Leaving, cause);
            peer.retry(env.elapsed());
        }
    }
}
