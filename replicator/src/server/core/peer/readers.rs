//! Wakes the sleeping peers that may read new history, and spares the others from looking at it.
//!
//! The *commit index* lists every *run* (consecutive writes to one stream) that has committed here.
//! Each follower's lag and sender go through that index. With many peers, this file goes through it
//! once for all, and *routes* each run to the peers that are granted its stream. A follower then
//! passes over every position that was routed to others.

use std::collections::HashMap;

use tidepost_queues::{Result, Store};
use tidepost_wire::{Position, ServerName, StreamName};

use super::present::PresentPeers;
use crate::server::core::base::{Effects, Env};

/// The most entries of the commit index that are routed in one turn of the core.
const ENTRIES_PER_TURN: u64 = 4096;
/// The most names of streams and of their readers that are cached.
const CACHED_NAMES: usize = 64 << 10;

/// The peers that may read each stream which has changed lately.
#[derive(Default)]
pub(crate) struct Readers {
    by_stream: HashMap<StreamName, Vec<ServerName>>,
    /// The number of names in `by_stream`.
    names: usize,
}

impl Readers {
    /// Starts again from the end of the commit index, because the peers or their grants may have
    /// changed.
    pub(crate) fn restart(&mut self, store: &Store, env: &mut Env, peers: &mut PresentPeers) {
        *self = Self::default();
        env.routed = store.position();
        for peer in peers.values_mut() {
            peer.queues.lag.forget_routing(env.routed);
        }
    }

    /// Routes the next runs, and asks for another turn if more are left.
    pub(crate) fn route(
        &mut self,
        store: &Store,
        env: &mut Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
    ) -> Result<()> {
        if !peers.may_sleep(env) {
            return Ok(());
        }
        let last = store.position().0.min(env.routed.0 + ENTRIES_PER_TURN);
        for position in (env.routed.0 + 1..=last).map(Position) {
            let run = store.summary_at(position)?;
            if let Some(run) = run.filter(|run| run.stream.host == *env.name()) {
                for reader in self.of(peers, run.stream.name) {
                    let reader =
                        peers.get_mut(reader).expect("a change of the peers restarts this");
                    reader.queues.lag.note_routed(position);
                }
            }
            env.routed = position;
        }
        out.work_again_if(env.routed < store.position());
        Ok(())
    }

    fn of(&mut self, peers: &PresentPeers, stream: StreamName) -> &[ServerName] {
        if self.names > CACHED_NAMES {
            *self = Self::default();
        }
        self.by_stream.entry(stream).or_insert_with_key(|stream| {
            let may_read =
                peers.values().filter(|peer| peer.queues.settings.grants.may_read(stream));
            let readers: Vec<_> = may_read.map(|peer| peer.queues.peer.clone()).collect();
            self.names += 1 + readers.len();
            readers
        })
    }
}
