//! Encoding and decoding of postcard values, length-prefixed frames and raw byte strings.
//!
//! The crate's binary formats and the store's rows are built from these functions. Decoding takes
//! untrusted bytes: it checks each length and count before it allocates, refuses trailing bytes,
//! and never panics. [`Decoder`] returns byte strings as slices of its input, without copying.

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error, SeqAccess, Visitor};

/// Bytes that cannot be decoded as the expected type, with the reason.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("malformed data: {0}")]
pub struct Malformed(pub(crate) &'static str);

/// The size of the stack buffer that [`encode`] tries first. A row or a small transaction fits, and
/// is then allocated once, at its exact size.
const SHORT_BYTES: usize = 2048;

/// Encodes one value with postcard.
pub fn encode(value: &impl Serialize) -> Bytes {
    if let Ok(short) = postcard::to_slice(value, &mut [0; SHORT_BYTES]) {
        return Bytes::copy_from_slice(short);
    }
    let mut encoder = Encoder::with_capacity(2 * SHORT_BYTES);
    encoder.put(value);
    encoder.finish()
}

/// Decodes exactly one value. Postcard alone would accept bytes after it.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Malformed> {
    match postcard::take_from_bytes(bytes).map_err(unreadable)? {
        (value, []) => Ok(value),
        _ => Err(TRAILING),
    }
}

/// The size of the big-endian length before each frame.
const LENGTH_BYTES: usize = 4;

/// Appends one frame to `buffer`: the length of the encoded value, and then the value.
pub(crate) fn write_framed(value: &impl Serialize, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; LENGTH_BYTES]);
    postcard::to_io(value, &mut *buffer).expect("frames encode, and a Vec takes any write");
    let length = (buffer.len() - start - LENGTH_BYTES) as u32;
    buffer[start..start + LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
}

/// Removes the first frame from `buffer` and decodes it. Returns `None`, and leaves the buffer
/// alone, if the frame is incomplete. A length above `most_bytes` fails at once, with `too_long` as
/// the reason.
pub(crate) fn read_framed<T: DeserializeOwned>(
    buffer: &mut BytesMut,
    most_bytes: usize,
    too_long: &'static str,
) -> Result<Option<T>, Malformed> {
    let Some((length, rest)) = buffer.split_first_chunk::<LENGTH_BYTES>() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    ensure(length <= most_bytes, too_long)?;
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let value = decode(body)?;
    buffer.advance(LENGTH_BYTES + length);
    Ok(Some(value))
}

/// The error for input that goes on after a whole value.
const TRAILING: Malformed = Malformed("bytes after the end");
/// The error for input that ends inside a value.
const CUT_SHORT: Malformed = Malformed("cut short");

/// Turns postcard's error into one whose text means something to an operator.
fn unreadable(error: postcard::Error) -> Malformed {
    match error {
        postcard::Error::DeserializeUnexpectedEnd => CUT_SHORT,
        _ => Malformed(
            "a field has an impossible value, or a list is longer than the protocol allows",
        ),
    }
}

/// Fails as malformed, with `otherwise` as the reason, unless the condition `holds`.
pub(crate) fn ensure(holds: bool, otherwise: &'static str) -> Result<(), Malformed> {
    if holds { Ok(()) } else { Err(Malformed(otherwise)) }
}

/// Deserializes a list, and fails if it has more than `MOST` items. The frame's length alone does
/// not bound memory, because an item can be far larger in memory than on the wire.
pub(crate) fn at_most<'de, const MOST: usize, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    /// The visitor that collects up to `most` items.
    struct List<T> {
        most: usize,
        items: Vec<T>,
    }

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "a list of at most {} items", self.most)
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Vec<T>, A::Error> {
            while let Some(item) = items.next_element()? {
                if self.items.len() == self.most {
                    return Err(A::Error::invalid_length(self.most + 1, &self));
                }
                self.items.push(item);
            }
            Ok(self.items)
        }
    }

    deserializer.deserialize_seq(List { most: MOST, items: Vec::new() })
}

/// A buffer to which values and byte strings are appended, one after another.
pub(crate) struct Encoder(Vec<u8>);

impl Encoder {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    /// The number of bytes written so far.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn put(&mut self, value: &impl Serialize) {
        postcard::to_io(value, &mut self.0).expect("our types encode, and a Vec takes any write");
    }

    /// Appends a byte string: its length as a varint, and then the bytes.
    pub(crate) fn put_bytes(&mut self, bytes: &[u8]) {
        self.put(&bytes.len());
        self.0.extend_from_slice(bytes);
    }

    pub(crate) fn finish(self) -> Bytes {
        self.0.into()
    }
}

/// A cursor that reads what an [`Encoder`] wrote.
pub(crate) struct Decoder<'a> {
    bytes: &'a Bytes,
    /// The offset of the next unread byte. Never above the length of `bytes`.
    at: usize,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(bytes: &'a Bytes) -> Self {
        Self { bytes, at: 0 }
    }

    /// The number of bytes read so far.
    pub(crate) fn at(&self) -> usize {
        self.at
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self) -> Result<T, Malformed> {
        let (value, rest) =
            postcard::take_from_bytes(&self.bytes[self.at..]).map_err(unreadable)?;
        self.at = self.bytes.len() - rest.len();
        Ok(value)
    }

    /// Reads a count or a length, and fails if it is above `most`.
    pub(crate) fn take_count(&mut self, most: usize) -> Result<usize, Malformed> {
        let count = self.take()?;
        ensure(count <= most, "more items than the protocol allows")?;
        Ok(count)
    }

    /// Reads a byte string of at most `most` bytes. The result shares the input's buffer.
    pub(crate) fn take_bytes(&mut self, most: usize) -> Result<Bytes, Malformed> {
        let length = self.take_count(most)?;
        if length > self.bytes.len() - self.at {
            return Err(CUT_SHORT);
        }
        self.at += length;
        Ok(self.bytes.slice(self.at - length..self.at))
    }

    /// Fails if any input is left unread.
    pub(crate) fn finish(self) -> Result<(), Malformed> {
        if self.at == self.bytes.len() { Ok(()) } else { Err(TRAILING) }
    }
}
