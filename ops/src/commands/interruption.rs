//! Ctrl-C and SIGTERM, for commands that have something to close or to clear away.

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};

/// Ends `work` at a signal, so that what it has half made can be cleared away.
pub(super) async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut terminations, mut interrupts) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        result = work => return result,
        _ = terminations.recv() => {}
        _ = interrupts.recv() => {}
    }
    bail!("it was interrupted; run the command again")
}
