//! The errors that can come of handling what a peer has sent.
//!
//! A peer's bytes may cost that peer its connection, and never more. So every check on them gives a
//! [`PeerError::Link`], and never a panic or an assertion. Only a failure of this server's own disk
//! is a [`PeerError::Store`], after which the server drops its protocol state (the *core*) and
//! opens its data again.

use tidepost_queues::StoreError;
use tidepost_wire::{BadSignature, Malformed};

/// Why the handling of a peer's input could not go on.
#[derive(Debug)]
pub(crate) enum PeerError {
    /// The input is refused, and the connection that brought it ends. The store is consistent.
    Link {
        /// The label under which the metrics count the refusal.
        reason: &'static str,
        /// The cause, for the log and for the peer's operator.
        detail: String,
    },
    /// The open transaction may be half made, so the core must be dropped without committing it.
    Store(StoreError),
}

impl PeerError {
    /// The peer has broken a rule of the protocol.
    pub(crate) fn protocol(detail: impl ToString) -> Self {
        Self::Link { reason: "protocol", detail: detail.to_string() }
    }

    /// Stored data could not be read for sending. Nothing was being written, so only the link ends.
    pub(crate) fn unreadable(error: StoreError) -> Self {
        Self::Link { reason: "unreadable", detail: error.to_string() }
    }
}

impl From<StoreError> for PeerError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<Malformed> for PeerError {
    fn from(error: Malformed) -> Self {
        Self::Link { reason: "malformed", detail: error.to_string() }
    }
}

impl From<BadSignature> for PeerError {
    fn from(error: BadSignature) -> Self {
        Self::Link { reason: "bad_seal", detail: error.to_string() }
    }
}

/// Checks a rule of the protocol. `otherwise` says what the peer did if the rule does not hold.
pub(crate) fn ensure(holds: bool, otherwise: &str) -> Result<(), PeerError> {
    if holds { Ok(()) } else { Err(PeerError::protocol(otherwise)) }
}
