//! Runs one [`Member`] state machine (one machine's part in a cluster) until it ends, and performs
//! its actions: dials, sends, disk jobs and calls to the external log that holds the lease. If the
//! member becomes the leader, the instance offers a `Term`, the right to open the server.
//!
//! An instance has no thread of its own. Whichever thread or task has an input takes the lock,
//! gives it to the member, and performs the actions that follow. So a replicated write crosses no
//! more threads than it must, and no action may block. When the member ends, all of the instance's
//! channels are dropped together. That closes its connections, ends its disk threads and fails
//! whoever waits on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use tidepost_queues::{LocalDisk, StoreError};
use tidepost_wire::{LogId, MemberName, SecretKey};
use tokio::sync::{Notify, oneshot, watch};

use super::connections::{self, FrameSender};
use super::shared::{Shared, lock, random};
use super::term::TermLink;
use super::workers::{DiskWorkers, ShutdownGuard};
use crate::api::Error;
use crate::cluster::core::{Action, EndReason, Input, Member, NewKey, Request};
use crate::server::core::{ConnectionId, Ticket};
use crate::server::runtime::{Term, TermOrders, TermStage};

/// How an instance ended.
#[derive(Clone)]
pub(super) enum Ending {
    /// The state machine ended itself.
    Ended(EndReason),
    DiskFailed(StoreError),
}

/// The ends of all channels through which an instance acts. They are dropped when it ends.
struct Channels {
    workers: DiskWorkers,
    guard: ShutdownGuard,
    connections: HashMap<ConnectionId, FrameSender>,
    /// The operators' requests that wait for a reply.
    requests: HashMap<Ticket, oneshot::Sender<Result<Option<MemberName>, String>>>,
    /// Tells the server's writer thread that every in-sync member has synced its commit. It is set
    /// once a term has been offered.
    cleared: Option<mpsc::Sender<LogId>>,
    /// The last number that was given to a connection or a ticket.
    last_id: u64,
}

impl Channels {
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn close(&mut self, connection: ConnectionId) {
        self.connections.remove(&connection);
    }
}

/// What the instance's lock guards.
struct State {
    member: Member,
    /// The channels, or `None` once the instance has ended. The member then gets no more inputs.
    channels: Option<Channels>,
    /// When the timer task will next let the member work, on the member's clock.
    wakes_at: Duration,
}

/// One run of the member's state machine, from a start as a standby to its end.
pub(super) struct MemberInstance {
    pub(super) shared: Arc<Shared>,
    /// The store. The reference is weak, so that a lingering connection does not keep it locked.
    disk: Weak<LocalDisk>,
    /// Tells the server, if one is opened, when it must stop.
    term_stage: watch::Sender<TermStage>,
    /// Asks the server, if one is opened, for a commit.
    commit_wanted: Arc<Notify>,
    /// The zero of the member's clock.
    began: Instant,
    state: Mutex<State>,
    /// Wakes the timer task, when the next deadline has moved earlier or the instance has ended.
    timer: Notify,
    ending: Mutex<Option<Ending>>,
}

impl MemberInstance {
    /// Wraps a member that was made at the time zero.
    pub(super) fn new(
        shared: Arc<Shared>,
        disk: Weak<LocalDisk>,
        member: Member,
        workers: DiskWorkers,
        guard: ShutdownGuard,
    ) -> Self {
        let channels = Channels {
            workers,
            guard,
            connections: HashMap::new(),
            requests: HashMap::new(),
            cleared: None,
            last_id: 0,
        };
        Self {
            shared,
            disk,
            term_stage: watch::Sender::new(TermStage::Serving),
            commit_wanted: Arc::default(),
            began: Instant::now(),
            state: Mutex::new(State { member, channels: Some(channels), wakes_at: Duration::ZERO }),
            timer: Notify::new(),
            ending: Mutex::default(),
        }
    }

    /// The timer task. It lets the member work at each of its deadlines, until the instance has
    /// ended.
    pub(super) async fn run(self: &Arc<Self>) -> Ending {
        loop {
            let wakes_at = self.timer_step();
            if let Some(ending) = self.ending() {
                return ending;
            }
            let _ = tokio::time::timeout_at((self.began + wakes_at).into(), self.timer.notified())
                .await;
        }
    }

    /// Lets the member work, and returns its next deadline.
    fn timer_step(self: &Arc<Self>) -> Duration {
        let mut state = lock(&self.state);
        if let Some(due) = self.step(&mut state, None) {
            state.wakes_at = due;
        }
        state.wakes_at
    }

    /// Gives the member an input, and performs the actions that follow, on the calling thread.
    pub(super) fn handle(self: &Arc<Self>, input: Input) {
        let mut state = lock(&self.state);
        if let Some(due) = self.step(&mut state, Some(input))
            && due < state.wakes_at
        {
            state.wakes_at = due;
            self.timer.notify_one();
        }
    }

    /// Runs the member once. Returns its next deadline, or `None` if the instance has ended.
    fn step(self: &Arc<Self>, state: &mut State, input: Option<Input>) -> Option<Duration> {
        // The time is read under the lock, so that the member never sees it go back.
        let now = self.began.elapsed();
        let channels = state.channels.as_mut()?;
        if let Some(input) = input {
            state.member.handle(now, input);
        }
        state.member.work(now);
        while let Some(action) = state.member.next_action() {
            self.perform(channels, action);
        }
        if let Some(reason) = state.member.end() {
            lock(&self.ending).get_or_insert(Ending::Ended(reason.clone()));
            self.shut_down(state);
            return None;
        }
        Some(state.member.due())
    }

    /// The store, unless it has been closed.
    pub(super) fn disk(&self) -> Result<Arc<LocalDisk>, StoreError> {
        self.disk.upgrade().ok_or(StoreError::Closed)
    }

    /// Calls `f` on the member under the lock. No actions are performed afterwards.
    pub(super) fn with_member<T>(&self, f: impl FnOnce(&mut Member) -> T) -> T {
        f(&mut lock(&self.state).member)
    }

    /// Whether the member has a server open, and is sure at this moment that it has the role.
    pub(super) fn is_serving(&self) -> bool {
        let state = lock(&self.state);
        state.channels.is_some()
            && state.member.serves_until().is_some_and(|until| self.began.elapsed() < until)
    }

    /// Passes an operator's request to the member, and waits for the reply.
    pub(super) async fn request(
        self: &Arc<Self>,
        request: Request,
    ) -> Result<Option<MemberName>, Error> {
        let (reply_to, reply) = oneshot::channel();
        let ticket = {
            let mut state = lock(&self.state);
            let channels = state.channels.as_mut().ok_or(Error::Deposed)?;
            let ticket = Ticket(channels.next_id());
            channels.requests.insert(ticket, reply_to);
            ticket
        };
        self.handle(Input::Request(ticket, request));
        reply.await.map_err(|_| Error::Deposed)?.map_err(Error::Declined)
    }

    /// Registers a new connection and returns its id, unless the instance has ended.
    pub(super) fn attach(&self, sender: FrameSender) -> Option<ConnectionId> {
        let mut state = lock(&self.state);
        let channels = state.channels.as_mut()?;
        let connection = ConnectionId(channels.next_id());
        channels.connections.insert(connection, sender);
        Some(connection)
    }

    /// Tells the member that a connection has ended, and forgets it.
    pub(super) fn detach(self: &Arc<Self>, connection: ConnectionId, cause: String) {
        self.handle(Input::Disconnected { connection, cause });
        if let Some(channels) = &mut lock(&self.state).channels {
            channels.close(connection);
        }
    }

    /// Ends the instance because its disk has failed. This replaces any earlier ending, because the
    /// next instance must not go on with that disk as it is.
    pub(super) fn fail(&self, error: StoreError) {
        *lock(&self.ending) = Some(Ending::DiskFailed(error));
        self.shut_down(&mut lock(&self.state));
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        lock(&self.ending).clone()
    }

    fn shut_down(&self, state: &mut State) {
        // This comes first, so that a server whose write is cut short already knows why.
        self.term_stage.send_replace(TermStage::Over);
        state.channels = None;
        self.timer.notify_one();
    }

    /// Performs an action under the lock. Whatever takes time goes to a task or a disk thread.
    fn perform(self: &Arc<Self>, channels: &mut Channels, action: Action) {
        let instance = self.clone();
        let runtime = self.shared.executor.handle();
        match action {
            Action::Dial(member, address) => {
                runtime.spawn(connections::dial(instance, member, address));
            }
            Action::Send(connection, frame) => {
                if let Some(sender) = channels.connections.get(&connection) {
                    sender.send(frame);
                }
            }
            Action::Close(connection) => channels.close(connection),
            Action::ReadLog => {
                runtime.spawn(async move {
                    let answer = instance.shared.read_log().await;
                    instance.handle(Input::LogRead(answer));
                });
            }
            Action::AppendLog(tail, page) => {
                runtime.spawn(async move {
                    let answer = instance.shared.append_log(&tail, &page).await;
                    instance.handle(Input::LogAppended(answer));
                });
            }
            Action::Journal(job) => channels.workers.run_journal_job(instance, job),
            Action::Store(job) => channels.workers.run_store_job(instance, job),
            Action::Check(job) => channels.workers.run_check(instance, job),
            Action::ReadSnapshot(id) => channels.workers.read_snapshot(instance, id),
            Action::DropSnapshot(id) => channels.workers.drop_snapshot(id),
            Action::MakeKey => {
                runtime.spawn_blocking(move || {
                    let made = make_key(&instance.shared);
                    instance.handle(Input::KeyMade(instance.shared.report_unsaved(made)));
                });
            }
            Action::SaveKey(connection, pem) => {
                let Ok(key) = SecretKey::from_pem(&pem) else { return };
                runtime.spawn_blocking(move || {
                    let public = key.public().to_string();
                    let shared = &instance.shared;
                    if shared.report_unsaved(shared.keys.offer(key)).is_some() {
                        instance.handle(Input::KeySaved(connection, public));
                    }
                });
            }
            Action::UseKey(public) => self.shared.use_key(&public),
            Action::Serve { epoch } => self.offer_term(channels, epoch),
            Action::Cleared(log_id) => {
                if let Some(cleared) = &channels.cleared {
                    let _ = cleared.send(log_id);
                }
            }
            Action::CommitNow => self.commit_wanted.notify_one(),
            Action::StopServer => {
                self.term_stage.send_replace(TermStage::Stopping);
                // A term that is dropped calls into this instance, so that must happen outside the
                // lock.
                let untaken = self.shared.take_term();
                runtime.spawn(async move { drop(untaken) });
            }
            Action::Reply(ticket, reply) => {
                if let Some(reply_to) = channels.requests.remove(&ticket) {
                    let _ = reply_to.send(reply);
                }
            }
            Action::Report(event) => self.shared.report(event),
        }
    }

    /// Makes the term with which the program opens the server.
    fn offer_term(self: &Arc<Self>, channels: &mut Channels, epoch: u64) {
        assert!(channels.cleared.is_none(), "an instance offers one term");
        let (sender, cleared) = mpsc::channel();
        channels.cleared = Some(sender);
        let link = Arc::new(TermLink::new(self.clone(), cleared));
        let orders = TermOrders {
            stage: self.term_stage.subscribe(),
            commit_wanted: self.commit_wanted.clone(),
        };
        let term = self
            .disk()
            .ok()
            .map(|disk| Term::new(epoch, link, orders, disk, channels.guard.clone()));
        *lock(&self.shared.term) = term;
        self.shared.term_offered.notify_one();
    }
}

/// Makes and syncs a key that may replace the cluster's.
fn make_key(shared: &Shared) -> Result<NewKey, StoreError> {
    let key = SecretKey::from_seed(random()?);
    let made = NewKey { public: key.public().to_string(), secret_pem: key.to_pem() };
    shared.keys.offer(key)?;
    Ok(made)
}
