//! The records (application messages) of one delta, kept in one buffer as they were posted.
//!
//! A delta is one atomic write. Its body is never split or re-encoded on its way to disk, so
//! readers get the bytes that were written. The public constructors validate the body and count its
//! records. Records decoded from a peer or from disk are not validated until `check` is called,
//! which is why iterating can fail.
//!
//! Records that have been trimmed or deleted are *erased*: the body goes, and its hash and the
//! count stay. Every signature and history hash over them therefore still verifies.

use std::fmt;
use std::sync::OnceLock;

use bytes::Bytes;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::base::hash::Hash;
use crate::base::limits;

/// How a body divides into records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Framing {
    /// One record, or none if the body is empty.
    Whole,
    /// A JSON array with no space round it; each element is a record.
    JsonArray,
    /// Each record is followed by a line feed.
    Lines,
}

/// A body that cannot be a delta's records.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecordsError {
    #[error("the body is not valid JSON: {0}")]
    NotJson(String),
    #[error("a JSON record nests more than {} deep", limits::JSON_DEPTH)]
    TooDeep,
    #[error("a delta holds at most {} records", limits::DELTA_RECORDS)]
    TooMany,
    #[error("a delta holds at most 16 MiB of records")]
    TooLarge,
    #[error("the records are not laid out or counted as their delta says")]
    Mislabelled,
}

/// The records of one delta.
#[derive(Clone)]
pub struct Records {
    framing: Framing,
    /// The number of records. In decoded records this is only the sender's claim.
    count: u32,
    body: Bytes,
    /// The hash of `body`, computed on first use.
    hash: OnceLock<Hash>,
    /// Whether the body is gone. `hash` is then that of the former body, and `count` is above 0.
    is_erased: bool,
}

/// What a scan of a body found.
struct Size {
    count: u32,
    /// The bytes of the records themselves, without separators.
    bytes: usize,
}

impl Records {
    /// No records, as in a plain create, close or delete.
    pub fn none() -> Self {
        Self::unchecked(Framing::Whole, 0, Bytes::new())
    }

    /// The elements of a JSON array, or any other JSON value as one record.
    pub fn json(body: Bytes) -> Result<Self, RecordsError> {
        let is_space = |byte: &&u8| b" \t\r\n".contains(byte);
        let start = body.iter().take_while(is_space).count();
        let end = body.len() - body[start..].iter().rev().take_while(is_space).count();
        if body.get(start) == Some(&b'[') {
            return Self::checked(Framing::JsonArray, body.slice(start..end));
        }
        // Checked alone first: `1, 2` is no JSON value, though it would be one inside brackets.
        serde_json::from_slice::<&RawValue>(&body).map_err(not_json)?;
        Self::checked(Framing::JsonArray, [b"[", &body[start..end], b"]"].concat().into())
    }

    /// One record for each line.
    pub fn lines(body: Bytes) -> Result<Self, RecordsError> {
        let ended = body.last().is_none_or(|last| *last == b'\n');
        Self::checked(Framing::Lines, if ended { body } else { [&body[..], b"\n"].concat().into() })
    }

    /// The whole body as one record.
    pub fn whole(body: Bytes) -> Result<Self, RecordsError> {
        Self::checked(Framing::Whole, body)
    }

    /// Validates and counts the records of `body`.
    fn checked(framing: Framing, body: Bytes) -> Result<Self, RecordsError> {
        let mut records = Self::unchecked(framing, 0, body);
        records.count = records.measure()?.count;
        // Hashing now uses the caller's thread, and spares the one thread that orders all deltas.
        records.hash();
        Ok(records)
    }

    /// Wraps a body without looking at it.
    pub(crate) fn unchecked(framing: Framing, count: u32, body: Bytes) -> Self {
        Self { framing, count, body, hash: OnceLock::new(), is_erased: false }
    }

    /// What is left of `count` records whose body had this hash.
    pub(crate) fn erased(framing: Framing, count: u32, hash: Hash) -> Self {
        assert!(count > 0, "only a body with records is erased");
        Self { framing, count, body: Bytes::new(), hash: hash.into(), is_erased: true }
    }

    /// Whether only the count and the hash of the records are left. [`Records::check`] then fails.
    #[doc(hidden)]
    pub fn is_erased(&self) -> bool {
        self.is_erased
    }

    /// Validates records that came from another server. Returns their total bytes, without
    /// separators.
    #[doc(hidden)]
    pub fn check(&self) -> Result<usize, RecordsError> {
        let Size { count, bytes } = self.measure()?;
        if count == self.count { Ok(bytes) } else { Err(RecordsError::Mislabelled) }
    }

    /// Counts the records and their bytes, and enforces the protocol's limits.
    fn measure(&self) -> Result<Size, RecordsError> {
        if self.body.len() > limits::BODY_BYTES {
            return Err(RecordsError::TooLarge);
        }
        let mut count = 0;
        let mut bytes = 0;
        let mut too_deep = false;
        self.for_each(|record| {
            count += 1;
            bytes += record.len();
            too_deep |= self.framing == Framing::JsonArray && nests_too_deep(record);
        })?;
        if count > limits::DELTA_RECORDS {
            Err(RecordsError::TooMany)
        } else if bytes > limits::DELTA_BYTES {
            Err(RecordsError::TooLarge)
        } else if too_deep {
            Err(RecordsError::TooDeep)
        } else {
            Ok(Size { count: count as u32, bytes })
        }
    }

    /// Calls `each` with every record's bytes, in order.
    pub fn for_each<'a>(&'a self, mut each: impl FnMut(&'a [u8])) -> Result<(), RecordsError> {
        match (self.framing, &self.body[..]) {
            (Framing::Whole | Framing::Lines, []) => {}
            (Framing::Whole, body) => each(body),
            (Framing::Lines, lines @ [.., b'\n']) => {
                let mut start = 0;
                for end in memchr::memchr_iter(b'\n', lines) {
                    each(&lines[start..end]);
                    start = end + 1;
                }
            }
            (Framing::JsonArray, _) => self.for_each_value(|value| each(value.get().as_bytes()))?,
            _ => return Err(RecordsError::Mislabelled),
        }
        Ok(())
    }

    /// Calls `each` with every element of a body that must be a JSON array.
    fn for_each_value<'a>(&'a self, each: impl FnMut(&'a RawValue)) -> Result<(), RecordsError> {
        if self.framing != Framing::JsonArray || !self.body.starts_with(b"[") {
            return Err(RecordsError::Mislabelled);
        }
        let text = str::from_utf8(&self.body)
            .map_err(|_| RecordsError::NotJson("it is not UTF-8".into()))?;
        let mut json = serde_json::Deserializer::from_str(text);
        json.deserialize_seq(Elements(each)).and_then(|()| json.end()).map_err(not_json)?;
        if text.ends_with(']') { Ok(()) } else { Err(RecordsError::Mislabelled) }
    }

    /// Every record of a JSON array, in order.
    #[doc(hidden)]
    pub fn split_json(&self) -> Result<Vec<&RawValue>, RecordsError> {
        let mut all = Vec::new();
        self.for_each_value(|value| all.push(value))?;
        self.if_as_counted(all)
    }

    fn if_as_counted<T>(&self, all: Vec<T>) -> Result<Vec<T>, RecordsError> {
        if all.len() == self.count as usize { Ok(all) } else { Err(RecordsError::Mislabelled) }
    }

    /// Every record's bytes, in order.
    pub fn split(&self) -> Result<Vec<&[u8]>, RecordsError> {
        let mut all = Vec::new();
        self.for_each(|record| all.push(record))?;
        self.if_as_counted(all)
    }

    /// These records without the first `count`.
    #[doc(hidden)]
    pub fn without_first(&self, count: u64) -> Result<Self, RecordsError> {
        if count == 0 {
            return Ok(self.clone());
        }
        let all = self.split()?;
        let left = all.get(count as usize..).unwrap_or_default();
        match self.framing {
            _ if left.is_empty() => Ok(Self::none()),
            Framing::JsonArray => Self::json([b"[", &left.join(&b',')[..], b"]"].concat().into()),
            _ => Self::lines([&left.join(&b'\n')[..], b"\n"].concat().into()),
        }
    }

    /// The same records in a buffer of their own.
    #[doc(hidden)]
    pub fn copied(&self) -> Self {
        Self { body: Bytes::copy_from_slice(&self.body), hash: self.hash.clone(), ..*self }
    }

    pub fn framing(&self) -> Framing {
        self.framing
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// All the records in one buffer, with their separators.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// The BLAKE3 hash of the body.
    pub fn hash(&self) -> Hash {
        *self.hash.get_or_init(|| Hash::of(&self.body))
    }
}

/// Shows no payload, so that none can reach a log.
impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} records in {} bytes", self.count, self.body.len())
    }
}

fn not_json(error: serde_json::Error) -> RecordsError {
    RecordsError::NotJson(error.to_string())
}

/// The serde visitor that passes the raw text of each element of a JSON array to a closure.
struct Elements<F>(F);

impl<'de, F: FnMut(&'de RawValue)> Visitor<'de> for Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element::<&RawValue>()? {
            (self.0)(element);
        }
        Ok(())
    }
}

/// Whether `json`, which must be valid, nests deeper than the limit. serde_json sets no limit on
/// the depth of a value that it only skips.
fn nests_too_deep(json: &[u8]) -> bool {
    // Counting brackets is far quicker than following strings, and settles nearly every record.
    if memchr::memchr2_iter(b'[', b'{', json).nth(limits::JSON_DEPTH).is_none() {
        return false;
    }
    let mut depth = 0;
    let mut in_string = false;
    let mut escaped = false;
    for byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
        if depth > limits::JSON_DEPTH {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(text: impl Into<String>) -> Result<Vec<String>, RecordsError> {
        Records::json(text.into().into()).map(|records| texts(&records))
    }

    fn texts(records: &Records) -> Vec<String> {
        let mut texts = Vec::new();
        records.for_each(|record| texts.push(String::from_utf8(record.to_vec()).unwrap())).unwrap();
        assert_eq!(texts.len(), records.count() as usize);
        texts
    }

    #[test]
    fn an_array_opens_one_level_and_its_elements_keep_their_text() {
        assert_eq!(
            json(" [1.10, {\"b\":1, \"a\":1e400}, [2]]\n").unwrap(),
            ["1.10", "{\"b\":1, \"a\":1e400}", "[2]"]
        );
        assert_eq!(json(" {\"a\": 1}\r\n").unwrap(), ["{\"a\": 1}"]);
        assert_eq!(json("[]").unwrap(), [""; 0]);
    }

    #[test]
    fn what_is_not_one_json_value_is_refused() {
        for bad in ["", " ", "1, 2", "[1] [2]", "[1,", "{", "1] , [2", "nul"] {
            assert!(matches!(json(bad), Err(RecordsError::NotJson(_))), "{bad:?}");
        }
        assert!(Records::json(Bytes::from_static(b"[\"\xff\"]")).is_err());
    }

    #[test]
    fn limits_hold_exactly() {
        let nested = |depth| format!("[{}{}]", "[".repeat(depth), "]".repeat(depth));
        assert!(json(nested(128)).is_ok());
        assert_eq!(json(nested(129)), Err(RecordsError::TooDeep));
        assert_eq!(json(nested(1_000_000)), Err(RecordsError::TooDeep));
        assert!(json(format!("\"\\\"{}\"", "[".repeat(500))).is_ok());
        assert!(json(format!("[{}0]", "0,".repeat(99_999))).is_ok());
        assert_eq!(json(format!("[{}0]", "0,".repeat(100_000))), Err(RecordsError::TooMany));
        assert!(Records::whole(vec![0; limits::DELTA_BYTES].into()).is_ok());
        assert_eq!(
            Records::whole(vec![0; limits::DELTA_BYTES + 1].into()).unwrap_err(),
            RecordsError::TooLarge
        );
    }

    #[test]
    fn lines_keep_empty_ones_and_need_no_final_line_feed() {
        assert_eq!(texts(&Records::lines("a\n\nb".into()).unwrap()), ["a", "", "b"]);
    }

    #[test]
    fn a_false_count_is_found() {
        let lie = Records::unchecked(Framing::JsonArray, 3, "[1,2]".into());
        assert_eq!(lie.check(), Err(RecordsError::Mislabelled));
    }
}
