//! Decides which thread to wake when a message is posted for the engine, which runs the protocol's
//! state machine. Two threads can run the engine: the *writer*, which also syncs each commit (one
//! database transaction), and the *protocol thread*. They are woken as seldom as possible.
//!
//! While the writer is idle, a new message wakes the writer. Most messages lead to a commit, which
//! it can then sync with no further switch of threads. During a write, and for timers, the protocol
//! thread is woken instead. No message is left unseen: each either wakes a thread, or arrives
//! during a write, after which the engine always takes a step.

use std::mem;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tidepost_queues::Commit;

/// During a write, one in this many messages that could wait wakes the protocol thread all the
/// same, so that work goes on while the disk is busy.
const DEFERRED_PER_WAKEUP: usize = 64;

/// How soon a message should be handled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    Now,
    /// The message can get no further than the next commit, so it may wait for the present one.
    AfterCommit,
}

/// What the writer thread was woken for.
pub(super) enum WriterTask {
    Write(Arc<Commit>),
    /// The writer should run the engine, because a message has come or its wait has timed out.
    Step,
    End,
}

/// The two threads' condition variables, and the state that they wait on.
#[derive(Default)]
pub(super) struct Wakeups {
    state: Mutex<State>,
    protocol: Condvar,
    writer: Condvar,
}

/// What the two threads wait on, under one lock.
#[derive(Default)]
struct State {
    /// Whether the protocol thread has been notified since its last wait ended.
    protocol_is_wanted: bool,
    /// Whether the writer has been notified of a message since its last wait ended.
    writer_is_wanted: bool,
    /// A commit that the writer has not taken yet.
    commit: Option<Arc<Commit>>,
    /// True from when a commit is handed over until it has been written.
    is_writing: bool,
    writer_must_end: bool,
    /// Whether the writer is blocked in its wait. A notification costs a system call even if not.
    is_writer_waiting: bool,
    /// The messages that have been left waiting since the last that woke a thread during a write.
    deferred: usize,
}

impl Wakeups {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes the right thread, if any, for a message that has just been posted.
    pub(super) fn notify(&self, urgency: Urgency) {
        let mut state = self.state();
        if state.is_writing {
            state.deferred = match urgency {
                Urgency::Now => 0,
                Urgency::AfterCommit => (state.deferred + 1) % DEFERRED_PER_WAKEUP,
            };
            if state.deferred == 0 {
                self.unlock_and_notify_protocol(state);
            }
        } else if !state.writer_is_wanted {
            state.writer_is_wanted = true;
            let is_writer_waiting = state.is_writer_waiting;
            drop(state);
            if is_writer_waiting {
                self.writer.notify_one();
            }
        }
    }

    pub(super) fn notify_protocol(&self) {
        self.unlock_and_notify_protocol(self.state());
    }

    fn unlock_and_notify_protocol(&self, mut state: MutexGuard<'_, State>) {
        if !state.protocol_is_wanted {
            state.protocol_is_wanted = true;
            drop(state);
            self.protocol.notify_one();
        }
    }

    /// Gives the writer a commit. A wakeup that was meant for the writer passes to the protocol
    /// thread, because its message must not wait for a write that may never end.
    pub(super) fn start_write(&self, commit: Arc<Commit>) {
        let mut state = self.state();
        state.commit = Some(commit);
        state.is_writing = true;
        let is_writer_waiting = state.is_writer_waiting;
        let was_writer_wanted = mem::take(&mut state.writer_is_wanted);
        if was_writer_wanted {
            self.unlock_and_notify_protocol(state);
        } else {
            drop(state);
        }
        if is_writer_waiting {
            self.writer.notify_one();
        }
    }

    /// Records that the write has ended. The writer must then see to it that the engine takes a
    /// step.
    pub(super) fn finish_write(&self) {
        self.state().is_writing = false;
    }

    /// Prepares for a new writer thread, after the last was told to end.
    pub(super) fn reset_writer(&self) {
        self.set_writer_must_end(false);
    }

    /// Tells the writer to end, once it has written any commit that it was given.
    pub(super) fn end_writer(&self) {
        self.set_writer_must_end(true);
    }

    fn set_writer_must_end(&self, must_end: bool) {
        self.state().writer_must_end = must_end;
        self.writer.notify_one();
    }

    /// Blocks the protocol thread until it has been notified since its last wait, or for `timeout`.
    pub(super) fn wait_as_protocol(&self, timeout: Duration) {
        let waited = self
            .protocol
            .wait_timeout_while(self.state(), timeout, |state| !state.protocol_is_wanted);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.protocol_is_wanted = false;
    }

    /// Blocks the writer until it has a task, or for `timeout`.
    pub(super) fn wait_as_writer(&self, timeout: Duration) -> WriterTask {
        let is_idle = |state: &mut State| {
            state.commit.is_none() && !state.writer_is_wanted && !state.writer_must_end
        };
        let mut state = self.state();
        state.is_writer_waiting = true;
        let waited = self.writer.wait_timeout_while(state, timeout, is_idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_writer_waiting = false;
        state.writer_is_wanted = false;
        match state.commit.take() {
            Some(commit) => WriterTask::Write(commit),
            None if state.writer_must_end => WriterTask::End,
            None => WriterTask::Step,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit() -> Arc<Commit> {
        Arc::default()
    }

    #[test]
    fn a_message_wakes_an_idle_writer_and_passes_to_the_protocol_thread_when_a_write_begins() {
        let wakeups = Wakeups::default();
        wakeups.notify(Urgency::AfterCommit);
        assert!(wakeups.state().writer_is_wanted);
        assert!(!wakeups.state().protocol_is_wanted);

        wakeups.start_write(commit());
        assert!(wakeups.state().protocol_is_wanted);
    }

    #[test]
    fn during_a_write_only_urgent_messages_and_every_64th_other_wake_the_protocol_thread() {
        let wakeups = Wakeups::default();
        wakeups.start_write(commit());
        for _ in 1..DEFERRED_PER_WAKEUP {
            wakeups.notify(Urgency::AfterCommit);
        }
        assert!(!wakeups.state().protocol_is_wanted);
        wakeups.notify(Urgency::AfterCommit);
        assert!(wakeups.state().protocol_is_wanted);

        wakeups.wait_as_protocol(Duration::ZERO);
        assert!(!wakeups.state().protocol_is_wanted);
        wakeups.notify(Urgency::Now);
        assert!(wakeups.state().protocol_is_wanted);
    }

    #[test]
    fn the_writer_takes_its_last_commit_before_it_ends() {
        let wakeups = Wakeups::default();
        wakeups.start_write(commit());
        wakeups.end_writer();
        assert!(matches!(wakeups.wait_as_writer(Duration::ZERO), WriterTask::Write(_)));
        assert!(matches!(wakeups.wait_as_writer(Duration::ZERO), WriterTask::End));
    }
}
