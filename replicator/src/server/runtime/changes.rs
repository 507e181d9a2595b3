//! Waking those who wait for a stream to change. A commit wakes only the readers of its own streams.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepost_wire::StreamRef;
use tokio::sync::watch;

use super::{Error, Node};
use crate::Head;
use crate::server::core::Changed;

/// By stream, and under `None` for any stream. Each holds the head after its last change, if that is known.
type Senders = HashMap<Option<StreamRef>, watch::Sender<Option<Head>>>;

#[derive(Clone, Default)]
pub(super) struct Watchers(Arc<Mutex<Senders>>);

impl Watchers {
    fn senders(&self) -> MutexGuard<'_, Senders> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A stream that changed several times is woken once, with its last change.
    pub(super) fn wake(&self, changes: Vec<Changed>, head_after: impl Fn(&Changed) -> Option<Head>) {
        let mut woken = HashMap::new();
        let senders = self.senders();
        if let Some(any) = senders.get(&None) {
            any.send_replace(None);
        }
        if !senders.is_empty() {
            let watched =
                changes.iter().filter_map(|change| Some((change, senders.get(&Some(change.stream.clone()))?)));
            woken.extend(watched.map(|(change, sender)| (&change.stream, (change, sender.clone()))));
        }
        drop(senders);
        // Without the lock, since a head may have to be read from the disk.
        woken.into_values().for_each(|(change, sender)| drop(sender.send_replace(head_after(change))));
    }

    pub(super) fn wake_all(&self) {
        self.senders().values().for_each(|sender| drop(sender.send_replace(None)));
    }
}

/// Tells when something has committed. Make it before reading, and no commit can fall between the two.
/// It also tells when a state has caught up. It keeps its node running, as a clone of that would.
pub struct Changes {
    node: Node,
    stream: Option<StreamRef>,
    receiver: watch::Receiver<Option<Head>>,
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

    /// After [`Changes::next`] on one stream: where it stands, if that is known without [`Node::head`].
    /// [`Node::read`] gives the newest records from such a head at once.
    pub fn head(&self) -> Option<Head> {
        self.receiver.borrow().clone()
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        let mut senders = self.node.0.watchers.senders();
        // Under the lock, so that of two that go at once, one sees itself as the last.
        self.receiver = watch::channel(None).1;
        if senders.get(&self.stream).is_some_and(|sender| sender.receiver_count() == 0) {
            senders.remove(&self.stream);
        }
    }
}
