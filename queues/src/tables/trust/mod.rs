//! The stored facts about which other servers this one may talk to, beyond its configuration.
//!
//! - `keys`: every public key that each server has had, so that old signatures still verify.
//! - `invites`: the single-use codes with which a server can join, and who has used them.
//! - `replacement`: what is needed to put a new server in the place of a lost one.
//! - `held_links`: the servers to which an operator keeps the connection closed.
//!
//! These are rows so that a restart cannot bring back a replaced key or a used invite. The caller
//! verifies key rotations and invites, and closes connections. The tables are written through
//! `TrustTables`, in the store's open transaction.

pub(crate) mod held_links;
pub(crate) mod invites;
pub(crate) mod keys;
pub(crate) mod replacement;
