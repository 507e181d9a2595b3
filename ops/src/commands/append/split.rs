//! Dividing input into records as it is read: JSON values, lines of text, or all of it as one.

use std::io::{self, BufRead, Read};

use anyhow::{Result, anyhow, bail};
use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;
use tidepost_wire::{Records, limits};

use crate::text::{self, NOT_UTF8};

const TOO_LONG: &str = "a record may take at most 16 MiB";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Json { split_array: bool },
    Text,
    Binary,
}

/// Calls `each` with every record.
pub(super) fn split(
    input: impl BufRead + Send + 'static,
    format: Format,
    each: &mut dyn FnMut(Vec<u8>) -> Result<()>,
) -> Result<()> {
    match format {
        Format::Json { split_array } => json(Tracked::new(text::decoded(input)?), split_array, each),
        Format::Text => lines(text::decoded(input)?, each),
        Format::Binary => {
            let mut whole = Vec::new();
            input.take(limits::DELTA_BYTES as u64 + 1).read_to_end(&mut whole)?;
            anyhow::ensure!(whole.len() <= limits::DELTA_BYTES, "{TOO_LONG}; cut it up, for example with `split`");
            if whole.is_empty() { Ok(()) } else { each(whole) }
        }
    }
}

fn lines(mut input: impl BufRead, each: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
    for number in 1.. {
        let mut line = Vec::new();
        if input.by_ref().take(limits::DELTA_BYTES as u64 + 2).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        line.pop_if(|last| *last == b'\n');
        line.pop_if(|last| *last == b'\r');
        if line.len() > limits::DELTA_BYTES {
            bail!("line {number}: {TOO_LONG}");
        } else if str::from_utf8(&line).is_err() || line.contains(&0) {
            bail!("line {number}: {NOT_UTF8}");
        }
        each(line)?;
    }
    Ok(())
}

/// A reader that knows its line and its last byte, and stops a record that is too long.
struct Tracked {
    input: Box<dyn BufRead + Send>,
    line: u64,
    last: u8,
    /// Shared with the visitor of an array, which starts it again for each element.
    record: std::rc::Rc<std::cell::Cell<Progress>>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    bytes: usize,
    line: u64,
}

impl Tracked {
    fn new(input: Box<dyn BufRead + Send>) -> Self {
        Self { input, line: 1, last: b' ', record: Default::default() }
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.input.fill_buf()?.first().copied())
    }

    /// Skips to the next value, and gives its first byte.
    fn next_value(&mut self) -> io::Result<Option<u8>> {
        loop {
            self.record.take();
            match self.peek()? {
                Some(byte) if is_space(byte) => self.read_exact(&mut [0])?,
                // Files that were joined have a byte-order mark at the start of each. No value starts so.
                Some(0xef) => {
                    let mut mark = Vec::new();
                    self.input.by_ref().take(3).read_to_end(&mut mark)?;
                    if mark != "\u{feff}".as_bytes() {
                        return Err(io::Error::other(format!(
                            "line {}: this is not valid JSON; put a string in double quotes",
                            self.line
                        )));
                    }
                }
                first => return Ok(first),
            }
        }
    }
}

impl Read for Tracked {
    /// One byte at a time, as serde_json asks for them.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(place), Some(byte)) = (buffer.first_mut(), self.peek()?) else { return Ok(0) };
        self.input.consume(1);
        let bytes = self.record.get().bytes + 1;
        self.record.set(Progress { bytes, line: self.line });
        (*place, self.last, self.line) = (byte, byte, self.line + u64::from(byte == b'\n'));
        if bytes > limits::BODY_BYTES { Err(io::Error::other(TOO_LONG)) } else { Ok(1) }
    }
}

fn is_space(byte: u8) -> bool {
    b" \t\r\n".contains(&byte)
}

fn json(mut input: Tracked, split_array: bool, each: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
    while let Some(first) = input.next_value()? {
        let (line, progress) = (input.line, input.record.clone());
        if first == b'[' && split_array {
            let mut stopped = Ok(());
            let elements = Elements(|element: Box<RawValue>| {
                let ends_on = progress.take().line;
                let line = ends_on.saturating_sub(element.get().matches('\n').count() as u64);
                stopped = checked(element, line).and_then(&mut *each);
                stopped.is_ok()
            });
            let parsed = serde_json::Deserializer::from_reader(&mut input).deserialize_seq(elements);
            stopped?;
            parsed.map_err(|error| not_json(&error, line, &input))?;
            continue;
        }
        let value = Box::<RawValue>::deserialize(&mut serde_json::Deserializer::from_reader(&mut input));
        let value = value.map_err(|error| not_json(&error, line, &input))?;
        // A number ends only at the byte after it, which has then been read.
        let has_read_on = value.get().as_bytes().last() != Some(&input.last);
        let after = if has_read_on {
            Some(input.last)
        } else if b"{[\"".contains(&first) {
            None
        } else {
            input.peek()?
        };
        if after.is_some_and(|byte| !is_space(byte)) {
            bail!("line {line}: this is not valid JSON; put a string in double quotes, and one value on each line");
        }
        each(checked(value, line)?)?;
    }
    Ok(())
}

/// A carriage return can only stand between tokens, so without them a file gives the same records
/// however its lines end.
fn checked(value: Box<RawValue>, line: u64) -> Result<Vec<u8>> {
    let mut record = Box::<str>::from(value).into_string().into_bytes();
    if record.contains(&b'\r') {
        record.retain(|byte| *byte != b'\r');
    }
    if record.len() > limits::DELTA_BYTES {
        bail!("line {line}: {TOO_LONG}; if it is an array of records, give --split-array");
    }
    if record.iter().filter(|byte| matches!(byte, b'[' | b'{')).count() > limits::JSON_DEPTH {
        Records::json([b"[", &record[..], b"]"].concat().into()).map_err(|error| anyhow!("line {line}: {error}"))?;
    }
    Ok(record)
}

fn not_json(error: &serde_json::Error, start: u64, input: &Tracked) -> anyhow::Error {
    let text = error.to_string();
    let what = text.split(" at line ").next().unwrap_or_default();
    let found = start + (error.line() as u64).saturating_sub(if error.column() == 0 { 2 } else { 1 });
    let place = if found > start { format!(" on line {found}") } else { String::new() };
    if error.is_io() {
        let hint = if what == TOO_LONG { "; if it is an array of records, give --split-array" } else { "" };
        anyhow!("line {start}: {what}{hint}")
    } else if what.contains("invalid unicode") || input.last == 0 {
        anyhow!("line {start}: {NOT_UTF8}")
    } else if input.last == b',' && found == start && error.column() == 1 {
        anyhow!(
            "line {start}: a comma stands between two records; leave it out, or put them all in [ ] and give --split-array"
        )
    } else {
        anyhow!(
            "line {start}: the value that starts there is not valid JSON ({what}{place}); mend it, or use a text/plain stream"
        )
    }
}

/// Gives each element of an array to a function, until that gives false.
struct Elements<F>(F);

impl<'de, F: FnMut(Box<RawValue>) -> bool> Visitor<'de> for Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while elements.next_element()?.is_some_and(&mut self.0) {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: Format = Format::Json { split_array: false };
    const SPLIT: Format = Format::Json { split_array: true };

    fn records(input: impl Into<Vec<u8>>, format: Format) -> Result<Vec<String>, String> {
        let mut records = Vec::new();
        let mut keep = |record| String::from_utf8(record).map(|record| records.push(record)).map_err(Into::into);
        split(io::Cursor::new(input.into()), format, &mut keep).map_err(|error| error.to_string())?;
        Ok(records)
    }

    #[test]
    fn each_top_level_value_is_a_record_with_its_text_unchanged() {
        let input = "\u{feff}{\"b\":1.10,\r\n \"a\":1e400}\r\n\r\n[1, 2]\"x\" null\t-0\n11";
        assert_eq!(
            records(input, JSON).unwrap(),
            ["{\"b\":1.10,\n \"a\":1e400}", "[1, 2]", "\"x\"", "null", "-0", "11"]
        );
        assert_eq!(records("\u{feff}1\n\u{feff}2", JSON).unwrap(), ["1", "2"]);
        assert_eq!(records("[1,\n [2], {}]\n3 []", SPLIT).unwrap(), ["1", "[2]", "{}", "3"]);
    }

    #[test]
    fn a_bad_value_is_named_by_the_line_on_which_it_starts() {
        let deep = format!("1\n{}{}", "[".repeat(129), "]".repeat(129));
        let cases: [(&[u8], &str); 8] = [
            (
                b"{}\n{\"a\":\n{}\n{}\n",
                "line 2: the value that starts there is not valid JSON (expected `,` or `}` on line 4)",
            ),
            (b"1\n2,3", "line 2: this is not valid JSON"),
            (b"truefalse", "line 1: this is not valid JSON"),
            (b"{},\n{}", "line 1: a comma"),
            (b"{}\n\"cut\n{}", "line 2"),
            (b"1\n\n\"caf\xe9\"", "line 3: the text is in another encoding"),
            (b"{\0}\0", "line 1: the text is in another encoding"),
            (deep.as_bytes(), "line 2: a JSON record nests more than 128 deep"),
        ];
        for (input, expected) in cases {
            let error = records(input, JSON).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
        assert!(records("[1,\n2,\nx]", SPLIT).unwrap_err().contains("on line 3"));
    }

    #[test]
    fn a_line_loses_its_carriage_return_and_an_empty_one_is_kept() {
        assert_eq!(records("a\r\n\r\nb", Format::Text).unwrap(), ["a", "", "b"]);
        assert!(records(b"a\ncaf\xe9\n", Format::Text).unwrap_err().starts_with("line 2"));
    }
}
