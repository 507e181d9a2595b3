//! Divides the input of `tidepost append` into records as it is read, by the stream's content type:
//! into JSON values, into lines of text, or not at all.
//!
//! Text is first decoded to UTF-8. No more than about one record is in memory at a time, and a line
//! with a flaw is reported without losing the records after it.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};
use encoding_rs::Encoding;
use tidepost_wire::limits;

use super::item::{Flaw, Item, ItemSink, NOT_UTF8, SHOWN_OF_TOO_LONG, TOO_LONG};
use super::json;
use crate::base::text;

/// The size of the buffer through which lines are read.
const READ_BYTES: usize = 64 << 10;
/// The flaw of a line that holds a NUL.
const HAS_NUL: &str = "it holds a NUL; if the text is UTF-16, give --encoding utf-16le, and if \
                       NULs belong in it, use a pipe";

/// How an input is divided into records.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    /// Each top-level value is a record. With `split_array`, each element of a top-level array is.
    Json { split_array: bool },
    /// Each line is a record, without its line ending.
    Lines,
    /// The whole input is one record, unless it is empty.
    Binary,
}

/// Gives `sink` every record and every flawed line, until it fails or the input ends.
pub(super) fn split(
    input: impl Read,
    format: Format,
    encoding: Option<&'static Encoding>,
    sink: ItemSink,
) -> Result<()> {
    match format {
        Format::Json { split_array } => {
            json::split(text::decoded(input, encoding), split_array, sink)
        }
        Format::Lines => {
            lines(BufReader::with_capacity(READ_BYTES, text::decoded(input, encoding)), sink)
        }
        Format::Binary => {
            let mut whole = Vec::new();
            input.take(limits::DELTA_BYTES as u64 + 1).read_to_end(&mut whole)?;
            ensure!(
                whole.len() <= limits::DELTA_BYTES,
                "{TOO_LONG}; cut it up, for example with `split`"
            );
            if whole.is_empty() { Ok(()) } else { sink(Item::Record(whole)) }
        }
    }
}

/// Divides text into lines as the API's `split=lines` does: a line ends at a line feed or with the
/// input, and loses one carriage return from its end.
fn lines(mut input: impl BufRead, sink: ItemSink) -> Result<()> {
    for number in 1.. {
        let mut line = Vec::new();
        // The limit leaves room for a line ending after the largest record.
        if input.by_ref().take(limits::DELTA_BYTES as u64 + 2).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let is_ended = line.pop_if(|last| *last == b'\n').is_some();
        line.pop_if(|last| *last == b'\r');
        if line.len() > limits::DELTA_BYTES {
            line.truncate(SHOWN_OF_TOO_LONG);
            sink(Item::Unusable(Flaw { line: number, why: TOO_LONG.into() }, line))?;
            if !is_ended {
                input.skip_until(b'\n')?;
            }
            continue;
        }
        if line.contains(&0) {
            sink(Item::NotText(Flaw { line: number, why: HAS_NUL.into() }))?;
        } else if str::from_utf8(&line).is_err() {
            sink(Item::NotText(Flaw { line: number, why: NOT_UTF8.into() }))?;
        }
        sink(Item::Record(line))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: Format = Format::Json { split_array: false };
    const SPLIT: Format = Format::Json { split_array: true };

    /// Reads the input as a file is read, where the first flaw is an error.
    fn records(input: impl AsRef<[u8]>, format: Format) -> Result<Vec<String>, String> {
        let mut records = Vec::new();
        let mut keep = |item: Item| {
            records.push(String::from_utf8(item.into_record()?)?);
            Ok(())
        };
        split(input.as_ref(), format, None, &mut keep).map_err(|error| error.to_string())?;
        Ok(records)
    }

    /// Reads the input as a pipe is read. A line that is left out is given as `!NUMBER TEXT`.
    fn items(input: impl AsRef<[u8]>, format: Format) -> Vec<String> {
        let mut items = Vec::new();
        let mut keep = |item| {
            match item {
                Item::Record(record) => items.push(String::from_utf8_lossy(&record).into()),
                Item::Unusable(flaw, text) => {
                    items.push(format!("!{} {}", flaw.line, String::from_utf8_lossy(&text)))
                }
                Item::NotText(_) => {}
            }
            Ok(())
        };
        split(input.as_ref(), format, None, &mut keep).unwrap();
        items
    }

    #[test]
    fn each_top_level_value_is_a_record_with_its_text_unchanged() {
        let input = "\u{feff}{\"b\":1.10,\r\n \"a\":1e400}\r\n\r\n[1, 2]\"x\" null\t-0\n11";
        assert_eq!(
            records(input, JSON).unwrap(),
            ["{\"b\":1.10,\n \"a\":1e400}", "[1, 2]", "\"x\"", "null", "-0", "11"]
        );
        assert_eq!(records("\u{feff}1\n\u{feff}{}\u{feff}2", JSON).unwrap(), ["1", "{}", "2"]);
        assert_eq!(
            records("[1,\n [2], {}]\n3 [] [4][5]", SPLIT).unwrap(),
            ["1", "[2]", "{}", "3", "4", "5"]
        );
    }

    #[test]
    fn a_bad_value_is_named_by_the_line_on_which_it_starts() {
        let deep = format!("1\n{}{}", "[".repeat(129), "]".repeat(129));
        let cases: [(&[u8], &str); 8] = [
            (
                b"{}\n{\"a\":\n{}\n{}\n",
                "line 2: the value that starts there is not valid JSON (expected `,` or `}` \
                 on line 4)",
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
        for (input, line) in
            [("[1,\n2,\nx]", 3), ("[1,\n2,\n]", 3), ("[\n1\n2]", 2), ("[1,", 1), ("[\n1,\n", 3)]
        {
            let error = records(input, SPLIT).unwrap_err();
            assert!(error.starts_with(&format!("line {line}: ")), "{input:?}: {error}");
        }
    }

    #[test]
    fn a_torn_line_costs_no_other_line_and_no_part_of_it_becomes_a_record() {
        let whole = r#"{"a": [1, {"b": "c"}], "d": -2.5}"#;
        for cut in 1..whole.len() {
            for torn in [whole[..cut].trim_end(), whole[cut..].trim_start()] {
                let expected = [whole, &format!("!2 {torn}"), whole, "7"];
                assert_eq!(items(format!("{whole}\n{torn}\n{whole}\n7\n"), JSON), expected);
            }
        }
        assert_eq!(
            items("404 not found\n[1] done\n5", JSON),
            ["!1 404 not found", "!2 [1] done", "5"]
        );
    }

    #[test]
    fn no_line_of_a_broken_pretty_printed_value_becomes_a_record() {
        let expected = ["!1 {", "!2   \"a\": [", "!3     1", "!4   ] oops", "!5 }", "{\n}"];
        assert_eq!(items("{\n  \"a\": [\n    1\n  ] oops\n}\n{\n}\n", JSON), expected);
    }

    #[test]
    fn a_split_array_goes_on_after_a_bad_element() {
        assert_eq!(items("[\n1,\n{oops},\n3\n]\n[4]", SPLIT), ["1", "!3 {oops},", "3", "4"]);
        assert_eq!(items("[\n1,\n{oops}\n]\n[4]", SPLIT), ["1", "!3 {oops}", "4"]);
        assert_eq!(items("[1, {\"a\n[2]\n", SPLIT), ["1", "!1 {\"a", "2"]);
        assert_eq!(items("[1,\n[2, 3]\n[4]", SPLIT), ["1", "!2 [2, 3]", "4"]);
    }

    #[test]
    fn a_line_that_is_too_long_is_left_out_and_the_next_is_read() {
        for (format, extra) in
            [(JSON, 1), (JSON, 2 << 20), (Format::Lines, 0), (Format::Lines, 2 << 20)]
        {
            let items = items(
                format!("1\n\"{}\"\n3\n", "x".repeat(limits::DELTA_BYTES - 1 + extra)),
                format,
            );
            assert!(items[1].starts_with("!2 \"xxx") && items[1].len() < 1000);
            assert_eq!([&items[..1], &items[2..]].concat(), ["1", "3"]);
        }
    }

    #[test]
    fn a_line_loses_one_carriage_return_and_an_empty_one_is_kept() {
        assert_eq!(records("a\r\n\r\nb\r\r\nc\r", Format::Lines).unwrap(), ["a", "", "b\r", "c"]);
        assert!(records(b"a\ncaf\xe9\n", Format::Lines).unwrap_err().starts_with("line 2"));
    }
}
