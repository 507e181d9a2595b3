//! Taking in bulletins and items. What fails a check is counted and dropped, and changes nothing.

use std::mem;

use bytes::Bytes;
use tidepost_queues::{MeshTables, Result};
use tidepost_wire::{Announcement, Body, EnvelopeKind, Place, ServerName, Subject};

use super::Here;
use super::board::Heading;
use super::check::Checked;
use super::deliver::Delivery;
use super::relay_store::Turn;
use super::stock::MeshState;
use crate::api::Imported;
use crate::server::core::base::{Effects, Env, PeerError};

/// What became of some items.
#[derive(Default)]
pub(super) struct Taken {
    pub(super) counts: Imported,
    /// What their sender has so shown that it holds.
    pub(super) shown: Vec<(Subject, Place, Place)>,
}

/// Counts what a neighbour has sent in vain. Only trouble with the store goes further.
pub(super) fn refuse(out: &mut Effects, neighbour: &ServerName, peer_error: PeerError) -> Result<()> {
    match peer_error {
        PeerError::Store(error) => return Err(error),
        PeerError::Link { reason, detail } => {
            out.report_refusal(Some(neighbour), reason, format!("something that {neighbour} carried: {detail}"))
        }
    }
    Ok(())
}

fn reason_of(peer_error: &PeerError) -> Option<String> {
    if let PeerError::Link { detail, .. } = peer_error { Some(detail.clone()) } else { None }
}

impl MeshState {
    /// Gives its heading, unless it is of no concern here or is refused. `age_ms` is the neighbour's word for a beat.
    pub(super) fn take_announcement(
        &mut self,
        here: &mut Here<'_>,
        neighbour: &ServerName,
        announcement: Announcement,
        age_ms: Option<u64>,
    ) -> Result<Option<Heading>> {
        let author = announcement.author.clone();
        let Some(key) = here.env.present_key(&author).copied() else { return Ok(None) };
        let body = match announcement.verify(&key).map_err(PeerError::from).and_then(|()| Ok(announcement.body()?)) {
            Ok(body) => body,
            Err(peer_error) => {
                let peer_error =
                    match here.env.keys.of(&author)[1..].iter().find(|old| announcement.verify(old).is_ok()) {
                        // It set out before the rotation.
                        Some(old) if author == *here.env.name() || here.env.keys.is_superseded(&author, old) => {
                            return Ok(None);
                        }
                        Some(_) => PeerError::Link {
                            reason: "removed_key",
                            detail: format!("it is under a former key of {author}"),
                        },
                        None => peer_error,
                    };
                return refuse(here.out, neighbour, peer_error).map(|()| None);
            }
        };
        if self.must_rethink && !matches!(body, Body::RouteCard(_)) {
            self.rethink(here)?;
        }
        let heading = (body.topic(), author.clone());
        let held = self.board.announcement(here.env, &heading).map(|held| held.serial);
        match &body {
            _ if author == *here.env.name() => self.hear_own(&mut here.store.mesh(), here.env, &announcement, held),
            _ if heading.0.addressee().is_some_and(|to| !self.pairs.has(&author, to)) => return Ok(None),
            Body::Heartbeat(beat) if held == Some(announcement.serial) => {
                self.beats.heard_again(here.env, &author, beat, age_ms)
            }
            _ if held >= Some(announcement.serial) => {}
            _ => {
                let old = self.board.put_up(&mut here.store.mesh(), announcement, body.clone(), key.fingerprint());
                self.news.announcements.insert(heading.clone());
                self.heed(here, &author, old, body, age_ms)?;
            }
        }
        Ok(Some(heading))
    }

    /// One of ours that is newer than what we now say is from before a loss, with a clock that has since gone back.
    fn hear_own(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        announcement: &Announcement,
        held: Option<tidepost_wire::Serial>,
    ) {
        if held.is_some_and(|held| held < announcement.serial) {
            tables.raise_serial(announcement.serial);
            tables.hurry();
            self.board.sign_all_again();
            self.ends.values_mut().for_each(|end| end.begin_series(tables, env));
        }
    }

    /// Does what a newer bulletin calls for.
    fn heed(
        &mut self,
        here: &mut Here<'_>,
        author: &ServerName,
        old: Option<Body>,
        new: Body,
        age_ms: Option<u64>,
    ) -> Result<()> {
        let (me, is_same) = (here.env.name().clone(), old.as_ref() == Some(&new));
        if let Some(end) = self.ends.get_mut(author).filter(|_| new.topic().addressee() == Some(&me) && !is_same) {
            end.hear(here.env, &new);
        }
        match new {
            Body::Heartbeat(beat) => self.beats.heard(here.env, author, &beat, age_ms),
            Body::Reads(host, streams) if host == me => {
                self.renew_for(&mut here.store.host(), here.env, author, streams)?
            }
            _ if is_same => {}
            Body::RouteCard(_) => self.must_rethink = true,
            Body::PairSettings(to, _) => {
                [author, &to].into_iter().for_each(|host| self.stir_history(host));
                self.beat_soon();
            }
            Body::PairStatus(to, _) => self.stir_envelopes(author, &to),
            Body::Page(host, _, marks) => {
                let mut old = if let Some(Body::Page(.., old)) = old { old } else { Default::default() };
                let changed: Vec<_> = marks.into_iter().filter(|(id, mark)| old.remove(id) != Some(*mark)).collect();
                self.stale.extend(changed.into_iter().chain(old).map(|(id, _)| Subject::History(host.clone(), id)));
            }
            Body::Reads(..) => {}
        }
        Ok(())
    }

    pub(super) fn take_items(
        &mut self,
        here: &mut Here<'_>,
        neighbour: &ServerName,
        items: Vec<Bytes>,
    ) -> Result<Taken> {
        self.review(here)?;
        let (mut taken, among) = (Taken::default(), items.iter().map(Bytes::len).sum());
        for bytes in items {
            let item = match self.check(here.env, &bytes).and_then(|item| self.check_bearer(here.env, neighbour, item))
            {
                Ok(item) => item,
                Err(peer_error) => {
                    (taken.counts.refused, taken.counts.reason) = (taken.counts.refused + 1, reason_of(&peer_error));
                    refuse(here.out, neighbour, peer_error)?;
                    continue;
                }
            };
            match taken.shown.last_mut().filter(|(subject, _, to)| *subject == item.subject && *to == item.from) {
                Some((.., to)) => *to = item.to,
                None => taken.shown.push((item.subject.clone(), item.from, item.to)),
            }
            self.note_shown(here.env, &item.subject);
            *self.take_item(here, neighbour, &item, (&bytes, among), &mut taken.counts)? += item.deltas;
            self.stale.insert(item.subject);
        }
        self.stale.append(&mut mem::take(&mut self.relay_store.evicted));
        if taken.counts.left > 0 {
            let detail = format!(
                "{} deltas from {neighbour}, which keeps them until there is room; see limits.relay_bytes",
                taken.counts.left
            );
            here.out.report_refusal(Some(neighbour), "relay_full", detail);
        }
        Ok(taken)
    }

    /// An end takes items from the other end and from its own relays. A relay takes those of its pairs from anyone.
    fn check_bearer(&self, env: &Env, neighbour: &ServerName, item: Checked) -> Result<Checked, PeerError> {
        let (me, from) = (env.name(), item.subject.signer());
        let (is_known, is_only_ours) = match &item.subject {
            Subject::Envelopes(route) => (self.pairs.has(from, &route.to), route.to == *me),
            Subject::History(..) => {
                (self.pairs.other_ends(from).next().is_some(), self.pairs.other_ends(from).all(|to| to == me))
            }
        };
        if !is_known || from == me {
            let detail = format!(
                "it is from {from}, and neither end has named this server with --relay, or one is no peer here"
            );
            Err(PeerError::Link { reason: "not_carried", detail })
        } else if is_only_ours && neighbour != from && !env.settings.peers.get(neighbour).is_some_and(|peer| peer.relay)
        {
            let detail =
                format!("it is from {from}; if it may bring that, run `tidepost peer set {neighbour} --relay`");
            Err(PeerError::Link { reason: "not_a_relay", detail })
        } else {
            Ok(item)
        }
    }

    /// Delivers it here, shelves it, both or neither, and gives the count that it belongs to.
    fn take_item<'a>(
        &mut self,
        here: &mut Here<'_>,
        neighbour: &ServerName,
        item: &Checked,
        bytes: (&Bytes, usize),
        counts: &'a mut Imported,
    ) -> Result<&'a mut u64> {
        let (me, subject) = (here.env.name().clone(), &item.subject);
        if self.era_of(subject).is_some_and(|era| era != item.era) {
            return Ok(&mut counts.stale);
        } else if self.relay_store.get(subject).is_some_and(|relay_queue| relay_queue.era != item.era) {
            self.relay_store.condemn(&mut here.store.mesh(), subject);
        }
        let mut needs = self.needs_given(here, subject, item.stream(), item.floor())?;
        let own = needs.iter().find(|need| need.to == me && need.place < item.to).map(|need| need.place);
        let delivery = match own {
            Some(place) if item.from <= place => self.deliver(here, item, place)?,
            Some(_) => Delivery::Blocked,
            None => Delivery::Done,
        };
        if let Delivery::Refused(peer_error) = delivery {
            counts.reason = reason_of(&peer_error);
            return refuse(here.out, neighbour, peer_error).map(|()| &mut counts.refused);
        }
        let is_delivered = own.is_some() && matches!(delivery, Delivery::Done);
        counts.has_answer |=
            is_delivered && matches!(subject, Subject::Envelopes(route) if route.kind == EnvelopeKind::Answer);
        if is_delivered {
            needs = self.needs_given(here, subject, item.stream(), item.floor())?;
        }
        // A copy here will hold what was delivered to it, but for the host's word that there is a gap before that.
        let held = self.holding(here, subject, &needs).ranges;
        let is_held = held.reach(item.from) >= item.to && !(is_delivered && item.has_skip());
        let lacks =
            |place: Place| place < item.to && (held.reach(place) < item.to || (is_delivered && item.has_skip()));
        let others = needs.iter().filter(|need| need.to != me && lacks(need.place) && !is_held);
        let next = others.clone().filter(|need| item.from <= held.reach(need.place)).map(|need| need.place).max();
        let waits = others.clone().next().is_some() || (matches!(delivery, Delivery::Blocked) && !is_held);
        let useful = needs.iter().map(|need| held.reach(need.place)).max().unwrap_or_default();
        let turn = next.map(|place| Turn::Next { place, useful }).or(waits.then_some(Turn::Waiting));
        let is_shelved =
            turn.map(|turn| self.relay_store.put(&mut here.store.mesh(), here.env, item, bytes, turn)).transpose()?;
        Ok(match (is_delivered, is_shelved, subject) {
            (true, _, Subject::History(..)) => &mut counts.history,
            (true, _, Subject::Envelopes(route)) if route.kind == EnvelopeKind::Deltas => &mut counts.deltas,
            (true, _, Subject::Envelopes(route)) if route.kind == EnvelopeKind::Outcomes => &mut counts.outcomes,
            (false, Some(true), _) if own.is_some() => &mut counts.waiting,
            (false, Some(true), _) => &mut counts.carried,
            (false, Some(false), _) => &mut counts.left,
            _ => &mut counts.known,
        })
    }
}
