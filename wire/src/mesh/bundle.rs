//! A bundle: what a link would carry, in a file.
//!
//! After [`MAGIC`] and a big-endian `u32` version come parts, each a `u32` length, a signature and a body. The
//! signature covers the label and the part's number, so each part can be trusted before the next is read. The first
//! body is a [`BundleHead`], and the last part is [`Part::End`].

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::announcement::Serial;
use super::gossip::Gossip;
use crate::base::codec::{Malformed, at_most, decode, encode};
use crate::base::hash::{Fields, Hash};
use crate::base::key::{PublicKey, SecretKey, Signature};
use crate::base::limits;
use crate::base::lineage::Lineage;
use crate::base::name::ServerName;
use crate::data::message::Message;

const MAGIC: &[u8] = b"tidepost bundle\n";
const VERSION: u32 = 1;
const SIGNATURE_BYTES: usize = 64;
const PART_BYTES: usize = limits::MESSAGE_BYTES + 1024;

const ITEMS: u8 = 0;
const GOSSIP: u8 = 1;
const END: u8 = 2;

/// Why a bundle was not taken, or not all of it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BundleError {
    #[error(
        "it is not a Tidepost bundle; give a file that `tidepost bundle export` wrote, unpacked if it was compressed"
    )]
    Foreign,
    #[error("it has format {0}, and this release reads {VERSION}; run a newer release of tidepost")]
    Newer(u32),
    #[error("it is cut short at byte {0}; what came before is kept, so copy it again or export another")]
    Cut(u64),
    #[error(
        "it is damaged or was altered in the part at byte {0}; what came before is kept, so copy it again or export another"
    )]
    Altered(u64),
    #[error("other bytes follow its end, at byte {0}; what came before is kept, so import each bundle by itself")]
    Trailing(u64),
    #[error("{from} made it for {to}, and this is {here}; import it there, or export one with --for {here}")]
    Misaddressed { from: ServerName, to: ServerName, here: ServerName },
    #[error("it says that it is from {0}, which is not a peer here; add that with `tidepost peer add`")]
    Stranger(ServerName),
    #[error(
        "it was altered, or signed with another key than the one that {0} has here; compare that key with `tidepost id` there"
    )]
    WrongKey(ServerName),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub from: ServerName,
    pub to: ServerName,
    pub serial: Serial,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BundleHead {
    pub label: Label,
    /// The exporter's own, and those that it knows of others.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub lineages: Vec<Lineage>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Part {
    Gossip(Gossip),
    /// Encoded [`Item`](crate::Item)s.
    Items(Vec<Bytes>),
    End,
}

impl Label {
    fn signed(&self, number: u64, body: &[u8]) -> Fields {
        Fields::signed_as("tidepost 1 bundle").bytes(&encode(self)).number(number).hash(&Hash::of(body))
    }

    fn frame(&self, number: u64, body: &[u8], key: &SecretKey) -> Vec<u8> {
        let length = (SIGNATURE_BYTES + body.len()) as u32;
        [&length.to_be_bytes()[..], &encode(&key.sign(&self.signed(number, body))), body].concat()
    }

    /// The bytes of the part with this number. The head is number 0.
    pub fn seal(&self, number: u64, part: Part, key: &SecretKey) -> Bytes {
        let (kind, bytes) = match part {
            Part::Items(items) => {
                let plain = Message::Carried(items).to_bytes();
                (ITEMS, Message::compress(&plain).unwrap_or(plain))
            }
            Part::Gossip(gossip) => (GOSSIP, encode(&gossip)),
            Part::End => (END, Bytes::new()),
        };
        self.frame(number, &[&[kind], &bytes[..]].concat(), key).into()
    }
}

impl BundleHead {
    /// The first bytes of a bundle.
    pub fn seal(&self, key: &SecretKey) -> Bytes {
        [MAGIC, &VERSION.to_be_bytes(), &self.label.frame(0, &encode(self), key)].concat().into()
    }
}

/// One part, not yet checked.
#[derive(Debug, Clone)]
pub struct SealedPart {
    pub number: u64,
    /// The byte of the file at which it starts.
    pub at: u64,
    signature: Signature,
    body: Bytes,
}

impl SealedPart {
    pub fn is_signed(&self, label: &Label, key: &PublicKey) -> bool {
        key.verify(&label.signed(self.number, &self.body), &self.signature).is_ok()
    }

    /// Its length, if it says that it holds items.
    pub fn item_bytes(&self) -> Option<u64> {
        (self.number > 0 && self.body.first() == Some(&ITEMS)).then_some(self.body.len() as u64)
    }

    /// Of the first part.
    pub fn head(&self) -> Result<BundleHead, Malformed> {
        decode(&self.body)
    }

    /// Of any later one.
    pub fn open(&self) -> Result<Part, Malformed> {
        match &self.body[..] {
            [END] => Ok(Part::End),
            [GOSSIP, rest @ ..] => decode(rest).map(Part::Gossip),
            [ITEMS, ..] if let Message::Carried(items) = Message::from_bytes(&self.body.slice(1..))? => {
                Ok(Part::Items(items))
            }
            _ => Err(Malformed("a part is of no known kind")),
        }
    }
}

/// Divides the bytes of a bundle into parts, as they come. It holds one part at a time.
#[derive(Debug, Default)]
pub struct BundleSplitter {
    buffer: BytesMut,
    /// The bytes before the buffer.
    at: u64,
    parts: u64,
    has_ended: bool,
}

impl BundleSplitter {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next part, once all of it is there.
    pub fn next_part(&mut self) -> Result<Option<SealedPart>, BundleError> {
        if self.has_ended && !self.buffer.is_empty() {
            return Err(BundleError::Trailing(self.at));
        }
        if self.at == 0 && !self.take_opening()? {
            return Ok(None);
        }
        let Some((length, rest)) = self.buffer.split_first_chunk::<4>() else { return Ok(None) };
        let (length, at, arrived) = (u32::from_be_bytes(*length) as usize, self.at, rest.len());
        if !(SIGNATURE_BYTES..=PART_BYTES).contains(&length) {
            return Err(BundleError::Altered(at));
        } else if arrived < length {
            return Ok(None);
        }
        let bytes = self.buffer.split_to(4 + length).freeze().slice(4..);
        let signature = decode(&bytes[..SIGNATURE_BYTES]).map_err(|_| BundleError::Altered(at))?;
        let part = SealedPart { number: self.parts, at, signature, body: bytes.slice(SIGNATURE_BYTES..) };
        (self.at, self.parts, self.has_ended) = (at + 4 + length as u64, self.parts + 1, part.body[..] == [END]);
        Ok(Some(part))
    }

    fn take_opening(&mut self) -> Result<bool, BundleError> {
        if !MAGIC.starts_with(&self.buffer[..self.buffer.len().min(MAGIC.len())]) {
            return Err(BundleError::Foreign);
        }
        match self.buffer.get(MAGIC.len()..).and_then(<[u8]>::first_chunk).map(|bytes| u32::from_be_bytes(*bytes)) {
            None => return Ok(false),
            Some(VERSION) => {}
            Some(version @ VERSION..1000) => return Err(BundleError::Newer(version)),
            Some(_) => return Err(BundleError::Altered(0)),
        }
        self.at = MAGIC.len() as u64 + 4;
        self.buffer.advance(MAGIC.len() + 4);
        Ok(true)
    }

    /// To be asked once all bytes have come, and all parts have been taken.
    pub fn finish(&self) -> Result<(), BundleError> {
        if self.has_ended { Ok(()) } else { Err(BundleError::Cut(self.at + self.buffer.len() as u64)) }
    }
}
