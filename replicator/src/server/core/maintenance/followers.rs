//! Finding the followers that would miss records if a stream's oldest records were removed
//! (*trimmed*) here, at its *host*, the server that they copy it from.
//!
//! Both the retention rules and an operator's trim ask this before they remove anything. A follower
//! that misses records gets a permanent gap in its copy. This file only reads.

use tidepost_queues::{Result, Store, StreamRow};
use tidepost_wire::{Position, ServerName, StreamRef};

use crate::server::core::base::Env;
use crate::server::core::mesh::Mesh;
use crate::server::core::peer::{Peer, Peers};

/// A read-only view of how far each follower has copied.
#[derive(Clone, Copy)]
pub(crate) struct FollowerProgress<'a> {
    /// The peers, which know the progress that was made over links.
    pub(crate) peers: &'a Peers,
    /// The mesh, which knows the progress that was made through relays and bundle files.
    pub(crate) mesh: &'a Mesh,
}

impl FollowerProgress<'_> {
    /// The followers that have yet to copy `stream` through the run (a group of consecutive writes)
    /// at `position` in the list of all committed runs. A stream that is hosted elsewhere has no
    /// followers here.
    pub(crate) fn lacking(
        self,
        store: &Store,
        env: &Env,
        stream: &StreamRef,
        position: Position,
    ) -> impl Iterator<Item = ServerName> {
        let is_hosted = stream.host == *env.name();
        let lacks = move |name, peer: &Peer| {
            // Without a link, a follower's lag starts at the first run that it lacks, which may be
            // of another stream. The ends of its copies, which it has reported through the mesh,
            // are exact for each stream.
            let has_copied = || {
                peer.exchange().is_none()
                    && self.mesh.has_copied(store, env, name, stream, position)
            };
            is_hosted && peer.queues.lag.needs(&stream.name, position) && !has_copied()
        };
        let lacking = self.peers.present.iter().filter(move |(name, peer)| lacks(name, peer));
        lacking.map(|(name, _)| name.clone())
    }

    /// Whether a follower that may have a copy of a deleted stream has yet to get its delete, which
    /// is at `position`. A peer that has never connected, and has no other way here, has no copy.
    pub(super) fn may_need_delete(
        self,
        store: &Store,
        env: &Env,
        row: &StreamRow,
        position: Position,
    ) -> Result<bool> {
        for name in self.lacking(store, env, &row.stream, position) {
            let is_reached = self
                .peers
                .get(&name)
                .is_some_and(|peer| peer.exchange().is_some() || peer.queues.is_meshed);
            if is_reached || store.follower_cursor(&name)?.is_some() {
                return Ok(true);
            }
        }
        Ok(self.mesh.has_lagging_copy(&row.stream.name))
    }
}
