//! What the commands print: data on standard output, and messages on standard error.
//!
//! Two things hold for all of it. A closed pipe never causes a panic, as it would with `println!`.
//! Text from a peer or a user cannot steer the terminal, because control characters are escaped in
//! everything but raw records that go to a file or a pipe.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use super::blocking::Blocking;
use super::failure::PipeClosed;

/// Writes a line to standard error.
macro_rules! tell {
    ($($message:tt)*) => { $crate::base::output::message(&format!($($message)*)) };
}
pub(crate) use tell;

/// Escapes the characters that could steer a terminal or reorder its text, apart from line feeds
/// and tabs.
pub(crate) fn plain(text: &str) -> Cow<'_, str> {
    escape_but(text, &['\n', '\t'])
}

/// Escapes like [`plain`], and line feeds and tabs too, so that the text stays on one line.
pub(crate) fn plain_line(text: &str) -> Cow<'_, str> {
    escape_but(text, &[])
}

fn escape_but<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let reorders = |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let steers = |c: char| (c.is_control() || reorders(c)) && !kept.contains(&c);
    if !text.contains(steers) {
        return text.into();
    }
    text.chars()
        .map(|c| if steers(c) { c.escape_unicode().to_string() } else { c.into() })
        .collect()
}

/// Writes an escaped line to standard error. Call it through [`tell`].
pub(crate) fn message(text: &str) {
    crate::base::stderr::write(format!("{}\n", plain(text)));
}

/// Prints records or JSON: unchanged to a file or a pipe, and escaped to a terminal.
pub(crate) fn records(records: &[u8]) -> Result<()> {
    if io::stdout().is_terminal() {
        bytes(plain(&String::from_utf8_lossy(records)).as_bytes())
    } else {
        bytes(records)
    }
}

/// Prints bytes unchanged. If the reader has gone it fails with [`PipeClosed`], which ends the
/// command with status 0. So this and [`records`] are only for commands that do nothing but print.
pub(crate) fn bytes(bytes: &[u8]) -> Result<()> {
    match Blocking(io::stdout().lock()).write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        result => result.context("could not write to standard output"),
    }
}

/// Turns [`PipeClosed`] into success, so that a command goes on to its own exit status whether or
/// not anybody reads its report.
pub(crate) fn even_if_unread(written: Result<()>) -> Result<()> {
    written.or_else(|error| if error.is::<PipeClosed>() { Ok(()) } else { Err(error) })
}

/// Returns once nobody reads standard output any more, which a command with nothing to write would
/// not notice.
pub(crate) async fn closed() {
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let stdout = io::stdout();
        let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
        let is_polled = poll(&mut watched, Some(&Timespec::default())).is_ok();
        if is_polled && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP) {
            return;
        }
    }
}

/// Prints a line of a report. A closed pipe is no error, and does not end the command.
pub(crate) fn line(text: impl std::fmt::Display) -> Result<()> {
    even_if_unread(bytes(plain(&format!("{text}\n")).as_bytes()))
}

/// Prints a report as one line of JSON. A closed pipe is no error, and does not end the command.
pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    even_if_unread(records((serde_json::to_string(value)? + "\n").as_bytes()))
}

/// Prints a secret that cannot be shown again, or with `json` the `report` that holds it. A closed
/// pipe is a failure.
pub(crate) fn secret(word: &str, report: &impl Serialize, json: bool) -> Result<()> {
    let text = if json { serde_json::to_string(report)? } else { word.to_owned() };
    // Only the error's text is kept, since a `PipeClosed` among the causes would give status 0.
    records((text + "\n").as_bytes())
        .map_err(|why| anyhow!("the secret could not be printed: {why:#}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_would_steer_a_terminal_is_escaped() {
        assert_eq!(plain("é\t\u{1b}[2J\u{202e}\n"), "é\t\\u{1b}[2J\\u{202e}\n");
        assert_eq!(plain_line("a\nb"), "a\\u{a}b");
    }
}
