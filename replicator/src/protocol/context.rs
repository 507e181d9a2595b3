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
use super::mesh::Arrival;
use super::{Action, Changed, ConnectionId, Now, Reply, Ticket};
use crate::{Applies, Event, Refusals, Settings};

pub(super) enum DeferredTask {
    /// The sent logs may be older than what their hosts have been sent.
    DoubtOutboxes,
    /// A stream's losing branch is to be erased, and this repair then told to go on.
    Cut(StreamRef, Ticket, Place),
    /// A stream has been repaired, so what the links know of it is void.
    Repaired(StreamRef),
}

pub(crate) struct Context {
    pub(super) settings: Settings,
    pub(super) key: SecretKey,
    pub(super) instance: Instance,
    /// Of the cluster's coordinator that this is, or 0.
    pub(super) epoch: u64,
    pub(super) keys: KnownKeys,
    /// Our own, and those of other servers that have had more than one key.
    pub(super) lineage: Lineage,
    pub(super) lineages: Vec<Lineage>,
    pub(super) applies: Applies,
    pub(super) store: Store,
    /// On the disk, when it was last measured.
    pub(super) free_bytes: u64,
    pub(super) now: Now,
    pub(super) clock: SteadyClock,
    /// The commit index is on disk through here.
    pub(super) committed: Position,
    /// Some part stopped at its budget, and has more to do at once.
    pub(super) busy: bool,
    /// What keeping the states of copies has put into the open transaction.
    pub(super) folded_cost: u64,
    /// False from the start of a recovery until its end is on disk. Nothing is admitted, applied or fed meanwhile.
    pub(super) is_ordering: bool,
    pub(super) pending_peers: BTreeMap<ServerName, PendingPeer>,
    /// The end of the host's FIFO at this start.
    pub(super) fifo_at_start: u64,
    /// What the core has to do for a part that cannot reach the others.
    pub(super) errands: Vec<DeferredTask>,
    /// What the connection that is being read has brought for the mesh.
    pub(super) arrivals: Vec<Arrival>,
    pub(super) refusals: Vec<Refusals>,
    /// For jitter and eras, which need not be secret.
    pub(super) rng: fastrand::Rng,
    gate: Gate<Effect>,
    actions: VecDeque<Action>,
}

impl Context {
    pub(super) fn new(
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

    pub(super) fn name(&self) -> &ServerName {
        &self.settings.name
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.now.elapsed
    }

    /// The time for every age and time to live.
    pub(super) fn steady(&self) -> SteadyTime {
        self.clock.now()
    }

    pub(super) fn set_time(&mut self, now: Now) {
        self.now = now;
        self.clock.advance(now);
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(super) fn send(&mut self, connection: ConnectionId, frame: Frame) {
        self.act(Action::Send(connection, frame));
    }

    /// Sends a last frame, and closes.
    pub(super) fn part(&mut self, connection: ConnectionId, frame: Frame) {
        self.send(connection, frame);
        self.act(Action::Close(connection));
    }

    pub(super) fn report(&mut self, event: Event) {
        if let Event::Refused { reason, detail, .. } = &event {
            Refusals::add(&mut self.refusals, reason, 1, detail);
        }
        self.act(Action::Report(event));
    }

    pub(super) fn refuse(&mut self, peer: Option<&ServerName>, reason: &'static str, detail: String) {
        self.report(Event::Refused { peer: peer.cloned(), reason, detail });
    }

    /// Of this server or of a peer.
    pub(super) fn present_key(&self, server: &ServerName) -> Option<&PublicKey> {
        self.keys.of(server).first()
    }

    /// As many as are told.
    pub(super) fn former_keys(&self, server: &ServerName) -> Vec<PublicKey> {
        self.keys.of(server).iter().skip(1).take(tidepost_wire::limits::FORMER_KEYS).copied().collect()
    }

    pub(super) fn next_serial(&mut self) -> Serial {
        self.store.next_serial(self.now.wall)
    }

    /// Voids the open invites, and all that relays hold from or for the streams here.
    pub(super) fn begin_era(&mut self) {
        self.store.begin_era(Era(self.rng.u64(1..)));
    }

    pub(super) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(super) fn after_sync(&mut self, effect: Effect) {
        self.gate.hold(&self.store, effect);
    }

    /// Wakes the readers of these streams, and lets notices leave, once the history so far is on disk.
    pub(super) fn tell_of_commit(&mut self, changed: Vec<Changed>) {
        self.after_sync(Effect::Committed(self.store.position(), changed));
    }

    /// The same for a change that is not a new run.
    pub(super) fn tell_of_change(&mut self, stream: &StreamRef) {
        self.tell_of_commit(vec![Changed { stream: stream.clone(), newest: None }]);
    }

    pub(super) fn reply(&mut self, ticket: Ticket, reply: Reply) {
        self.after_sync(Effect::Reply(ticket, reply));
    }

    pub(super) fn next_effect(&mut self) -> Option<Durable<Effect>> {
        self.gate.release(&self.store)
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.gate.is_empty() && self.actions.is_empty() && self.store.is_synced()
    }
}
