//! Bundles: a channel's traffic in a file. Exporting changes only the mark that deltas may have been sent, and each
//! part of an import passes the checks of a link.

use std::collections::BTreeMap;

use tidepost_queues::{Result, Store};
use tidepost_wire::{BundleError, BundleHead, Gossip, Label, Part, SealedPart, ServerName, limits};

use super::channel::{Channel, Medium};
use super::offer::Load;
use super::{ExportRequest, Here, LocalQueues, Mesh};
use crate::api::{Exported, Imported};
use crate::server::core::base::{Effects, Env, Reply, Ticket};
use crate::server::core::peer::Peer;

/// The items in one part.
const PART_BYTES: u64 = 1 << 20;
/// What a part takes besides its items, and then the last part.
const FRAMING_BYTES: u64 = 2048;
/// Holdings in later parts than this are not kept, which bounds them.
const MOST_HOLDING_PARTS: u64 = 4096;
/// Exports that may be under way at once.
const EXPORTS: usize = 8;

pub(super) struct Export {
    channel: Channel,
    label: Label,
    parts: u64,
    most_bytes: u64,
    has_items: bool,
    exported: Exported,
}

impl Mesh {
    /// From now on the two are a pair, with or without relays.
    fn begin_bundling(&mut self, here: &mut Here<'_>, peer: &ServerName) -> Result<()> {
        match self.stock.ends.get_mut(peer) {
            Some(end) if end.peer_state.is_bundled => return Ok(()),
            Some(end) => end.record(&mut here.store.mesh(), |peer_state| peer_state.is_bundled = true),
            None => {
                let peer_state = tidepost_queues::MeshPeerState { is_bundled: true, ..here.store.peer_state(peer)? };
                here.store.mesh().set_peer_state(peer, &peer_state);
            }
        }
        self.stock.rethink(here)
    }

    fn settle_all(&mut self, here: &mut Here<'_>) -> Result<()> {
        loop {
            self.stock.settle(here)?;
            if self.stock.stale.is_empty() && !self.stock.ends.values().any(|end| end.has_news()) {
                return Ok(());
            }
        }
    }

    /// Gives the first bytes. The ticket names the export from then on.
    pub(crate) fn begin_export(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
        ticket: Ticket,
        request: ExportRequest,
    ) -> Result<Reply> {
        let here = &mut Here { store, env, out, peers: queues.peers, shared: Some(queues.shared) };
        let ExportRequest { peer, all, max_bytes: most_bytes } = request;
        let Some(link) = here.env.settings.peers.get(&peer).map(|settings| settings.link) else {
            return Ok(Reply::Declined(format!(
                "{peer} is not a peer of this server; add it with `tidepost peer add`"
            )));
        };
        if here.peers[&peer].is_held() {
            return Ok(Reply::Declined(format!(
                "{peer} is held, so nothing goes to it; run `tidepost peer release {peer}`"
            )));
        } else if self.exports.len() == EXPORTS {
            return Ok(Reply::Declined(format!(
                "{EXPORTS} bundles are being exported already; try again once one has ended"
            )));
        }
        self.begin_bundling(here, &peer)?;
        self.settle_all(here)?;
        self.stock.board.sign_all_again();
        self.stock.news.announcements.extend(self.stock.board.publish(&mut here.store.mesh(), here.env, here.out));
        let mut channel = Channel::new(&self.stock, &peer, &link, Medium::Bundle { all });
        channel.echo(here.env, &self.stock);
        if !all {
            here.store
                .bundled_holdings(&peer)?
                .into_iter()
                .for_each(|(subject, holding)| channel.hold(subject, holding));
        }
        let label =
            Label { from: here.env.name().clone(), to: peer, serial: here.store.mesh().next_serial(here.env.now.wall) };
        // So that the serial is on disk before the file is.
        here.store.hurry();
        let lineages =
            [&here.env.lineage].into_iter().chain(&here.env.lineages).take(limits::GOSSIP_ENTRIES).cloned().collect();
        let bytes = BundleHead { label: label.clone(), lineages }.seal(&here.env.key);
        let exported = Exported { bytes: bytes.len() as u64, ..Exported::default() };
        self.exports.insert(ticket, Export { channel, label, parts: 1, most_bytes, has_items: false, exported });
        Ok(Reply::Exported { bytes, exported, is_last: false })
    }

    /// Gives the next part: all tidings first, then items, and then the end.
    pub(crate) fn continue_export(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut BTreeMap<ServerName, Peer>,
        id: Ticket,
    ) -> Result<Reply> {
        let here = &mut Here { store, env, out, peers, shared: None };
        let Some(export) = self.exports.get_mut(&id) else { return Ok(Reply::Unknown) };
        let part = if export.channel.has_gossip() {
            Part::Gossip(export.channel.gossip(here.env, &self.stock))
        } else {
            let room = export.most_bytes.saturating_sub(export.exported.bytes + FRAMING_BYTES);
            let mut load = Load::new(PART_BYTES.min(room), if export.has_items { room } else { u64::MAX });
            while load.items.is_empty() && !load.is_full() && !export.channel.pending.is_empty() {
                export.channel.fill(here, &mut self.stock, &mut load)?;
            }
            export.has_items |= !load.items.is_empty();
            export.exported.add(&load.counts);
            export.exported.is_partial = load.items.is_empty() && load.is_full();
            if load.items.is_empty() { Part::End } else { Part::Items(load.items) }
        };
        let is_last = part == Part::End;
        let bytes = export.label.seal(export.parts, part, &here.env.key);
        (export.parts, export.exported.bytes) = (export.parts + 1, export.exported.bytes + bytes.len() as u64);
        let exported = export.exported;
        if is_last {
            self.end_export(id);
        }
        Ok(Reply::Exported { bytes, exported, is_last })
    }

    pub(crate) fn end_export(&mut self, id: Ticket) {
        self.exports.remove(&id);
    }

    /// Takes one part. Any lineages in the first have been learned.
    pub(crate) fn import(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
        label: &Label,
        part: &SealedPart,
    ) -> Result<Result<Imported, BundleError>> {
        let here = &mut Here { store, env, out, peers: queues.peers, shared: Some(queues.shared) };
        let from = &label.from;
        let signer = here.env.keys.of(from).iter().find(|key| part.is_signed(label, key));
        let mut imported = Imported { from: Some(from.clone()), ..Imported::default() };
        let misaddressed =
            || BundleError::Misaddressed { from: from.clone(), to: label.to.clone(), here: here.env.name().clone() };
        let error = match signer {
            None if part.number > 0 => BundleError::Altered(part.at),
            None if here.env.present_key(from).is_some() => BundleError::WrongKey(from.clone()),
            _ if label.to != *here.env.name() => misaddressed(),
            None => BundleError::Stranger(from.clone()),
            // Its sender has rotated since, and sends all of it again.
            Some(key) if here.env.keys.is_superseded(from, key) => {
                return Ok(Ok(Imported { is_old: true, ..imported }));
            }
            Some(key) if Some(key) != here.env.present_key(from) || from == here.env.name() => {
                BundleError::WrongKey(from.clone())
            }
            Some(_) if part.number == 0 => {
                imported.is_old = !self.open_bundle(here, label)?;
                return Ok(Ok(imported));
            }
            Some(_) => match part.open() {
                Ok(Part::Gossip(gossip)) => {
                    return self.take_gossip(here, label, part.number, gossip).map(|()| Ok(imported));
                }
                Ok(Part::Items(items)) => {
                    imported.add(&self.stock.take_items(here, from, items)?.counts);
                    return self.settle_all(here).map(|()| Ok(imported));
                }
                Ok(Part::End) => return self.settle_all(here).map(|()| Ok(imported)),
                Err(_) => BundleError::Altered(part.at),
            },
        };
        let reason = match error {
            BundleError::Misaddressed { .. } => "misaddressed",
            BundleError::Stranger(_) => "unknown_key",
            _ => "bad_seal",
        };
        let peer = here.peers.contains_key(from).then_some(from);
        here.out.report_refusal(peer, reason, format!("a bundle: {error}"));
        Ok(Err(error))
    }

    /// Tells whether it is newer than all before it. Only then does it say what its sender holds.
    fn open_bundle(&mut self, here: &mut Here<'_>, Label { from, serial, .. }: &Label) -> Result<bool> {
        self.begin_bundling(here, from)?;
        let Some(end) = self.stock.ends.get_mut(from).filter(|end| end.peer_state.last_bundle < *serial) else {
            return Ok(false);
        };
        end.record(&mut here.store.mesh(), |peer_state| peer_state.last_bundle = *serial);
        here.store.mesh().clear_bundled_holdings(from).map(|()| true)
    }

    fn take_gossip(&mut self, here: &mut Here<'_>, label: &Label, part: u64, gossip: Gossip) -> Result<()> {
        for (announcement, _) in gossip.announcements {
            self.stock.take_announcement(here, &label.from, announcement, None)?;
        }
        self.stock.review(here)?;
        let is_newest = self.stock.ends.get(&label.from).is_some_and(|end| end.peer_state.last_bundle == label.serial);
        if is_newest && !gossip.holdings.is_empty() && part <= MOST_HOLDING_PARTS {
            gossip
                .holdings
                .iter()
                .try_for_each(|(subject, holding)| self.stock.note_holding(here, &label.from, subject, holding))?;
            here.store.mesh().keep_bundled_holdings(&label.from, part, &gossip.holdings);
        }
        Ok(())
    }
}
