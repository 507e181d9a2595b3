//! The work list of the mesh, which replicates through relays and bundle files.
//!
//! The list holds subjects. A subject is one ordered sequence of data: a stream's history, or the
//! writes or replies from one server to another. It must be marked dirty whenever this server
//! stores more or less of it, or a destination's progress changes. `reconcile` takes subjects off
//! the list, delivers their stored data and drops what every destination has. Marking too much is
//! harmless, but a missed mark stalls that subject. The list is only in memory.

use std::collections::BTreeSet;
use std::time::Duration;

use tidepost_wire::Subject;

/// How long a subject waits if it is blocked by something that does not signal when it clears.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long a subject waits if all that can become of it is that it is dropped.
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);

/// The subjects to reconcile now, and those to reconcile after a pause.
#[derive(Default)]
pub(crate) struct DirtySubjects {
    ready: BTreeSet<Subject>,
    polled: Delayed,
    swept: Delayed,
}

/// Subjects that all become ready at one time.
#[derive(Default)]
struct Delayed {
    subjects: BTreeSet<Subject>,
    /// That time, on the monotonic clock. The first subject sets it.
    until: Duration,
}

impl Delayed {
    fn insert(&mut self, until: Duration, subject: Subject) {
        if self.subjects.is_empty() {
            self.until = until;
        }
        self.subjects.insert(subject);
    }

    fn due(&self) -> Option<Duration> {
        (!self.subjects.is_empty()).then_some(self.until)
    }
}

impl DirtySubjects {
    pub(crate) fn insert(&mut self, subject: Subject) {
        self.ready.insert(subject);
    }

    pub(crate) fn extend(&mut self, subjects: impl IntoIterator<Item = Subject>) {
        self.ready.extend(subjects);
    }

    /// Marks a subject to be reconciled within [`POLL_INTERVAL`].
    pub(crate) fn insert_delayed(&mut self, now: Duration, subject: Subject) {
        self.polled.insert(now + POLL_INTERVAL, subject);
    }

    /// Marks a subject to be reconciled within [`SWEEP_INTERVAL`].
    pub(crate) fn insert_for_sweep(&mut self, now: Duration, subject: Subject) {
        self.swept.insert(now + SWEEP_INTERVAL, subject);
    }

    /// Whether any subject is to be reconciled at once. Delayed subjects do not count.
    pub(crate) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// When the next delayed subjects become ready, if there are any.
    pub(super) fn due(&self) -> Option<Duration> {
        self.polled.due().into_iter().chain(self.swept.due()).min()
    }

    /// Removes and returns up to `limit` of the subjects that are ready at `now`.
    pub(crate) fn take_ready(&mut self, now: Duration, limit: usize) -> Vec<Subject> {
        for delayed in [&mut self.polled, &mut self.swept] {
            if delayed.until <= now {
                self.ready.append(&mut delayed.subjects);
            }
        }
        let mut taken = Vec::new();
        while taken.len() < limit
            && let Some(subject) = self.ready.pop_first()
        {
            taken.push(subject);
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::StreamId;

    use super::*;

    fn history_of(host: &str) -> Subject {
        Subject::History(host.parse().unwrap(), StreamId::FIRST)
    }

    #[test]
    fn a_later_delay_does_not_postpone_an_earlier_one() {
        let mut dirty = DirtySubjects::default();
        dirty.insert_delayed(Duration::ZERO, history_of("a"));
        dirty.insert_delayed(POLL_INTERVAL / 2, history_of("b"));
        assert_eq!(dirty.due(), Some(POLL_INTERVAL));
        assert_eq!(dirty.take_ready(POLL_INTERVAL / 2, 10), []);

        assert_eq!(dirty.take_ready(POLL_INTERVAL, 1), [history_of("a")]);
        assert!(dirty.has_ready());
        assert_eq!(dirty.due(), None);
    }
}
