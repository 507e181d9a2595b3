//! Deciding whether this server refuses a client's write (a *delta*). Nothing here changes any
//! state.
//!
//! An accepted delta is queued for its stream's *host*, the one server that orders that stream, and
//! is *unsettled* until the host has given its outcome. A refusal means that nothing was stored.
//! This server refuses what it cannot queue (no disk space, a full queue, a malformed delta), and
//! what it knows that the host would turn down. Whatever it does not know is left to the host: the
//! write is queued, and may be rejected later.
//!
//! Clients see only the first refusal that applies, so the order of the checks is behaviour.

use tidepost_queues::{IncarnationUnknown, Result, Store};
use tidepost_wire::{Change, Condition, Delta, DeltaId, Rejection, ServerName, StreamRef, limits};

use crate::api::{Refusal, Settings, Submission};
use crate::server::core::base::{Env, Mode};
use crate::server::core::origin::{KnownProducer, Lanes};
use crate::server::core::peer::{Peer, Peers, refused_as_twin};

/// How a delta's idempotency key or producer number relates to the unsettled deltas here.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum KeyUse {
    /// The delta is to be queued. If it is a duplicate after all, the host will find that out.
    New,
    /// The delta repeats this one, and shares its id and outcome.
    Repeats(DeltaId),
    /// An unsettled delta has the same idempotency key and other records.
    Conflicts,
}

/// Finds whether `delta` repeats an unsettled one. A repeat shares the first delta's outcome only
/// if the host is sure to treat the two alike.
pub(super) fn key_use(store: &Store, stream: &StreamRef, delta: &Delta) -> Result<KeyUse> {
    let Some(key) = delta.repeat_key() else {
        return Ok(KeyUse::New);
    };
    let Some(first) = store.unsettled_key(stream, key)? else {
        return Ok(KeyUse::New);
    };
    // A rejection has sent the producer back, so the queued write with this number will be rejected
    // too, and the retry must not share its outcome.
    if let Some(write) = delta.producer()
        && KnownProducer::load(store, stream, *write)?.is_set_back()
    {
        return Ok(KeyUse::New);
    }
    // Keys belong to one incarnation (lifetime) of a stream, and a delete in between starts
    // another.
    if first.deletes != store.own_deletes(stream)? {
        return Ok(KeyUse::New);
    }
    if first.content_hash != delta.content_hash() {
        let has_own_key = delta.idempotency_key().is_some();
        return Ok(if has_own_key { KeyUse::Conflicts } else { KeyUse::New });
    }
    Ok(if first.conditions_hash == delta.conditions_hash() {
        KeyUse::Repeats(first.id)
    } else {
        KeyUse::New
    })
}

/// A read-only view of all that the checks of a write depend on.
pub(crate) struct WriteChecks<'a> {
    pub(super) store: &'a Store,
    pub(super) env: &'a Env,
    pub(super) peers: &'a Peers,
    /// The deltas that are accepted and still only in memory, whose bytes count against a host's
    /// quota before they are stored.
    pub(super) lanes: &'a Lanes,
}

impl WriteChecks<'_> {
    /// Why a submission is refused, if it is. `delta` is the submission as it would be queued, and
    /// `group_bytes` is the size of all the writes that are accepted or refused with it.
    pub(super) fn refusal(
        &self,
        submission: &Submission,
        delta: &Delta,
        group_bytes: u64,
    ) -> Result<Option<Refusal>> {
        let stream = &submission.stream;
        match key_use(self.store, stream, delta)? {
            KeyUse::New => {}
            // A repeat stores nothing, so no limit applies to it.
            KeyUse::Repeats(_) => return Ok(None),
            KeyUse::Conflicts => return Ok(Some(Refusal::KeyReused)),
        }
        let frees_space = self.frees_space(stream, delta)?;
        let refusal = self
            .no_disk_space(group_bytes)
            .filter(|_| !frees_space)
            .or_else(|| (!self.env.may_write()).then_some(Refusal::NotWriting))
            .or_else(|| self.invalid(stream, delta))
            .or_else(|| refused_as_twin(&self.peers.present, self.env).map(|twin| twin.refusal))
            .or_else(|| self.refused_by_host(stream, delta))
            .or_else(|| self.stream_full(stream, delta));
        if refusal.is_some() {
            return Ok(refusal);
        }
        if let Some(full) = self.queue_full(&stream.host, frees_space)? {
            return Ok(Some(full));
        }
        if submission.needs_host && !self.host_answers(&stream.host) {
            return Ok(Some(Refusal::HostAway(stream.host.clone())));
        }
        Ok(self.foreseen_rejection(stream, delta)?.map(Refusal::Foreseen))
    }

    /// Why a delta cannot be queued here, whatever its host's grants and quota would say.
    pub(super) fn refusal_ignoring_host(
        &self,
        stream: &StreamRef,
        delta: &Delta,
    ) -> Result<Option<Refusal>> {
        let conflicts = key_use(self.store, stream, delta)? == KeyUse::Conflicts;
        let refusal =
            self.no_disk_space(delta.size() as u64).or_else(|| self.invalid(stream, delta));
        Ok(refusal.or(conflicts.then_some(Refusal::KeyReused)))
    }

    /// Whether an outcome from `host` may come in a moment, so that a write may wait for it.
    pub(super) fn outcome_is_near(&self, host: &ServerName) -> bool {
        match self.peers.get(host) {
            Some(peer) => {
                self.env.mode == Mode::Serve && (peer.is_near() || peer.queues.is_near_by_relay)
            }
            None => {
                host == self.env.name() && !self.store.paused() && self.store.recovering().is_none()
            }
        }
    }

    /// Whether `host` gives outcomes now. A link that is still being dialled does not count.
    fn host_answers(&self, host: &ServerName) -> bool {
        let is_linked = |peer: &Peer| peer.exchange().is_some() || peer.queues.is_near_by_relay;
        self.outcome_is_near(host) && self.peers.get(host).is_none_or(is_linked)
    }

    /// Whether the delta is a delete that is accepted even on a full disk or beyond a quota. One of
    /// a stream that has no copy here frees nothing here, and may use only half of the reserve.
    fn frees_space(&self, stream: &StreamRef, delta: &Delta) -> Result<bool> {
        if *delta.change() != Change::Delete {
            return Ok(false);
        }
        let has_room = self.env.space(self.store).room_to_half_reserve() > 0;
        Ok(has_room || self.store.stream_state(stream)?.life.is_some())
    }

    fn no_disk_space(&self, bytes: u64) -> Option<Refusal> {
        let space = self.env.space(self.store);
        (!space.has_room_for(bytes)).then(|| space.refusal())
    }

    /// Refuses a delta that is malformed, has an unknown host, or is too large for a stream here.
    fn invalid(&self, stream: &StreamRef, delta: &Delta) -> Option<Refusal> {
        if !delta.is_coherent() || !client_may_give(delta.conditions()) {
            return Some(Refusal::Incoherent);
        }
        if stream.host != *self.env.name() {
            let is_peer = self.peers.get(&stream.host).is_some();
            return (!is_peer).then(|| Refusal::NotAPeer(stream.host.clone()));
        }
        let records = delta.records();
        let limit = self.env.settings.max_delta;
        // The body is the records plus separators, so only a long body has to be measured.
        if records.body().len() as u64 <= limit {
            return None;
        }
        // Records that cannot be measured are not refused for their size.
        let bytes = records.check().unwrap_or(0) as u64;
        (bytes > limit).then_some(Refusal::TooLarge { bytes, limit })
    }

    /// Refuses what the host itself has ruled out: by its grants on a live link, or by refusing
    /// the link. While the host is merely unreachable, its writes are queued.
    fn refused_by_host(&self, stream: &StreamRef, delta: &Delta) -> Option<Refusal> {
        let host = self.peers.get(&stream.host)?;
        let Some(exchange) = host.exchange() else {
            return host.refusal_of_link(self.env);
        };
        let is_granted = exchange.grants().may_submit(&stream.name, delta);
        (!is_granted).then(|| Refusal::NotGranted(stream.clone()))
    }

    /// Refuses records for a stream of which its host keeps too much that it cannot trim.
    fn stream_full(&self, stream: &StreamRef, delta: &Delta) -> Option<Refusal> {
        if delta.records().count() == 0 {
            return None;
        }
        if let Some(host) = self.peers.get(&stream.host) {
            let is_full = host.exchange()?.full_streams().binary_search(&stream.name).is_ok();
            return is_full.then(|| Refusal::StreamFullAtHost(stream.clone()));
        }
        let group = self.env.full_streams.group_of(&stream.name)?;
        Some(Refusal::StreamFull {
            stream: stream.clone(),
            follower: group.follower.clone(),
            bytes: group.bytes,
            limit: self.env.full_streams.limit(),
        })
    }

    /// Refuses a write once the unsettled deltas and dead letters for `host` fill its quota. The
    /// new write is not counted, so that an empty queue takes a write of any legal size.
    fn queue_full(&self, host: &ServerName, frees_space: bool) -> Result<Option<Refusal>> {
        let peer = self.peers.get(host);
        let stored = match peer {
            Some(peer) => peer.queues.outbox.cursors().waiting().bytes,
            None => self.store.host_fifo_share(host),
        };
        // This runs for every write, and most servers have never had a dead letter to look up.
        let has_had_dead = self.store.dead_letters_made() > 0;
        let dead = if has_had_dead { self.store.dead_tally(host)?.bytes } else { 0 };
        let bytes = stored + self.lanes.unsealed_bytes(host) + dead;
        let space = self.env.space(self.store);
        let setting = self.env.settings.outbound_bytes;
        let limit = space.limit(setting);
        if bytes < limit {
            return Ok(None);
        }
        // Deletes are tiny, and may go as far beyond the quota as the largest write could.
        let largest_limit = Settings::chosen(setting).unwrap_or(space.largest_share());
        if frees_space && bytes < largest_limit.saturating_add(limits::MESSAGE_BYTES as u64) {
            return Ok(None);
        }
        let link = peer.and_then(|peer| peer.last_error(self.store, self.env));
        Ok(Some(Refusal::QueueFull { host: host.clone(), bytes, limit, link }))
    }

    /// The rejection that the host would give a producer's write. A host that answers is left to
    /// judge the number itself, since the producer may have written through other servers too.
    fn foreseen_rejection(&self, stream: &StreamRef, delta: &Delta) -> Result<Option<Rejection>> {
        let Some(write) = delta.producer() else {
            return Ok(None);
        };
        let known = KnownProducer::load(self.store, stream, *write)?;
        let objection = known.predicted_rejection();
        // Within one incarnation a producer's epoch only rises, so a stale epoch is certain.
        if matches!(objection, Some(Rejection::StaleEpoch { .. })) && known.knows_incarnation() {
            return Ok(objection);
        }
        let closed = self.known_closed(stream, delta)?;
        Ok(closed.or(objection.filter(|_| !self.host_answers(&stream.host))))
    }

    /// The rejection of an append to a stream that the local copy proves to be closed.
    fn known_closed(&self, stream: &StreamRef, delta: &Delta) -> Result<Option<Rejection>> {
        let change = delta.change();
        let state = self.store.stream_state(stream)?;
        // A write that closes may repeat the one that closed the stream. Only the host can tell.
        let Some(tail) = state.tail().filter(|tail| tail.closed && !change.ends_stream()) else {
            return Ok(None);
        };
        // A create or delete from this server may have replaced the stream that the copy shows.
        let may_be_replaced = match self.store.incarnation_unknown(stream)? {
            Some(IncarnationUnknown::UntilCopied(index)) => index > state.mark.place.index,
            Some(IncarnationUnknown::UntilSettled(_)) => true,
            None => false,
        };
        let is_certain = self.peers.is_copied(stream)
            && !may_be_replaced
            && change.creates().is_none()
            && !self.store.is_broken(stream)?;
        Ok(is_certain.then_some(Rejection::Closed(tail)))
    }
}

/// Whether a client may set these conditions. Some are only the server's to add, and an overlong
/// sequence would make a delta that its host cannot decode.
fn client_may_give(conditions: &[Condition]) -> bool {
    conditions.iter().all(|condition| match condition {
        Condition::Sequence(bytes) => bytes.len() <= limits::SEQUENCE_BYTES,
        Condition::Once(_) | Condition::AtTail { .. } | Condition::Producer(_) => true,
        _ => false,
    })
}
