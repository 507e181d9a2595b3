//! What is kept for one peer, whichever way it is reached.

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{
    Outcomes, Pattern, ProofVerifier, PublicKey, SealedOutcomes, ServerName, Statement, StreamName, decode,
};

use super::caught_up::CaughtUp;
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
    pub(crate) outbox: Outbox,
    /// For its outcomes, under any key that it has had. The link or the waybill is under its present one.
    pub(crate) outcomes: ProofVerifier,
    pub(crate) inbound: FollowerFifo,
    pub(crate) renewals: Renewals,
    pub(crate) catch_up: CaughtUp,
    pub(crate) lag: Lag,
    pub(crate) drained: Rate,
    /// The start of a message that the last connection did not finish.
    pub(crate) partial: Vec<u8>,
    /// Whether the message of ours that it cut off was of deltas. That kind goes first, to be resumed.
    pub(crate) deltas_were_cut: bool,
    /// The size of a message that the disk had no room for. The peer gets no credit until it has.
    pub(crate) turned_away: u64,
    /// The keys that it has last said that this server once had.
    pub(crate) our_former_keys: Vec<PublicKey>,
    /// Whether it is also reached through relays or bundles, and whether a relay has a path to it now.
    pub(crate) is_meshed: bool,
    pub(crate) is_near_by_relay: bool,
}

impl Queues {
    pub(crate) fn load(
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
            partial: Vec::new(),
            deltas_were_cut: false,
            turned_away: 0,
            our_former_keys: Vec::new(),
            is_meshed: false,
            is_near_by_relay: false,
        })
    }

    /// The size of a message from the peer that waits for room on the disk.
    pub(crate) fn turned_away(&self, store: &Store, env: &Env) -> Option<u64> {
        Some(self.turned_away).filter(|bytes| *bytes > 0 && !env.space(store).has_room_for(*bytes))
    }

    pub(crate) fn as_asker(&mut self) -> AskingPeer<'_> {
        AskingPeer { peer: &self.peer, settings: &self.settings, outbox: &self.outbox, inbound: &mut self.inbound }
    }

    /// Whether this server keeps a copy of the peer's stream, as far as it knows.
    pub(crate) fn copies(&self, stream: &StreamName) -> bool {
        let lists = [&self.settings.follow, &self.inbound.following().readable];
        lists.iter().all(|patterns| Pattern::any_matches(patterns, stream))
    }

    /// Takes the outcomes of the oldest unsettled batch. Those that have come by another way are passed over.
    /// `may_come` tells of which streams a copy can be expected by this way.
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
            Err(PeerError::Link { .. }) if self.outbox.has_settled(tables, env, first)? => return Ok(()),
            batches => batches?,
        };
        let mut earlier = None;
        for (batch, outcomes) in batches {
            let (host, last, accepted_at, payload) =
                (&self.peer, batch.last, &|number| batch.time_of(number), &batch.payload);
            let settlement = Settlement {
                host,
                last,
                accepted_at,
                payload,
                outcomes: &outcomes,
                sealed: sealed.clone(),
                hashes: Default::default(),
            };
            settlement.record(tables, env, out, waiters, |stream| self.copies(stream) && may_come(stream))?;
            // A receipt is looked for in the first batch that ends at or after its delta, so the last serves all.
            earlier.replace(last).inspect(|earlier| tables.receipts().delete_batch_receipt(*earlier));
            let acked = self.outbox.settled(tables, env, &batch)?;
            self.drained.add(env.elapsed(), acked);
        }
        Ok(())
    }
}
