//! Output that never holds up its writer, however slow its reader is.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// What may wait for the reader.
const WAITING_BYTES: usize = 1 << 20;
/// How long an exit waits for the reader to take what is left.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// A bounded queue of messages, and a thread that delivers them in order. A message that does not fit is dropped.
pub(crate) struct Spool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<String>,
    /// The size of `messages` and of the message that is being delivered.
    bytes: usize,
    /// The messages that did not fit or could not be delivered, since the start.
    dropped: u64,
}

impl Spool {
    /// `deliver` may block for ever. `report_dropped` is given the number of messages that were dropped, once the
    /// reader has caught up.
    pub(crate) fn start(name: &str, deliver: fn(&str) -> io::Result<()>, report_dropped: fn(u64)) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let spool = Self(shared.clone());
        std::thread::Builder::new().name(name.into()).spawn(move || shared.run(deliver, report_dropped))?;
        Ok(spool)
    }

    pub(crate) fn send(&self, message: String) {
        let mut queue = self.0.queue();
        if queue.bytes >= WAITING_BYTES {
            queue.dropped += 1;
            return;
        }
        queue.bytes += message.len();
        queue.messages.push_back(message);
        self.0.changed.notify_all();
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.0.queue().dropped
    }

    /// Waits a moment for all that was sent to be delivered.
    pub(crate) fn flush(&self) {
        drop(self.0.changed.wait_timeout_while(self.0.queue(), FLUSH_PATIENCE, |queue| queue.bytes > 0));
    }
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next_message(&self) -> String {
        let mut queue = self.queue();
        loop {
            match queue.messages.pop_front() {
                Some(message) => return message,
                None => queue = self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    fn run(&self, deliver: fn(&str) -> io::Result<()>, report_dropped: fn(u64)) {
        let mut reported = 0;
        loop {
            let message = self.next_message();
            let is_delivered = deliver(&message).is_ok();
            let mut queue = self.queue();
            queue.dropped += u64::from(!is_delivered);
            let has_caught_up = is_delivered && queue.messages.is_empty();
            let dropped = queue.dropped;
            // The report may itself be a message, so the queue is unlocked for it.
            drop(queue);
            if has_caught_up && dropped > reported {
                report_dropped(dropped - reported);
                reported = dropped;
            }
            self.queue().bytes -= message.len();
            self.changed.notify_all();
        }
    }
}
