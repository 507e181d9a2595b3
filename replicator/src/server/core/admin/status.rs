//! Building the server's [`Status`], from which `tidepost status`, its diagnosis of problems, and
//! the metrics are made.
//!
//! This file only reads. The status includes writes that are not on disk yet, so the caller must
//! wait for a sync before it shows one. Its lists of streams are capped, so its cost does not grow
//! with their number.

use std::collections::BTreeMap;

use tidepost_queues::{DeadLetter, DeadQueue, Result, Store};
use tidepost_wire::ServerName;

use super::depth::{SentLogDepths, depth_of};
use super::peer_status::status_of_peer;
use super::recovery::recovery_status;
use super::trust::Trust;
use crate::api::{
    DeadLetters, Depth, DiskStatus, Exit, FormerPeer, Health, HeldTrim, Recovering, Refusals,
    Status,
};
use crate::server::core::base::Env;
use crate::server::core::mesh::Mesh;
use crate::server::core::peer::{Peers, refused_as_twin};

/// The most broken streams that a status names.
const BROKEN_LISTED: usize = 1000;
/// The most streams with a gap that a status names.
const GAPS_LISTED: usize = 100;

/// A read-only view of all that a status reports on.
pub(crate) struct StatusSources<'a> {
    pub(crate) store: &'a Store,
    pub(crate) env: &'a Env,
    pub(crate) peers: &'a Peers,
    pub(crate) mesh: &'a Mesh,
    pub(crate) trust: &'a Trust,
    /// The refusals since the start, counted by reason.
    pub(crate) refusals: &'a [Refusals],
    /// The streams that the retention rules could not trim.
    pub(crate) blocked_trims: &'a [HeldTrim],
    /// Whether free space was down to the reserve at the last measurement.
    pub(crate) is_disk_full: bool,
    /// How the server's previous process ended, if there was one.
    pub(crate) last_exit: Option<Exit>,
}

impl StatusSources<'_> {
    pub(crate) fn status(&self) -> Result<Status> {
        let Self { store, env, peers, mesh, trust, .. } = *self;
        let inbound_from = self.inbound_by_sender()?;
        let recovering = recovery_status(store, env, peers)?;
        let relay = mesh.relay_depths(env);
        let space = env.space(store);
        let status_of = |peer| status_of_peer(store, env, peers, mesh, trust, peer, &relay);
        Ok(Status {
            name: env.name().clone(),
            new_key: env.lineage.has_lost_key().then(|| env.key.public()),
            health: self.health(recovering.as_ref()),
            recovering,
            relay: total(&relay),
            relay_limit_bytes: mesh.relay_limit(store, env),
            relay_oversize_bytes: mesh.relay_oversize(store, env),
            refused: self.refusals.to_vec(),
            archive_reads: store.all_batches_read(),
            recent_records: store.recent_records(),
            streams_with_gaps: store.streams_with_gaps(GAPS_LISTED)?,
            held_trims: self.blocked_trims.to_vec(),
            full_streams: env.full_streams.status(env.name()),
            is_current: true,
            former_peers: self.former_peers()?,
            time: env.now.wall,
            started_at: env.clock.wall_time_of(env.clock.started_at()),
            last_exit: self.last_exit,
            paused: store.paused(),
            inbound: total(&inbound_from),
            inbound_from,
            dead: self.dead_letters()?,
            dead_letters_made: store.dead_letters_made(),
            // The largest value means that the disk has not been measured.
            free_bytes: Some(env.disk.free).filter(|bytes| *bytes != u64::MAX),
            // Only the runtime knows the files.
            disk: DiskStatus::default(),
            reserve_bytes: space.reserve(),
            outbound_limit_bytes: space.limit(env.settings.outbound_bytes),
            signatures: env.key.signatures(),
            syncs: store.syncs(),
            broken_count: store.broken_count(),
            broken: store
                .broken_after(None, BROKEN_LISTED)?
                .into_iter()
                .map(|broken| broken.stream)
                .collect(),
            peers: peers.present.values().map(status_of).collect::<Result<_>>()?,
        })
    }

    /// The most serious condition that the server is in.
    fn health(&self, recovering: Option<&Recovering>) -> Health {
        if self.is_disk_full {
            Health::DiskFull
        } else if refused_as_twin(&self.peers.present, self.env).is_some() {
            Health::Twin
        } else if recovering.is_some() {
            Health::Recovering
        } else {
            Health::Ready
        }
    }

    /// What is on disk here and not yet committed, by the server that sent it. A sender counts both
    /// for its writes (deltas) to streams that this server orders, and for the history of its own
    /// streams that are followed here.
    fn inbound_by_sender(&self) -> Result<BTreeMap<ServerName, Depth>> {
        let as_host = self.store.host_fifo_by_origin()?;
        let as_follower = self.peers.present.iter().filter_map(|(host, peer)| {
            let inbound = &peer.queues.inbound;
            Some((host.clone(), inbound.tally(), inbound.runs_from(0).next()?.arrived))
        });
        let mut depths = BTreeMap::<ServerName, Depth>::new();
        for (sender, tally, oldest) in as_host.into_iter().chain(as_follower) {
            let depth = depths.entry(sender).or_default();
            *depth = *depth + depth_of(tally, Some(oldest), self.env.steady());
        }
        Ok(depths)
    }

    fn dead_letters(&self) -> Result<Vec<DeadLetters>> {
        let mut all = Vec::new();
        for DeadQueue { host, tally, .. } in self.store.dead_queues()? {
            let DeadLetter { id, cause, time, .. } = self.store.oldest_dead_letter(&host)?;
            let depth = depth_of(tally, Some(time), self.env.steady());
            all.push(DeadLetters { host, depth, oldest: id, cause });
        }
        Ok(all)
    }

    /// The former peers for which some deltas still have no outcome.
    fn former_peers(&self) -> Result<Vec<FormerPeer>> {
        let mut all = Vec::new();
        for (name, outbox) in &self.peers.former {
            if outbox.cursors().waiting().deltas > 0 {
                let SentLogDepths { outbound, unsettled } =
                    SentLogDepths::of(self.store, outbox, self.env.steady())?;
                all.push(FormerPeer { name: name.clone(), outbound, unsettled });
            }
        }
        Ok(all)
    }
}

fn total(depths: &BTreeMap<ServerName, Depth>) -> Depth {
    depths.values().fold(Depth::default(), |sum, depth| sum + *depth)
}
