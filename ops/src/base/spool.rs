//! Output that never blocks its writer, however slow its reader is.
//!
//! A server writes its log and its state for systemd through a [`Spool`], so that a full pipe
//! cannot stop replication. Messages are delivered in order, by a thread of their own. Memory is
//! bounded, so a message may be dropped, and every drop is counted.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Once this many bytes wait for the reader, further messages are dropped.
const WAITING_BYTES: usize = 1 << 20;
/// How long an exit waits for the reader to take what is left.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// A bounded queue of messages, and a thread that delivers them in order. A message that does not
/// fit is dropped.
pub(crate) struct Spool(Arc<Shared>);

/// What the writers share with the delivering thread.
#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    /// Is notified when a message is added, and when one has been delivered.
    changed: Condvar,
}

/// The messages that wait, oldest first.
#[derive(Default)]
struct Queue {
    messages: VecDeque<String>,
    /// The size of `messages` and of the message that is being delivered.
    bytes: usize,
    /// The number of messages that did not fit or could not be delivered, since the start.
    dropped: u64,
}

impl Spool {
    /// Starts the delivering thread, under `name`. `deliver` may block for ever. `report_dropped`
    /// is given the number of messages that were dropped, once the reader has caught up.
    pub(crate) fn start(
        name: &str,
        deliver: fn(&str) -> io::Result<()>,
        report_dropped: fn(u64),
    ) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let spool = Self(shared.clone());
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || shared.run(deliver, report_dropped))?;
        Ok(spool)
    }

    /// Queues a message, or drops it if the queue is full. This never waits for the reader.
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

    /// Waits up to [`FLUSH_PATIENCE`] for all that was sent to be delivered.
    pub(crate) fn flush(&self) {
        drop(
            self.0
                .changed
                .wait_timeout_while(self.0.queue(), FLUSH_PATIENCE, |queue| queue.bytes > 0),
        );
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

    /// The loop of the delivering thread, which never ends.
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
            let mut queue = self.queue();
            assert!(queue.bytes >= message.len(), "a message counts until it has been delivered");
            queue.bytes -= message.len();
            drop(queue);
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_dropped_and_counted_only_while_the_queue_is_full() {
        // No thread delivers, as if the reader had stopped.
        let spool = Spool(Arc::default());
        spool.send("x".repeat(WAITING_BYTES - 1));
        spool.send("fits".into());
        assert_eq!(spool.dropped(), 0);
        spool.send("dropped".into());
        assert_eq!(spool.dropped(), 1);
        assert_eq!(spool.0.queue().messages.back().unwrap(), "fits");
    }
}
