//! Exports a bundle: a file for one peer, with the replication traffic that a connection to it
//! would carry.
//!
//! A bundle has a head, then gossip, then items, and an end. Gossip is the servers' signed reports
//! of their routes and progress, and the ranges of items that this server has. Items are the data.
//! The caller asks for one signed part at a time, and must release it for writing only after a
//! sync. No file I/O is done here.
//!
//! Exporting never counts as delivery, so a lost bundle loses no data. The next one has the same
//! items again, until the peer is known to have them.

use tidepost_queues::{MeshPeerState, Result, Store};
use tidepost_wire::{BundleHead, BundleId, BundlePart, ServerName, limits};

use super::reconcile::reconcile_fully;
use super::{LocalQueues, Mesh};
use crate::api::Exported;
use crate::server::core::base::{Effects, Env, Reply, Ticket};
use crate::server::core::mesh::channel::{Channel, ItemMessage};
use crate::server::core::mesh::endpoint::Endpoint;
use crate::server::core::mesh::routing::Medium;
use crate::server::core::mesh::state::MeshState;
use crate::server::core::peer::PresentPeers;

/// The target size of the items in one part.
const PART_BYTES: u64 = 1 << 20;
/// The bytes that are kept free, under a size limit, for a part's framing and for the last part.
const FRAMING_BYTES: u64 = 2048;
/// The most exports that may be under way at once.
const MAX_EXPORTS: usize = 8;
/// The most steps of erasing that an export takes first.
const ERASING_STEPS: usize = 4;

/// What an operator has asked of a bundle.
pub(crate) struct ExportRequest {
    /// The bundle's addressee.
    pub(crate) peer: ServerName,
    /// Whether to ignore what the addressee and the destinations are known to have.
    pub(crate) all: bool,
    /// The size limit of the file. The gossip and the first item are included even if they pass it.
    pub(crate) max_bytes: u64,
}

/// An export that is under way.
pub(super) struct BundleExport {
    channel: Channel,
    label: BundleId,
    /// The number of the next part. The head is part 0.
    next_part: u64,
    max_bytes: u64,
    /// Whether any part so far has had items.
    has_items: bool,
    /// The totals of the parts so far.
    exported: Exported,
}

impl Mesh {
    /// Makes `peer` and this server a pair from now on, with or without relays.
    pub(super) fn pair_by_bundle(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
        peer: &ServerName,
    ) -> Result<()> {
        match self.state.endpoints.get_mut(peer) {
            Some(endpoint) if endpoint.row().is_bundled => return Ok(()),
            Some(endpoint) => endpoint.set_bundled(&mut store.mesh()),
            None => {
                let row = MeshPeerState { is_bundled: true, ..store.peer_state(peer)? };
                store.mesh().set_peer_state(peer, &row);
            }
        }
        self.state.recompute_routes(store, env, out, peers)
    }

    /// Begins an export, and replies with the bundle's head. `ticket` then names the export.
    pub(crate) fn begin_export(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
        ticket: Ticket,
        request: ExportRequest,
    ) -> Result<Reply> {
        let ExportRequest { peer, all, max_bytes } = request;
        let Some(settings) = env.settings.peers.get(&peer) else {
            return Ok(Reply::Declined(format!(
                "{peer} is not a peer of this server; add it with `tidepost peer add`"
            )));
        };
        if queues.peers[&peer].is_held() {
            return Ok(Reply::Declined(format!(
                "{peer} is held, so nothing goes to it; run `tidepost peer release {peer}`"
            )));
        }
        if self.exports.len() == MAX_EXPORTS {
            return Ok(Reply::Declined(format!(
                "{MAX_EXPORTS} bundles are being exported already; try again once one has ended"
            )));
        }
        self.pair_by_bundle(store, env, out, queues.peers, &peer)?;
        // The bundle is to name every delete so far, and there may be no other for weeks.
        for _ in 0..ERASING_STEPS {
            store.history().erase_hidden()?;
        }
        self.state.endpoints.values_mut().for_each(Endpoint::hurry_erasures);
        reconcile_fully(&mut self.state, store, env, out, queues)?;
        self.state.routing.announcements.sign_all_again();
        self.state.publish(&mut store.mesh(), env, out);

        let mut channel = Channel::new(&self.state, &peer, &settings.link, Medium::Bundle { all });
        channel.echo_newest_announcement(env, &self.state.routing.announcements);
        if !all {
            for (subject, holding) in store.bundled_holdings(&peer)? {
                channel.set_holding(subject, holding);
            }
        }

        let label = BundleId {
            from: env.name().clone(),
            to: peer,
            serial: store.mesh().next_serial(env.now.wall),
        };
        // The serial must be on disk before the file is, or a crash could let it be used again.
        store.request_commit();
        let lineages = [&env.lineage].into_iter().chain(&env.lineages).take(limits::GOSSIP_ENTRIES);
        let head = BundleHead { id: label.clone(), lineages: lineages.cloned().collect() };
        let bytes = head.seal(&env.key);
        let exported = Exported { bytes: bytes.len() as u64, ..Exported::default() };
        let export =
            BundleExport { channel, label, next_part: 1, max_bytes, has_items: false, exported };
        self.exports.insert(ticket, export);
        assert!(self.exports.len() <= MAX_EXPORTS, "the number of exports is bounded");
        Ok(Reply::Exported { bytes, exported, is_last: false })
    }

    /// Replies with the next part of the export that `ticket` began. The last part ends the export.
    pub(crate) fn continue_export(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
        ticket: Ticket,
    ) -> Result<Reply> {
        let Some(export) = self.exports.get_mut(&ticket) else { return Ok(Reply::Unknown) };
        let part = export.build_part(&mut self.state, store, env, out, peers)?;
        let is_last = part == BundlePart::End;
        let bytes = export.label.seal(export.next_part, part, &env.key);
        export.next_part += 1;
        export.exported.bytes += bytes.len() as u64;
        let exported = export.exported;
        if is_last {
            self.end_export(ticket);
        }
        Ok(Reply::Exported { bytes, exported, is_last })
    }

    /// Forgets the export that `ticket` began, if there is one.
    pub(crate) fn end_export(&mut self, ticket: Ticket) {
        self.exports.remove(&ticket);
    }
}

impl BundleExport {
    fn build_part(
        &mut self,
        state: &mut MeshState,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
    ) -> Result<BundlePart> {
        if self.channel.has_gossip() {
            return Ok(BundlePart::Gossip(self.channel.pop_gossip(env, state)));
        }
        let room = self.max_bytes.saturating_sub(self.exported.bytes + FRAMING_BYTES);
        // A bundle always includes its first item, so that any size limit makes progress.
        let first_item_bytes = if self.has_items { room } else { u64::MAX };
        let mut message = ItemMessage::new(PART_BYTES.min(room), first_item_bytes);
        while message.items.is_empty() && !message.is_full() && self.channel.has_pending() {
            self.channel.fill(state, store, env, out, peers, &mut message)?;
        }
        self.exported.add(&message.counts);
        self.exported.is_partial = message.items.is_empty() && message.is_full();
        if message.items.is_empty() {
            return Ok(BundlePart::End);
        }
        self.has_items = true;
        Ok(BundlePart::Items(message.items))
    }
}
