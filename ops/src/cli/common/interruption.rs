//! Ctrl-C and SIGTERM, for commands that have something to close or to clear away.

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long a command may take to clear up after a signal.
const CLEARING_TIME: Duration = Duration::from_secs(5);

/// One that comes while nobody waits for it is kept.
pub(crate) struct Interruptions([Signal; 2]);

impl Interruptions {
    /// From now on neither signal ends the process.
    pub(crate) fn catch() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// The same, but the process ends soon after a signal even if it is stuck on a pipe that nobody reads.
    /// What it leaves then is what a crash leaves.
    pub(crate) fn catch_briefly() -> Result<Self> {
        // The command's runtime is gone by the time that its last message is written.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let mut watched = Self::catch()?;
        thread::Builder::new().name("interruption".into()).spawn(move || {
            runtime.block_on(watched.next());
            thread::sleep(CLEARING_TIME);
            std::process::exit(1);
        })?;
        Self::catch()
    }

    pub(crate) async fn next(&mut self) {
        let [terminations, interrupts] = &mut self.0;
        tokio::select! {
            _ = terminations.recv() => {}
            _ = interrupts.recv() => {}
        }
    }
}

/// Ends `work` at a signal, so that what it has half made can be cleared away.
pub(crate) async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut interruptions = Interruptions::catch_briefly()?;
    tokio::select! {
        result = work => result,
        () = interruptions.next() => bail!("it was interrupted; run the command again"),
    }
}
