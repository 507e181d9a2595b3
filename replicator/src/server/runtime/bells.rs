//! Waking the two threads that run the engine, as seldom as can be.
//!
//! News goes to the writer while that has nothing to write, since news mostly leads to a commit,
//! which it can then write without waking anyone. During a write, and for timers, the protocol's thread is woken.

use std::mem;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tidepost_queues::Commit;

/// Of the messages that can wait for the next commit, every so many ring, so that work goes on while the disk is busy.
const UNHURRIED: usize = 64;

#[derive(Default)]
pub(super) struct Bells {
    state: Mutex<State>,
    protocol: Condvar,
    writer: Condvar,
}

#[derive(Default)]
struct State {
    protocol_is_wanted: bool,
    writer_is_wanted: bool,
    /// A commit that the writer has not taken yet.
    commit: Option<Arc<Commit>>,
    /// From when a commit is handed over until it has been written. The engine always takes a step after that.
    is_writing: bool,
    writer_may_end: bool,
    unhurried: usize,
}

/// Why the writer woke.
pub(super) enum Call {
    Write(Arc<Commit>),
    Step,
    End,
}

impl Bells {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A message has been posted. One that is not urgent can get no further than the next commit.
    pub(super) fn ring(&self, is_urgent: bool) {
        let mut state = self.state();
        if state.is_writing {
            state.unhurried = if is_urgent { 0 } else { (state.unhurried + 1) % UNHURRIED };
            if state.unhurried == 0 {
                self.call_protocol(state);
            }
        } else if !mem::replace(&mut state.writer_is_wanted, true) {
            drop(state);
            self.writer.notify_one();
        }
    }

    pub(super) fn ring_for_protocol(&self) {
        self.call_protocol(self.state());
    }

    fn call_protocol(&self, mut state: MutexGuard<'_, State>) {
        if !mem::replace(&mut state.protocol_is_wanted, true) {
            drop(state);
            self.protocol.notify_one();
        }
    }

    /// News that was meant for the writer must not wait for this write, which may never end.
    pub(super) fn hand_over(&self, commit: Arc<Commit>) {
        let mut state = self.state();
        (state.commit, state.is_writing) = (Some(commit), true);
        if mem::take(&mut state.writer_is_wanted) {
            self.call_protocol(state)
        } else {
            drop(state)
        }
        self.writer.notify_one();
    }

    pub(super) fn written(&self) {
        self.state().is_writing = false;
    }

    pub(super) fn let_writer_end(&self, may_end: bool) {
        self.state().writer_may_end = may_end;
        self.writer.notify_one();
    }

    /// Returns once it has been rung for since its last wait, or the time is up.
    pub(super) fn wait_as_protocol(&self, time: Duration) {
        let waited = self.protocol.wait_timeout_while(self.state(), time, |state| !state.protocol_is_wanted);
        waited.unwrap_or_else(PoisonError::into_inner).0.protocol_is_wanted = false;
    }

    pub(super) fn wait_as_writer(&self, time: Duration) -> Call {
        let has_nothing =
            |state: &mut State| state.commit.is_none() && !state.writer_is_wanted && !state.writer_may_end;
        let (mut state, _) =
            self.writer.wait_timeout_while(self.state(), time, has_nothing).unwrap_or_else(PoisonError::into_inner);
        state.writer_is_wanted = false;
        state.commit.take().map_or(if state.writer_may_end { Call::End } else { Call::Step }, Call::Write)
    }
}
