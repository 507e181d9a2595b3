//! What every part of the protocol works with: the store, the time, and the two ways out.
//!
//! An [`Action`] leaves at once. An [`Effect`] vouches for something, so it waits behind the gate
//! until all that was written before it is on disk.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tidepost_queues::{Durable, Gate, KnownKeys, PendingPeer, Result, SteadyTime, Store};
use tidepost_wire::{
    Era, Frame, Instance, Lineage, Place, Position, PublicKey, SecretKey, Serial, ServerName, StreamRef,
};

use super::clock::SteadyClock;
use super::effect::Effect;
use super::io::{Action, Changed, ConnectionId, Now, Reply, Ticket};
use crate::api::{Applies, Event, Refusals, Settings};
use crate::server::core::mesh::Arrival;

pub(crate) enum DeferredTask {
    /// The sent logs may be older than what their hosts have been sent.
    DoubtOutboxes,
    /// A stream's losing branch is to be erased, and this repair then told to go on.
    Cut(StreamRef, Ticket, Place),
    /// A stream has been repaired, so what the links know of it is void.
    Repaired(StreamRef),
}

pub(crate) struct Context {
    pub(crate) settings: Settings,
    pub(crate) key: SecretKey,
    pub(crate) instance: Instance,
    /// Of the cluster's coordinator that this is, or 0.
    pub(crate) epoch: u64,
    pub(crate) keys: KnownKeys,
    /// Our own, and those of other servers that have had more than one key.
    pub(crate) lineage: Lineage,
    pub(crate) lineages: Vec<Lineage>,
    pub(crate) applies: Applies,
    pub(crate) store: Store,
    /// On the disk, when it was last measured.
    pub(crate) free_bytes: u64,
    pub(crate) now: Now,
    pub(crate) clock: SteadyClock,
    /// The commit index is on disk through here.
    pub(crate) committed: Position,
    /// Some part stopped at its budget, and has more to do at once.
    pub(crate) busy: bool,
    /// What keeping the states of copies has put into the open transaction.
    pub(crate) folded_cost: u64,
    /// False from the start of a recovery until its end is on disk. Nothing is admitted, applied or fed meanwhile.
    pub(crate) is_ordering: bool,
    pub(crate) pending_peers: BTreeMap<ServerName, PendingPeer>,
    /// The end of the host's FIFO at this start.
    pub(crate) fifo_at_start: u64,
    /// What the core has to do for a part that cannot reach the others.
    pub(crate) errands: Vec<DeferredTask>,
    /// What the connection that is being read has brought for the mesh.
    pub(crate) arrivals: Vec<Arrival>,
    pub(crate) refusals: Vec<Refusals>,
    /// For jitter and eras, which need not be secret.
    pub(crate) rng: fastrand::Rng,
    gate: Gate<Effect>,
    actions: VecDeque<Action>,
}

impl Context {
    pub(crate) fn new(
        settings: Settings,
        key: SecretKey,
        instance: Instance,
        applies: Applies,
        store: Store,
        now: Now,
        rng: fastrand::Rng,
    ) -> Result<Self> {
        let (committed, gate, actions) = (store.position(), Gate::default(), VecDeque::new());
        Ok(Self {
            clock: SteadyClock::load(&store, now)?,
            is_ordering: store.recovering().is_none(),
            epoch: 0,
            pending_peers: BTreeMap::new(),
            fifo_at_start: store.host_fifo().end,
            errands: Vec::new(),
            arrivals: Vec::new(),
            refusals: Vec::new(),
            lineage: Lineage::default(),
            lineages: Vec::new(),
            settings,
            key,
            instance,
            keys: KnownKeys::default(),
            applies,
            store,
            free_bytes: u64::MAX,
            now,
            committed,
            busy: true,
            folded_cost: 0,
            rng,
            gate,
            actions,
        })
    }

    pub(crate) fn name(&self) -> &ServerName {
        &self.settings.name
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.now.elapsed
    }

    /// The time for every age and time to live.
    pub(crate) fn steady(&self) -> SteadyTime {
        self.clock.now()
    }

    pub(crate) fn set_time(&mut self, now: Now) {
        self.now = now;
        self.clock.advance(now);
    }

    pub(crate) fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(crate) fn send(&mut self, connection: ConnectionId, frame: Frame) {
        self.act(Action::Send(connection, frame));
    }

    /// Sends a last frame, and closes.
    pub(crate) fn part(&mut self, connection: ConnectionId, frame: Frame) {
        self.send(connection, frame);
        self.act(Action::Close(connection));
    }

    pub(crate) fn report(&mut self, event: Event) {
        if let Event::Refused { reason, detail, .. } = &event {
            Refusals::add(&mut self.refusals, reason, 1, detail);
        }
        self.act(Action::Report(event));
    }

    pub(crate) fn refuse(&mut self, peer: Option<&ServerName>, reason: &'static str, detail: String) {
        self.report(Event::Refused { peer: peer.cloned(), reason, detail });
    }

    /// Of this server or of a peer.
    pub(crate) fn present_key(&self, server: &ServerName) -> Option<&PublicKey> {
        self.keys.of(server).first()
    }

    /// As many as are told.
    pub(crate) fn former_keys(&self, server: &ServerName) -> Vec<PublicKey> {
        self.keys.of(server).iter().skip(1).take(tidepost_wire::limits::FORMER_KEYS).copied().collect()
    }

    pub(crate) fn next_serial(&mut self) -> Serial {
        self.store.next_serial(self.now.wall)
    }

    /// Voids the open invites, and all that relays hold from or for the streams here.
    pub(crate) fn begin_era(&mut self) {
        self.store.begin_era(Era(self.rng.u64(1..)));
    }

    pub(crate) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(crate) fn after_sync(&mut self, effect: Effect) {
        self.gate.hold(&self.store, effect);
    }

    /// Wakes the readers of these streams, and lets notices leave, once the history so far is on disk.
    pub(crate) fn tell_of_commit(&mut self, changed: Vec<Changed>) {
        self.after_sync(Effect::Committed(self.store.position(), changed));
    }

    /// The same for a change that is not a new run.
    pub(crate) fn tell_of_change(&mut self, stream: &StreamRef) {
        self.tell_of_commit(vec![Changed { stream: stream.clone(), newest: None }]);
    }

    pub(crate) fn reply(&mut self, ticket: Ticket, reply: Reply) {
        self.after_sync(Effect::Reply(ticket, reply));
    }

    pub(crate) fn next_effect(&mut self) -> Option<Durable<Effect>> {
        self.gate.release(&self.store)
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.gate.is_empty() && self.actions.is_empty() && self.store.is_synced()
    }
}
