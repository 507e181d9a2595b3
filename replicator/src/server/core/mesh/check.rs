//! The one way in for items, whether they come from a link, a bundle or our own relay store.

use bytes::Bytes;
use tidepost_wire::{
    AppliedRun, CarriedRun, Envelope, Era, Item, NoticedRun, Place, ProofVerifier, Run, ServerName, Statement,
    StreamId, StreamName, Subject, decode, limits,
};

use super::stock::MeshState;
use crate::server::core::base::{Env, PeerError, ensure};
use crate::server::core::history::SignedRun;

pub(super) enum Content {
    Envelope(Box<Envelope>),
    /// With the version through which its host says that records are gone, if it does.
    Run(Box<SignedRun>, Option<u64>),
}

/// An item that its signer's present key stands by. It covers what lies after `from` and through `to`.
pub(super) struct Checked {
    pub(super) subject: Subject,
    pub(super) era: Era,
    pub(super) from: Place,
    pub(super) to: Place,
    pub(super) deltas: u64,
    pub(super) content: Content,
}

impl Checked {
    pub(super) fn stream(&self) -> Option<&StreamName> {
        if let Content::Run(run, _) = &self.content { Some(&run.stream.name) } else { None }
    }

    pub(super) fn floor(&self) -> Place {
        Place::after(if let Content::Envelope(envelope) = &self.content { envelope.header.floor } else { 0 })
    }

    pub(super) fn has_skip(&self) -> bool {
        matches!(self.content, Content::Run(_, Some(_)))
    }

    /// What it passes over, if anything.
    pub(super) fn leap(&self) -> Option<(Place, Place)> {
        let Content::Run(run, _) = &self.content else { return None };
        Some((self.from, run.placement.before.place)).filter(|(from, before)| from < before)
    }
}

impl MeshState {
    pub(super) fn checker(&mut self, env: &Env, signer: &ServerName) -> Result<&mut ProofVerifier, PeerError> {
        let Some(key) = env.present_key(signer) else {
            return Err(PeerError::Link {
                reason: "not_carried",
                detail: format!("it is from {signer}, which is no peer here"),
            });
        };
        Ok(self.checkers.entry(signer.clone()).or_insert_with(|| ProofVerifier::new(signer.clone(), &[*key])))
    }

    pub(super) fn check(&mut self, env: &Env, bytes: &Bytes) -> Result<Checked, PeerError> {
        let item: Item = decode(bytes)?;
        let signer = item.signer().clone();
        check(env, self.checker(env, &signer)?, item).or_else(|peer_error| {
            let old: Vec<_> =
                env.keys.of(&signer).iter().filter(|key| env.keys.is_superseded(&signer, key)).copied().collect();
            if old.is_empty() || check(env, &mut ProofVerifier::new(signer.clone(), &old), decode(bytes)?).is_err() {
                return Err(peer_error);
            }
            let detail =
                format!("it is under a key that {signer} has rotated away from, and will come again under the new one");
            Err(PeerError::Link { reason: "rotated_key", detail })
        })
    }
}

fn check(env: &Env, checker: &mut ProofVerifier, item: Item) -> Result<Checked, PeerError> {
    match item {
        Item::Envelope(envelope) => check_envelope(checker, envelope),
        Item::Run(run) => check_run(env, checker, *run),
    }
}

fn check_envelope(checker: &mut ProofVerifier, envelope: Box<Envelope>) -> Result<Checked, PeerError> {
    let header = &envelope.header;
    checker.check(Statement::envelope(header, &envelope.body), &envelope.word)?;
    let deltas = header.end.saturating_sub(header.start);
    let is_possible = (1..=limits::BATCH_DELTAS as u64).contains(&deltas) && header.floor <= header.start;
    ensure(is_possible && header.end < 1 << 62, "a waybill's numbers are impossible")?;
    let (subject, era) = (Subject::Envelopes(header.route.clone()), header.era);
    let (from, to) = (Place::after(header.start), Place::after(header.end));
    Ok(Checked { subject, era, from, to, deltas, content: Content::Envelope(envelope) })
}

fn check_run(env: &Env, checker: &mut ProofVerifier, carried: CarriedRun) -> Result<Checked, PeerError> {
    let CarriedRun { host, era, placement, run, life, notice, skip } = carried;
    let stream = Run::from_bytes(&run)?.stream.at(&host);
    let noticed = NoticedRun { applied: AppliedRun { placement, start: None, run }, life, notice };
    let signed = SignedRun::check(env, checker, &stream, noticed)?;
    let (before, after) = (signed.placement.before.place, signed.after.mark);
    if let Some(skip) = &skip {
        checker.check(Statement::skip(&stream.name, skip.from, &after, skip.floor), &skip.word)?;
    }
    // A create or a delete makes nothing of all that came before it.
    let from = match &skip {
        _ if before.since != after.place.since => Place::default(),
        Some(skip) => skip.from.min(before),
        None => before,
    };
    ensure(before < after.place, "a run's place is impossible")?;
    Ok(Checked {
        subject: Subject::History(host, StreamId::of(&stream.name)),
        era,
        from,
        to: after.place,
        deltas: after.place.index - before.index,
        content: Content::Run(signed.into(), skip.map(|skip| skip.floor)),
    })
}
