//! The errors that decide a command's exit status. Scripts rely on those statuses.
//!
//! A command returns one of these inside an `anyhow::Error`, and `main` looks for it there. Any
//! other error exits 1.

use std::process::ExitCode;

/// The command line cannot be right, whatever the state of the server. The command exits 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct WrongUsage(pub(crate) String);

/// The stream's host, the server that orders its writes, rejected the write, or the work did not
/// finish in time. The command exits 3.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NotDone(pub(crate) String);

/// The reader of standard output has gone, as `head` does. The command exits 0 and says nothing.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub(crate) struct PipeClosed;

/// The exit status for any error other than [`PipeClosed`].
pub(crate) fn exit_code(error: &anyhow::Error) -> ExitCode {
    if error.is::<WrongUsage>() {
        2.into()
    } else if error.is::<NotDone>() {
        3.into()
    } else {
        ExitCode::FAILURE
    }
}
