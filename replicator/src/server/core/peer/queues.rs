//! The queues and settings that this server keeps for one peer, which outlive any connection.
//!
//! A peer may be reached over a *link* (a direct connection), through relays or by bundles (files),
//! and by several of them at once. All those ways work on the same queues, so what one has
//! delivered the others pass over. The outbox, which has the writes (*deltas*) for the peer's
//! streams, and the inbound queue of the peer's history are loaded from the store. What is kept
//! only to resume a connection is in memory, and a restart may lose it safely.
//!
//! The only write here is [`Queues::settle`], which verifies and records the peer's *outcomes* for
//! those deltas: committed, duplicate or rejected.

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{
    Outcomes, Pattern, ProofVerifier, PublicKey, SealedOutcomes, ServerName, Statement, StreamName,
    decode,
};

use super::caught_up::CaughtUp;
use super::room::Overdraft;
use crate::api::PeerSettings;
use crate::server::core::base::{Effects, Env, PeerError, Rate};
use crate::server::core::follower::{FollowerFifo, Renewals};
use crate::server::core::host::Lag;
use crate::server::core::origin::{Outbox, Settlement, Waiters};
use crate::server::core::recovery::AskingPeer;

/// What is kept for one peer, whether or not it is connected.
pub(crate) struct Queues {
    pub(crate) peer: ServerName,
    pub(crate) settings: PeerSettings,
    /// The deltas (writes) that were submitted here for streams that the peer hosts.
    pub(crate) outbox: Outbox,
    /// Checks the peer's signatures on outcomes, under any key that it has had. An outcome may have
    /// been signed before a rotation, though what carries it is under the present key.
    pub(crate) outcomes: ProofVerifier,
    /// The history that has come from the peer, and is not yet committed to the copies here.
    pub(crate) inbound: FollowerFifo,
    /// The reads of the peer's streams that it has yet to be told of, so that they do not expire.
    pub(crate) renewals: Renewals,
    pub(crate) catch_up: CaughtUp,
    /// How far the peer's copies are behind the streams hosted here.
    pub(crate) lag: Lag,
    /// The rate at which the peer acks deltas, of the outbox and of history together.
    pub(crate) drained: Rate,
    /// The start of the peer's message that the last connection did not finish. It is empty while
    /// there is an exchange, whose receiver has it.
    pub(super) partial_message: Vec<u8>,
    /// Whether the last message of ours that a connection left unacked was of deltas. The next
    /// connection then sends deltas first, so that the message can be resumed.
    pub(super) deltas_were_cut: bool,
    /// The size of the peer's last message if the disk had no room for it, or else 0. The disk
    /// counts as full for the peer until there is that much room.
    pub(super) turned_away_bytes: u64,
    pub(crate) overdraft: Overdraft,
    /// This server's former keys, as the peer last listed them. The list is only shown to
    /// operators.
    pub(crate) our_former_keys: Vec<PublicKey>,
    /// Whether the peer's release can decode erased deltas, by its link or else its announcements.
    pub(crate) knows_erasing: bool,
    /// Whether the peer is also reached through relays or bundles. The mesh sets this.
    pub(crate) is_meshed: bool,
    /// Whether a relay has a path to the peer now. The mesh sets this.
    pub(crate) is_near_by_relay: bool,
}

impl Queues {
    pub(super) fn load(
        store: &Store,
        env: &Env,
        out: &mut Effects,
        peer: &ServerName,
        settings: &PeerSettings,
    ) -> Result<Self> {
        Ok(Self {
            peer: peer.clone(),
            settings: settings.clone(),
            outbox: Outbox::load(store, env, out, peer)?,
            outcomes: env.keys.verifier(peer),
            inbound: FollowerFifo::load(store, peer)?,
            lag: Lag::load(store, peer, settings)?,
            renewals: Renewals::default(),
            catch_up: CaughtUp::default(),
            drained: Rate::default(),
            partial_message: Vec::new(),
            deltas_were_cut: false,
            turned_away_bytes: 0,
            overdraft: Overdraft::default(),
            our_former_keys: Vec::new(),
            knows_erasing: false,
            is_meshed: false,
            is_near_by_relay: false,
        })
    }

    /// The size of a message from the peer that waits for room on the disk.
    pub(crate) fn turned_away(&self, store: &Store, env: &Env) -> Option<u64> {
        Some(self.turned_away_bytes)
            .filter(|bytes| *bytes > 0 && !env.space(store).has_room_for(*bytes))
    }

    /// The parts that are needed to answer the peer's questions when it has lost data.
    pub(crate) fn as_asker(&mut self) -> AskingPeer<'_> {
        AskingPeer {
            peer: &self.peer,
            settings: &self.settings,
            knows_erasing: self.knows_erasing,
            outbox: &self.outbox,
            inbound: &mut self.inbound,
        }
    }

    /// Whether this server follows the peer's stream and, as far as it knows, may read it.
    pub(crate) fn copies(&self, stream: &StreamName) -> bool {
        let lists = [&self.settings.follow, &self.inbound.following().readable];
        lists.iter().all(|patterns| Pattern::any_matches(patterns, stream))
    }

    /// Records the peer's signed outcomes for the oldest deltas in the outbox that have none, and
    /// answers the requests that wait for them. Outcomes that have already come another way are
    /// ignored. `may_come` tells whether a stream's history can be expected by the way that these
    /// came.
    pub(crate) fn settle(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
        sealed: SealedOutcomes,
        may_come: impl Fn(&StreamName) -> bool,
    ) -> Result<(), PeerError> {
        self.outcomes.check(Statement::outcomes(env.name(), &sealed.encoded), &sealed.proof)?;
        let outcomes: Outcomes = decode(&sealed.encoded)?;
        let first = outcomes.lane.delta(outcomes.first);
        let batches = match self.outbox.batches_for(tables, outcomes) {
            Err(PeerError::Link { .. }) if self.outbox.has_settled(tables, env, first)? => {
                return Ok(());
            }
            batches => batches?,
        };
        // The outcomes cover several stored batches if those were merged for sending.
        let mut previous_last = None;
        for (batch, outcomes) in batches {
            let settlement = Settlement {
                host: &self.peer,
                last: batch.last,
                accepted_at: &|number| batch.time_of(number),
                payload: &batch.payload,
                outcomes: &outcomes,
                sealed: sealed.clone(),
                hashes: Default::default(),
            };
            settlement.record(tables, env, out, waiters, |stream| {
                self.copies(stream) && may_come(stream)
            })?;
            // A delta's receipt is looked for in the first batch that ends at or after it, so the
            // last batch's receipt serves them all.
            if let Some(previous) = previous_last {
                tables.receipts().delete_batch_receipt(previous);
            }
            previous_last = Some(batch.last);
            let acked = self.outbox.settled(tables, env, &batch)?;
            self.drained.add(env.elapsed(), acked);
            if self.knows_erasing {
                self.outbox.erase_uncommitted(tables, batch.end.deltas, &outcomes)?;
            }
        }
        Ok(())
    }
}
