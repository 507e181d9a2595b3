//! Verifies the items that relays and bundle files carry, when they arrive and again when they are
//! delivered from this server's relay store.
//!
//! An item is an envelope (writes, their outcomes or an answer to a recovering server), which its
//! sender signs. Or it is a committed run (consecutive writes to one stream), which the stream's
//! host signs. Only a [`VerifiedItem`] can be stored or delivered, and only this file may make one.
//! The signature must be under the signer's present key, so that a retired key is of no use to
//! whoever has it. An envelope's body is checked only on delivery. Nothing here writes to the
//! store.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use tidepost_queues::Result;
use tidepost_wire::{
    AppliedRun, CarriedRun, CommittedRun, Envelope, Era, Item, Place, ProofVerifier, PublicKey,
    Run, ServerName, Statement, StreamId, StreamName, Subject, decode, limits,
};

use crate::server::core::base::{Effects, Env, PeerError, ensure};
use crate::server::core::history::SignedRun;

/// An envelope's offsets must be below this, so that arithmetic on them cannot overflow.
const OFFSET_LIMIT: u64 = 1 << 62;

/// The decoded content of a verified item.
pub(crate) enum ItemContent {
    Envelope(Box<Envelope>),
    Run {
        run: Box<SignedRun>,
        /// The version through which the host has signed that records are gone, if it has.
        skip_floor: Option<u64>,
    },
}

/// An item whose signatures and numbers have been checked.
pub(crate) struct VerifiedItem {
    /// The ordered sequence that the item is part of: a route's envelopes or a stream's history.
    pub(crate) subject: Subject,
    /// The host's era, a random number that it changes when it loses data, as the sender knew it.
    /// For a run, no signature covers this.
    pub(crate) era: Era,
    /// The earliest place from which the item can be applied. It is always before `to`.
    pub(crate) from: Place,
    /// The place that a destination has reached once it has the item.
    pub(crate) to: Place,
    /// The number of deltas that the item holds or has outcomes for.
    pub(crate) deltas: u64,
    pub(crate) content: ItemContent,
}

impl VerifiedItem {
    /// The stream's name, if the item is a run.
    pub(crate) fn stream(&self) -> Option<&StreamName> {
        match &self.content {
            ItemContent::Run { run, .. } => Some(&run.stream.name),
            ItemContent::Envelope(_) => None,
        }
    }

    /// For an envelope of deltas, how far its sender already had the outcomes when it was sent.
    /// Nobody needs what lies before.
    pub(crate) fn settled_floor(&self) -> Place {
        match &self.content {
            ItemContent::Envelope(envelope) => Place::after(envelope.header.floor),
            ItemContent::Run { .. } => Place::default(),
        }
    }

    /// Whether the item carries its host's signed statement that earlier records are gone.
    pub(crate) fn has_skip(&self) -> bool {
        matches!(self.content, ItemContent::Run { skip_floor: Some(_), .. })
    }

    /// The range of history before a run that a follower may pass over to apply it, if any.
    pub(super) fn skipped_range(&self) -> Option<Range<Place>> {
        let ItemContent::Run { run, .. } = &self.content else { return None };
        let start = run.placement.before.place;
        (self.from < start).then_some(self.from..start)
    }
}

/// Verifies items, with one cached [`ProofVerifier`] for each signer.
#[derive(Default)]
pub(crate) struct ItemVerifier {
    /// Each verifier accepts only its server's present key, so this is cleared when keys change.
    by_signer: BTreeMap<ServerName, ProofVerifier>,
}

impl ItemVerifier {
    /// Forgets the cached verifiers, because a key may have changed.
    pub(crate) fn clear(&mut self) {
        self.by_signer.clear();
    }

    /// The verifier for the present key of `signer`, which must be this server or a peer.
    pub(crate) fn for_signer(
        &mut self,
        env: &Env,
        signer: &ServerName,
    ) -> Result<&mut ProofVerifier, PeerError> {
        let Some(key) = env.present_key(signer) else {
            let detail = format!("it is from {signer}, which is no peer here");
            return Err(PeerError::Link { reason: "not_carried", detail });
        };
        let entry = self.by_signer.entry(signer.clone());
        Ok(entry.or_insert_with(|| ProofVerifier::new(signer.clone(), &[*key])))
    }

    /// Decodes and verifies an item. One that is valid under a former key is refused with its own
    /// reason, because that is expected after a change of key and is no sign of forgery.
    pub(crate) fn verify(&mut self, env: &Env, bytes: &Bytes) -> Result<VerifiedItem, PeerError> {
        let item: Item = decode(bytes)?;
        let signer = item.signer().clone();
        let error = match verify_item(env, self.for_signer(env, &signer)?, item) {
            Ok(verified) => {
                assert!(verified.from < verified.to, "a verified item covers some range");
                return Ok(verified);
            }
            Err(error) => error,
        };
        let former_keys = env.keys.of(&signer).iter().skip(1);
        let (rotated, removed): (Vec<_>, Vec<_>) =
            former_keys.partition(|key| env.keys.is_superseded(&signer, key));
        let is_under = |keys: &[PublicKey]| {
            let mut verifier = ProofVerifier::new(signer.clone(), keys);
            !keys.is_empty()
                && decode(bytes).is_ok_and(|item| verify_item(env, &mut verifier, item).is_ok())
        };
        if is_under(&removed) {
            let detail = format!("it is under a former key of {signer}");
            return Err(PeerError::Link { reason: "removed_key", detail });
        }
        if !is_under(&rotated) {
            return Err(error);
        }
        let detail = format!(
            "it is under a key that {signer} has rotated away from, and will come again under the new one"
        );
        Err(PeerError::Link { reason: "rotated_key", detail })
    }
}

/// Reports something from `neighbour` that was refused. That does not close the link, since a relay
/// may carry bad data in good faith. Only an error of the store is returned.
pub(crate) fn report_refused_input(
    out: &mut Effects,
    neighbour: &ServerName,
    error: PeerError,
) -> Result<()> {
    match error {
        PeerError::Store(error) => Err(error),
        PeerError::Link { reason, detail } => {
            let detail = format!("something that {neighbour} carried: {detail}");
            out.report_refusal(Some(neighbour), reason, detail);
            Ok(())
        }
    }
}

fn verify_item(
    env: &Env,
    verifier: &mut ProofVerifier,
    item: Item,
) -> Result<VerifiedItem, PeerError> {
    match item {
        Item::Envelope(envelope) => verify_envelope(verifier, envelope),
        Item::Run(run) => verify_run(env, verifier, *run),
    }
}

fn verify_envelope(
    verifier: &mut ProofVerifier,
    envelope: Box<Envelope>,
) -> Result<VerifiedItem, PeerError> {
    let header = &envelope.header;
    verifier.check(Statement::envelope(header, &envelope.body), &envelope.proof)?;
    let deltas = header.end.saturating_sub(header.start);
    let is_possible = (1..=limits::BATCH_DELTAS as u64).contains(&deltas)
        && header.floor <= header.start
        && header.end < OFFSET_LIMIT;
    ensure(is_possible, "a waybill's numbers are impossible")?;
    Ok(VerifiedItem {
        subject: Subject::Envelopes(header.route.clone()),
        era: header.era,
        from: Place::after(header.start),
        to: Place::after(header.end),
        deltas,
        content: ItemContent::Envelope(envelope),
    })
}

fn verify_run(
    env: &Env,
    verifier: &mut ProofVerifier,
    carried: CarriedRun,
) -> Result<VerifiedItem, PeerError> {
    let CarriedRun { host, era, placement, run, life, notice, skip } = carried;
    let stream = Run::from_bytes(&run)?.stream.at(&host);
    let noticed =
        CommittedRun { applied: AppliedRun { placement, start: None, run }, life, notice };
    let signed = SignedRun::check(env, verifier, &stream, noticed)?;
    let before = signed.placement.before.place;
    let after = signed.after.mark;
    if let Some(skip) = &skip {
        verifier
            .check(Statement::skip(&stream.name, skip.from, &after, skip.floor), &skip.proof)?;
    }
    ensure(before < after.place, "a run's place is impossible")?;
    // Anybody can erase a delta without breaking a signature, so only the host's skip excuses it.
    ensure(
        signed.erased_through() <= skip.as_ref().map_or(0, |skip| skip.floor),
        "a run lacks records that its host has not given up",
    )?;
    let from = if before.since != after.place.since {
        // A create or a delete voids all earlier history, so it can be applied from any place.
        Place::default()
    } else {
        skip.as_ref().map_or(before, |skip| skip.from.min(before))
    };
    Ok(VerifiedItem {
        subject: Subject::History(host, StreamId::of(&stream.name)),
        era,
        from,
        to: after.place,
        deltas: after.place.index - before.index,
        content: ItemContent::Run { run: signed.into(), skip_floor: skip.map(|skip| skip.floor) },
    })
}
