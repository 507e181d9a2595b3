//! The whole protocol of one server, as a state machine that owns no socket, thread or clock.
//!
//! A driver repeats four things: it gives [`Core::handle`] what has happened, calls [`Core::work`],
//! performs each [`Core::next_action`], and when its writer is free hands it [`Core::take_commit`].
//! The node and the simulator are the two drivers. This module is public for the simulator alone,
//! and may change in any release.
//!
//! # The way of a delta
//!
//! | Step | At | Where |
//! |---|---|---|
//! | 1. Queued | origin | `submit` accepts it, `origin::lanes` seals it, `origin::outbox` stores it, `origin::delta_sender` sends it |
//! | 2. Admitted | host | `host::admit` checks it, and `host::fifo` stores it |
//! | 3. Applied | host | `host::applied`, by the verdicts of `host::append_rules` and `host::apply_hook` |
//! | 4. Sent | host | `host::history_sender` |
//! | 5, 6. Held, tentative | follower | `follower::history_receiver` checks it, and `follower::inbound` stores it |
//! | 7. Committed | host | `host::round` signs and stores; `host::history_sender` sends the notice, `host::outcome_sender` the outcome |
//! | 8. Committed | follower | `follower::inbound`; at the origin, `origin::settle` takes the outcome |
//!
//! Between two servers it passes through `peer`, which keeps a connection, `exchange`, which gives each frame to
//! its part, and `link`, which moves messages. Whatever vouches for the disk leaves through `effect`.
//! `mesh` is the way through relays and bundles, and `recovery` the way back after a loss.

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
mod recovery;
mod release;
mod writes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{Commit, Disk, LastRun, Loss, Result, Store};
use tidepost_wire::{Goodbye, Hash, Instance, SecretKey, ServerName};

pub use self::admin::QueueCursor;
use self::admin::Trust;
pub use self::base::LEAST_RESERVE;
pub use self::base::UPTIME_AGE;
pub use self::base::{Action, Changed, Connected, ConnectionId, Input, Now, Reply, Ticket};
use self::base::{Effects, Env, Random};
use self::history::Refolding;
use self::host::HostFifo;
use self::maintenance::{AlarmReview, Forgetting, Sweep, Upkeep};
use self::mesh::{LocalQueues, Mesh};
use self::origin::{Lanes, Outbox, Waiters};
use self::peer::{Peer, Shared, outboxes};
use self::writes::Group;
pub use self::writes::read_receipt;
use crate::api::{Applies, Event, Exit, Settings};

/// Lazy writes wait this long for a commit that is needed anyway.
const LAZY_WRITES: Duration = Duration::from_secs(1);

/// Far more serials than a server gives out between two commits, and at most a minute's worth of the wall clock's.
const SERIAL_LEAP: Range<u64> = 1 << 20..1 << 26;

/// What a node is opened for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// To run as a server.
    Serve,
    /// To queue and apply, with no links. How the last run ended stays on record.
    Offline,
    /// Only to report. It applies nothing and writes nothing.
    Inspect,
}

pub struct Core {
    store: Store,
    env: Env,
    out: Effects,
    mode: Mode,
    trust: Trust,
    mesh: Mesh,
    lanes: Lanes,
    shared: Shared,
    peers: BTreeMap<ServerName, Peer>,
    /// The sent logs of former peers, whose kept deltas expire like any others.
    former: BTreeMap<ServerName, Outbox>,
    /// Writes to a host that refused us, while it is asked again.
    parked: BTreeMap<ServerName, Vec<Group>>,
    forgetting: Forgetting,
    refolding: Refolding,
    upkeep: Upkeep,
    sweep: Sweep,
    alarm_review: AlarmReview,
    started: Now,
    /// When every peer first had a link at once.
    all_linked_at: Option<Duration>,
    last_exit: Option<Exit>,
    /// False until the first settings are in force.
    is_configured: bool,
    stopping: bool,
    save_at: Option<Duration>,
    /// Whether the disk was at its reserve when it was last measured.
    was_full: bool,
}

impl Core {
    /// `seed` must be secret, and different at every start. After an error from any method the core
    /// must be dropped: what it had not committed is then lost, and nobody was told of it.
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
        let last_exit = match store.last_run() {
            LastRun::Never => None,
            // The backup was taken while it ran.
            LastRun::Started if store.new_loss()? == Some(Loss::Restored) => {
                store.set_last_run(LastRun::Never);
                None
            }
            LastRun::Started => Some(Exit::Crash),
            LastRun::Stopped => Some(Exit::Clean),
        };
        match mode {
            Mode::Inspect => store.never_commit(),
            _ => store.run_with(&applies.keys().collect::<Vec<_>>())?,
        }
        if mode == Mode::Serve {
            store.set_last_run(LastRun::Started);
        }
        let hashed = Hash::of(&seed);
        let [jitter, branch, id] =
            [0, 8, 16].map(|at| u64::from_be_bytes(std::array::from_fn(|n| hashed.as_bytes()[at + n])));
        store.begin_branch(branch);
        let instance = Instance { id, started_at: now.wall };
        let mut env = Env::new(settings.clone(), key, instance, applies, &store, now, Random::with_seed(jitter))?;
        let mut out = Effects::default();
        out.work_again();
        // Random, so that two starts from one backup do not give out the same serials either.
        store.mesh().skip_lost_serials(now.wall, env.random.within(SERIAL_LEAP));
        let mut trust = Trust::new(settings);
        trust.resolve(&mut store.trust(), &mut env, &mut out)?;
        let shared = Shared { fifo: HostFifo::load(&store), waiters: Waiters::default() };
        let (lanes, peers) = (Lanes::new(seed), BTreeMap::new());
        let mut core = Self {
            mesh: Mesh::load(&store, &env)?,
            trust,
            forgetting: Forgetting::load(&store)?,
            refolding: Refolding::start(&env),
            upkeep: Upkeep::default(),
            sweep: Sweep::default(),
            alarm_review: AlarmReview::default(),
            store,
            env,
            out,
            mode,
            lanes,
            shared,
            peers,
            former: BTreeMap::new(),
            parked: BTreeMap::new(),
            was_full: false,
            started: now,
            all_linked_at: None,
            last_exit,
            is_configured: false,
            stopping: false,
            save_at: None,
        };
        core.configure()?;
        core.take_up_loss()?;
        for (segment, bytes) in core.store.cut_tails().to_vec() {
            core.out.report(Event::TailCut { segment: segment.to_string(), bytes });
        }
        // A report is asked for once, so it waits for the counts that a server makes as it runs.
        while mode == Mode::Inspect && core.out.has_more_work() {
            core.work(now)?;
        }
        Ok(core)
    }

    /// For a cluster's coordinator, whose hellos carry it.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.env.epoch = epoch;
    }

    /// Does all that can be done now, within each part's budget.
    pub fn work(&mut self, now: Now) -> Result<()> {
        self.env.set_time(now);
        self.out.begin_work();
        self.release_effects();
        loop {
            self.turn()?;
            if !self.release_effects() {
                break;
            }
        }
        if self.store.has_unsaved() && *self.save_at.get_or_insert(now.elapsed + LAZY_WRITES) <= now.elapsed {
            self.save_at = None;
            self.store.hurry();
        }
        if self.clock_save_due() == Some(now.elapsed) {
            self.store.hurry();
        }
        Ok(())
    }

    /// When an idle server must make a commit, so that its ages do not fall back at a power cut.
    fn clock_save_due(&self) -> Option<Duration> {
        let is_idle = self.has_links() && !self.store.commit_is_due();
        is_idle.then(|| self.env.elapsed() + self.env.clock.until_save())
    }

    fn turn(&mut self) -> Result<()> {
        self.run_errands()?;
        if self.may_write() {
            if !self.store.commit_is_due() {
                self.keep_up()?;
            }
            self.advance_recovery();
            self.apply_rules()?;
            let shared = &mut self.shared;
            shared.fifo.apply(&mut self.store.host(), &self.env, &mut self.out, &mut shared.waiters)?;
            self.peers.values_mut().try_for_each(|peer| {
                peer.queues.inbound.commit(&mut self.store.follower(), &self.env, &mut self.out, &mut shared.waiters)
            })?;
            self.refolding.step(&mut self.store.history(), &self.env, &mut self.out)?;
            self.erase_forgotten()?;
            let mut queues = LocalQueues { peers: &mut self.peers, shared: &mut self.shared };
            self.mesh.work(&mut self.store, &self.env, &mut self.out, &mut queues)?;
        }
        let (has_links, shared) = (self.has_links(), &mut self.shared);
        for peer in self.peers.values_mut() {
            peer.queues.lag.count(&self.store, &self.env, &mut self.out)?;
            if has_links {
                peer.work(&mut self.store, &self.env, &mut self.out, shared)?;
            }
        }
        for outbox in outboxes(&mut self.peers, &mut self.former) {
            outbox.find_oldest(&self.store, &mut self.out)?;
        }
        if self.mode != Mode::Inspect {
            for outbox in outboxes(&mut self.peers, &mut self.former) {
                outbox.drop_expired(&mut self.store.origin(), &self.env)?;
            }
        }
        self.expire_streams()?;
        self.unpark()?;
        self.out.work_again_if(self.out.has_tasks());
        self.expire_waiters(self.env.elapsed())
    }

    /// Ends the open transaction, if anything waits for it. Its result is an [`Input::Synced`].
    pub fn take_commit(&mut self) -> Result<Option<Arc<Commit>>> {
        if self.mode == Mode::Inspect || !self.store.commit_is_due() {
            return Ok(None);
        }
        self.seal_all()?;
        self.shared.fifo.commit_taken();
        self.save_at = None;
        self.store.set_clock_reading(&self.env.clock.save());
        let commit = self.store.take_commit();
        if self.may_write() {
            self.keep_up()?;
        }
        Ok(commit)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.out.next_action()
    }

    /// When [`Core::work`] must next be called, if nothing happens before.
    pub fn due(&self) -> Option<Duration> {
        let links = self.peers.values().filter(|_| self.has_links()).map(Peer::due);
        let outboxes = self.peers.values().map(|peer| &peer.queues.outbox).chain(self.former.values());
        let kept = outboxes.filter(|_| self.mode != Mode::Inspect).map(Outbox::due);
        let busy = self.out.has_more_work().then_some(self.env.elapsed());
        let upkeep = [self.upkeep_due(), self.sweep_due(), self.mesh.due()].into_iter().filter(|_| self.may_write());
        links
            .chain(kept)
            .chain(upkeep)
            .chain([busy, self.save_at, self.clock_save_due(), self.expiry_due(), self.shared.waiters.due()])
            .flatten()
            .min()
    }

    /// Whether [`Input::Stop`] has run its course.
    pub fn has_stopped(&self) -> bool {
        self.stopping && self.out.is_empty() && self.store.is_synced()
    }

    fn may_write(&self) -> bool {
        self.mode != Mode::Inspect && !self.stopping
    }

    fn has_links(&self) -> bool {
        self.mode == Mode::Serve && !self.stopping
    }

    fn stop(&mut self) -> Result<()> {
        self.stopping = true;
        self.peers.values_mut().for_each(|peer| {
            peer.leave(
                &mut self.store.origin(),
                &self.env,
                &mut self.out,
                &mut self.shared,
                Goodbye::Leaving,
                "this server is stopping",
            )
        });
        if self.mode == Mode::Serve {
            self.store.set_last_run(LastRun::Stopped);
        }
        self.abandon_upkeep();
        self.expire_waiters(Duration::MAX)
    }
}
