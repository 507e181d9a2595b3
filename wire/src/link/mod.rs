//! The formats of a link, which is the one TLS connection between two peers.
//!
//! `frame` has every frame that the peers exchange. `capability` has the optional features that
//! they negotiate, so that different releases can work together. A released frame never changes,
//! and a new one may be sent only if both ends have offered its capability. `invite` has the codes
//! with which servers become peers in the first place. `deposit` encrypts the pages of a server's
//! record of revocations, which its peers keep.
//!
//! The folder only encodes and decodes; the replicator keeps a link's state. It imports from
//! `base`, `data` and `mesh`, and no other folder imports from it.

pub(crate) mod capability;
pub(crate) mod deposit;
pub(crate) mod frame;
pub(crate) mod invite;
