//! Postcard values and raw byte strings, one after another, read without copying the byte strings.

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error, SeqAccess, Visitor};

/// Bytes that are not what they claim to be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("malformed data: {0}")]
pub struct Malformed(pub(crate) &'static str);

/// A row, or a small transaction, fits in this much. It is then allocated once, at its exact size.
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

const LENGTH_BYTES: usize = 4;

/// Appends a value after its length.
pub(crate) fn write_framed(value: &impl Serialize, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; LENGTH_BYTES]);
    postcard::to_io(value, &mut *buffer).expect("frames encode, and a Vec takes any write");
    let length = (buffer.len() - start - LENGTH_BYTES) as u32;
    buffer[start..start + LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
}

/// Takes the first such value out of `buffer`, once all of it is there.
pub(crate) fn read_framed<T: DeserializeOwned>(
    buffer: &mut BytesMut,
    most_bytes: usize,
    too_long: &'static str,
) -> Result<Option<T>, Malformed> {
    let Some((length, rest)) = buffer.split_first_chunk::<LENGTH_BYTES>() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    ensure(length <= most_bytes, too_long)?;
    let value = rest.get(..length).map(decode).transpose()?;
    buffer.advance(if value.is_some() { LENGTH_BYTES + length } else { 0 });
    Ok(value)
}

const TRAILING: Malformed = Malformed("bytes after the end");
const CUT_SHORT: Malformed = Malformed("cut short");

fn unreadable(error: postcard::Error) -> Malformed {
    match error {
        postcard::Error::DeserializeUnexpectedEnd => CUT_SHORT,
        _ => Malformed("a field has an impossible value, or a list is longer than the protocol allows"),
    }
}

pub(crate) fn ensure(holds: bool, otherwise: &'static str) -> Result<(), Malformed> {
    holds.then_some(()).ok_or(Malformed(otherwise))
}

/// Reads a list, and stops at `MOST` items. In memory an item can be far larger than on the wire.
pub(crate) fn at_most<'de, const MOST: usize, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    struct List<T>(usize, Vec<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "a list of at most {} items", self.0)
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Vec<T>, A::Error> {
            while let Some(item) = items.next_element()? {
                if self.1.len() == self.0 {
                    return Err(A::Error::invalid_length(self.0 + 1, &self));
                }
                self.1.push(item);
            }
            Ok(self.1)
        }
    }

    deserializer.deserialize_seq(List(MOST, Vec::new()))
}

pub(crate) struct Encoder(Vec<u8>);

impl Encoder {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn put(&mut self, value: &impl Serialize) {
        postcard::to_io(value, &mut self.0).expect("our types encode, and a Vec takes any write");
    }

    pub(crate) fn put_bytes(&mut self, bytes: &[u8]) {
        self.put(&bytes.len());
        self.0.extend_from_slice(bytes);
    }

    pub(crate) fn finish(self) -> Bytes {
        self.0.into()
    }
}

pub(crate) struct Decoder<'a> {
    bytes: &'a Bytes,
    at: usize,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(bytes: &'a Bytes) -> Self {
        Self { bytes, at: 0 }
    }

    pub(crate) fn at(&self) -> usize {
        self.at
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self) -> Result<T, Malformed> {
        let (value, rest) = postcard::take_from_bytes(&self.bytes[self.at..]).map_err(unreadable)?;
        self.at = self.bytes.len() - rest.len();
        Ok(value)
    }

    pub(crate) fn take_count(&mut self, most: usize) -> Result<usize, Malformed> {
        let count = self.take()?;
        ensure(count <= most, "more items than the protocol allows")?;
        Ok(count)
    }

    pub(crate) fn take_bytes(&mut self, most: usize) -> Result<Bytes, Malformed> {
        let length = self.take_count(most)?;
        if length > self.bytes.len() - self.at {
            return Err(CUT_SHORT);
        }
        self.at += length;
        Ok(self.bytes.slice(self.at - length..self.at))
    }

    pub(crate) fn finish(self) -> Result<(), Malformed> {
        (self.at == self.bytes.len()).then_some(()).ok_or(TRAILING)
    }
}
