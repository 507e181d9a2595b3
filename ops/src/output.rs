//! Data goes to standard output and messages to standard error. A closed one is no cause to panic.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::failure::PipeClosed;

/// Writes a line to standard error.
macro_rules! tell {
    ($($message:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($message)*);
    }};
}
pub(crate) use tell;

pub(crate) fn bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        result => result.context("could not write to standard output"),
    }
}

pub(crate) fn line(text: impl std::fmt::Display) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// A listing that is printed a page at a time, as a table or as one JSON array.
pub(crate) struct Listing<const N: usize> {
    header: [&'static str; N],
    json: bool,
    rows: usize,
}

impl<const N: usize> Listing<N> {
    pub(crate) fn new(header: [&'static str; N], json: bool) -> Self {
        Self { header, json, rows: 0 }
    }

    pub(crate) fn page<T: Serialize>(&mut self, items: &[T], row: impl Fn(&T) -> [String; N]) -> Result<()> {
        let mut text = Vec::new();
        if self.json {
            for (n, item) in (self.rows..).zip(items) {
                text.extend_from_slice(if n == 0 { b"[" } else { b",\n" });
                serde_json::to_writer(&mut text, item)?;
            }
        } else if !items.is_empty() {
            let mut table = Table::new();
            table.load_style(presets::NOTHING).set_header(self.header).add_rows(items.iter().map(row));
            for column in table.column_iter_mut() {
                column.set_padding((0, 2));
            }
            for line in table.lines().skip(usize::from(self.rows > 0)) {
                writeln!(text, "{}", line.trim_end())?;
            }
        }
        self.rows += items.len();
        bytes(&text)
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

/// A time in its two largest units, such as `3d 4h`.
pub(crate) fn age(seconds: f64) -> String {
    match Duration::try_from_secs_f64(seconds).unwrap_or_default().as_secs() {
        s @ 0..60 => format!("{s}s"),
        s @ 60..3600 => format!("{}m {}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h {}m", s / 3600, s % 3600 / 60),
        s => format!("{}d {}h", s / 86400, s % 86400 / 3600),
    }
}
