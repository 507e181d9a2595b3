//! All writes to standard error: a command's messages, the server's log, and panics.
//!
//! A command waits for the reader of standard error. A process that others depend on, such as a
//! server, must not, so it calls [`detach`]. From then on lines go through a bounded [`Spool`], and
//! the process must call [`flush`] before it exits.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::sync::OnceLock;

use anyhow::{Context, Result};

use super::blocking::Blocking;
use super::spool::Spool;

/// Is set once the process has detached.
static SPOOL: OnceLock<Spool> = OnceLock::new();

/// Makes every later [`write`] and panic go through the spool. Lines for which the spool has no
/// room are dropped and counted.
pub(crate) fn detach() -> Result<()> {
    let spool =
        Spool::start("stderr", write_now, report_dropped).context("could not start a thread")?;
    SPOOL.get_or_init(|| spool);
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        write(format!("thread '{}' {panic}\n", thread.name().unwrap_or_default()));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            write(backtrace.to_string());
        }
        // The process may be about to end.
        flush();
    }));
    Ok(())
}

/// Writes whole lines. A standard error that is closed is no failure.
pub(crate) fn write(lines: String) {
    match SPOOL.get() {
        Some(spool) => spool.send(lines),
        None => drop(write_now(&lines)),
    }
}

/// Gives the reader a moment to take the lines that are still spooled.
pub(crate) fn flush() {
    if let Some(spool) = SPOOL.get() {
        spool.flush();
    }
}

/// The number of writes that the spool has dropped since the start.
pub(crate) fn dropped_lines() -> u64 {
    SPOOL.get().map_or(0, Spool::dropped)
}

/// Reports dropped lines, in the format of the log if this process has one.
fn report_dropped(lines: u64) {
    let report = format!("{lines} lines were dropped, because standard error was not being read");
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{report}");
    } else {
        write(report + "\n");
    }
}

fn write_now(lines: &str) -> io::Result<()> {
    Blocking(io::stderr().lock()).write_all(lines.as_bytes())
}

/// The log's writer. `tracing_subscriber` gives it each line in one call.
pub(crate) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
