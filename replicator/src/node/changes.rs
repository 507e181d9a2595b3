//! Waking those who wait for a stream to change. A commit wakes only the readers of its own streams.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepost_wire::StreamRef;
use tokio::sync::watch;

use super::{Error, Node};

/// By stream, and under `None` for any stream.
type Senders = HashMap<Option<StreamRef>, watch::Sender<()>>;

#[derive(Clone, Default)]
pub(super) struct Watchers(Arc<Mutex<Senders>>);

impl Watchers {
    fn senders(&self) -> MutexGuard<'_, Senders> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn wake(&self, streams: Vec<StreamRef>) {
        let senders = self.senders();
        if !senders.is_empty() {
            let wanted = streams.into_iter().map(Some).chain([None]);
            wanted.filter_map(|key| senders.get(&key)).for_each(|sender| sender.send_replace(()));
        }
    }

    pub(super) fn wake_all(&self) {
        self.senders().values().for_each(|sender| sender.send_replace(()));
    }
}

/// Tells when something has committed. Make it before reading, and no commit can fall between the two.
/// It also tells when a state has caught up. It keeps its node running, as a clone of that would.
pub struct Changes {
    node: Node,
    stream: Option<StreamRef>,
    receiver: watch::Receiver<()>,
}

impl Node {
    /// Watches one stream, or with `None` all of them.
    pub fn changes(&self, stream: Option<StreamRef>) -> Changes {
        let receiver = self.0.watchers.senders().entry(stream.clone()).or_default().subscribe();
        Changes { node: self.clone(), stream, receiver }
    }
}

impl Changes {
    /// Waits until there may have been a change since this was made, or since it last returned.
    pub async fn next(&mut self) -> Result<(), Error> {
        tokio::select! {
            changed = self.receiver.changed() => changed.map_err(|_| Error::Stopped),
            _ = self.node.ended() => Err(Error::Stopped),
        }
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        let mut senders = self.node.0.watchers.senders();
        // Under the lock, so that of two that go at once, one sees itself as the last.
        self.receiver = watch::channel(()).1;
        if senders.get(&self.stream).is_some_and(|sender| sender.receiver_count() == 0) {
            senders.remove(&self.stream);
        }
    }
}
