//! The state that frames from any peer may change, as opposed to one peer's own queues.
//!
//! The core owns it, and lends it to a peer or to the mesh while they handle what has arrived.

use crate::server::core::host::HostFifo;
use crate::server::core::origin::Waiters;

/// The queues that all peers share.
pub(crate) struct Shared {
    /// The deltas (writes) from every origin that wait to be applied to the streams hosted here.
    pub(crate) fifo: HostFifo,
    /// The local requests that wait for a write's outcome, which a peer may bring.
    pub(crate) waiters: Waiters,
}
