//! Wakes the readers that wait for a stream to change.
//!
//! The engine, which runs the protocol, calls `Watchers::wake` once a transaction is on disk. That
//! wakes only the readers of the streams that changed and those who watch all streams. A reader of
//! one stream may also be given its `Head`, a snapshot of where the stream now ends. A reader may
//! be woken for nothing, but misses no commit that follows its subscription. A stream has a channel
//! here only while somebody watches it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepost_wire::StreamRef;
use tokio::sync::watch;

use super::Node;
use crate::api::{Error, Head};
use crate::server::core::Changed;

/// One channel for each watched stream, and one under `None` for the readers of all streams. Each
/// holds the stream's head after its last change, if that is known.
type Senders = HashMap<Option<StreamRef>, watch::Sender<Option<Head>>>;

/// The table of watched streams. The engine and the node's handles share it.
#[derive(Clone, Default)]
pub(super) struct Watchers(Arc<Mutex<Senders>>);

impl Watchers {
    fn senders(&self) -> MutexGuard<'_, Senders> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes the readers of the changed streams. A stream that changed several times is woken once,
    /// with the head after its last change.
    pub(super) fn wake(
        &self,
        changes: Vec<Changed>,
        head_after: impl Fn(&Changed) -> Option<Head>,
    ) {
        let mut woken = HashMap::new();
        let senders = self.senders();
        if let Some(any) = senders.get(&None) {
            any.send_replace(None);
        }
        if !senders.is_empty() {
            for change in &changes {
                if let Some(sender) = senders.get(&Some(change.stream.clone())) {
                    woken.insert(&change.stream, (change, sender.clone()));
                }
            }
        }
        drop(senders);
        // The lock is released first, because a head may have to be read from the disk.
        for (change, sender) in woken.into_values() {
            sender.send_replace(head_after(change));
        }
    }

    /// Wakes every reader, with no head.
    pub(super) fn wake_all(&self) {
        for sender in self.senders().values() {
            sender.send_replace(None);
        }
    }
}

/// A subscription to commits. Make it before reading, so that no commit can fall between the read
/// and the wait. It also fires when a stream's `Apply` state has caught up with its records. It
/// keeps its node running, as a clone of the node would.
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

    /// Where the watched stream stood after the change that [`Changes::next`] reported, if that is
    /// known without [`Node::head`]. [`Node::read`] returns the newest records of such a head from
    /// memory.
    pub fn head(&self) -> Option<Head> {
        self.receiver.borrow().clone()
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        let mut senders = self.node.0.watchers.senders();
        // The receiver is dropped under the lock, so that of two that go at once, one is the last.
        self.receiver = watch::channel(None).1;
        if senders.get(&self.stream).is_some_and(|sender| sender.receiver_count() == 0) {
            senders.remove(&self.stream);
        }
    }
}
