//! Accepting deltas from applications.

use tidepost_queues::{BatchReceipt, Result, Unpinned, UnsettledKey, Waits};
use tidepost_wire::{Change, Condition, Delta, DeltaId, Producer, Rejection, ServerName, StreamRef, limits};

use crate::api::{Event, Progress, Receipt, Refusal, Submission};
use crate::server::core::base::{Env, Reply, Ticket};
use crate::server::core::origin::{KnownProducer, Waiter, incarnation_pin};
use crate::server::core::peer::{Peer, refused_as_twin};
use crate::server::core::{Core, Mode};

/// Submissions that are accepted together or refused together.
pub(crate) type Group = Vec<(Ticket, Submission)>;

/// How a submission stands to those with its idempotency key that are still unsettled here.
enum Standing {
    New,
    Joins(DeltaId),
    Clashes,
}

impl Core {
    /// A refusal by the host may be old. So a write waits while the host is asked again.
    pub(crate) fn submit(&mut self, group: Group) -> Result<()> {
        let (now, has_links) = (self.env.elapsed(), self.has_links());
        let mut hosts = group.iter().map(|(_, submission)| &submission.stream.host);
        let awaited = hosts.find(|host| {
            self.parked.contains_key(host)
                || (has_links && self.peers.get_mut(host).is_some_and(|host| host.ask_again(now)))
        });
        match awaited.cloned() {
            Some(host) => self.parked.entry(host).or_default().push(group),
            None => self.accept_or_refuse(group)?,
        }
        Ok(())
    }

    /// Lets the writes go on whose hosts have answered, or will not.
    pub(crate) fn unpark(&mut self) -> Result<()> {
        let is_awaited = |host: &ServerName| !self.stopping && self.peers.get(host).is_some_and(Peer::awaits_answer);
        let groups: Vec<_> =
            self.parked.extract_if(.., |host, _| !is_awaited(host)).flat_map(|(_, groups)| groups).collect();
        groups.into_iter().try_for_each(|group| self.accept_or_refuse(group))
    }

    pub(crate) fn cancel(&mut self, ticket: Ticket) {
        self.shared.waiters.remove(ticket);
        self.cancel_repair(ticket);
        self.mesh.end_export(ticket);
        self.parked
            .values_mut()
            .for_each(|groups| groups.retain(|group| group.first().is_none_or(|(first, _)| *first != ticket)));
    }

    fn accept_or_refuse(&mut self, group: Group) -> Result<()> {
        let bytes = group.iter().map(|(_, submission)| submission.records.body().len() as u64).sum();
        let deltas: Vec<_> = group.iter().map(|(_, submission)| delta_of(submission, None)).collect();
        for ((_, Submission { stream, needs_host, .. }), delta) in group.iter().zip(&deltas) {
            let refusal = match self.standing(stream, delta)? {
                Standing::New => match self.refusal(stream, delta, bytes)? {
                    None if *needs_host && !self.host_answers(&stream.host) => {
                        Some(Refusal::HostAway(stream.host.clone()))
                    }
                    None => self.foreseen(stream, delta)?.map(Refusal::Foreseen),
                    refusal => refusal,
                },
                Standing::Joins(_) => None,
                Standing::Clashes => Some(Refusal::KeyReused),
            };
            if let Some(refusal) = refusal {
                let detail = format!("a write: {refusal}");
                self.out.report(Event::Refused { peer: None, reason: reason(&refusal), detail });
                group.iter().for_each(|(ticket, _)| self.out.refuse_write(*ticket, refusal.clone()));
                return Ok(());
            }
        }
        group
            .into_iter()
            .zip(deltas)
            .try_for_each(|((ticket, submission), delta)| self.accept(ticket, submission, delta))
    }

    /// A repeat joins the first only if the host would be sure to treat the two alike. Otherwise it
    /// is queued too, and the host finds out whether it is a duplicate.
    fn standing(&self, stream: &StreamRef, delta: &Delta) -> Result<Standing> {
        let Some(first) = delta.repeat_key().map(|key| self.store.unsettled_key(stream, key)).transpose()?.flatten()
        else {
            return Ok(Standing::New);
        };
        if let Some(write) = delta.producer()
            && KnownProducer::load(&self.store, stream, *write)?.is_set_back()
        {
            return Ok(Standing::New);
        }
        Ok(match (first.deletes == self.store.own_deletes(stream)?, first.content == delta.content()) {
            (true, false) if delta.idempotency_key().is_some() => Standing::Clashes,
            (true, true) if first.terms == delta.terms() => Standing::Joins(first.id),
            _ => Standing::New,
        })
    }

    /// `group_bytes` is the size of all that stands or falls with the delta.
    fn refusal(&self, stream: &StreamRef, delta: &Delta, group_bytes: u64) -> Result<Option<Refusal>> {
        let (host, settings) = (&stream.host, &self.env.settings);
        let waiting = match (self.unfit(stream, delta, group_bytes), self.peers.get(host)) {
            (Some(full @ Refusal::DiskFull { .. }), _) => return Ok(Some(full)),
            _ if self.mode == Mode::Inspect || self.stopping => return Ok(Some(Refusal::NotWriting)),
            (Some(refusal), _) => return Ok(Some(refusal)),
            _ if let Some(twin) = refused_as_twin(&self.peers, &self.env) => return Ok(Some(twin.refusal)),
            (None, Some(peer)) => match refusal_by(&self.env, peer, stream, delta) {
                Some(refusal) => return Ok(Some(refusal)),
                None => peer.queues.outbox.cursors().waiting().bytes,
            },
            (None, None) => self.store.host_fifo_share(host),
        };
        // The last write may pass the limit, so that even an empty queue takes one of any legal size.
        let bytes = waiting + self.lanes.unsealed_bytes(host) + self.store.dead_tally(host)?.bytes;
        let (limit, link) =
            (settings.outbound_bytes, || self.peers.get(host).and_then(|host| host.last_error(&self.store, &self.env)));
        Ok((bytes >= limit).then(|| Refusal::QueueFull { host: host.clone(), bytes, limit, link: link() }))
    }

    /// Whether an outcome from `host` may come in a moment.
    fn outcome_is_near(&self, host: &ServerName) -> bool {
        match self.peers.get(host) {
            Some(peer) => self.mode == Mode::Serve && (peer.is_near() || peer.queues.is_near_by_relay),
            None => host == self.env.name() && !self.store.paused() && self.store.recovering().is_none(),
        }
    }

    /// The same, but a link that is still being dialled does not count.
    fn host_answers(&self, host: &ServerName) -> bool {
        let is_linked = |peer: &Peer| peer.exchange().is_some() || peer.queues.is_near_by_relay;
        self.outcome_is_near(host) && self.peers.get(host).is_none_or(is_linked)
    }

    /// What the host would have against a producer's write. While the host answers, it judges the number itself, since
    /// the producer may have written through other servers too.
    fn foreseen(&self, stream: &StreamRef, delta: &Delta) -> Result<Option<Rejection>> {
        let Some(write) = delta.producer() else { return Ok(None) };
        let known = KnownProducer::load(&self.store, stream, *write)?;
        let objection = known.predicted_rejection();
        if matches!(objection, Some(Rejection::StaleEpoch { .. })) && known.knows_incarnation() {
            return Ok(objection);
        }
        let closed = self.known_closed(stream, delta)?;
        Ok(closed.or(objection.filter(|_| !self.host_answers(&stream.host))))
    }

    /// The rejection of an append that is meant for the copy here, if that is closed. A write that closes may be a
    /// repeat of the one that closed the stream, which only the host can tell.
    fn known_closed(&self, stream: &StreamRef, delta: &Delta) -> Result<Option<Rejection>> {
        let (store, change) = (&self.store, delta.change());
        let state = store.stream_state(stream)?;
        let Some(tail) = state.tail().filter(|tail| tail.closed && !change.ends_stream()) else { return Ok(None) };
        let is_copied = self.peers.get(&stream.host).is_some_and(|host| host.queues.copies(&stream.name));
        let may_be_replaced = match store.unpinned(stream)? {
            Some(Unpinned::UntilCopied(index)) => index > state.mark.place.index,
            Some(Unpinned::UntilSettled(_)) => true,
            None => false,
        };
        let is_certain = is_copied && !may_be_replaced && change.creates().is_none() && !store.is_broken(stream)?;
        Ok(is_certain.then_some(Rejection::Closed(tail)))
    }

    pub fn follows_dead_letter(&self, stream: &StreamRef, write: Producer) -> Result<bool> {
        Ok(KnownProducer::load(&self.store, stream, write)?.follows_dead_letter())
    }

    /// Why the delta cannot be queued here, whatever its host and its quota would say.
    fn unfit(&self, stream: &StreamRef, delta: &Delta, group_bytes: u64) -> Option<Refusal> {
        let (records, limit) = (delta.records(), self.env.settings.max_delta);
        if !self.env.space(&self.store).has_room_for(group_bytes) {
            Some(self.env.space(&self.store).refusal())
        } else if !delta.is_coherent() || !may_be_given(delta.conditions()) {
            Some(Refusal::Incoherent)
        } else if stream.host != *self.env.name() {
            (!self.peers.contains_key(&stream.host)).then(|| Refusal::NotAPeer(stream.host.clone()))
        } else {
            // The body holds separators too, so only a long one has to be measured.
            let bytes = if records.body().len() as u64 > limit { records.check().unwrap_or(0) as u64 } else { 0 };
            (bytes > limit).then_some(Refusal::TooLarge { bytes, limit })
        }
    }

    pub(crate) fn refusal_of_requeue(&self, submission: &Submission) -> Result<Option<Refusal>> {
        let (stream, delta) = (&submission.stream, &delta_of(submission, None));
        let clashes = matches!(self.standing(stream, delta)?, Standing::Clashes);
        Ok(self.unfit(stream, delta, delta.size() as u64).or(clashes.then_some(Refusal::KeyReused)))
    }

    /// Queues a dead letter as a new delta, for the incarnation of its stream that is known now.
    pub(crate) fn enter_again(&mut self, submission: &Submission) -> Result<DeltaId> {
        self.enter(submission, delta_of(submission, None)).map(|(id, _)| id)
    }

    /// Gives the delta's id, and whether it is new and has not joined another.
    fn enter(&mut self, submission: &Submission, mut delta: Delta) -> Result<(DeltaId, bool)> {
        let stream = &submission.stream;
        if let Standing::Joins(id) = self.standing(stream, &delta)? {
            self.out.report(Event::Duplicates { from: self.env.name().clone(), deltas: 1 });
            self.shared.waiters.joined(id);
            return Ok((id, false));
        }
        if self.peers.get(&stream.host).is_some_and(|host| host.queues.copies(&stream.name))
            && let Some(pin) = incarnation_pin(&mut self.store.origin(), stream, delta.change())?
        {
            delta = delta_of(submission, Some(pin));
        }
        Ok((self.add_to_lane(stream, delta)?, true))
    }

    fn accept(&mut self, ticket: Ticket, submission: Submission, delta: Delta) -> Result<()> {
        let write = delta.producer().copied();
        let ((id, is_submitter), host) = (self.enter(&submission, delta)?, &submission.stream.host);
        let known = write.map(|write| KnownProducer::load(&self.store, &submission.stream, write)).transpose()?;
        let is_doubted = known.as_ref().is_some_and(|known| known.predicted_rejection().is_some());
        let last_seq = known.filter(|_| !is_doubted).and_then(|known| known.accept(&mut self.store.origin()));
        if let Some(write) = write.filter(|_| is_doubted) {
            self.shared.waiters.track_doubted_write(id, write);
        }
        let progress = if host == self.env.name() { Progress::Acked } else { Progress::Queued };
        let waits = self.outcome_is_near(host) && !submission.wait.is_zero();
        let receipt =
            Receipt { joined: !is_submitter, last_seq, is_doubted, ..Receipt::new(id, submission.stream, progress) };
        if waits {
            let deadline = self.env.elapsed().saturating_add(submission.wait);
            self.shared.waiters.add(ticket, Waiter { receipt, deadline, is_write: true, is_submitter });
        } else {
            self.out.reply(&self.store, ticket, Reply::Receipt(receipt));
        }
        Ok(())
    }

    pub(crate) fn add_to_lane(&mut self, stream: &StreamRef, delta: Delta) -> Result<DeltaId> {
        if self.lanes.is_full(&stream.host, &delta) {
            self.seal(&stream.host)?;
        }
        let (key, change) =
            (delta.repeat_key().map(|key| (key, delta.content(), delta.terms())), delta.change().clone());
        let id = self.lanes.add(&mut self.store.origin(), stream, delta);
        if change == Change::Delete {
            self.store.origin().count_own_delete(stream)?;
        }
        if (change.creates().is_some() || change == Change::Delete) && stream.host != self.env.settings.name {
            self.store.origin().set_unpinned(stream, Some(Unpinned::UntilSettled(id)));
        }
        if let Some((key, content, terms)) = key {
            let unsettled = UnsettledKey { content, terms, deletes: self.store.own_deletes(stream)?, id };
            self.store.origin().set_unsettled_key(stream, key, &unsettled);
        }
        Ok(id)
    }

    pub(crate) fn seal_all(&mut self) -> Result<()> {
        self.lanes.unsealed().iter().try_for_each(|host| self.seal(host))
    }

    /// Deltas for a stream hosted here go straight into the FIFO, like any others that arrive.
    fn seal(&mut self, host: &ServerName) -> Result<()> {
        let Some(batch) = self.lanes.seal(&self.store, &self.env, host)? else {
            return Ok(());
        };
        match self.peers.get_mut(host) {
            Some(peer) => peer.queues.outbox.enqueue(&mut self.store.origin(), &self.env, &mut self.out, &batch),
            None => {
                let waits = Waits::Fifo(self.store.host_fifo().end);
                self.store.receipts().set_batch_receipt(batch.last(), BatchReceipt::submitted(&batch, waits));
                self.shared.fifo.enqueue(&mut self.store.host(), &self.env, &mut self.out, batch, Vec::new())
            }
        }
    }
}

fn delta_of(submission: &Submission, pin: Option<Condition>) -> Delta {
    let conditions = submission
        .key
        .map(Condition::Once)
        .into_iter()
        .chain(submission.conditions.iter().cloned())
        .chain(pin)
        .collect();
    Delta::new(submission.change.clone(), conditions, submission.records.clone())
}

/// Some conditions are only the server's to add, and a long one would make a head that its host cannot decode.
fn may_be_given(conditions: &[Condition]) -> bool {
    conditions.iter().all(|condition| match condition {
        Condition::Sequence(bytes) => bytes.len() <= limits::SEQUENCE_BYTES,
        Condition::Once(_) | Condition::AtTail { .. } | Condition::Producer(_) => true,
        _ => false,
    })
}

/// The word by which a refusal is counted.
fn reason(refusal: &Refusal) -> &'static str {
    match refusal {
        Refusal::NotAPeer(_) => "not_a_peer",
        Refusal::NotGranted(_) | Refusal::Unwelcome(_) => "not_granted",
        Refusal::Twin { .. } => "twin",
        Refusal::TooLarge { .. } => "too_large",
        Refusal::QueueFull { .. } => "queue_full",
        Refusal::DiskFull { .. } => "disk_full",
        Refusal::KeyReused => "key_reused",
        Refusal::Incoherent => "malformed",
        Refusal::NotWriting => "not_writing",
        Refusal::HostAway(_) => "host_away",
        Refusal::Foreseen(_) => "producer",
    }
}

/// A write is refused only on the host's word. While that is not known, it is queued.
fn refusal_by(env: &Env, host: &Peer, stream: &StreamRef, delta: &Delta) -> Option<Refusal> {
    match host.exchange() {
        Some(exchange) => {
            (!exchange.grants().may_submit(&stream.name, delta)).then(|| Refusal::NotGranted(stream.clone()))
        }
        None => host.refusal_of_link(env),
    }
}
