//! `tidepost backup` and `tidepost restore`.

mod restore;
mod save;
mod site;

use std::path::Path;

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};

pub(super) use self::restore::run as restore;
pub(super) use self::save::run as save;

const HOLDS: &str = "the key, the configuration, the tokens, the queues and all history";

fn is_standard(file: &Path) -> bool {
    file == Path::new("-")
}

/// Ends `work` at a signal, so that what it has half made can be cleared away.
async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut terminations, mut interrupts) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        result = work => return result,
        _ = terminations.recv() => {}
        _ = interrupts.recv() => {}
    }
    bail!("it was interrupted; run the command again")
}
