//! The reasons for which this server keeps its *link*, the one connection to a peer, closed.
//!
//! While a link is closed, the peer is not dialled, its connections are turned away, and nothing
//! passes through a relay or in a bundle file either. The reasons are stored, so they survive a
//! restart. This file only reads them, and gives the text that the peer and the operator are shown.

use tidepost_queues::{Result, Store};
use tidepost_wire::{Goodbye, ServerName};

/// Why there must be no connection to a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Closed {
    /// An operator has run `tidepost peer hold`.
    Held,
    /// The local copy of one of the peer's streams is being erased.
    Forgetting,
}

impl Closed {
    /// The reason that the store has for this peer, if any. A hold comes first if it has both.
    pub(super) fn load(store: &Store, peer: &ServerName) -> Result<Option<Self>> {
        let is_forgetting = store.is_forgetting_from(peer)?;
        if store.is_held(peer)? {
            return Ok(Some(Self::Held));
        }
        Ok(is_forgetting.then_some(Self::Forgetting))
    }

    /// What the peer is told.
    pub(super) fn goodbye(self) -> Goodbye {
        match self {
            Self::Held => Goodbye::Fault(
                "its operator holds the link; `tidepost peer release` there opens it".into(),
            ),
            Self::Forgetting => Goodbye::Leaving,
        }
    }

    /// What the log and the status say of the link.
    pub(super) fn cause(self) -> &'static str {
        match self {
            Self::Held => "an operator holds it",
            Self::Forgetting => "it is closed while a copy is deleted",
        }
    }
}
