//! Getting the items of a subject from wherever they are here: a sent log, receipts, history or the relay store.

use bytes::Bytes;
use tidepost_queues::{BatchReceipt, HistoryEntry, MeshTables, Owed, Result, Store, StoreError};
use tidepost_wire::{
    CarriedRun, CommitProof, Envelope, EnvelopeHeader, EnvelopeKind, EnvelopeOutcomes, Era, Item, Place, Question,
    Route, Run, SealedOutcomes, ServerName, Skip, Statement, StreamRef, StreamState, Subject, encode,
};

use super::Here;
use super::offer::Portion;
use super::stock::MeshState;
use crate::api::Event;
use crate::server::core::base::{Effects, Env};
use crate::server::core::recovery::answer_when_ready;

/// Rows that are read at a time.
const PAGE: usize = 64;
/// A round trip may take days here, so an answer holds more than on a link.
const ANSWER_BYTES: u64 = 8 << 20;

/// Offsets, and a body.
type Unsealed = (u64, u64, Bytes);

impl MeshState {
    /// Adds the next items to `portion`, as far as it takes them and they follow without a gap.
    pub(super) fn fetch(&mut self, here: &mut Here<'_>, subject: &Subject, portion: &mut Portion) -> Result<()> {
        let is_ours = subject.signer() == here.env.name();
        let servable = self.servable(subject).reach(portion.place);
        let result = match subject {
            Subject::Envelopes(route) if is_ours => self.fetch_envelopes(here, route, portion),
            Subject::History(..) if is_ours && !here.store.is_ordering() => {
                self.stir_later(here.env, subject);
                Ok(())
            }
            Subject::History(..) if is_ours => self.fetch_runs(here.store, here.env, subject, portion),
            Subject::History(..) if servable > portion.place => {
                portion.until = portion.until.min(servable);
                self.fetch_runs(here.store, here.env, subject, portion)
            }
            _ => return self.fetch_shelved(&mut here.store.mesh(), here.out, subject, portion),
        };
        match result {
            Err(StoreError::Damaged(_)) if !portion.items.is_empty() => Ok(()),
            Err(StoreError::Damaged(_)) if !is_ours => self.spoil(&mut here.store.mesh(), here.env, subject),
            Err(error @ StoreError::Damaged(_)) => {
                portion.met_damage = true;
                self.report_damage(here.out, &portion.to, error);
                Ok(())
            }
            result => result,
        }
    }

    fn report_damage(&mut self, out: &mut Effects, to: &ServerName, error: StoreError) {
        let detail = format!("something for {to} cannot be given to a relay or a bundle: {error}");
        if self.ends.get_mut(to).is_some_and(|end| end.damage.replace(detail.clone()).as_ref() != Some(&detail)) {
            out.report(Event::Unsendable { peer: to.clone(), detail });
        }
    }

    fn fetch_shelved(
        &mut self,
        tables: &mut MeshTables,
        out: &mut Effects,
        subject: &Subject,
        portion: &mut Portion,
    ) -> Result<()> {
        let Some(relay_queue) =
            self.relay_store.get(subject).filter(|relay_queue| relay_queue.ranges.reach(portion.place) > portion.place)
        else {
            return Ok(());
        };
        let rows = tables.relay_items_after(relay_queue, relay_queue.serves_from(portion.place), PAGE)?;
        if rows.first().is_none_or(|row| row.from > portion.place) {
            self.relay_store.condemn(tables, subject);
            self.stale.insert(subject.clone());
        }
        for row in rows {
            if row.from > portion.place || !portion.takes(row.payload.length()) {
                break;
            }
            match tables.payload(&row.payload) {
                Ok(bytes) => portion.push(bytes, (row.from, row.to), row.deltas),
                Err(error @ StoreError::Damaged(_)) => {
                    out.report_refusal(
                        None,
                        "unreadable",
                        format!("an item in the relay store, which is asked for again: {error}"),
                    );
                    self.stale.insert(subject.clone());
                    return self.relay_store.remove(tables, subject, &row);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// One signature covers all their waybills.
    fn fetch_envelopes(&mut self, here: &mut Here<'_>, route: &Route, portion: &mut Portion) -> Result<()> {
        let to = &route.to;
        let (Some(peer), Some(end)) = (here.peers.get_mut(to), self.ends.get(to)) else { return Ok(()) };
        let (is_linked, queues, offset) = (peer.exchange().is_some(), &mut peer.queues, portion.place.index);
        let (mut era, mut floor) = (Era::default(), 0);
        let bodies = match route.kind {
            EnvelopeKind::Deltas if route.series == end.peer_state.series => {
                (era, floor) = (end.peer_state.eras[0], queues.outbox.cursors().settled.deltas);
                let batches = queues.outbox.export_batches(
                    &mut here.store.origin(),
                    here.env,
                    here.out,
                    offset,
                    PAGE,
                    |end, bytes| portion.takes_through(Place::after(end), bytes),
                )?;
                batches.into_iter().map(|batch| (batch.start, batch.end, batch.bytes)).collect()
            }
            EnvelopeKind::Deltas => Vec::new(),
            EnvelopeKind::Outcomes => verdicts(here.store, route, portion)?,
            EnvelopeKind::Answer => {
                match self.board.standing(to, here.env.name()).and_then(|standing| standing.question.clone()) {
                    Some((_, Question::Runs { host, .. })) if host != *to => Vec::new(),
                    Some((serial, question)) if serial == route.series && offset == 0 && !is_linked => {
                        let answer = answer_when_ready(
                            &mut here.store.follower(),
                            here.env,
                            queues.as_asker(),
                            &question,
                            ANSWER_BYTES,
                        )?
                        .map(|answer| encode(&answer));
                        if answer.is_none() {
                            self.stir_later(here.env, &Subject::Envelopes(route.clone()));
                        }
                        answer
                            .filter(|answer| portion.takes(answer.len() as u64))
                            .map(|answer| (0, 1, answer))
                            .into_iter()
                            .collect()
                    }
                    _ => Vec::new(),
                }
            }
        };
        let header =
            |(start, end, _): &Unsealed| EnvelopeHeader { route: route.clone(), era, floor, start: *start, end: *end };
        let statements: Vec<_> = bodies.iter().map(|each| Statement::envelope(&header(each), &each.2)).collect();
        for (each, word) in bodies.into_iter().zip(CommitProof::seal(here.env.name(), &here.env.key, &statements)) {
            let (header, (start, end, body)) = (header(&each), each);
            portion.push(
                encode(&Item::Envelope(Envelope { header, body, word }.into())),
                (Place::after(start), Place::after(end)),
                end - start,
            );
        }
        Ok(())
    }

    /// Only a host passes over what is gone. A relay whose copy cannot go on says that it lacks the rest, and is sent it.
    fn fetch_runs(&mut self, store: &Store, env: &Env, subject: &Subject, portion: &mut Portion) -> Result<()> {
        let (host, era) = (subject.signer(), self.era_of(subject).unwrap_or_default());
        let Some(copy) = self.copies.get(subject).filter(|copy| portion.place < copy.mark.place) else { return Ok(()) };
        let (stream, is_host, has_rotated) = (copy.name.at(host), host == env.name(), env.keys.of(host).len() > 1);
        let (state, missing) = (store.stream_state(&stream)?, store.missing(&stream)?);
        if state.mark.place <= portion.place {
            return Ok(());
        }
        let unservable = || StoreError::Damaged(format!("the history of {stream} (a run is missing)"));
        for position in store.history_after(&stream, missing.skip(portion.place), PAGE)? {
            let HistoryEntry { run: stored, mut notice, .. } =
                store.history_if_kept(position)?.ok_or_else(unservable)?;
            let (before, after, place) = (stored.placement.before.place, stored.after, portion.place);
            let is_new = before.since != after.place.since;
            // A copy that stands within a run is of another branch.
            if missing.hides(&stored) || (before < place && !is_new) || !portion.takes(stored.payload.length()) {
                break;
            }
            let (has_gap, floor) = (before > place && !is_new, missing.before(&stored).filter(|_| is_host));
            let floor = floor.filter(|floor| has_gap || *floor > if is_new { 0 } else { before.version });
            if has_gap && floor.is_none() {
                return Err(unservable());
            }
            let sign = |statement| CommitProof::seal(host, &env.key, &[statement]).swap_remove(0);
            let skip = floor.map(|floor| Skip {
                from: place,
                floor,
                word: sign(Statement::skip(&stream.name, place, &after, floor)),
            });
            let (run, life, placement) = (store.read_run_bytes(&stored)?, stored.life_before(&state), stored.placement);
            if has_rotated {
                let parsed = Run::from_bytes(&run).map_err(|_| unservable())?;
                let after = placement.state_after(StreamState { mark: placement.before, life: life.clone() }, &parsed);
                let statement = Statement::notice(&placement, &parsed, &after);
                if !self.checker(env, host).is_ok_and(|checker| checker.check(statement, &notice).is_ok()) {
                    // Our own word is given anew only for what one of our keys has signed.
                    let is_ours = is_host && env.keys.checker(host).check(statement, &notice).is_ok();
                    notice = is_ours.then(|| sign(statement)).ok_or_else(unservable)?;
                }
            }
            let carried = CarriedRun { host: host.clone(), era, placement, run, life, notice, skip };
            let from = if is_new { Place::default() } else { place };
            portion.push(encode(&Item::Run(carried.into())), (from, after.place), after.place.index - before.index);
        }
        Ok(())
    }

    /// After its host has had another key, finds out ahead of time whether our copy can serve from `place`. The host
    /// may be gone again by the time that the destination comes.
    pub(super) fn test_copy(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        subject: &Subject,
        place: Place,
    ) -> Result<()> {
        let host = subject.signer();
        let place = self.relay_store.get(subject).map_or(place, |relay_queue| place.max(relay_queue.spoiled));
        let is_untested = self.copies.get(subject).is_some_and(|copy| place < copy.sound_from);
        if !is_untested
            || host == env.name()
            || env.keys.of(host).len() < 2
            || self.servable(subject).reach(place) == place
        {
            return Ok(());
        }
        match self.fetch_runs(tables, env, subject, &mut Portion::of_one(host, place)) {
            Err(StoreError::Damaged(_)) => self.spoil(tables, env, subject),
            result => {
                result.map(|()| self.copies.get_mut(subject).into_iter().for_each(|copy| copy.sound_from = place))
            }
        }
    }

    /// Stops counting on what our copy has so far, so that neighbours send it for the relay store.
    fn spoil(&mut self, tables: &mut MeshTables, env: &Env, subject: &Subject) -> Result<()> {
        let Some(StreamRef { name, .. }) = self.stream_of(subject).map(|name| name.at(subject.signer())) else {
            return Ok(());
        };
        let head = self.copies.get(subject).map(|copy| copy.mark.place).unwrap_or_default();
        self.relay_store.open(tables, env, subject, Some(&name), self.era_of(subject).unwrap_or_default());
        self.stale.insert(subject.clone());
        self.relay_store.change(tables, subject, |_, relay_queue| {
            relay_queue.spoiled = head;
            Ok(())
        })?;
        Ok(())
    }
}

/// For the next parcels whose deltas have all been applied.
fn verdicts(store: &Store, route: &Route, portion: &mut Portion) -> Result<Vec<Unsealed>> {
    let (mut offset, mut bodies) = (portion.place.index, Vec::new());
    for owed in store.owed_after(&route.to, route.series, offset, PAGE)? {
        let Some(batches) = (owed.start <= offset).then(|| outcomes_of(store, &owed)).transpose()?.flatten() else {
            break;
        };
        let body = encode(&EnvelopeOutcomes { last: owed.last, batches });
        if !portion.takes_through(Place::after(owed.end), body.len() as u64) {
            break;
        }
        offset = owed.end;
        bodies.push((owed.start, owed.end, body));
    }
    Ok(bodies)
}

/// `None` while it is in the FIFO. There are none if some of its receipts have been lost.
fn outcomes_of(store: &Store, Owed { start, end, last, .. }: &Owed) -> Result<Option<Vec<SealedOutcomes>>> {
    let (mut next, mut batches) = (last.number + 1 - (end - start), Vec::new());
    while next <= last.number {
        match store.batch_receipts_from(last.lane.delta(next), 1)?.pop() {
            Some((through, BatchReceipt::Settled(sealed))) if BatchReceipt::outcomes(&sealed)?.first <= next => {
                next = through + 1;
                batches.push(sealed);
            }
            Some((_, BatchReceipt::Waiting { .. })) => return Ok(None),
            _ => return Ok((store.is_ordering() && store.staged() == 0).then(Vec::new)),
        }
    }
    Ok(Some(batches))
}
