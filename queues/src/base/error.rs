//! The one error type of the storage layer.
//!
//! Each message is shown to an operator as it is, so it names the cause and the remedy. Callers
//! match on [`StoreError::Damaged`] to go on past one piece of data that cannot be read, and on
//! [`StoreError::Gone`] to report records that were deleted here or never arrived.

use std::fmt::Display;
use std::path::PathBuf;

use tidepost_wire::{ApplyName, ServerName, StreamRef};

/// The result of a storage operation.
pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// Why stored data could not be opened, read or written.
///
/// After a failed write the state of the disk is unknown, so nothing more may be acknowledged until
/// the store has been opened again.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    #[error("could not {action}: {cause}; check the disk's health, free space and permissions")]
    Io { action: String, cause: String },
    #[error(
        "{0} is damaged; keep the files as they are, and mend a stream's history with `tidepost repair STREAM --from PEER`; for anything else, `tidepost restore` a backup into a fresh directory, or move data/ aside and let the peers refill it (see docs/runbook.md)"
    )]
    Damaged(String),
    #[error(
        "{0} is no part of the database, which cannot be opened with it there; move it out of the data directory"
    )]
    Stray(PathBuf),
    #[error(
        "{0} was removed, renamed or replaced while it was in use, so a write there would be lost; stop the server, put it back if you can, and start again (see docs/runbook.md)"
    )]
    Removed(PathBuf),
    #[error(
        "permission denied: this user may not read and write {0}; run as the server's user, and give that user all of its directory with `chown -R`"
    )]
    Denied(PathBuf),
    #[error("{0} is in use by another process; stop that one first")]
    Locked(PathBuf),
    #[error(
        "{what} has format {found}, and this release reads format {known}; it was left as it is; run a newer release of tidepost"
    )]
    NewerFormat { what: String, found: u32, known: u32 },
    #[error(
        "{file} is damaged, so some of the {reached} commits that were acknowledged here are missing; it was left as it is; {remedy} (see docs/runbook.md)"
    )]
    RolledBack { file: String, reached: u64, remedy: String },
    #[error(
        "{file} is damaged: it {how}, so acknowledged data may be missing; it was left as it is; {remedy} (see docs/runbook.md)"
    )]
    Wiped { file: String, how: &'static str, remedy: String },
    #[error(
        "{0} is that of a cluster's member, and may be changed only by the cluster; run the command while that is running (see docs/clusters.md)"
    )]
    Clustered(PathBuf),
    #[error(
        "{} has format 1, and converting it takes {} MiB of free space, of which the disk has {} MiB; it was left as it is; free that much, or run the earlier release",
        data.display(), needed.div_ceil(1 << 20), free >> 20
    )]
    NoRoomToMigrate { data: PathBuf, needed: u64, free: u64 },
    #[error("the server stopped, or its disk failed, while its data was being read; try again")]
    Closed,
    #[error(
        "the server {0} has never run on this data with the key in server.key; put its own key back, or run it once with the new one and back it up then"
    )]
    OtherKey(ServerName),
    #[error(
        "this data belongs to the server {found}, not to {wanted}; set the name back, or use another directory"
    )]
    OtherServer { found: ServerName, wanted: ServerName },
    #[error(
        "deltas are queued here that came while the server ran with the Apply {0}, and followers may have seen its verdicts; run the program that has it until the inbound queue is empty"
    )]
    NeedsApply(ApplyName),
    #[error(
        "{stream} has no records here after version {after} and through {through}, because they {}; read on from after {through}",
        if *is_gap { "never came or were lost" } else { "were trimmed or not followed" }
    )]
    Gone { stream: StreamRef, after: u64, through: u64, is_gap: bool },
}

impl StoreError {
    /// An I/O error. `action` completes the sentence "could not ...".
    pub fn io(action: impl Display, cause: impl Display) -> Self {
        Self::Io { action: action.to_string(), cause: cause.to_string() }
    }

    /// An error for corrupt or missing data. `what` completes the sentence "... is damaged".
    pub(crate) fn damaged(what: impl Display) -> Self {
        Self::Damaged(what.to_string())
    }
}

/// The value of `result`, or `None` if what it was to read is damaged. Other errors are passed on.
pub fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(StoreError::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
