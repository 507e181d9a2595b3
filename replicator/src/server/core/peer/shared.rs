//! The state that frames from any peer may change, as opposed to one peer's own queues.
//!
//! The `Core` owns it, and lends it to a `Peer`, or to the `mesh` folder for relayed traffic, while
//! that handles what has arrived. This file only groups the two queues, which keep their own rules.

use crate::server::core::host::HostFifo;
use crate::server::core::origin::Waiters;

/// The queues that all peers share.
pub(crate) struct Shared {
    /// The deltas (writes) from every server that wait to be applied to the streams hosted here.
    pub(crate) fifo: HostFifo,
    /// The local requests that wait for a write's outcome, which a peer may bring.
    pub(crate) waiters: Waiters,
}
