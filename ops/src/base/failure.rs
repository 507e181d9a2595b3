//! The failures that have an exit status of their own. Any other exits 1.

use std::process::ExitCode;

/// Exit 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct WrongUsage(pub(crate) String);

/// Exit 3: rejected by the host, or not finished in time.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NotDone(pub(crate) String);

/// Exit 0: whoever read our output has had enough.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub(crate) struct PipeClosed;

pub(crate) fn exit_code(error: &anyhow::Error) -> ExitCode {
    if error.is::<WrongUsage>() {
        2.into()
    } else if error.is::<NotDone>() {
        3.into()
    } else {
        ExitCode::FAILURE
    }
}
