//! The text form of public keys and invites, which people copy and paste.
//!
//! The text is a prefix for the kind of value, one digit for the format, and then unpadded base32
//! of the value's bytes and a checksum. The checksum catches a cut or a typo; it is no defence
//! against forgery. Text of a newer format is reported as such, so that the user is told to
//! upgrade.

use std::fmt;

use data_encoding::BASE32_NOPAD;

use super::hash::Hash;

/// The text form of one kind of value.
pub(crate) struct TextForm {
    /// The prefix, in lower case.
    pub(crate) kind: &'static str,
    /// The digit after the prefix.
    pub(crate) format: u32,
    /// How many bytes of the value's hash follow it as the checksum.
    pub(crate) check_bytes: usize,
}

/// Why text could not be read.
pub(crate) enum TextError {
    /// The text does not start with this kind's prefix and a format digit.
    OtherKind,
    /// The text has this format, which is later than the one asked for.
    Newer(u32),
    /// The base32 or the checksum is wrong.
    Mistyped,
}

impl TextForm {
    pub(crate) fn write(&self, f: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
        let checked = [bytes, &Hash::of(bytes).0[..self.check_bytes]].concat();
        let digits = BASE32_NOPAD.encode(&checked).to_ascii_lowercase();
        write!(f, "{}{}{digits}", self.kind, self.format)
    }

    /// Returns the value's bytes, without the checksum. Letter case is ignored.
    pub(crate) fn read(&self, text: &str) -> Result<Vec<u8>, TextError> {
        let text = text.to_ascii_lowercase();
        let mut rest = text.strip_prefix(self.kind).ok_or(TextError::OtherKind)?.chars();
        match rest.next().and_then(|digit| digit.to_digit(10)) {
            Some(format) if format == self.format => {}
            Some(format) if format > self.format => return Err(TextError::Newer(format)),
            _ => return Err(TextError::OtherKind),
        }
        let digits = rest.as_str().to_ascii_uppercase();
        let mut bytes = BASE32_NOPAD.decode(digits.as_bytes()).map_err(|_| TextError::Mistyped)?;
        let check =
            bytes.split_off(bytes.len().checked_sub(self.check_bytes).ok_or(TextError::Mistyped)?);
        if Hash::of(&bytes).0.starts_with(&check) { Ok(bytes) } else { Err(TextError::Mistyped) }
    }
}
