//! Ctrl-C and SIGTERM, for commands that have something to close or to clear away.

use anyhow::{Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// One that comes while nobody waits for it is kept.
pub(super) struct Interruptions([Signal; 2]);

impl Interruptions {
    /// From now on neither signal ends the process.
    pub(super) fn catch() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub(super) async fn next(&mut self) {
        let [terminations, interrupts] = &mut self.0;
        tokio::select! {
            _ = terminations.recv() => {}
            _ = interrupts.recv() => {}
        }
    }
}

/// Ends `work` at a signal, so that what it has half made can be cleared away.
pub(super) async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut interruptions = Interruptions::catch()?;
    tokio::select! {
        result = work => result,
        () = interruptions.next() => bail!("it was interrupted; run the command again"),
    }
}
