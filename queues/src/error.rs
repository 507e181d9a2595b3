//! What can go wrong with a data directory, each with its remedy.

use std::fmt::Display;
use std::path::PathBuf;

use tidepost_wire::{ApplyName, ServerName};

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// After a failed write the state of the disk is unknown, so nothing more may be acknowledged until
/// the store has been opened again.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("could not {action}: {cause}; check the disk's health, free space and permissions")]
    Io { action: String, cause: String },
    #[error(
        "{0} is damaged; keep the files as they are, and put back a copy of the data directory or use a peer's copy"
    )]
    Damaged(String),
    #[error("{0} is in use by another process; stop that one first")]
    Locked(PathBuf),
    #[error("{path} has format {found}, and this release reads format {known}; run a newer release of tidepost")]
    NewerFormat { path: PathBuf, found: u32, known: u32 },
    #[error(
        "{path} once held {reached} commits and now holds {found}, so acknowledged data is missing; keep the files as they are, and put back a copy of the data directory"
    )]
    RolledBack { path: PathBuf, reached: u64, found: u64 },
    #[error("this data belongs to the server {found}, not to {wanted}; set the name back, or use another directory")]
    OtherServer { found: ServerName, wanted: ServerName },
    #[error(
        "deltas are queued here that came while the server ran with the Apply {0}, and followers may have seen its verdicts; run the program that has it until the inbound queue is empty"
    )]
    NeedsApply(ApplyName),
}

impl StoreError {
    pub fn io(action: impl Display, cause: impl Display) -> Self {
        Self::Io { action: action.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn damaged(what: impl Display) -> Self {
        Self::Damaged(what.to_string())
    }
}
