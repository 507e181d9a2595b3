//! Tidepost's replication protocol, and the [`Node`] that runs it over TLS and a data directory.
//!
//! A delta that has a [`Receipt`] is on disk. It is then committed exactly once at its stream's
//! host, in the order in which it was accepted, or it is visibly rejected.

mod event;
mod node;
#[doc(hidden)]
pub mod protocol;
mod queued;
#[doc(hidden)]
pub mod reading;
mod settings;
mod status;
mod submission;

pub use event::{Event, Step};
pub use node::{Error, Node, Observer, Options};
pub use protocol::{Mode, QueueCursor};
pub use queued::{Amended, Amendment, Obstacle, OpenedDelta, Queue, QueuedDelta, Selection};
pub use reading::{Enough, Head, StoredDelta};
pub use settings::{LinkSettings, PeerSettings, Settings};
pub use status::{DeadLetters, Depth, Exit, FormerPeer, Health, LinkState, PeerStatus, Status};
pub use submission::{Progress, Receipt, Refusal, Submission};
pub use tidepost_queues::{DeadCause, StoreError, Verified};
