//! Imports a bundle: a file from one peer, with the replication traffic that a connection from it
//! would carry.
//!
//! After its head, a bundle has parts of gossip (signed announcements of routes and progress, and
//! holdings, the ranges of data that the sender has) and parts of items (the data). The caller
//! reads the file, and must pass in the parts in order, head first. Each part is signed by the
//! bundle's sender, so it is verified and applied alone, in the open transaction, and what came
//! before a damaged part is kept. Its contents then pass the same checks as on a connection, which
//! makes a repeated or old bundle harmless.

use std::collections::BTreeMap;

use tidepost_queues::{Result, Store};
use tidepost_wire::{BundleError, BundleId, BundlePart, Gossip, SealedPart, ServerName};

use super::gossip::GossipIntake;
use super::intake::take_items;
use super::reconcile::reconcile_fully;
use super::{LocalQueues, Mesh};
use crate::api::Imported;
use crate::server::core::base::{Effects, Env};
use crate::server::core::peer::{Peer, PresentPeers};

/// Holdings in parts after this one are not stored, which bounds what a sender can make us keep.
const LAST_PART_WITH_HOLDINGS: u64 = 4096;

/// Which key of a bundle's sender has signed a part.
enum SigningKey {
    Present,
    /// The sender has rotated its key since, and will send everything again under the new one.
    Rotated,
    /// An operator or an invite has given the sender another key since.
    Removed,
}

impl Mesh {
    /// Imports one part of the bundle with this label. The caller has already learned the key
    /// lineages in its head. The inner error is a fault of the bundle, and the outer of the store.
    pub(crate) fn import(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
        label: &BundleId,
        part: &SealedPart,
    ) -> Result<Result<Imported, BundleError>> {
        let from = &label.from;
        let mut imported = Imported { from: Some(from.clone()), ..Imported::default() };
        match verify_part(env, label, part) {
            Ok(SigningKey::Present) => {}
            Ok(SigningKey::Rotated) => return Ok(Ok(Imported { is_old: true, ..imported })),
            Ok(SigningKey::Removed) => {
                let error = BundleError::WrongKey(from.clone());
                out.report_refusal(Some(from), "removed_key", format!("a bundle: {error}"));
                return Ok(Err(error));
            }
            Err(error) => {
                report_bad_bundle(out, queues.peers, from, &error);
                return Ok(Err(error));
            }
        }
        if part.number == 0 {
            let is_newest = self.take_head(store, env, out, queues.peers, label)?;
            return Ok(Ok(Imported { is_old: !is_newest, ..imported }));
        }
        match part.open() {
            Ok(BundlePart::Gossip(gossip)) => {
                let intake =
                    GossipIntake { state: &mut self.state, peers: queues.peers, neighbour: from };
                take_gossip_part(intake, store, env, out, label, part.number, gossip)?;
            }
            Ok(BundlePart::Items(items)) => {
                let report = take_items(&mut self.state, store, env, out, queues, from, items)?;
                imported.add(&report.counts);
                reconcile_fully(&mut self.state, store, env, out, queues)?;
            }
            Ok(BundlePart::End) => reconcile_fully(&mut self.state, store, env, out, queues)?,
            Err(_) => {
                let error = BundleError::Altered(part.offset);
                report_bad_bundle(out, queues.peers, from, &error);
                return Ok(Err(error));
            }
        }
        Ok(Ok(imported))
    }

    /// Takes a bundle's head, and returns whether the bundle is the newest from its sender. If so,
    /// its holdings are to replace those of the last.
    fn take_head(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
        label: &BundleId,
    ) -> Result<bool> {
        self.pair_by_bundle(store, env, out, peers, &label.from)?;
        let Some(endpoint) = self.state.endpoints.get_mut(&label.from) else { return Ok(false) };
        let is_newest = endpoint.record_bundle(&mut store.mesh(), label.serial);
        if is_newest {
            store.mesh().clear_bundled_holdings(&label.from)?;
        }
        Ok(is_newest)
    }
}

/// Checks that a part is addressed to this server, and signed by the peer that its label names.
fn verify_part(env: &Env, label: &BundleId, part: &SealedPart) -> Result<SigningKey, BundleError> {
    let from = &label.from;
    let signer = env.keys.of(from).iter().find(|key| part.is_signed(label, key));
    match signer {
        // The head has been verified, so a later part that fails was changed on the way.
        None if part.number > 0 => Err(BundleError::Altered(part.offset)),
        None if env.present_key(from).is_some() => Err(BundleError::WrongKey(from.clone())),
        _ if label.to != *env.name() => Err(BundleError::Misaddressed {
            from: from.clone(),
            to: label.to.clone(),
            here: env.name().clone(),
        }),
        None => Err(BundleError::Stranger(from.clone())),
        Some(key) if env.keys.is_superseded(from, key) => Ok(SigningKey::Rotated),
        Some(_) if from == env.name() => Err(BundleError::WrongKey(from.clone())),
        Some(key) if Some(key) != env.present_key(from) => Ok(SigningKey::Removed),
        Some(_) => Ok(SigningKey::Present),
    }
}

fn report_bad_bundle(
    out: &mut Effects,
    peers: &BTreeMap<ServerName, Peer>,
    from: &ServerName,
    error: &BundleError,
) {
    let reason = match error {
        BundleError::Misaddressed { .. } => "misaddressed",
        BundleError::Stranger(_) => "unknown_key",
        _ => "bad_seal",
    };
    let peer = peers.contains_key(from).then_some(from);
    out.report_refusal(peer, reason, format!("a bundle: {error}"));
}

/// Takes the announcements in a part. If the bundle is its sender's newest, also stores the
/// sender's holdings, so that the next export for it can leave those items out.
fn take_gossip_part(
    mut intake: GossipIntake<'_>,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    label: &BundleId,
    part_number: u64,
    gossip: Gossip,
) -> Result<()> {
    for (announcement, _) in gossip.announcements {
        // A bundle may have travelled for any time, so it cannot give a heartbeat's age.
        let age_ms = None;
        intake.take_announcement(store, env, out, announcement, age_ms)?;
    }
    intake.state.review(store, env, out, intake.peers)?;
    let sender = intake.state.endpoints.get(&label.from);
    let is_newest = sender.is_some_and(|sender| sender.row().last_bundle == label.serial);
    if is_newest && !gossip.holdings.is_empty() && part_number <= LAST_PART_WITH_HOLDINGS {
        for (subject, holding) in &gossip.holdings {
            intake.note_holding(&mut store.origin(), env, subject, holding)?;
        }
        store.mesh().keep_bundled_holdings(&label.from, part_number, &gossip.holdings);
    }
    Ok(())
}
