//! Data goes to standard output and messages to standard error. A closed one is no cause to panic,
//! and no text from a peer or a user can steer the terminal.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::blocking::Blocking;
use super::failure::PipeClosed;

/// Writes a line to standard error.
macro_rules! tell {
    ($($message:tt)*) => { $crate::base::output::message(&format!($($message)*)) };
}
pub(crate) use tell;

/// Writes control characters other than line feeds and tabs as escapes, and those that reorder text too.
pub(crate) fn plain(text: &str) -> Cow<'_, str> {
    escape_but(text, &['\n', '\t'])
}

/// The same for what must stay on its line.
pub(crate) fn plain_line(text: &str) -> Cow<'_, str> {
    escape_but(text, &[])
}

fn escape_but<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let reorders =
        |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let steers = |c: char| (c.is_control() || reorders(c)) && !kept.contains(&c);
    if !text.contains(steers) {
        return text.into();
    }
    text.chars().map(|c| if steers(c) { c.escape_unicode().to_string() } else { c.into() }).collect()
}

/// What [`tell`] does.
pub(crate) fn message(text: &str) {
    crate::base::stderr::write(format!("{}\n", plain(text)));
}

/// Records and JSON go to a file or a pipe as they are, and to a terminal as text.
pub(crate) fn records(records: &[u8]) -> Result<()> {
    if io::stdout().is_terminal() { bytes(plain(&String::from_utf8_lossy(records)).as_bytes()) } else { bytes(records) }
}

/// Fails with [`PipeClosed`] if the reader has gone, which ends the command with status 0. So this and [`records`] are
/// only for commands that do nothing but print.
pub(crate) fn bytes(bytes: &[u8]) -> Result<()> {
    match Blocking(io::stdout().lock()).write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        result => result.context("could not write to standard output"),
    }
}

/// Lets a command go on to its own exit status, whether or not anybody reads what it reports.
pub(crate) fn even_if_unread(written: Result<()>) -> Result<()> {
    written.or_else(|error| if error.is::<PipeClosed>() { Ok(()) } else { Err(error) })
}

/// Returns once nobody reads standard output any more, which a command with nothing to write would not notice.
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

/// The same for a report in JSON.
pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    even_if_unread(records((serde_json::to_string(value)? + "\n").as_bytes()))
}

/// Prints a secret that cannot be shown again, or with `json` the `report` that holds it. A closed pipe is a failure.
pub(crate) fn secret(word: &str, report: &impl Serialize, json: bool) -> Result<()> {
    let text = if json { serde_json::to_string(report)? } else { word.to_owned() };
    // Only the words are kept, since a `PipeClosed` among the causes would give status 0.
    records((text + "\n").as_bytes()).map_err(|why| anyhow!("the secret could not be printed: {why:#}"))
}

/// A listing that is printed a page at a time, as a table or as one JSON array.
pub(crate) struct Listing<const N: usize> {
    header: [&'static str; N],
    json: bool,
    rows: usize,
    /// They only grow, so that pages line up as far as they can. A table crate would need all rows at once.
    widths: [usize; N],
}

impl<const N: usize> Listing<N> {
    pub(crate) fn new(header: [&'static str; N], json: bool) -> Self {
        Self { header, json, rows: 0, widths: header.map(str::len) }
    }

    pub(crate) fn page<T: Serialize>(&mut self, items: &[T], row: impl Fn(&T) -> [String; N]) -> Result<()> {
        let mut text = Vec::new();
        if self.json {
            for (n, item) in (self.rows..).zip(items) {
                text.extend_from_slice(if n == 0 { b"[" } else { b",\n" });
                serde_json::to_writer(&mut text, item)?;
            }
        } else if !items.is_empty() {
            let header = (self.rows == 0).then(|| self.header.map(String::from));
            let rows: Vec<_> = header.into_iter().chain(items.iter().map(row)).collect();
            let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(|cell| plain_line(cell))).collect();
            for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
                self.widths[column] = self.widths[column].max(cell.width());
            }
            for row in &rows {
                for (cell, width) in row.iter().zip(self.widths) {
                    text.extend_from_slice(cell.as_bytes());
                    text.resize(text.len() + width - cell.width() + 2, b' ');
                }
                text.truncate(text.trim_ascii_end().len());
                text.push(b'\n');
            }
        }
        self.rows += items.len();
        records(&text)
    }

    pub(crate) fn finish(self, if_empty: &str) -> Result<()> {
        if self.json {
            return line(if self.rows == 0 { "[]" } else { "]" });
        }
        if self.rows == 0 {
            tell!("{if_empty}");
        }
        Ok(())
    }
}

/// "1 delta", "2 deltas".
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "east", "east and west", "east, south and west".
pub(crate) fn listed(items: &[impl ToString]) -> String {
    let words: Vec<_> = items.iter().map(ToString::to_string).collect();
    match &words[..] {
        [others @ .., _, last] => format!("{} and {last}", words[..=others.len()].join(", ")),
        _ => words.concat(),
    }
}

/// A time in its two largest units, such as `3d 4h`.
pub(crate) fn age(time: Duration) -> String {
    match time.as_secs() {
        s @ 0..60 => format!("{s}s"),
        s @ 60..3600 => format!("{}m {}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h {}m", s / 3600, s % 3600 / 60),
        s => format!("{}d {}h", s / 86400, s % 86400 / 3600),
    }
}

pub(crate) fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}
