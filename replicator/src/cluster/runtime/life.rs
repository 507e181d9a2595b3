//! Running one [`Member`] to its end. It has no thread of its own: whoever has news takes the lock, tells it, and
//! passes on what it asks for. So an entry crosses no more threads than it must.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use tidepost_queues::{LocalDisk, StoreError};
use tidepost_wire::{LogId, MemberName};
use tokio::sync::{Notify, oneshot, watch};

use super::lanes::Lanes;
use super::links::{self, Outlet};
use super::term::Term;
use super::{Hub, lock};
use crate::cluster::core::{Action, EndReason, Input, Member, Request};
use crate::server::core::{ConnectionId, Ticket};
use crate::{Error, Pending, RoleLogError};

/// How a life ended.
#[derive(Clone)]
pub(super) enum Ending {
    Ended(EndReason),
    DiskFailed(StoreError),
}

/// What the server is to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    Serve,
    WindDown,
    Abandon,
}

/// Whatever may touch the disk has one. The next life begins when none is left.
#[derive(Clone)]
pub(super) struct Grip(
    #[expect(dead_code, reason = "held until it is dropped")] pub(super) tokio::sync::mpsc::Sender<()>,
);

/// All that is dropped at the end, so that whoever waits on it hears.
struct Ties {
    lanes: Lanes,
    grip: Grip,
    outlets: HashMap<ConnectionId, Outlet>,
    replies: HashMap<Ticket, oneshot::Sender<Result<Option<MemberName>, String>>>,
    cleared: Option<mpsc::Sender<LogId>>,
    numbered: u64,
}

struct State {
    member: Member,
    ties: Option<Ties>,
    /// When the timer will next give it a turn.
    wakes_at: Duration,
}

pub(super) struct Life {
    pub(super) hub: Arc<Hub>,
    /// Weak, so that a connection that lingers does not keep the directory locked.
    disk: Weak<LocalDisk>,
    pub(super) call: watch::Sender<Call>,
    began: Instant,
    state: Mutex<State>,
    timer: Notify,
    ending: Mutex<Option<Ending>>,
}

impl Life {
    /// The member's clock starts at zero.
    pub(super) fn new(hub: Arc<Hub>, disk: Weak<LocalDisk>, member: Member, lanes: Lanes, grip: Grip) -> Self {
        let ties = Ties { lanes, grip, outlets: HashMap::new(), replies: HashMap::new(), cleared: None, numbered: 0 };
        let state = State { member, ties: Some(ties), wakes_at: Duration::ZERO }.into();
        let (call, ending) = (watch::Sender::new(Call::Serve), Mutex::default());
        Self { hub, disk, call, began: Instant::now(), state, timer: Notify::new(), ending }
    }

    /// Gives the member its turns until it has ended.
    pub(super) async fn run(self: &Arc<Self>) -> Ending {
        loop {
            let wakes_at = self.step(None, true);
            if let Some(ending) = lock(&self.ending).clone() {
                return ending;
            }
            let _ = tokio::time::timeout_at((self.began + wakes_at).into(), self.timer.notified()).await;
        }
    }

    pub(super) fn disk(&self) -> Result<Arc<LocalDisk>, StoreError> {
        self.disk.upgrade().ok_or(StoreError::Closed)
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&mut Member) -> T) -> T {
        look(&mut lock(&self.state).member)
    }

    pub(super) fn is_serving(&self) -> bool {
        let state = lock(&self.state);
        state.ties.is_some() && state.member.serves_until().is_some_and(|until| self.began.elapsed() < until)
    }

    pub(super) fn tell(self: &Arc<Self>, input: Input) {
        self.step(Some(input), false);
    }

    pub(super) async fn ask(self: &Arc<Self>, request: Request) -> Result<Option<MemberName>, Error> {
        let (reply, answer) = oneshot::channel();
        let ticket = self.number(|ties, number| drop(ties.replies.insert(Ticket(number), reply))).map(Ticket);
        self.tell(Input::Request(ticket.ok_or(Error::Deposed)?, request));
        answer.await.map_err(|_| Error::Deposed)?.map_err(Error::Declined)
    }

    /// Gives the connection's id, unless this life is over.
    pub(super) fn attach(&self, outlet: Outlet) -> Option<ConnectionId> {
        self.number(|ties, number| drop(ties.outlets.insert(ConnectionId(number), outlet))).map(ConnectionId)
    }

    pub(super) fn detach(self: &Arc<Self>, connection: ConnectionId, cause: String) {
        self.tell(Input::Disconnected { connection, cause });
        lock(&self.state).ties.iter_mut().for_each(|ties| ties.close(connection));
    }

    fn number(&self, keep: impl FnOnce(&mut Ties, u64)) -> Option<u64> {
        let mut state = lock(&self.state);
        let ties = state.ties.as_mut()?;
        ties.numbered += 1;
        keep(ties, ties.numbered);
        Some(ties.numbered)
    }

    pub(super) fn fail(&self, error: StoreError) {
        // Even if it has ended already: the next life must not go on with this disk as it is.
        *lock(&self.ending) = Some(Ending::DiskFailed(error));
        self.cut_ties(&mut lock(&self.state));
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        lock(&self.ending).clone()
    }

    fn cut_ties(&self, state: &mut State) {
        // First, so that a server whose write is cut short knows why.
        self.call.send_replace(Call::Abandon);
        state.ties = None;
        self.timer.notify_one();
    }

    /// Gives the time of the timer's next turn.
    fn step(self: &Arc<Self>, input: Option<Input>, is_timer: bool) -> Duration {
        let (state, now) = (&mut *lock(&self.state), self.began.elapsed());
        let Some(ties) = &mut state.ties else { return Duration::ZERO };
        input.into_iter().for_each(|input| state.member.handle(now, input));
        state.member.work(now);
        while let Some(action) = state.member.next_action() {
            self.perform(ties, action);
        }
        if let Some(end) = state.member.end() {
            lock(&self.ending).get_or_insert(Ending::Ended(end.clone()));
            self.cut_ties(state);
        } else if is_timer || state.member.due() < state.wakes_at {
            state.wakes_at = state.member.due();
            if !is_timer {
                self.timer.notify_one();
            }
        }
        state.wakes_at
    }

    fn perform(self: &Arc<Self>, ties: &mut Ties, action: Action) {
        let (life, hub) = (self.clone(), &self.hub);
        match action {
            Action::Dial(member, address) => drop(hub.runtime.spawn(links::dial(life, member, address))),
            Action::Send(connection, frame) => {
                if let Some(outlet) = ties.outlets.get(&connection) {
                    outlet.send(frame);
                }
            }
            Action::Close(connection) => ties.close(connection),
            Action::ReadLog => {
                hub.runtime
                    .spawn(async move { life.tell(Input::LogRead(life.hub.in_time(life.hub.log.read()).await)) });
            }
            Action::AppendLog(tail, page) => {
                hub.runtime.spawn(async move {
                    life.tell(Input::LogAppended(life.hub.in_time(life.hub.log.append(&tail, &page)).await))
                });
            }
            Action::Journal(job) => ties.lanes.journal(life, job),
            Action::Store(job) => ties.lanes.store(life, job),
            Action::ReadSnapshot(connection) => ties.lanes.read_part(life, connection),
            Action::Serve { epoch } => {
                let (cleared, stamps) = mpsc::channel();
                ties.cleared = Some(cleared);
                *lock(&hub.term) = self.disk().ok().map(|disk| Term::new(life, disk, epoch, stamps, ties.grip.clone()));
                hub.has_term.notify_one();
            }
            Action::Cleared(stamp) => ties.cleared.iter().for_each(|cleared| _ = cleared.send(stamp)),
            Action::StopServer => {
                self.call.send_replace(Call::WindDown);
                // Not here, since a term that is dropped tells the member so.
                let untaken = lock(&hub.term).take();
                hub.runtime.spawn(async move { drop(untaken) });
            }
            Action::Reply(ticket, reply) => {
                ties.replies.remove(&ticket).into_iter().for_each(|to| _ = to.send(reply.clone()))
            }
            Action::Report(event) => hub.report(event),
        }
    }
}

impl Ties {
    fn close(&mut self, connection: ConnectionId) {
        if self.outlets.remove(&connection).is_some() {
            self.lanes.drop_snapshot(connection);
        }
    }
}

impl Hub {
    pub(super) async fn in_time<T>(&self, answer: Pending<'_, T>) -> Result<T, RoleLogError> {
        let limit = (lock(&self.settings).lease / 2).clamp(Duration::from_secs(2), Duration::from_secs(5));
        let late = || {
            RoleLogError(format!("the role log gave no answer within {limit:?}; check that it runs, and the way to it"))
        };
        tokio::time::timeout(limit, answer).await.unwrap_or_else(|_| Err(late()))
    }
}
