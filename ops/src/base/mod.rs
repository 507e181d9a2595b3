//! The parts that the rest of the program builds on: its standard streams and exit statuses, the
//! server's directory and the user that owns it, and small helpers for text, URLs and randomness.
//!
//! Nothing here knows of the configuration, the API or a command.

pub(crate) mod blocking;
pub(crate) mod failure;
pub(crate) mod home;
pub(crate) mod listing;
pub(crate) mod member_files;
pub(crate) mod memory;
pub(crate) mod output;
pub(crate) mod progress;
pub(crate) mod random;
pub(crate) mod spool;
pub(crate) mod stderr;
pub(crate) mod text;
pub(crate) mod url;
pub(crate) mod user;
pub(crate) mod wording;
