//! The one way in for items, whether they come from a link, a bundle or our own relay store.

use bytes::Bytes;
use tidepost_wire::{
    AppliedRun, CarriedRun, Era, Item, NoticedRun, Parcel, Place, Run, ServerName, Statement, StreamId, StreamName,
    Subject, WordChecker, decode, limits,
};

use super::stock::Stock;
use crate::protocol::context::Context;
use crate::protocol::signed::Signed;
use crate::protocol::trouble::{Trouble, ensure};

pub(super) enum Content {
    Parcel(Box<Parcel>),
    /// With the version through which its host says that records are gone, if it does.
    Run(Box<Signed>, Option<u64>),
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
        Place::after(if let Content::Parcel(parcel) = &self.content { parcel.waybill.floor } else { 0 })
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

impl Stock {
    pub(super) fn checker(&mut self, cx: &Context, signer: &ServerName) -> Result<&mut WordChecker, Trouble> {
        let Some(key) = cx.present_key(signer) else {
            return Err(Trouble::Link {
                reason: "not_carried",
                detail: format!("it is from {signer}, which is no peer here"),
            });
        };
        Ok(self.checkers.entry(signer.clone()).or_insert_with(|| WordChecker::new(signer.clone(), &[*key])))
    }

    pub(super) fn check(&mut self, cx: &Context, bytes: &Bytes) -> Result<Checked, Trouble> {
        let item: Item = decode(bytes)?;
        let signer = item.signer().clone();
        check(cx, self.checker(cx, &signer)?, item).or_else(|trouble| {
            let old: Vec<_> =
                cx.keys.of(&signer).iter().filter(|key| cx.keys.is_superseded(&signer, key)).copied().collect();
            if old.is_empty() || check(cx, &mut WordChecker::new(signer.clone(), &old), decode(bytes)?).is_err() {
                return Err(trouble);
            }
            let detail =
                format!("it is under a key that {signer} has rotated away from, and will come again under the new one");
            Err(Trouble::Link { reason: "rotated_key", detail })
        })
    }
}

fn check(cx: &Context, checker: &mut WordChecker, item: Item) -> Result<Checked, Trouble> {
    match item {
        Item::Parcel(parcel) => check_parcel(checker, parcel),
        Item::Run(run) => check_run(cx, checker, *run),
    }
}

fn check_parcel(checker: &mut WordChecker, parcel: Box<Parcel>) -> Result<Checked, Trouble> {
    let waybill = &parcel.waybill;
    checker.check(Statement::parcel(waybill, &parcel.body), &parcel.word)?;
    let deltas = waybill.end.saturating_sub(waybill.start);
    let is_possible = (1..=limits::BATCH_DELTAS as u64).contains(&deltas) && waybill.floor <= waybill.start;
    ensure(is_possible && waybill.end < 1 << 62, "a waybill's numbers are impossible")?;
    let (subject, era) = (Subject::Parcels(waybill.route.clone()), waybill.era);
    let (from, to) = (Place::after(waybill.start), Place::after(waybill.end));
    Ok(Checked { subject, era, from, to, deltas, content: Content::Parcel(parcel) })
}

fn check_run(cx: &Context, checker: &mut WordChecker, carried: CarriedRun) -> Result<Checked, Trouble> {
    let CarriedRun { host, era, placement, run, life, notice, skip } = carried;
    let stream = Run::from_bytes(&run)?.stream.at(&host);
    let noticed = NoticedRun { applied: AppliedRun { placement, start: None, run }, life, notice };
    let signed = Signed::check(cx, checker, &stream, noticed)?;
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
