//! What a peer's bytes can cost: their connection, and never the node.

use tidepost_queues::StoreError;
use tidepost_wire::{BadSignature, Malformed};

/// Why the work on a link could not go on.
#[derive(Debug)]
pub(crate) enum PeerError {
    /// It ends the connection, and leaves the store in order.
    Link { reason: &'static str, detail: String },
    /// It ends the node, because the open transaction may be half made.
    Store(StoreError),
}

impl PeerError {
    /// The peer broke a rule of the protocol.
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

pub(crate) fn ensure(holds: bool, otherwise: &str) -> Result<(), PeerError> {
    if holds { Ok(()) } else { Err(PeerError::protocol(otherwise)) }
}
