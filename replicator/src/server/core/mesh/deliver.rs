//! Handing an item that is next to the part of this server that it is for, by the door that a link uses.

use tidepost_queues::Result;
use tidepost_wire::{
    Batch, Envelope, EnvelopeKind, EnvelopeOutcomes, Place, ServerName, Start, Subject, Taken, decode,
};

use super::Here;
use super::check::{Checked, Content};
use super::stock::MeshState;
use crate::server::core::base::{PeerError, ensure};
use crate::server::core::history::{Fit, SignedRun};
use crate::server::core::host::{BatchSource, admit};
use crate::server::core::link::SHARE;

pub(super) enum Delivery {
    Done,
    /// It has to wait.
    Blocked,
    Refused(PeerError),
}

impl MeshState {
    /// Whether nothing of a subject can be taken now.
    pub(super) fn is_blocked(&self, here: &Here<'_>, subject: &Subject) -> bool {
        let from = subject.signer();
        let (Some(peer), Some(end)) = (here.peers.get(from).filter(|peer| !peer.is_closed()), self.ends.get(from))
        else {
            return true;
        };
        match subject {
            Subject::Envelopes(route) if route.kind == EnvelopeKind::Deltas => {
                let is_announced =
                    self.board.standing(from, here.env.name()).is_some_and(|standing| route.series <= standing.series);
                let is_comparing = here.store.pending_peers().contains_key(from)
                    || end.question().is_some()
                    || end.has_unchecked_news()
                    || peer.exchange().is_some_and(|exchange| !exchange.is_hosting());
                let is_full =
                    here.store.host_fifo_share(from) >= SHARE || here.env.space(here.store).spare_bytes() == 0;
                !is_announced || is_comparing || is_full || !here.store.is_ordering() || here.store.staged() > 0
            }
            Subject::Envelopes(route) => route.kind == EnvelopeKind::Outcomes && !peer.queues.outbox.may_settle(),
            Subject::History(..) => {
                peer.queues.inbound.cost() >= SHARE || here.env.space(here.store).spare_bytes() == 0
            }
        }
    }

    /// `place` is how far this server has come, and the item covers what lies just after that.
    pub(super) fn deliver(&mut self, here: &mut Here<'_>, item: &Checked, place: Place) -> Result<Delivery> {
        let result = match &item.content {
            _ if self.is_blocked(here, &item.subject) => return Ok(Delivery::Blocked),
            Content::Run(run, floor) => take_run(here, run, *floor),
            Content::Envelope(envelope) => self.open_envelope(here, envelope, place.index).map(|()| Delivery::Done),
        };
        match result {
            Err(PeerError::Store(error)) => Err(error),
            Err(peer_error) => Ok(Delivery::Refused(peer_error)),
            Ok(delivery) => Ok(delivery),
        }
    }

    /// A parcel that is next and does not fit shows that its series means something else at the other end, as after an
    /// old copy of a directory has been put back. That series is then given up, and another begins.
    fn open_envelope(&mut self, here: &mut Here<'_>, envelope: &Envelope, offset: u64) -> Result<(), PeerError> {
        let route = &envelope.header.route;
        let is_present =
            self.board.standing(&route.from, &route.to).is_some_and(|standing| standing.series == route.series);
        let fits = ensure(envelope.header.start == offset, "a parcel begins within one that has been taken");
        let relayed =
            self.board.card(&route.from).map(|card| card.relays.values().flatten().cloned().collect::<Vec<_>>());
        let Some(end) = self.ends.get_mut(&route.from) else { return Ok(()) };
        match route.kind {
            EnvelopeKind::Deltas => {
                let taken = fits.and_then(|()| take_deltas(here, envelope, is_present));
                end.took(&mut here.store.mesh(), route.series, offset, *taken.as_ref().unwrap_or(&Taken::TOMBSTONE));
                taken.map(drop)
            }
            EnvelopeKind::Outcomes => {
                let taken =
                    fits.and_then(|()| take_outcomes(here, &route.from, envelope, &relayed.unwrap_or_default()));
                taken.inspect_err(|_| end.begin_series(&mut here.store.mesh(), here.env))
            }
            EnvelopeKind::Answer => {
                end.answered(here.store, here.env, here.out, decode(&envelope.body).map_err(PeerError::from))
            }
        }
    }
}

/// Step 2.
fn take_deltas(
    here: &mut Here<'_>,
    Envelope { header, body, .. }: &Envelope,
    is_owed: bool,
) -> Result<Taken, PeerError> {
    let (origin, batch) = (&header.route.from, Batch::from_bytes(body.clone())?);
    ensure(batch.delta_count() == header.end - header.start, "a batch is not what its waybill says")?;
    let (last, settings) = (batch.last(), &here.peers[origin].queues.settings);
    let source = BatchSource { origin, settings, link: None };
    admit(
        &mut here.store.host(),
        here.env,
        here.out,
        &mut here.shared.as_mut().expect("a delivery has the queues").fifo,
        source,
        batch,
    )?;
    if is_owed {
        let owed = tidepost_queues::Owed { series: header.route.series, start: header.start, end: header.end, last };
        here.store.mesh().owe(origin, &owed);
    }
    Ok(Taken { through: header.end, last: Some(last) })
}

/// A write waits for the copy here to show it only if some relay may bring that.
fn take_outcomes(
    here: &mut Here<'_>,
    host: &ServerName,
    envelope: &Envelope,
    relayed: &[tidepost_wire::Pattern],
) -> Result<(), PeerError> {
    let EnvelopeOutcomes { last, batches } = decode(&envelope.body)?;
    let Some(queues) = here.peers.get_mut(host).map(|peer| &mut peer.queues) else { return Ok(()) };
    let sent = queues
        .outbox
        .batch_ending(here.store, envelope.header.end)?
        .filter(|sent| sent.last == last && sent.start().deltas == envelope.header.start);
    let Some(sent) = sent else {
        return Err(PeerError::protocol("outcomes are for other deltas than those queued here"));
    };
    if batches.is_empty() {
        queues.outbox.give_up(&mut here.store.origin(), here.env, &sent)?;
    }
    for sealed in batches {
        queues.settle(
            &mut here.store.origin(),
            here.env,
            here.out,
            &mut here.shared.as_mut().expect("a delivery has the queues").waiters,
            sealed,
            |stream| tidepost_wire::Pattern::any_matches(relayed, stream),
        )?;
    }
    ensure(queues.outbox.cursors().settled.deltas >= sent.end.deltas, "outcomes are missing from a parcel")
}

/// Step 5, with the notice at hand. A run that does not fit breaks nothing: only the host's present word can do that,
/// since a relay could be replaying a branch that has been given up.
fn take_run(here: &mut Here<'_>, run: &SignedRun, floor: Option<u64>) -> Result<Delivery, PeerError> {
    let (stream, before) = (&run.stream, run.placement.before);
    let Some(peer) = here.peers.get_mut(&stream.host) else { return Ok(Delivery::Blocked) };
    let (is_linked, inbound) = (peer.exchange().is_some(), &mut peer.queues.inbound);
    let head = inbound.noticed_head(here.store, &stream.name)?.mark;
    let fit = run.classify(here.store, &head, true)?;
    let leaps = fit == Fit::AfterGap;
    if !matches!(fit, Fit::Next | Fit::AfterGap) || here.store.is_broken(stream)? {
        let detail = format!("it does not go on from the copy of {stream} here, at version {}", head.place.version);
        return Err(PeerError::Link { reason: "diverged", detail });
    }
    let start = floor
        .filter(|floor| leaps || *floor > before.place.version || before.place.since != run.after.mark.place.since);
    let start = start.or(leaps.then_some(0)).map(|floor| Start { life: run.life_before(), floor, is_chosen: false });
    // A link is feeding the same copy, and must not find it gone past what it has yet to bring.
    if is_linked && (leaps || inbound.contradicts(run)) {
        return Ok(Delivery::Blocked);
    }
    if !is_linked {
        inbound.forget_cursor(&mut here.store.follower());
    }
    inbound.hold_noticed(&mut here.store.follower(), here.env, here.out, run, start)?;
    Ok(Delivery::Done)
}
