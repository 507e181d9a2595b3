//! The only way from the protocol to the outside: frames, replies, events and dials.
//!
//! This file keeps the promise that acknowledged means synced. Only it can queue an [`Action`] for
//! the *driver*, which does the I/O, and only it can make a [`Synced`] value, which it does for an
//! [`Effect`] that has passed the store's [`Gate`], a queue that holds each effect until all
//! earlier writes are synced. Whatever says that data is on disk (an ack, a commit notice to a
//! follower, a write's outcome, a client's receipt) either waits at that gate or is built here from
//! a `Synced`. So code that sends one early does not compile. What leaves at once is limited to
//! [`ImmediateFrame`]s, refusals, dials and events.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use tidepost_queues::{Gate, Store};
use tidepost_wire::{
    Ack, BranchPosition, CommitProof, Cursor, Frame, Goodbye, Lineage, Position, ServerName,
    StreamRef,
};

use super::effect::{AckMarks, DeferredTask, Effect, Milestone};
use super::immediate::ImmediateFrame;
use super::io::{Action, Changed, ConnectionId, Reply, Ticket};
use crate::api::{Event, PeerSettings, Refusal, Refusals, Settings};

/// A value that describes only data which is on disk.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Synced<T>(T);

impl<T> Synced<T> {
    pub(crate) fn get(&self) -> &T {
        &self.0
    }
}

/// The marks of a new connection are all zero, which claims nothing.
impl Default for Synced<AckMarks> {
    fn default() -> Self {
        Self(AckMarks::default())
    }
}

impl Synced<Position> {
    /// The end of the commit index, the list of all committed history, as `store` found it on disk.
    pub(super) fn position_at_open(store: &Store) -> Self {
        Self(store.position_at_open())
    }
}

/// The parts of an ack that promise nothing about the disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct FlowControl {
    /// The bytes received of the message after the last synced one, short of its last piece. They
    /// move the sender's window, and the sender keeps the message until all of it is acked.
    pub(crate) partial_bytes: u64,
    /// The sender may start a message while the cost of its earlier ones is below this.
    pub(crate) credit: u64,
    /// The position of the newest run that this server has for the peer, once that is known.
    pub(crate) announced: Option<Position>,
}

/// The commit notices for one history message: the host's signed statements that the message's runs
/// (groups of consecutive writes to one stream) are on its disk.
#[derive(Debug, Clone, Default)]
pub(crate) struct Notices {
    /// The notices may leave once the commit index is on disk through this position.
    pub(crate) needs: Position,
    /// One proof for each run of the message, in order.
    pub(crate) proofs: Vec<CommitProof>,
    /// The follower's cursor once it has committed the runs, if it is to have one.
    pub(crate) cursor: Option<Cursor>,
    /// The end of the host's commit index on disk when the notices were first sent.
    pub(crate) reach: BranchPosition,
}

/// What is left for the core to do about an [`Effect`] whose writes are now on disk.
pub(crate) enum Released {
    /// Nothing is left: the effect has become an action.
    Done,
    /// The frame is to be sent if its connection is still a peer's.
    Frame(ConnectionId, Synced<Frame>),
    /// The marks are to be given to the connection's receiver.
    Ack(ConnectionId, Synced<AckMarks>),
    /// The commit index is on disk through this position, and these streams have changed.
    Committed(Synced<Position>, Synced<Vec<Changed>>),
    Reached(Milestone),
}

/// Collects all that the parts of the protocol ask to have done.
#[derive(Default)]
pub(crate) struct Effects {
    /// For the driver, in the order in which it must perform them.
    actions: VecDeque<Action>,
    /// The effects that wait for a sync, in the order in which they were asked for.
    gate: Gate<Effect>,
    /// For the core's next turn.
    tasks: Vec<DeferredTask>,
    /// Some part has stopped at its budget, and wants another turn at once.
    has_more_work: bool,
    /// The refusals since the start, counted by reason for the status.
    refusals: Vec<Refusals>,
}

/// What leaves at once.
impl Effects {
    pub(crate) fn send(&mut self, connection: ConnectionId, frame: ImmediateFrame) {
        self.actions.push_back(Action::Send(connection, frame.into()));
    }

    /// Closes a connection, after the frames that have been sent on it.
    pub(crate) fn close(&mut self, connection: ConnectionId) {
        self.actions.push_back(Action::Close(connection));
    }

    pub(crate) fn close_with(&mut self, connection: ConnectionId, goodbye: Goodbye) {
        self.send(connection, ImmediateFrame::Goodbye(goodbye));
        self.close(connection);
    }

    pub(crate) fn dial(&mut self, peer: &ServerName, settings: &PeerSettings) {
        self.actions.push_back(Action::Dial(peer.clone(), Box::new(settings.clone())));
    }

    /// Gives the driver the new settings, and this server's lineage (its signed chain of keys).
    pub(crate) fn configured(&mut self, settings: &Settings, lineage: &Lineage) {
        self.actions.push_back(Action::Configured(Box::new(settings.clone()), lineage.clone()));
    }

    /// Answers a write that was not accepted. Nothing was stored, so there is no sync to wait for.
    pub(crate) fn refuse_write(&mut self, ticket: Ticket, refusal: Refusal) {
        self.actions.push_back(Action::Reply(ticket, Reply::Refused(refusal)));
    }

    /// Gives an event to the logs and metrics.
    pub(crate) fn report(&mut self, event: Event) {
        if let Event::Refused { reason, detail, .. } = &event {
            Refusals::add(&mut self.refusals, reason, 1, detail);
        }
        self.actions.push_back(Action::Report(event));
    }

    /// Reports input that was refused. `reason` is the label under which the metrics count it.
    pub(crate) fn report_refusal(
        &mut self,
        peer: Option<&ServerName>,
        reason: &'static str,
        detail: String,
    ) {
        self.report(Event::Refused { peer: peer.cloned(), reason, detail });
    }
}

/// What waits until all that has been written to the store so far is on disk.
impl Effects {
    pub(crate) fn after_sync(&mut self, store: &Store, effect: Effect) {
        self.gate.hold(store, effect);
    }

    pub(crate) fn reply(&mut self, store: &Store, ticket: Ticket, reply: Reply) {
        self.after_sync(store, Effect::Reply(ticket, reply));
    }

    /// Wakes the readers of the streams that have new runs, and lets those runs' notices leave.
    pub(crate) fn publish_commit(&mut self, store: &Store, changed: Vec<Changed>) {
        self.after_sync(store, Effect::Committed(store.position(), changed));
    }

    /// Wakes the readers of a stream after a change that is not a new run, such as a trim.
    pub(crate) fn publish_change(&mut self, store: &Store, stream: &StreamRef) {
        self.publish_commit(store, vec![Changed { stream: stream.clone(), newest: None }]);
    }

    /// Takes the oldest effect whose writes `store` knows to be on disk, if there is one.
    pub(crate) fn release(&mut self, store: &Store) -> Option<Released> {
        let effect = self.gate.release(store)?.into_inner();
        Some(match effect {
            Effect::Send(connection, frame) => Released::Frame(connection, Synced(frame)),
            Effect::SendLast(connection, frame) => {
                self.send_synced(connection, Synced(frame));
                self.close(connection);
                Released::Done
            }
            Effect::Reply(ticket, reply) => {
                self.actions.push_back(Action::Reply(ticket, reply));
                Released::Done
            }
            Effect::Report(event) => {
                self.report(event);
                Released::Done
            }
            Effect::Ack(connection, marks) => Released::Ack(connection, Synced(marks)),
            Effect::Committed(position, changed) => {
                Released::Committed(Synced(position), Synced(changed))
            }
            Effect::Reached(milestone) => Released::Reached(milestone),
        })
    }
}

/// What leaves at once, against proof that it is on disk.
impl Effects {
    pub(crate) fn send_synced(&mut self, connection: ConnectionId, Synced(frame): Synced<Frame>) {
        self.actions.push_back(Action::Send(connection, frame));
    }

    /// Sends an ack. `now` is the monotonic clock, by which the peer measures the one-way delay.
    pub(crate) fn send_ack(
        &mut self,
        connection: ConnectionId,
        marks: Synced<AckMarks>,
        flow: FlowControl,
        now: Duration,
    ) {
        let AckMarks { message_end, committed, settled } = marks.0;
        let ack = Ack {
            received: message_end + flow.partial_bytes,
            credit: flow.credit,
            committed,
            settled,
            announced: flow.announced,
            clock_us: now.as_micros() as u64,
        };
        self.actions.push_back(Action::Send(connection, Frame::Ack(ack)));
    }

    /// Sends the notices of the history message with this number. The caller must have checked that
    /// `committed` has reached `notices.needs`.
    pub(crate) fn send_notices(
        &mut self,
        connection: ConnectionId,
        message: u64,
        notices: &Notices,
        committed: Synced<Position>,
    ) {
        assert!(
            notices.needs <= committed.0,
            "a commit notice leaves only after its run is on disk"
        );
        let Notices { proofs, cursor, reach, .. } = notices.clone();
        let frame = Frame::Notices { message, proofs, cursor, host_committed: reach };
        self.actions.push_back(Action::Send(connection, frame));
    }

    pub(crate) fn wake_readers(&mut self, Synced(changed): Synced<Vec<Changed>>) {
        self.actions.push_back(Action::Changed(changed));
    }
}

/// What the parts ask of the core, and what the core takes out.
impl Effects {
    pub(crate) fn defer(&mut self, task: DeferredTask) {
        self.tasks.push(task);
    }

    /// Asks for another turn at once, without waiting for an input or a timer.
    pub(crate) fn work_again(&mut self) {
        self.has_more_work = true;
    }

    pub(crate) fn work_again_if(&mut self, has_more: bool) {
        self.has_more_work |= has_more;
    }

    pub(crate) fn has_more_work(&self) -> bool {
        self.has_more_work
    }

    /// Runs `work`, and tells whether that has asked for another turn.
    pub(crate) fn watching_for_more<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> (T, bool) {
        let had_more_work = mem::take(&mut self.has_more_work);
        let result = work(self);
        let wants_more = self.has_more_work;
        self.has_more_work |= had_more_work;
        (result, wants_more)
    }

    /// Forgets the requests for another turn, because that turn begins now.
    pub(crate) fn begin_work(&mut self) {
        self.has_more_work = false;
    }

    pub(crate) fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    pub(crate) fn take_tasks(&mut self) -> Vec<DeferredTask> {
        mem::take(&mut self.tasks)
    }

    pub(crate) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Whether no action waits for the driver and no effect waits for a sync.
    pub(crate) fn is_empty(&self) -> bool {
        self.gate.is_empty() && self.actions.is_empty()
    }

    pub(crate) fn refusals(&self) -> &[Refusals] {
        &self.refusals
    }
}
