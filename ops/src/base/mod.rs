//! The program's dealings with its process and its directory, and small helpers.
//!
//! - `output`, `listing` and `progress` print a command's results, tables and progress.
//! - `stderr`, `spool` and `blocking` write to the standard streams, also when a reader is slow.
//! - `failure` has the errors that decide the exit status.
//! - `home` and `member_files` have the paths, permissions and locks of a server's directory, and
//!   `user` makes root act as that directory's owner.
//! - `text`, `json_lines`, `url`, `wording`, `random` and `memory` decode text, put JSON on one
//!   line, escape URLs, word counts and sizes, give random bytes, and set the allocator.
//!
//! This folder imports no other folder of the crate. It never parses the configuration, opens the
//! database or uses the network. Commands must print through it, so that a closed pipe causes no
//! panic and text from another server cannot steer the terminal.

pub(crate) mod blocking;
pub(crate) mod failure;
pub(crate) mod home;
pub(crate) mod json_lines;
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
