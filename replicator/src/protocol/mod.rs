//! The whole protocol of one server, as a state machine that owns no socket, thread or clock.
//!
//! A driver repeats four things: it gives [`Core::handle`] what has happened, calls [`Core::work`],
//! performs each [`Core::next_action`], and when its writer is free hands it [`Core::take_commit`].
//! The node and the simulator are the two drivers. This module is public for the simulator alone,
//! and may change in any release.

mod amend;
mod bundles;
mod configure;
mod context;
mod exchange;
mod expiry;
mod follower;
mod forget;
mod former;
mod host;
mod inspect;
mod invites;
mod io;
mod link;
mod listing;
mod locate;
mod mesh;
mod origin;
mod peer;
mod queues;
mod rate;
mod receipts;
mod recovery;
mod retention;
mod space;
mod submit;
mod trust;
mod upkeep;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{Commit, Disk, Durable, LastRun, Loss, Result, Store};
use tidepost_wire::{Frame, Goodbye, Hash, PublicKey, SecretKey, ServerName};

use self::context::{Context, Effect};
use self::exchange::Shared;
use self::follower::Refolding;
use self::forget::Forgetting;
use self::host::HostFifo;
pub use self::io::{Action, Changed, ConnectionId, Input, Now, Reply, Ticket};
pub use self::listing::QueueCursor;
use self::mesh::{Here, Mesh};
use self::origin::{Lanes, Outbox, Waiters};
use self::peer::Peer;
pub use self::receipts::read_receipt;
use self::retention::Sweep;
pub use self::space::LEAST_RESERVE;
use self::submit::Group;
use self::trust::Trust;
use self::upkeep::Upkeep;
use crate::{Applies, Event, Exit, Settings, Step};

/// Lazy writes wait this long for a commit that is needed anyway.
const LAZY_WRITES: Duration = Duration::from_secs(1);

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
    cx: Context,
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
            LastRun::Started if store.new_loss()? == Some(Loss::Restored) => None,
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
        let [jitter, branch] = [0, 8].map(|at| u64::from_be_bytes(std::array::from_fn(|n| hashed.as_bytes()[at + n])));
        store.begin_branch(branch);
        let mut cx = Context::new(settings.clone(), key, applies, store, now, fastrand::Rng::with_seed(jitter));
        let mut trust = Trust::new(settings);
        trust.resolve(&mut cx)?;
        let shared = Shared { fifo: HostFifo::load(&cx), waiters: Waiters::default() };
        let (lanes, peers) = (Lanes::new(seed), BTreeMap::new());
        let mut core = Self {
            mesh: Mesh::load(&mut cx)?,
            trust,
            forgetting: Forgetting::load(&cx.store)?,
            refolding: Refolding::start(&cx),
            upkeep: Upkeep::default(),
            sweep: Sweep::default(),
            cx,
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
        core.cx.unmet = core.cx.store.unmet()?;
        core.configure()?;
        core.take_up_loss()?;
        for (segment, bytes) in core.cx.store.cut_tails().to_vec() {
            core.cx.report(Event::TailCut { segment: segment.to_string(), bytes });
        }
        // A report is asked for once, so it waits for the counts that a server makes as it runs.
        while mode == Mode::Inspect && core.cx.busy {
            core.work(now)?;
        }
        Ok(core)
    }

    /// For a cluster's coordinator, whose hellos carry it.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.cx.epoch = epoch;
    }

    pub fn handle(&mut self, now: Now, input: Input) -> Result<()> {
        self.cx.now = now;
        let (cx, shared) = (&mut self.cx, &mut self.shared);
        match input {
            Input::Submit(group) => self.submit(group)?,
            Input::Watch(ticket, id, wait) => self.watch(ticket, id, wait)?,
            Input::Barrier(ticket) => cx.reply(ticket, Reply::Synced),
            Input::Cancel(ticket) => self.cancel(ticket),
            Input::Rekey(key) => self.rekey(*key)?,
            Input::Invite { ticket, id, guest, grants, valid_for } => {
                self.invite(ticket, (id, guest, grants), valid_for)?
            }
            Input::Dismiss(name) if self.mode != Mode::Inspect => self.dismiss(&name)?,
            Input::Export { ticket, peer, all, most_bytes } => {
                self.answer_by_mesh(ticket, |mesh, here| mesh.begin_export(here, ticket, peer, all, most_bytes))?
            }
            Input::ExportMore(ticket, export) => {
                self.answer_by_mesh(ticket, |mesh, here| mesh.go_on_exporting(here, export))?
            }
            Input::Import(ticket, label, part) => self.import(ticket, label, &part)?,
            Input::Stranger { connection, key, frame } => self.meet_stranger(connection, &key, frame)?,
            Input::Abandon(ticket, name) => self.abandon(ticket, &name)?,
            Input::Amend { ticket, amendment, ids, dry_run } => self.amend(ticket, amendment, &ids, dry_run)?,
            Input::Forget(ticket, stream) => self.forget(ticket, stream)?,
            Input::Retire(ticket) => self.retire(ticket),
            Input::Trim { ticket, stream, through, force, dry_run } => {
                self.trim(ticket, stream, through, force, dry_run)?
            }
            Input::Repair { ticket, stream, from, faults } => self.repair(ticket, stream, from, faults)?,
            Input::GiveUp(flaws) if self.mode != Mode::Inspect => {
                flaws.iter().try_for_each(|flaw| cx.store.give_up(flaw))?
            }
            Input::FinishRecovery if self.mode != Mode::Inspect => self.finish_recovery(),
            Input::Share(files) if self.mode != Mode::Inspect => cx.store.share(files),
            Input::Share(_) | Input::GiveUp(_) | Input::FinishRecovery | Input::Dismiss(_) => {}
            Input::Renew(stream) => self.renew(stream)?,
            Input::Hold(name, held) => {
                if let Some(peer) = self.peers.get_mut(&name).filter(|_| self.mode != Mode::Inspect) {
                    cx.store.set_held(&name, held);
                    peer.reconsider(cx, shared)?;
                }
            }
            Input::DiskFree(bytes) => self.measured(bytes)?,
            Input::Configure(settings) => {
                self.trust.given = *settings;
                self.configure()?;
            }
            Input::Pause(paused) if self.mode != Mode::Inspect => cx.store.set_paused(paused),
            Input::Pause(_) => {}
            Input::Retry(only) => {
                let chosen = self.peers.iter_mut().filter(|(name, _)| only.as_ref().is_none_or(|only| only == *name));
                chosen.for_each(|(_, peer)| peer.retry(now.elapsed));
            }
            Input::Stop => self.stop()?,
            Input::Synced(commit) => cx.store.confirm(commit),
            Input::Connected { connection, key, dialled } => self.connected(connection, &key, dialled.as_ref())?,
            Input::DialFailed { peer, cause } => {
                if let Some(peer) = self.peers.get_mut(&peer) {
                    peer.dial_ended(cx, shared, Some(cause));
                }
            }
            Input::Received(connection, frames) => self.received(connection, frames)?,
            Input::Garbled(connection, error) => {
                if let Some(peer) = peer_on(&mut self.peers, connection) {
                    peer.survive(cx, shared, Err(error.into()))?;
                }
            }
            Input::Disconnected { connection, cause } => {
                if let Some(peer) = peer_on(&mut self.peers, connection) {
                    peer.disconnected(cx, shared, cause);
                }
            }
        }
        Ok(())
    }

    /// Does all that can be done now, within each part's budget.
    pub fn work(&mut self, now: Now) -> Result<()> {
        (self.cx.now, self.cx.busy) = (now, false);
        self.release_effects();
        loop {
            self.turn()?;
            if !self.release_effects() {
                break;
            }
        }
        if self.cx.store.has_unsaved() && *self.save_at.get_or_insert(now.elapsed + LAZY_WRITES) <= now.elapsed {
            self.save_at = None;
            self.cx.store.hurry();
        }
        Ok(())
    }

    fn turn(&mut self) -> Result<()> {
        self.run_errands()?;
        if self.may_write() {
            if !self.cx.store.commit_is_due() {
                self.keep_up()?;
            }
            self.advance_recovery();
            self.apply_rules()?;
            let (cx, shared) = (&mut self.cx, &mut self.shared);
            shared.fifo.apply(cx, &mut shared.waiters)?;
            self.peers.values_mut().try_for_each(|peer| peer.queues.replica.commit(cx, &mut shared.waiters))?;
            self.refolding.step(cx)?;
            self.erase_forgotten()?;
            self.with_mesh(Mesh::work)?;
        }
        let (has_links, cx, shared) = (self.has_links(), &mut self.cx, &mut self.shared);
        for peer in self.peers.values_mut() {
            peer.queues.lag.count(cx)?;
            if has_links {
                peer.work(cx, shared)?;
            }
        }
        let outboxes = self.peers.values_mut().map(|peer| &mut peer.queues.outbox);
        outboxes.chain(self.former.values_mut()).try_for_each(|outbox| outbox.find_oldest(cx))?;
        self.with_outboxes(Outbox::drop_expired)?;
        self.expire_streams()?;
        self.unpark()?;
        self.cx.busy |= !self.cx.errands.is_empty();
        self.expire_waiters(self.cx.elapsed())
    }

    /// Ends the open transaction, if anything waits for it. Its result is an [`Input::Synced`].
    pub fn take_commit(&mut self) -> Result<Option<Arc<Commit>>> {
        if self.mode == Mode::Inspect || !self.cx.store.commit_is_due() {
            return Ok(None);
        }
        self.seal_all()?;
        self.shared.fifo.commit_taken();
        (self.save_at, self.cx.folded_cost) = (None, 0);
        let commit = self.cx.store.take_commit();
        self.may_write().then(|| self.keep_up()).transpose()?;
        Ok(commit)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.next_action()
    }

    /// When [`Core::work`] must next be called, if nothing happens before.
    pub fn due(&self) -> Option<Duration> {
        let links = self.peers.values().filter(|_| self.has_links()).map(Peer::due);
        let outboxes = self.peers.values().map(|peer| &peer.queues.outbox).chain(self.former.values());
        let kept = outboxes.filter(|_| self.mode != Mode::Inspect).map(Outbox::due);
        let busy = self.cx.busy.then_some(self.cx.elapsed());
        let upkeep = [self.upkeep_due(), self.sweep_due(), self.mesh.due()].into_iter().filter(|_| self.may_write());
        links
            .chain(kept)
            .chain(upkeep)
            .chain([busy, self.save_at, self.expiry_due(), self.shared.waiters.due()])
            .flatten()
            .min()
    }

    /// Whether [`Input::Stop`] has run its course.
    pub fn has_stopped(&self) -> bool {
        self.stopping && self.cx.is_quiet()
    }

    fn measured(&mut self, free_bytes: u64) -> Result<()> {
        self.cx.free_bytes = free_bytes;
        // Once for each measurement, so that no more goes than has to.
        if self.cx.is_short_of_space() {
            self.with_outboxes(|outbox, cx| outbox.drop_some(cx).map(drop))?;
        }
        if mem::replace(&mut self.was_full, self.cx.spare_bytes() == 0) != self.was_full {
            self.cx.report(Event::DiskFull(self.was_full));
        }
        Ok(())
    }

    /// Changes every sent log, unless nothing may be written.
    fn with_outboxes(&mut self, mut change: impl FnMut(&mut Outbox, &mut Context) -> Result<()>) -> Result<()> {
        let outboxes = self.peers.values_mut().map(|peer| &mut peer.queues.outbox).chain(self.former.values_mut());
        outboxes.filter(|_| self.mode != Mode::Inspect).try_for_each(|outbox| change(outbox, &mut self.cx))
    }

    fn with_mesh<T>(&mut self, work: impl FnOnce(&mut Mesh, &mut Here<'_>) -> Result<T>) -> Result<T> {
        work(&mut self.mesh, &mut Here { cx: &mut self.cx, shared: &mut self.shared, peers: &mut self.peers })
    }

    /// Lineages are taken first, since the other frames may be under the keys that they bring.
    fn received(&mut self, connection: ConnectionId, mut frames: Vec<Frame>) -> Result<()> {
        for frame in frames.extract_if(.., |frame| matches!(frame, Frame::Lineage(_))).collect::<Vec<_>>() {
            if let (Frame::Lineage(lineage), Some(_)) = (frame, peer_on(&mut self.peers, connection)) {
                self.learn(lineage)?;
            }
        }
        let Some(peer) = peer_on(&mut self.peers, connection) else { return Ok(()) };
        peer.received(&mut self.cx, &mut self.shared, frames)?;
        if self.cx.arrivals.is_empty() {
            return Ok(());
        }
        let (name, arrivals) = (peer.queues.peer.clone(), mem::take(&mut self.cx.arrivals));
        self.with_mesh(|mesh, here| mesh.receive(here, (&name, connection), arrivals))
    }

    fn may_write(&self) -> bool {
        self.mode != Mode::Inspect && !self.stopping
    }

    fn has_links(&self) -> bool {
        self.mode == Mode::Serve && !self.stopping
    }

    fn release_effects(&mut self) -> bool {
        let mut any = false;
        while let Some(effect) = self.cx.next_effect() {
            any = true;
            self.perform(effect);
        }
        any
    }

    /// The only road to an ack, a notice or a receipt.
    fn perform(&mut self, effect: Durable<Effect>) {
        let cx = &mut self.cx;
        match effect.into_inner() {
            Effect::Say(connection, frame) => {
                if peer_on(&mut self.peers, connection).is_some() {
                    cx.send(connection, frame);
                }
            }
            Effect::Part(connection, frame) => {
                cx.send(connection, frame);
                cx.act(Action::Close(connection));
            }
            Effect::Carry(connection, items) => {
                if let Some(exchange) = peer_on(&mut self.peers, connection).and_then(Peer::exchange_mut) {
                    exchange.carry(items);
                }
            }
            Effect::Reply(ticket, reply) => cx.act(Action::Reply(ticket, reply)),
            Effect::Report(event) => cx.report(event),
            Effect::Open(connection) => {
                if let Some(exchange) = peer_on(&mut self.peers, connection).and_then(Peer::exchange_mut) {
                    exchange.opened();
                }
            }
            Effect::Ack(connection, vouched) => {
                if let Some(exchange) = peer_on(&mut self.peers, connection).and_then(Peer::exchange_mut) {
                    exchange.acknowledge(vouched);
                }
            }
            Effect::Queued(host, synced) => {
                if let Some(host) = self.peers.get_mut(&host) {
                    host.queues.outbox.synced(synced);
                }
            }
            Effect::Admitted { end } => {
                self.shared.fifo.synced(end);
                cx.report(Event::Step(Step::Admitted));
            }
            Effect::Held { host, end } => {
                if let Some(host) = self.peers.get_mut(&host) {
                    host.queues.replica.synced(cx, end);
                }
            }
            Effect::Committed(position, changed) => {
                cx.committed = position;
                self.mesh.changed(&changed);
                cx.act(Action::Changed(changed));
            }
            Effect::Erased => self.forgetting.is_writing = false,
            Effect::Recovered if cx.store.recovering().is_none() => {
                cx.is_ordering = true;
                cx.report(Event::Recovering(None));
            }
            Effect::Recovered => {}
        }
    }

    fn connected(&mut self, connection: ConnectionId, key: &PublicKey, dialled: Option<&ServerName>) -> Result<()> {
        let has_links = self.has_links();
        let (cx, shared) = (&mut self.cx, &mut self.shared);
        if let Some(peer) = dialled.and_then(|name| self.peers.get_mut(name)) {
            let failure = (peer.queues.settings.key != *key).then(|| "its key was changed during the dial".into());
            peer.dial_ended(cx, shared, failure);
        }
        cx.send(connection, Frame::Lineage(cx.lineage.clone()));
        let goodbye = match self.peers.values_mut().find(|peer| peer.queues.settings.key == *key) {
            _ if !has_links => Goodbye::Leaving,
            Some(peer) => return peer.connected(cx, connection, dialled.is_some()),
            None => self.goodbye_for(key),
        };
        self.cx.send(connection, Frame::Goodbye(goodbye));
        self.cx.act(Action::Close(connection));
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.stopping = true;
        self.peers
            .values_mut()
            .for_each(|peer| peer.leave(&mut self.cx, &mut self.shared, Goodbye::Leaving, "this server is stopping"));
        if self.mode == Mode::Serve {
            self.cx.store.set_last_run(LastRun::Stopped);
        }
        self.abandon_upkeep();
        self.expire_waiters(Duration::MAX)
    }
}

fn peer_on(peers: &mut BTreeMap<ServerName, Peer>, connection: ConnectionId) -> Option<&mut Peer> {
    peers.values_mut().find(|peer| peer.connection() == Some(connection))
}
