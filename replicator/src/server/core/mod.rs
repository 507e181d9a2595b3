//! The whole protocol of one server, as a state machine that owns no socket, thread or clock.
//!
//! A *driver* is the code that runs the state machine, [`Core`], and does its I/O. It repeats four
//! things: it gives [`Core::handle`] what has happened, calls [`Core::work`], performs each
//! [`Core::next_action`], and when its disk writer is free hands it [`Core::take_commit`]. The
//! server's runtime and the simulator are the two drivers. This module is public for the simulator
//! alone, and may change in any release.
//!
//! # The way of a delta
//!
//! A *delta* is one write to one stream. Its *origin* is the server that accepts it from a client,
//! the stream's *host* is the one server that orders it, and *followers* copy it. Unlike in Raft,
//! there is no quorum, and a delta is applied (given its place and outcome) before it is committed
//! (stored in the history). No ack or outcome leaves before what it reports is on disk.
//!
//! | Step | At | Where |
//! |---|---|---|
//! | 1. Accepted | origin | `writes::submit` accepts it, and `origin::lanes` numbers and seals it |
//! | 1. Queued | origin | `origin::outbox` stores it, and `origin::delta_sender` sends it |
//! | 2. Admitted | host | `host::admit` checks it, and `host::fifo` stores it |
//! | 3. Applied | host | `host::applied`, by `host::append_rules` and `host::apply_hook` |
//! | 4. Sent | host | `host::history_sender` |
//! | 5. Stored | follower | `follower::history_receiver` checks it, `follower::fifo` stores it |
//! | 6. Tentative | follower | `follower::fifo` shows it to readers who ask |
//! | 7. Committed | host | `host::round` signs and stores it |
//! | 7. Notified | host | `host::history_sender` (notices), `host::outcome_sender` (outcomes) |
//! | 8. Committed | follower | `follower::fifo` moves it to the history |
//! | 8. Settled | origin | `origin::settle` records the outcome |
//!
//! Steps 2, 3 and 7 share one transaction if a delta finds the host's FIFO empty, and so do steps 5
//! and 8 if a run comes with its notice.
//!
//! # The folders
//!
//! `base` imports none of the others. Each other folder imports only from those that stand before
//! it in this table, and none of them knows [`Core`].
//!
//! | Folder | Owns |
//! |---|---|
//! | `base` | Inputs and actions, the time, and the effects that wait for a sync |
//! | `link` | Moving messages over one connection: windows, acks and resends |
//! | `history` | What hosts and followers both do with committed history |
//! | `origin`, `host`, `follower` | The three parts that a server plays for a delta |
//! | `recovery` | Getting data back from peers after a loss, and repairs |
//! | `revocations` | Keeping at peers what an operator has taken away, so that no restore undoes it |
//! | `peer` | Each peer's connection, and giving each frame to its part |
//! | `mesh` | Replication through relays and bundle files |
//! | `writes` | Accepting applications' writes, and their receipts |
//! | `maintenance` | Expiry, retention, compaction and other background jobs |
//! | `admin` | Operators' requests, the status, and who the peers are |
//!
//! [`Core`] owns the parts and only connects them. `dispatch` routes each input, with the help of
//! `connections`, `bundles` and `configure`. `turn` has the order of work and the timers, `release`
//! delivers what waited for a sync, and `queries` has the read-only accessors.

mod admin;
mod base;
mod bundles;
mod configure;
mod connections;
mod dispatch;
mod follower;
mod history;
mod host;
mod link;
mod maintenance;
mod mesh;
mod origin;
mod peer;
mod queries;
mod recovery;
mod release;
mod revocations;
mod turn;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{CommitNumber, Disk, LastShutdown, Loss, Result, Store};
use tidepost_wire::{Hash, Instance, SecretKey};

pub use self::admin::QueueCursor;
use self::admin::{Trust, recover_if_data_was_lost};
pub use self::base::{
    Action, Changed, Connected, ConnectionId, Input, LEAST_RESERVE, Mode, Now, Reply, Ticket,
    Tuning, UPTIME_AGE,
};
use self::base::{Effects, Env, Random};
use self::history::StateReplay;
use self::host::HostFifo;
use self::maintenance::{DiskWatch, Folding, Forgetting, Retention, StreamExpiry, Upkeep};
use self::mesh::{Mesh, SERIAL_LEAP};
use self::origin::{Lanes, Waiters};
use self::peer::{Peers, Readers, Shared};
use self::revocations::ReturnedTrims;
pub use self::writes::read_receipt;
use self::writes::{AwaitingRoom, ParkedWrites, WriteGroup, WritePath, submit_group};
use crate::api::{Applies, Exit, Settings};

/// One server's protocol state. After an error from any method that changes it, the core must be
/// dropped. What it had not committed is then lost, but nobody was told that it was stored.
pub struct Core {
    /// The tables, with the one open transaction that every part writes to.
    store: Store,
    /// The settings, keys, clocks and free space, which the parts read. Only the core changes them.
    env: Env,
    /// All that the parts have asked to be sent, answered or reported.
    out: Effects,
    trust: Trust,
    peers: Peers,
    readers: Readers,
    /// The host's FIFO and the waiting requests, which all peers' traffic reaches.
    shared: Shared,
    mesh: Mesh,
    /// The deltas that have been accepted and not yet signed and stored. It is empty when a commit
    /// is taken.
    lanes: Lanes,
    parked: ParkedWrites,
    awaiting_room: AwaitingRoom,
    forgetting: Forgetting,
    state_replay: StateReplay,
    upkeep: Upkeep,
    retention: Retention,
    returned_trims: ReturnedTrims,
    expiry: StreamExpiry,
    folding: Folding,
    disk_watch: DiskWatch,
    /// How the server's previous process ended, or `None` if that is not known.
    last_exit: Option<Exit>,
    /// Whether `configure` has run once, so that a later call is a change and not the start.
    is_configured: bool,
    /// When the lazy writes in the open transaction, which nobody waits for, get a commit of their
    /// own. It is `None` if there are none.
    save_lazy_writes_at: Option<Duration>,
    /// Until this commit is on disk, no write commits in the transaction that queues it.
    queue_only_through: CommitNumber,
}

impl Core {
    /// Opens the server's store on `disk`, and resumes from what is there.
    ///
    /// `seed` is the source of all the core's randomness. It must be secret, and different at every
    /// start.
    pub fn open(
        disk: Arc<dyn Disk>,
        key: SecretKey,
        settings: Settings,
        applies: Applies,
        mode: Mode,
        seed: [u8; 32],
        now: Now,
    ) -> Result<Self> {
        let mut store = Store::open(disk, &settings.name)?;
        let last_exit = record_start(&mut store, &applies, mode)?;
        let numbers = StartNumbers::from_seed(&seed);
        store.begin_branch(numbers.branch);

        let instance = Instance { id: numbers.instance, started_at: now.wall };
        let random = Random::with_seed(numbers.random_seed);
        let mut env = Env::new(settings.clone(), key, instance, applies, &store, now, random)?;
        env.mode = mode;
        let mut out = Effects::default();
        out.work_again();
        // The leap is random, so that two starts from one backup do not give out the same serials.
        store.mesh().skip_lost_serials(now.wall, env.random.within(SERIAL_LEAP));
        // The mesh needs the keys in order to load.
        let mut trust = Trust::new(settings);
        trust.resolve(&mut store, &mut env, &mut out)?;

        let mut core = Self {
            shared: Shared { fifo: HostFifo::load(&store), waiters: Waiters::default() },
            mesh: Mesh::load(&store, &env)?,
            forgetting: Forgetting::load(&store)?,
            state_replay: StateReplay::start(&env),
            store,
            env,
            out,
            trust,
            peers: Peers::default(),
            readers: Readers::default(),
            lanes: Lanes::new(seed),
            parked: ParkedWrites::default(),
            awaiting_room: AwaitingRoom::default(),
            upkeep: Upkeep::new(&seed),
            retention: Retention::default(),
            returned_trims: ReturnedTrims::new(),
            expiry: StreamExpiry::default(),
            folding: Folding::default(),
            disk_watch: DiskWatch::default(),
            last_exit,
            is_configured: false,
            save_lazy_writes_at: None,
            queue_only_through: CommitNumber::default(),
        };
        core.configure()?;
        recover_if_data_was_lost(&mut core.store.recovery(), &core.env, &mut core.out)?;
        core.run_deferred_tasks()?;
        // A server finds some of its counts in the background. An inspection reports only once, so
        // it waits for them here.
        while mode == Mode::Inspect && core.out.has_more_work() {
            core.work(now)?;
        }
        Ok(core)
    }

    /// Sets the epoch of the cluster's coordinator that runs this server. Peers use it to tell the
    /// present coordinator from a deposed one.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.env.epoch = epoch;
    }

    /// Makes the next turn work on every peer, so that [`Core::status`] is up to date after it.
    pub fn wake_all_peers(&mut self) {
        self.peers.present.wake_all();
    }

    pub fn set_tuning(&mut self, tuning: Tuning) {
        self.env.tuning = tuning;
    }

    /// Takes the next thing for the driver to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.out.next_action()
    }

    /// Takes a group of writes that has no dial to wait for (see [`ParkedWrites`]). It is accepted
    /// or refused now, unless space can be freed for it.
    fn submit(&mut self, group: WriteGroup) -> Result<()> {
        let space = self.env.space(&self.store);
        match self.awaiting_room.hold_if_needed(&self.env, space, group) {
            Some(group) => self.accept_or_refuse(group),
            None => self.make_room(0),
        }
    }

    /// Removes as many kept deltas as new data needs, with `wanted` bytes more than wait already.
    fn make_room(&mut self, wanted: u64) -> Result<()> {
        let Self { store, env, peers, disk_watch, .. } = self;
        env.reclaimable_bytes = disk_watch.reclaimable_bytes(env, peers);
        let wanted = wanted + self.awaiting_room.wanted_bytes();
        disk_watch.make_room(&mut store.origin(), env, peers, wanted)
    }

    fn accept_or_refuse(&mut self, group: WriteGroup) -> Result<()> {
        let mut path = WritePath::new(&mut self.lanes, &mut self.peers, &mut self.shared);
        submit_group(&mut self.store, &self.env, &mut self.out, &mut path, group)
    }

    /// Signs and stores all deltas that have been accepted so far.
    fn seal_all(&mut self) -> Result<()> {
        let mut path = WritePath::new(&mut self.lanes, &mut self.peers, &mut self.shared);
        path.seal_all(&mut self.store, &self.env, &mut self.out)
    }
}

/// Records in the store that it has been opened in `mode`, and tells how the last process ended.
fn record_start(store: &mut Store, applies: &Applies, mode: Mode) -> Result<Option<Exit>> {
    let last_exit = match store.last_shutdown() {
        LastShutdown::Never => None,
        // The backup was taken while the server ran, which is no sign of a crash.
        LastShutdown::Started if store.new_loss()? == Some(Loss::Restored) => {
            store.set_last_shutdown(LastShutdown::Never);
            None
        }
        LastShutdown::Started => Some(Exit::Crash),
        LastShutdown::Stopped => Some(Exit::Clean),
    };
    if mode == Mode::Inspect {
        store.never_commit();
    } else {
        store.set_applies(&applies.keys().collect::<Vec<_>>())?;
    }
    if mode == Mode::Serve {
        store.set_last_shutdown(LastShutdown::Started);
    }
    Ok(last_exit)
}

/// The random numbers of one start. They come from the seed's hash, so they do not reveal the seed.
struct StartNumbers {
    /// Seeds the generator that the parts draw from.
    random_seed: u64,
    /// Labels the history that this start commits, so that peers can tell it from what another
    /// start from the same backup commits.
    branch: u64,
    /// Tells this process from any other that runs the same server.
    instance: u64,
}

impl StartNumbers {
    fn from_seed(seed: &[u8; 32]) -> Self {
        let hash = Hash::of(seed);
        let number_at =
            |start: usize| u64::from_be_bytes(std::array::from_fn(|n| hash.as_bytes()[start + n]));
        Self { random_seed: number_at(0), branch: number_at(8), instance: number_at(16) }
    }
}
