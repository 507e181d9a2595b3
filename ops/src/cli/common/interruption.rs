//! Catches Ctrl-C and SIGTERM for commands that must clean up before they exit, such as by closing
//! a server's data or removing a half-written file. Once caught, a signal stays caught for the rest
//! of the process.

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long a command may take to clean up after a signal, before the process exits anyway.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// The signals that ask the process to end. A signal that comes while nobody waits is remembered.
pub(crate) struct Interruptions {
    terminate: Signal,
    interrupt: Signal,
}

impl Interruptions {
    /// Catches both signals, so that neither ends the process from now on.
    pub(crate) fn catch() -> Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Catches both signals, and exits the process [`CLEANUP_TIMEOUT`] after one has come, even if
    /// it is stuck on a pipe that nobody reads. That exit leaves behind what a crash would.
    pub(crate) fn catch_with_deadline() -> Result<Self> {
        // The watchdog needs a runtime of its own, since the command's is gone by the time that its
        // last message is written.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let mut watched = Self::catch()?;
        thread::Builder::new().name("interruption".into()).spawn(move || {
            runtime.block_on(watched.next());
            thread::sleep(CLEANUP_TIMEOUT);
            std::process::exit(1);
        })?;
        Self::catch()
    }

    /// Waits for either signal.
    pub(crate) async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Runs `work`, and at a signal drops it and fails, so that the caller's destructors clean up.
pub(crate) async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut interruptions = Interruptions::catch_with_deadline()?;
    tokio::select! {
        result = work => result,
        () = interruptions.next() => bail!("it was interrupted; run the command again"),
    }
}
