//! What every other folder builds on: the encoding, hashes, keys, names, ids, invites and the
//! protocol's limits. Nothing here imports from the rest of the crate.

pub(crate) mod codec;
pub(crate) mod hash;
pub(crate) mod id;
pub(crate) mod invite;
pub(crate) mod key;
pub mod limits;
pub(crate) mod lineage;
pub(crate) mod merkle;
pub(crate) mod name;
pub(crate) mod text_form;
