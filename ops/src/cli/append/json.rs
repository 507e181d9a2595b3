//! Divides the input of `tidepost append` into JSON values, each of which keeps its text as it was
//! written, and finds the next valid value after a bad line.
//!
//! A value may span lines, so a line that was cut short shows only when the parser has read into
//! the lines after it. So the input is kept from a *mark* at the start of the value, and those
//! later lines are parsed again and are not lost. The values on one line are given out only
//! together, so that no piece of a bad line becomes a record. The exceptions are the elements of an
//! array that is split, and a line of more than 1 MiB.

use std::io::{self, Read};

use anyhow::Result;
use memchr::{memchr, memchr_iter, memchr2_iter};
use serde::Deserialize;
use serde_json::value::RawValue;
use tidepost_wire::{Records, limits};

use super::item::{Flaw, Item, ItemSink, NOT_UTF8, SHOWN_OF_TOO_LONG, TOO_LONG};

/// How much is read from the source at a time.
const READ_BYTES: usize = 64 << 10;
/// The values on one line are given out early once they take this much, since a line may be
/// endless.
const MAX_PENDING_BYTES: usize = 1 << 20;
/// The UTF-8 byte-order mark, which files that were joined have at the start of each.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The flaw of a number, `true`, `false` or `null` that runs straight into other text.
const NOT_JSON: &str =
    "this is not valid JSON; put a string in double quotes, and one value on each line";

/// Gives `sink` every record and every flawed line, until it fails or the input ends.
pub(super) fn split(source: impl Read, split_array: bool, sink: ItemSink) -> Result<()> {
    let input =
        Input { source, has_ended: false, buffer: Vec::new(), mark: 0, mark_line: 1, at: 0 };
    let mut splitter = Splitter { input, split_array, sink };
    while let Some(first) = splitter.input.next_value()? {
        if first == b'[' && split_array {
            splitter.array()?;
        } else if let Err(flaw) = splitter.line()? {
            splitter.leave_out_value(flaw)?;
        }
    }
    Ok(())
}

/// Turns the values of an input into items. In its methods' results, the outer error ends the
/// reading, and an inner [`Flaw`] only costs a line.
struct Splitter<'a, R> {
    input: Input<R>,
    split_array: bool,
    sink: ItemSink<'a>,
}

/// What follows an element of an array.
enum Separator {
    Comma,
    ClosingBracket,
}

impl<R: Read> Splitter<'_, R> {
    /// Gives out the values up to the end of a line, or none of them if one is flawed.
    fn line(&mut self) -> Result<Result<(), Flaw>> {
        let mut records = Vec::new();
        loop {
            let start = self.input.offset();
            let first = self.input.peek()?;
            let record = match self.input.value()? {
                Ok(record) => record,
                Err(flaw) => return Ok(Err(flaw)),
            };
            let is_delimited = matches!(first, Some(b'{' | b'[' | b'"'));
            if !is_delimited && self.input.peek()?.is_some_and(|byte| !is_space(byte)) {
                return Ok(Err(self.input.flaw_at(start, NOT_JSON)));
            }
            records.push(record);
            // A pipe's writer need not end a line, so only what has come already is looked at.
            let goes_on = match self.input.next_on_line() {
                None => false,
                Some(b'[') => !self.split_array,
                Some(byte) => byte != BYTE_ORDER_MARK[0],
            };
            if !goes_on || self.input.offset() > MAX_PENDING_BYTES {
                for record in records {
                    (self.sink)(Item::Record(record))?;
                }
                return Ok(Ok(()));
            }
        }
    }

    /// Gives out the elements of an array as they come, since the array may be of any length.
    fn array(&mut self) -> Result<()> {
        let opened_on = self.input.mark_line;
        self.input.at += 1;
        // No `]` may follow a comma.
        let mut may_close = true;
        self.input.skip_spaces()?;
        // An array whose `[` ends its line is taken to have an element on each line, so it can go
        // on after a bad one.
        let has_element_per_line = self.input.mark_line > opened_on;
        loop {
            if self.input.skip_spaces()? == Some(b']') && may_close {
                self.input.at += 1;
                return Ok(());
            }
            match self.element()? {
                Ok(Separator::Comma) => may_close = false,
                Ok(Separator::ClosingBracket) => return Ok(()),
                Err(flaw) => {
                    self.leave_out_line(flaw)?;
                    if !has_element_per_line || self.input.skip_spaces()?.is_none() {
                        return Ok(());
                    }
                    may_close = true;
                }
            }
        }
    }

    /// Gives out an element, once the separator after it has shown that it is whole.
    fn element(&mut self) -> Result<Result<Separator, Flaw>> {
        let record = match self.input.value()? {
            Ok(record) => record,
            Err(flaw) => return Ok(Err(flaw)),
        };
        while self.input.peek()?.is_some_and(is_space) && self.input.offset() <= limits::BODY_BYTES
        {
            self.input.at += 1;
        }
        let separator = match self.input.peek()? {
            Some(b',') => Separator::Comma,
            Some(b']') => Separator::ClosingBracket,
            _ => {
                let why = "neither `,` nor `]` follows this element of the array; mend it";
                return Ok(Err(self.input.flaw_at(0, why)));
            }
        };
        self.input.at += 1;
        (self.sink)(Item::Record(record))?;
        Ok(Ok(separator))
    }

    /// Leaves out a flawed value's first line. If the value is pretty-printed its other lines go
    /// too, since some of them would pass for values.
    fn leave_out_value(&mut self, flaw: Flaw) -> Result<()> {
        let first_line = self.input.mark_line;
        let has_more_lines = self.input.line_at(self.input.offset().saturating_sub(1)) > first_line;
        self.leave_out_line(flaw)?;
        while has_more_lines && matches!(self.input.peek()?, Some(b' ' | b'\t' | b'}' | b']')) {
            let why = format!("it is part of the value that starts on line {first_line}");
            self.leave_out_line(self.input.flaw_at(0, why))?;
        }
        Ok(())
    }

    /// Goes back to the mark, and leaves out the rest of that line.
    fn leave_out_line(&mut self, flaw: Flaw) -> Result<()> {
        let input = &mut self.input;
        input.at = input.mark;
        while input.offset() <= limits::DELTA_BYTES
            && input.peek()?.is_some_and(|byte| byte != b'\n')
        {
            input.at += 1;
        }
        let text = &input.buffer[input.mark..input.at];
        let shown = if text.len() > limits::DELTA_BYTES {
            &text[..SHOWN_OF_TOO_LONG]
        } else {
            text.trim_ascii_end()
        };
        (self.sink)(Item::Unusable(flaw, shown.to_vec()))?;
        while let Some(byte) = input.peek()? {
            input.at += 1;
            input.set_mark();
            if byte == b'\n' {
                break;
            }
        }
        Ok(())
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

/// A buffered reader that can go back to its mark, and that counts lines.
struct Input<R> {
    source: R,
    /// Whether `source` has reported its end.
    has_ended: bool,
    /// What has been read from `source`, from the mark or earlier.
    buffer: Vec<u8>,
    /// The index in `buffer` before which all has been dealt with.
    mark: usize,
    /// The number of the line that the mark is on, from 1.
    mark_line: u64,
    /// The index in `buffer` of the next byte. It is never before `mark`.
    at: usize,
}

impl<R: Read> Input<R> {
    /// How many bytes have been consumed since the mark. Unlike `at`, this stays the same when the
    /// buffer is refilled.
    fn offset(&self) -> usize {
        self.at - self.mark
    }

    /// The number of the line that is `offset` bytes after the mark.
    fn line_at(&self, offset: usize) -> u64 {
        self.mark_line + memchr_iter(b'\n', &self.buffer[self.mark..][..offset]).count() as u64
    }

    fn flaw_at(&self, offset: usize, why: impl ToString) -> Flaw {
        Flaw { line: self.line_at(offset), why: why.to_string() }
    }

    fn set_mark(&mut self) {
        self.mark_line = self.line_at(self.offset());
        self.mark = self.at;
    }

    /// The next byte, or `None` at the end of the input. This blocks until there is one.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        if self.at == self.buffer.len() && !self.has_ended {
            self.refill()?;
        }
        Ok(self.buffer.get(self.at).copied())
    }

    /// Drops what is before the mark, and reads once from the source.
    #[cold]
    fn refill(&mut self) -> io::Result<()> {
        self.buffer.drain(..self.mark);
        self.at -= self.mark;
        self.mark = 0;
        self.buffer.resize(self.at + READ_BYTES, 0);
        let read = self.source.read(&mut self.buffer[self.at..]);
        self.buffer.truncate(self.at + read.as_ref().map_or(0, |length| *length));
        self.has_ended = read? == 0;
        Ok(())
    }

    /// Moves the mark to the next byte that is no space, and gives that byte.
    fn skip_spaces(&mut self) -> io::Result<Option<u8>> {
        loop {
            self.set_mark();
            match self.peek()? {
                Some(byte) if is_space(byte) => self.at += 1,
                other => return Ok(other),
            }
        }
    }

    /// Moves the mark past spaces and byte-order marks to the next top-level value, and gives its
    /// first byte.
    fn next_value(&mut self) -> io::Result<Option<u8>> {
        loop {
            let first = self.skip_spaces()?;
            for byte in BYTE_ORDER_MARK {
                if self.peek()? != Some(*byte) {
                    self.at = self.mark;
                    return Ok(first);
                }
                self.at += 1;
            }
        }
    }

    /// Skips the spaces on this line, and gives the byte after them if it has been read already.
    fn next_on_line(&mut self) -> Option<u8> {
        while matches!(self.buffer.get(self.at), Some(b' ' | b'\t' | b'\r')) {
            self.at += 1;
        }
        self.buffer.get(self.at).copied().filter(|byte| *byte != b'\n')
    }

    /// Parses one value, and stops just after it.
    fn value(&mut self) -> io::Result<Result<Vec<u8>, Flaw>> {
        let start = self.offset();
        if let Some(value) = self.buffered_value() {
            let record = value.get().as_bytes().to_vec();
            self.at += record.len();
            return Ok(checked(record).map_err(|why| self.flaw_at(start, why)));
        }
        let parsed =
            Box::<RawValue>::deserialize(&mut serde_json::Deserializer::from_reader(&mut *self));
        let record = match parsed {
            _ if self.offset() > limits::BODY_BYTES => Err(too_long()),
            Err(error) if error.is_io() => return Err(error.into()),
            Err(error) => Err(self.explain(&error, start)),
            Ok(value) => {
                // After a number the parser has read one byte too many, which is put back.
                self.at = self.mark + start + value.get().len();
                checked(Box::<str>::from(value).into_string().into_bytes())
            }
        };
        Ok(record.map_err(|why| self.flaw_at(start, why)))
    }

    /// The next value, if it is valid and has been read to its end already. That is so for nearly
    /// all, and is far quicker to find than a byte at a time.
    fn buffered_value(&self) -> Option<&RawValue> {
        let rest = &self.buffer[self.at..];
        let value =
            <&RawValue>::deserialize(&mut serde_json::Deserializer::from_slice(rest)).ok()?;
        // A number that reaches the end of the buffer may go on.
        (value.get().len() < rest.len()).then_some(value)
    }

    /// The cause and the remedy of a parse error in the value at the offset `start`.
    fn explain(&self, error: &serde_json::Error, start: usize) -> String {
        let text = error.to_string();
        let what = text.split(" at line ").next().unwrap_or_default();
        let read = &self.buffer[self.mark + start..self.at];
        if what.contains("invalid unicode") || read.last() == Some(&0) {
            return NOT_UTF8.into();
        }
        if read == b"," {
            return "a comma stands between two records; leave it out, or put them all in [ ] and \
                    give --split-array"
                .into();
        }
        let found = self.line_at(self.offset().saturating_sub(1));
        let place =
            if found > self.line_at(start) { format!(" on line {found}") } else { String::new() };
        format!(
            "the value that starts there is not valid JSON ({what}{place}); mend it, or use a \
             text/plain stream"
        )
    }
}

impl<R: Read> Read for Input<R> {
    /// Gives one byte at a time, as serde_json asks for them. It reports the end of the input at
    /// the size limit of a request, which bounds the buffer.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.offset() > limits::BODY_BYTES {
            return Ok(0);
        }
        let Some(byte) = self.peek()? else { return Ok(0) };
        let Some(first) = buffer.first_mut() else { return Ok(0) };
        *first = byte;
        self.at += 1;
        Ok(1)
    }
}

fn too_long() -> String {
    format!("{TOO_LONG}; if it is an array of records, give --split-array")
}

/// Makes a record of a value that is within the server's limits. Carriage returns are dropped, so
/// that a file gives the same records however its lines end. They can only stand between tokens.
fn checked(mut record: Vec<u8>) -> Result<Vec<u8>, String> {
    if memchr(b'\r', &record).is_some() {
        record.retain(|byte| *byte != b'\r');
    }
    if record.len() > limits::DELTA_BYTES {
        return Err(too_long());
    }
    // Only a value with that many brackets can nest too deep, so no other is parsed again.
    if memchr2_iter(b'[', b'{', &record).nth(limits::JSON_DEPTH).is_some() {
        Records::json([b"[", &record[..], b"]"].concat().into())
            .map_err(|error| error.to_string())?;
    }
    Ok(record)
}
