//! What a node can say of itself. The answers include writes that are not yet on disk, so a caller
//! passes a barrier before it shows them.

use std::collections::BTreeMap;

use tidepost_queues::{DeadLetter, DeadQueue, KnownKeys, Result, Rows, Tally};
use tidepost_wire::{Position, StreamRef, Timestamp};

use super::origin::Outbox;
use super::peer::Peer;
use super::{Changed, Core};
use crate::{DeadLetters, Depth, FormerPeer, Head, Health, PeerStatus, Status, reading};

const BROKEN_LISTED: usize = 1000;
/// The longest run that is kept in memory for the readers who wait on its stream.
const NEWEST_BYTES: u64 = 32 << 10;

impl Core {
    pub fn rows(&self) -> &Rows {
        &self.cx.store
    }

    /// The commit index is on disk through here.
    pub fn committed(&self) -> Position {
        self.cx.committed
    }

    pub fn keys(&self) -> &KnownKeys {
        &self.cx.keys
    }

    /// Where a stream stands, with or without its tentative deltas.
    pub fn head(&self, stream: &StreamRef, tentative: bool) -> Result<Head> {
        let (committed, broken) =
            (self.cx.store.stream_state(stream)?, self.cx.store.broken(stream)?.map(|broken| broken.reason));
        let max_delta = (stream.host == *self.cx.name()).then_some(self.cx.settings.max_delta);
        let is_copied = self.peers.get(&stream.host).is_some_and(|host| host.queues.copies(&stream.name));
        let mut head = Head {
            broken,
            max_delta,
            is_copied,
            missing: self.cx.store.missing(stream)?,
            ..Head::of(stream.clone(), committed)
        };
        if let Some(replica) = self.peers.get(&stream.host).map(|host| &host.queues.replica) {
            head.max_delta = replica.following().max_delta;
            for held in replica
                .tentative(&stream.name)
                .take_while(|held| tentative && !self.cx.store.paused() && held.start.is_none())
            {
                head.state = held.state_after();
                head.tentative.push(held.run.clone());
            }
        }
        Ok(head)
    }

    /// Where a stream stands after a change that is on disk, whatever has been written since. If its
    /// newest run is short, the head holds that too. It is `None` where only [`Core::head`] can tell.
    pub fn head_after(&self, change: &Changed) -> Option<Head> {
        let ((position, state), store) = (change.newest.as_ref()?, &self.cx.store);
        let (now, run) = (self.head(&change.stream, false).ok()?, store.history_if_kept(*position).ok()??.run);
        let is_short = run.payload.length() <= NEWEST_BYTES && state.life.is_some();
        let newest = if is_short { reading::deltas_of(store, &run, true).ok()? } else { Vec::new() };
        let is_sound = now.broken.is_none()
            && now.committed.mark.place.index >= state.mark.place.index
            && now.committed.mark.place.since == state.mark.place.since;
        is_sound.then(|| Head { committed: state.clone(), state: state.clone(), newest: newest.into(), ..now })
    }

    pub fn status(&self) -> Result<Status> {
        let (store, mut inbound_from) = (&self.cx.store, BTreeMap::<_, Depth>::new());
        let as_follower = self.peers.iter().filter_map(|(host, peer)| {
            let replica = &peer.queues.replica;
            Some((host.clone(), replica.tally(), replica.runs_from(0).next()?.arrived))
        });
        for (from, tally, oldest) in store.host_fifo_by_origin()?.into_iter().chain(as_follower) {
            let depth = inbound_from.entry(from).or_default();
            *depth = *depth + self.depth(tally, Some(oldest));
        }
        let dead = store.dead_queues()?.into_iter().map(|DeadQueue { host, tally, .. }| {
            let DeadLetter { id, cause, time, .. } = store.oldest_dead_letter(&host)?;
            Ok(DeadLetters { host, depth: self.depth(tally, Some(time)), oldest: id, cause })
        });
        let former =
            self.former.iter().filter(|(_, outbox)| outbox.cursors().waiting().deltas > 0).map(|(name, outbox)| {
                let (outbound, unsettled) = self.depths(outbox)?;
                Ok(FormerPeer { name: name.clone(), outbound, unsettled })
            });
        let recovering = self.recovering();
        Ok(Status {
            name: self.cx.name().clone(),
            health: match recovering {
                _ if self.was_full => Health::DiskFull,
                Some(_) => Health::Recovering,
                None => Health::Ready,
            },
            recovering,
            archive_reads: store.all_batches_read(),
            recent_records: store.recent_records(),
            held_trims: self.sweep.held.clone(),
            is_current: true,
            former_peers: former.collect::<Result<_>>()?,
            time: self.cx.now.wall,
            started_at: self.started.wall,
            last_exit: self.last_exit,
            paused: store.paused(),
            inbound: inbound_from.values().fold(Depth::default(), |sum, depth| sum + *depth),
            inbound_from,
            dead: dead.collect::<Result<_>>()?,
            dead_letters_made: store.dead_letters_made(),
            free_bytes: Some(self.cx.free_bytes).filter(|bytes| *bytes != u64::MAX),
            reserve_bytes: self.cx.reserve(),
            outbound_limit_bytes: self.cx.settings.outbound_bytes,
            signatures: self.cx.key.signatures(),
            syncs: store.syncs(),
            broken_count: store.broken_count(),
            broken: store.broken_after(None, BROKEN_LISTED)?.into_iter().map(|broken| broken.stream).collect(),
            peers: self.peers.values().map(|peer| self.peer_status(peer)).collect::<Result<_>>()?,
        })
    }

    fn peer_status(&self, peer: &Peer) -> Result<PeerStatus> {
        let (now, queues) = (self.cx.elapsed(), &peer.queues);
        let (outbound, unsettled) = self.depths(&queues.outbox)?;
        let (cursors, (lag, lag_since)) = (queues.outbox.cursors(), queues.lag.waiting());
        let sender = peer.exchange().map(|exchange| exchange.sender());
        Ok(PeerStatus {
            name: queues.peer.clone(),
            link: peer.state(),
            live: peer.heard_at().is_some_and(|heard| now < heard + queues.settings.link.expire_after),
            down_for: peer.down_for(now),
            expect_offline: queues.settings.expect_offline,
            outbound,
            unsettled,
            outcome_wait: queues.outbox.outcome_wait(now),
            kept: self.depth(cursors.settled - cursors.floor, None),
            follower_lag: self.depth(lag, lag_since),
            lag_known: queues.lag.goal(&self.cx).is_some(),
            behind: self.has_links() && peer.is_behind(now - self.started.elapsed),
            drain_per_s: queues.drained.per_s(now),
            in_flight: sender.map_or(0, |sender| sender.in_flight()),
            window: sender.map_or(0, |sender| sender.window()),
            window_bytes: sender.map_or(0, |sender| sender.window_bytes()),
            ack_delay: sender.and_then(|sender| sender.ack_delay()),
            retry_in: peer.retry_at().filter(|_| self.has_links()).map(|due| due.saturating_sub(now)),
            has_damage: peer.exchange().is_some_and(|exchange| exchange.damage().is_some()),
            last_error: peer.last_error(&self.cx),
        })
    }

    /// What is outbound, and what is unsettled.
    fn depths(&self, outbox: &Outbox) -> Result<(Depth, Depth)> {
        let outbound = self.depth(outbox.cursors().outbound(), outbox.oldest_outbound(&self.cx)?);
        Ok((outbound, self.depth(outbox.cursors().unsettled(), outbox.oldest_unsettled(&self.cx)?)))
    }

    fn depth(&self, Tally { deltas, bytes }: Tally, oldest: Option<Timestamp>) -> Depth {
        Depth { deltas, bytes, oldest: oldest.filter(|_| deltas > 0).map(|time| self.cx.now.wall.since(time)) }
    }
}
