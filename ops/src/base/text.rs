//! Reads text as people save it, and hands it on as UTF-8.
//!
//! The input may be UTF-8 with or without a byte-order mark, UTF-16 with one, or an encoding that
//! the user names. The configuration, keys and tokens are read whole through [`read_file`], and
//! `tidepost append` streams its input through [`decoded`].

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The largest file that is read whole: a configuration, a key or a token.
const SMALL_FILE_BYTES: u64 = 16 << 20;
/// The number of bytes that the decoder reads ahead to look for a byte-order mark.
const MARK_BYTES: usize = 3;

/// Gives `input` as UTF-8, without a leading byte-order mark. A mark overrides `encoding`.
///
/// With neither, the bytes pass unchanged, so the caller can tell that they are not UTF-8.
pub(crate) fn decoded(input: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    let encoding = encoding.filter(|encoding| *encoding != UTF_8);
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(encoding.is_none())
        .strip_bom(true)
        .build(ShortStart { input, is_at_start: true, ends_look_ahead: false })
}

/// Reads a small text file whole. A zero byte is an error, because it is a sign of UTF-16 without a
/// byte-order mark.
pub(crate) fn read_file(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| decoded(file, None).take(SMALL_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("could not read {}", path.display()))?;
    anyhow::ensure!(
        bytes.len() as u64 <= SMALL_FILE_BYTES,
        "{} is larger than 16 MiB; is it the right file?",
        path.display()
    );
    let line_of =
        |bytes: &[u8], at: usize| bytes[..at].iter().filter(|byte| **byte == b'\n').count() + 1;
    let not_utf8 = |line| {
        anyhow!(
            "{}, line {line}: the text is in another encoding than UTF-8; save it as UTF-8",
            path.display()
        )
    };
    if let Some(at) = bytes.iter().position(|byte| *byte == 0) {
        return Err(not_utf8(line_of(&bytes, at)));
    }
    String::from_utf8(bytes)
        .map_err(|error| not_utf8(line_of(error.as_bytes(), error.utf8_error().valid_up_to())))
}

/// A reader that keeps a pipe's first record, such as `1\n`, from waiting for a third byte.
///
/// The decoder's look-ahead ends at an empty read, and it reads on afterwards. No byte-order mark
/// starts with an ASCII byte, so after a short ASCII start this reader gives one empty read.
struct ShortStart<R> {
    input: R,
    /// Whether nothing has been read yet.
    is_at_start: bool,
    /// Whether the next read is to be the empty one.
    ends_look_ahead: bool,
}

impl<R: Read> Read for ShortStart<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.ends_look_ahead) {
            return Ok(0);
        }
        let length = self.input.read(buffer)?;
        let is_first = std::mem::take(&mut self.is_at_start);
        self.ends_look_ahead =
            is_first && (1..MARK_BYTES).contains(&length) && buffer[0].is_ascii();
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use encoding_rs::WINDOWS_1252;

    use super::*;

    /// Reads the bytes as they would come from a pipe that pauses after `first` of them.
    fn decode(bytes: &[u8], first: usize, encoding: Option<&'static Encoding>) -> String {
        io::read_to_string(decoded(bytes[..first].chain(&bytes[first..]), encoding)).unwrap()
    }

    #[test]
    fn every_marked_encoding_gives_the_same_text_whatever_is_named_and_keeps_a_later_mark() {
        let text = "ﬁ é 🌊\n\u{feff}joined\n";
        let marked = format!("\u{feff}{text}");
        let inputs: [Vec<u8>; 3] = [
            marked.clone().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for input in inputs {
            for first in 0..input.len() {
                assert_eq!(decode(&input, first, None), text);
                assert_eq!(decode(&input, first, Some(WINDOWS_1252)), text);
            }
        }
    }

    #[test]
    fn a_short_start_is_not_taken_for_the_end() {
        for first in 0..5 {
            assert_eq!(decode(b"1\n2\n3\n", first, None), "1\n2\n3\n");
            assert_eq!(decode(b"1\ncaf\xe9\n", first, Some(WINDOWS_1252)), "1\ncafé\n");
        }
    }
}
