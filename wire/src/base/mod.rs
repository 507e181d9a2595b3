//! The building blocks of every format in this crate.
//!
//! - `codec` encodes and decodes values and frames, and `limits` bounds their sizes.
//! - `hash` and `merkle` build what is hashed and signed.
//! - `key` has a server's keys, and `lineage` the signed chain of their rotations.
//! - `name` and `id` have the validated names and the numeric identifiers.
//! - `text_form` has the text of public keys and invites.
//!
//! These values are stored on disk and read by other releases, so a released encoding never
//! changes. The folder does no I/O, and imports nothing from the rest of the crate.

pub(crate) mod codec;
pub(crate) mod hash;
pub(crate) mod id;
pub(crate) mod key;
pub mod limits;
pub(crate) mod lineage;
pub(crate) mod merkle;
pub(crate) mod name;
pub(crate) mod text_form;
