//! The helpers that several commands share. Nothing here imports a command, so every command's
//! folder may import from here.
//!
//! - `flags` has shared groups of flags, and `prompt` reads answers and invites from the user.
//! - `cells` formats table cells, and `records` formats records for printing.
//! - `files` opens the backups and bundles that a command reads or writes.
//! - `interruption` catches Ctrl-C and SIGTERM, so that a command can clean up.
//! - `status`, `follow` and `verification` fetch a server's status, its records and a check of its
//!   data. `writes` creates, closes or deletes a stream, and no other file here changes one.
//!
//! A helper that waits for the user or for new records first closes any stopped server's data that
//! the command has opened, since the server could not start meanwhile.

pub(super) mod cells;
pub(super) mod files;
pub(super) mod flags;
pub(super) mod follow;
pub(super) mod interruption;
pub(super) mod prompt;
pub(super) mod records;
pub(super) mod status;
pub(super) mod verification;
pub(super) mod writes;
