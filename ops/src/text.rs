//! Text as people save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};

/// The largest file that is read whole: a configuration, a key or a token.
const SMALL_FILE_BYTES: u64 = 16 << 20;

/// Gives `input` as UTF-8 with no mark. It reads no further ahead than it must, so a pipe works.
pub(crate) fn decoded(mut input: impl BufRead + Send + 'static) -> io::Result<Box<dyn BufRead + Send>> {
    let mut start = Vec::new();
    if let Some(first @ (0xef | 0xfe | 0xff)) = input.fill_buf()?.first().copied() {
        input.by_ref().take(if first == 0xef { 3 } else { 2 }).read_to_end(&mut start)?;
    }
    let utf16 = |input, unit| Box::new(BufReader::new(Utf16 { input, unit, decoded: io::Cursor::default() }));
    Ok(match start[..] {
        [0xef, 0xbb, 0xbf] => Box::new(input),
        [0xff, 0xfe] => utf16(input, u16::from_le_bytes),
        [0xfe, 0xff] => utf16(input, u16::from_be_bytes),
        _ => Box::new(io::Cursor::new(start).chain(input)),
    })
}

/// Reads a small text file whole.
pub(crate) fn read_file(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| decoded(BufReader::new(file))?.take(SMALL_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("could not read {}", path.display()))?;
    anyhow::ensure!(
        bytes.len() as u64 <= SMALL_FILE_BYTES,
        "{} is larger than 16 MiB; is it the right file?",
        path.display()
    );
    let line_of = |bytes: &[u8], at: usize| bytes[..at].iter().filter(|byte| **byte == b'\n').count() + 1;
    let not_utf8 = |line| anyhow!("{}, line {line}: {NOT_UTF8}", path.display());
    if let Some(at) = bytes.iter().position(|byte| *byte == 0) {
        return Err(not_utf8(line_of(&bytes, at)));
    }
    String::from_utf8(bytes).map_err(|error| not_utf8(line_of(error.as_bytes(), error.utf8_error().valid_up_to())))
}

pub(crate) const NOT_UTF8: &str =
    "the text is in another encoding than UTF-8; save it as UTF-8, or convert it with iconv";

struct Utf16<R> {
    input: R,
    unit: fn([u8; 2]) -> u16,
    decoded: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> Utf16<R> {
    fn unit(&mut self) -> io::Result<u16> {
        let mut pair = [0; 2];
        self.input.read_exact(&mut pair).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => broken_utf16(),
            _ => error,
        })?;
        Ok((self.unit)(pair))
    }
}

impl<R: BufRead> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.fill_buf()?.is_empty() {
            let (mut text, mut ready) = (String::new(), self.input.fill_buf()?.len());
            while ready > 0 {
                let first = self.unit()?;
                let second = (0xd800..0xdc00).contains(&first).then(|| self.unit()).transpose()?;
                ready = ready.saturating_sub(if second.is_some() { 4 } else { 2 });
                let character = char::decode_utf16([first].into_iter().chain(second)).next().and_then(Result::ok);
                text.push(character.ok_or_else(broken_utf16)?);
            }
            self.decoded = io::Cursor::new(text.into_bytes());
        }
        self.decoded.read(buffer)
    }
}

fn broken_utf16() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it starts as UTF-16 and holds half a character; save it again as UTF-8")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: Vec<u8>) -> io::Result<String> {
        // Three bytes at a time, so that characters straddle the reads.
        io::read_to_string(decoded(BufReader::with_capacity(3, io::Cursor::new(bytes)))?)
    }

    #[test]
    fn every_marked_encoding_gives_the_same_text() {
        let (text, marked) = ("ﬁ é 🌊\n", "\u{feff}ﬁ é 🌊\n");
        assert_eq!(decode(text.into()).unwrap(), text);
        assert_eq!(decode(marked.into()).unwrap(), text);
        assert_eq!(decode(marked.encode_utf16().flat_map(u16::to_le_bytes).collect()).unwrap(), text);
        assert_eq!(decode(marked.encode_utf16().flat_map(u16::to_be_bytes).collect()).unwrap(), text);
    }

    #[test]
    fn half_a_character_is_an_error() {
        assert!(decode(vec![0xff, 0xfe, b'a']).is_err());
        assert!(decode(vec![0xff, 0xfe, 0x3c, 0xd8, b'a', 0]).is_err());
    }
}
