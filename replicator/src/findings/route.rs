//! Decides how a peer (another server that this one trusts) is normally reached: by a *link*, which
//! is a direct connection, through *relays* that store and forward, or by *bundles*, which are
//! files that an operator carries.
//!
//! This is a pure function of the peer's status and settings, and only a guess for diagnosis: it
//! routes no traffic. A missing link is a fault only for a peer that is reached directly.

use crate::api::{LinkState, PeerStatus, Settings};

/// How a peer is normally reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// Over a link of its own.
    Direct,
    /// Through other servers that store and forward.
    Relay,
    /// By files that an operator carries.
    Bundle,
}

impl Route {
    /// The route to `peer`. Where nothing is known of it, that is [`Route::Direct`].
    pub fn of(peer: &PeerStatus, settings: &Settings) -> Self {
        let is_unconnected = matches!(peer.link, LinkState::Down | LinkState::Held);
        let has_had_link = peer.last_error.is_some() || !is_unconnected;
        if !peer.via.is_empty() {
            Self::Relay
        } else if is_dialled(peer, settings) || has_had_link {
            // This comes before bundles: one bundle, as for a first copy, must not excuse a link
            // that is down for ever after.
            Self::Direct
        } else if peer.is_bundled {
            Self::Bundle
        } else if peer.is_near || (peer.heard.is_some() && peer.link == LinkState::Down) {
            // The peer is known to run, though it has no link. That is how a relay sees a server
            // that is more than one hop away.
            Self::Relay
        } else {
            Self::Direct
        }
    }
}

/// Whether this server has an address at which it dials the peer.
pub(super) fn is_dialled(peer: &PeerStatus, settings: &Settings) -> bool {
    settings.peers.get(&peer.name).is_some_and(|configured| !configured.addresses.is_empty())
}
