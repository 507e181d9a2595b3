//! What a node can say of itself. The answers include writes that are not yet on disk, so a caller
//! passes a barrier before it shows them.

use std::collections::BTreeMap;

use tidepost_queues::{DeadLetter, DeadQueue, KnownKeys, Result, Rows, SteadyTime, Tally};
use tidepost_wire::{Position, ServerName, StreamRef};

use crate::api::{DeadLetters, Depth, FormerPeer, Head, Health, PeerStatus, Status, reading};
use crate::server::core::Core;
use crate::server::core::base::Changed;
use crate::server::core::history::broken;
use crate::server::core::origin::Outbox;
use crate::server::core::peer::{Peer, refused_as_twin};

const BROKEN_LISTED: usize = 1000;
/// The longest run that is kept in memory for the readers who wait on its stream.
const NEWEST_BYTES: u64 = 32 << 10;
/// The streams with a gap that a status names.
const NAMED_GAPS: usize = 100;

impl Core {
    pub fn rows(&self) -> &Rows {
        &self.store
    }

    /// The commit index is on disk through here.
    pub fn committed(&self) -> Position {
        self.env.committed()
    }

    pub fn keys(&self) -> &KnownKeys {
        &self.env.keys
    }

    /// Where a stream stands, with or without its tentative deltas.
    pub fn head(&self, stream: &StreamRef, tentative: bool) -> Result<Head> {
        let (committed, broken) =
            (self.store.stream_state(stream)?, broken(&self.store, stream)?.map(|broken| broken.reason));
        let max_delta = (stream.host == *self.env.name()).then_some(self.env.settings.max_delta);
        let is_copied = self.peers.get(&stream.host).is_some_and(|host| host.queues.copies(&stream.name));
        let mut head = Head {
            broken,
            max_delta,
            is_copied,
            missing: self.store.missing(stream)?,
            ..Head::of(stream.clone(), committed)
        };
        if let Some(inbound) = self.peers.get(&stream.host).map(|host| &host.queues.inbound) {
            head.max_delta = inbound.following().max_delta;
            for held in inbound
                .tentative(&stream.name)
                .take_while(|held| tentative && !self.store.paused() && held.start.is_none())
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
        let ((position, state), store) = (change.newest.as_ref()?, &self.store);
        let (now, run) = (self.head(&change.stream, false).ok()?, store.history_if_kept(*position).ok()??.run);
        let is_short = run.payload.length() <= NEWEST_BYTES && state.life.is_some();
        let newest = if is_short { reading::deltas_of(store, &run, true).ok()? } else { Vec::new() };
        let is_sound = now.broken.is_none()
            && now.committed.mark.place.index >= state.mark.place.index
            && now.committed.mark.place.since == state.mark.place.since;
        is_sound.then(|| Head { committed: state.clone(), state: state.clone(), newest: newest.into(), ..now })
    }

    pub fn status(&self) -> Result<Status> {
        let (store, mut inbound_from) = (&self.store, BTreeMap::<_, Depth>::new());
        let as_follower = self.peers.iter().filter_map(|(host, peer)| {
            let inbound = &peer.queues.inbound;
            Some((host.clone(), inbound.tally(), inbound.runs_from(0).next()?.arrived))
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
        let (recovering, relay) = (self.recovering(), self.mesh.relay_depths(&self.env));
        Ok(Status {
            name: self.env.name().clone(),
            health: match recovering {
                _ if self.was_full => Health::DiskFull,
                _ if refused_as_twin(&self.peers, &self.env).is_some() => Health::Twin,
                Some(_) => Health::Recovering,
                None => Health::Ready,
            },
            recovering,
            relay: relay.values().fold(Depth::default(), |sum, depth| sum + *depth),
            relay_limit_bytes: self.env.settings.relay_bytes,
            refused: self.out.refusals().to_vec(),
            archive_reads: store.all_batches_read(),
            recent_records: store.recent_records(),
            streams_with_gaps: store.streams_with_gaps(NAMED_GAPS)?,
            held_trims: self.sweep.held.clone(),
            is_current: true,
            former_peers: former.collect::<Result<_>>()?,
            time: self.env.now.wall,
            started_at: self.env.clock.wall_time_of(self.env.clock.started_at()),
            last_exit: self.last_exit,
            paused: store.paused(),
            inbound: inbound_from.values().fold(Depth::default(), |sum, depth| sum + *depth),
            inbound_from,
            dead: dead.collect::<Result<_>>()?,
            dead_letters_made: store.dead_letters_made(),
            free_bytes: Some(self.env.free_bytes).filter(|bytes| *bytes != u64::MAX),
            reserve_bytes: self.env.space(&self.store).reserve(),
            outbound_limit_bytes: self.env.settings.outbound_bytes,
            signatures: self.env.key.signatures(),
            syncs: store.syncs(),
            broken_count: store.broken_count(),
            broken: store.broken_after(None, BROKEN_LISTED)?.into_iter().map(|broken| broken.stream).collect(),
            peers: self.peers.values().map(|peer| self.peer_status(peer, &relay)).collect::<Result<_>>()?,
        })
    }

    fn peer_status(&self, peer: &Peer, relay: &BTreeMap<ServerName, Depth>) -> Result<PeerStatus> {
        let (now, queues) = (self.env.elapsed(), &peer.queues);
        let (outbound, unsettled) = self.depths(&queues.outbox)?;
        let (cursors, (lag, lag_since)) = (queues.outbox.cursors(), queues.lag.waiting());
        let sender = peer.exchange().map(|exchange| exchange.sender());
        let (name, expire_after) = (&queues.peer, queues.settings.link.expire_after);
        let heard =
            peer.heard_at().map(|heard| now - heard).into_iter().chain(self.mesh.heartbeat_age(&self.env, name)).min();
        let is_behind =
            || peer.is_behind(now - self.started.elapsed) || self.mesh.is_behind(&self.env, &self.peers, name);
        Ok(PeerStatus {
            name: queues.peer.clone(),
            link: peer.state(),
            key: queues.settings.key,
            forgotten_keys: queues
                .our_former_keys
                .iter()
                .filter(|key| !self.env.keys.of(self.env.name()).contains(key))
                .copied()
                .collect(),
            uncarried: (lag.deltas > 0 && sender.is_none()).then(|| self.mesh.uncarried(&self.env, name)).flatten(),
            live: heard.is_some_and(|age| age < expire_after),
            heard: heard.map(|age| age.min(expire_after)),
            via: self.env.settings.via(name).cloned().collect(),
            is_near: queues.is_near_by_relay,
            is_bundled: self.mesh.is_bundled(name),
            relayed: cursors.relayed.saturating_sub(cursors.acked.deltas).min(outbound.deltas),
            relay: relay.get(name).copied().unwrap_or_default(),
            down_for: peer.down_for(now),
            expect_offline: queues.settings.expect_offline,
            outbound,
            unsettled,
            outcome_wait: queues.outbox.outcome_wait(now),
            kept: self.depth(cursors.settled - cursors.floor, None),
            follower_lag: self.depth(lag, lag_since),
            lag_known: queues.lag.goal(&self.store).is_some(),
            behind: self.has_links() && is_behind(),
            drain_per_s: queues.drained.per_s(now),
            in_flight: sender.map_or(0, |sender| sender.in_flight()),
            window: sender.map_or(0, |sender| sender.window()),
            window_bytes: sender.map_or(0, |sender| sender.window_bytes()),
            ack_delay: sender.and_then(|sender| sender.ack_delay()),
            retry_in: peer.retry_at().filter(|_| self.has_links()).map(|due| due.saturating_sub(now)),
            lacks: peer.capabilities().map(|on_link| on_link.complement().names()),
            twins: peer.twin_statuses(&self.env),
            has_damage: peer.exchange().is_some_and(|exchange| exchange.damage().is_some())
                || self.mesh.damage(name).is_some(),
            last_error: self.mesh.damage(name).cloned().or_else(|| peer.last_error(&self.store, &self.env)),
        })
    }

    /// What is outbound, and what is unsettled.
    fn depths(&self, outbox: &Outbox) -> Result<(Depth, Depth)> {
        let outbound = self.depth(outbox.cursors().outbound(), outbox.oldest_outbound(&self.store)?);
        Ok((outbound, self.depth(outbox.cursors().unsettled(), outbox.oldest_unsettled(&self.store)?)))
    }

    fn depth(&self, Tally { deltas, bytes }: Tally, oldest: Option<SteadyTime>) -> Depth {
        Depth { deltas, bytes, oldest: oldest.filter(|_| deltas > 0).map(|time| self.env.steady().since(time)) }
    }
}
