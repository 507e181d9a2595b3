//! Bytes as one word that people copy: its kind, a digit for its format, and then base32 of the bytes and a checksum.

use std::fmt;

use data_encoding::BASE32_NOPAD;

use super::hash::Hash;

const FORMAT: u32 = 1;

/// One kind of word.
pub(crate) struct Spelling {
    pub(crate) kind: &'static str,
    pub(crate) check_bytes: usize,
}

pub(crate) enum Misread {
    OtherKind,
    Newer(u32),
    Mistyped,
}

impl Spelling {
    pub(crate) fn write(&self, f: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
        let checked = [bytes, &Hash::of(bytes).0[..self.check_bytes]].concat();
        write!(f, "{}{FORMAT}{}", self.kind, BASE32_NOPAD.encode(&checked).to_ascii_lowercase())
    }

    /// Letter case does not count.
    pub(crate) fn read(&self, word: &str) -> Result<Vec<u8>, Misread> {
        let word = word.to_ascii_lowercase();
        let mut rest = word.strip_prefix(self.kind).ok_or(Misread::OtherKind)?.chars();
        match rest.next().and_then(|digit| digit.to_digit(10)) {
            Some(FORMAT) => {}
            Some(format) if format > FORMAT => return Err(Misread::Newer(format)),
            _ => return Err(Misread::OtherKind),
        }
        let digits = rest.as_str().to_ascii_uppercase();
        let mut bytes = BASE32_NOPAD.decode(digits.as_bytes()).map_err(|_| Misread::Mistyped)?;
        let check = bytes.split_off(bytes.len().checked_sub(self.check_bytes).ok_or(Misread::Mistyped)?);
        if Hash::of(&bytes).0.starts_with(&check) { Ok(bytes) } else { Err(Misread::Mistyped) }
    }
}
