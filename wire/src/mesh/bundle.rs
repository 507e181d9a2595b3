//! The format of a bundle: a file that carries replication traffic between two servers that have no
//! connection.
//!
//! After [`MAGIC`] and a big-endian `u32` version come parts, each a `u32` length, a signature and
//! a body. The first body is a [`BundleHead`], and the last part is [`BundlePart::End`]. Each
//! signature covers the bundle's sender, addressee and serial and the part's number, so a part can
//! be trusted before the next is read, and cannot be moved. The caller does the file I/O, and must
//! check each part's signature before it acts on the part.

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

/// The first bytes of every bundle.
const MAGIC: &[u8] = b"tidepost bundle\n";
/// The format that this release writes and reads.
const VERSION: u32 = 1;
/// The least version number that is taken for damage, not for a newer format.
const IMPLAUSIBLE_VERSION: u32 = 1000;
/// The size of the version, and of the length before each part.
const U32_BYTES: usize = 4;
/// The size of the signature that starts each part.
const SIGNATURE_BYTES: usize = 64;
/// The most bytes in one part: the largest message, with its signature and tag.
const PART_BYTES: usize = limits::MESSAGE_BYTES + 1024;

// The first byte of each body after the head gives its kind.
const ITEMS: u8 = 0;
const GOSSIP: u8 = 1;
const END: u8 = 2;

/// Why a bundle, or the rest of one, was not imported.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BundleError {
    #[error(
        "it is not a Tidepost bundle; give a file that `tidepost bundle export` wrote, unpacked if it was compressed"
    )]
    Foreign,
    #[error("it has format {0}, and this release reads {VERSION}; run a newer release of tidepost")]
    Newer(u32),
    #[error(
        "it is cut short at byte {0}; what came before is kept, so copy it again or export another"
    )]
    Cut(u64),
    #[error(
        "it is damaged or was altered in the part at byte {0}; what came before is kept, so copy it again or export another"
    )]
    Altered(u64),
    #[error(
        "other bytes follow its end, at byte {0}; what came before is kept, so import each bundle by itself"
    )]
    Trailing(u64),
    #[error(
        "{from} made it for {to}, and this is {here}; import it there, or export one with --for {here}"
    )]
    Misaddressed { from: ServerName, to: ServerName, here: ServerName },
    #[error(
        "it says that it is from {0}, which is not a peer here; add that with `tidepost peer add`"
    )]
    Stranger(ServerName),
    #[error(
        "it was altered, or signed with another key than the one that {0} has here; compare that key with `tidepost id` there"
    )]
    WrongKey(ServerName),
}

/// The identity of one bundle, which the signature of each of its parts covers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BundleId {
    /// The server that exported and signed the bundle.
    pub from: ServerName,
    /// The only server that may import the bundle.
    pub to: ServerName,
    /// The exporter's serial, which orders its bundles.
    pub serial: Serial,
}

/// The body of a bundle's first part.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BundleHead {
    pub id: BundleId,
    /// The exporter's own key rotations, and then those that it knows of other servers.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub lineages: Vec<Lineage>,
}

/// The content of a part after the head.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum BundlePart {
    /// Control data: servers' signed reports of their progress, and the ranges that the exporter
    /// stores. All gossip comes before the items.
    Gossip(Gossip),
    /// Encoded [`Item`](crate::Item)s.
    Items(Vec<Bytes>),
    /// The last part. A bundle without it was cut short.
    End,
}

impl BundleId {
    /// The bytes that the exporter signs for one part.
    fn signed(&self, number: u64, body: &[u8]) -> Fields {
        Fields::signed_as("tidepost 1 bundle")
            .bytes(&encode(self))
            .number(number)
            .hash(&Hash::of(body))
    }

    /// Puts the length and the signature before a part's body.
    fn frame(&self, number: u64, body: &[u8], key: &SecretKey) -> Vec<u8> {
        let length = (SIGNATURE_BYTES + body.len()) as u32;
        [&length.to_be_bytes()[..], &encode(&key.sign(&self.signed(number, body))), body].concat()
    }

    /// Encodes and signs the part with this number. The head is number 0.
    pub fn seal(&self, number: u64, part: BundlePart, key: &SecretKey) -> Bytes {
        let (kind, bytes) = match part {
            BundlePart::Items(items) => {
                let plain = Message::Carried(items).to_bytes();
                (ITEMS, Message::compress(&plain).unwrap_or(plain))
            }
            BundlePart::Gossip(gossip) => (GOSSIP, encode(&gossip)),
            BundlePart::End => (END, Bytes::new()),
        };
        self.frame(number, &[&[kind], &bytes[..]].concat(), key).into()
    }
}

impl BundleHead {
    /// The first bytes of a bundle: the magic, the version and the signed head.
    pub fn seal(&self, key: &SecretKey) -> Bytes {
        [MAGIC, &VERSION.to_be_bytes(), &self.id.frame(0, &encode(self), key)].concat().into()
    }
}

/// One part as it was read, before its signature has been checked.
#[derive(Debug, Clone)]
pub struct SealedPart {
    /// The part's number in the bundle. The head is number 0.
    pub number: u64,
    /// The offset in the file at which the part starts.
    pub offset: u64,
    signature: Signature,
    body: Bytes,
}

impl SealedPart {
    /// Whether `key` signed this part, at this number, for the bundle with this label.
    pub fn is_signed(&self, label: &BundleId, key: &PublicKey) -> bool {
        key.verify(&label.signed(self.number, &self.body), &self.signature).is_ok()
    }

    /// The length of the body, if the part claims to hold items.
    pub fn item_bytes(&self) -> Option<u64> {
        (self.number > 0 && self.body.first() == Some(&ITEMS)).then_some(self.body.len() as u64)
    }

    /// Decodes the first part of a bundle.
    pub fn head(&self) -> Result<BundleHead, Malformed> {
        decode(&self.body)
    }

    /// Decodes any part but the first.
    pub fn open(&self) -> Result<BundlePart, Malformed> {
        match &self.body[..] {
            [END] => Ok(BundlePart::End),
            [GOSSIP, rest @ ..] => decode(rest).map(BundlePart::Gossip),
            [ITEMS, ..]
                if let Message::Carried(items) = Message::from_bytes(&self.body.slice(1..))? =>
            {
                Ok(BundlePart::Items(items))
            }
            _ => Err(Malformed("a part is of no known kind")),
        }
    }
}

/// Divides the bytes of a bundle into parts as they arrive, so that the whole file is never in
/// memory.
#[derive(Debug, Default)]
pub struct BundleSplitter {
    /// The bytes that have been pushed and not yet returned in a part.
    buffer: BytesMut,
    /// The offset in the file of the first byte of `buffer`. It is 0 until the magic and the
    /// version have been read.
    at: u64,
    /// The number of parts returned so far.
    parts: u64,
    /// Whether the last part returned was [`BundlePart::End`].
    has_ended: bool,
}

impl BundleSplitter {
    /// Appends the next bytes of the file.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Removes the next part from the buffer. Returns `None` if more bytes are needed.
    pub fn next_part(&mut self) -> Result<Option<SealedPart>, BundleError> {
        if self.has_ended && !self.buffer.is_empty() {
            return Err(BundleError::Trailing(self.at));
        }
        if self.at == 0 && !self.take_opening()? {
            return Ok(None);
        }
        let Some((length, rest)) = self.buffer.split_first_chunk::<U32_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        let offset = self.at;
        if !(SIGNATURE_BYTES..=PART_BYTES).contains(&length) {
            return Err(BundleError::Altered(offset));
        }
        if rest.len() < length {
            return Ok(None);
        }
        let bytes = self.buffer.split_to(U32_BYTES + length).freeze().slice(U32_BYTES..);
        let signature =
            decode(&bytes[..SIGNATURE_BYTES]).map_err(|_| BundleError::Altered(offset))?;
        let part = SealedPart {
            number: self.parts,
            offset,
            signature,
            body: bytes.slice(SIGNATURE_BYTES..),
        };
        self.at += (U32_BYTES + length) as u64;
        self.parts += 1;
        self.has_ended = part.body[..] == [END];
        Ok(Some(part))
    }

    /// Checks and removes the magic and the version. Returns whether all their bytes had arrived.
    fn take_opening(&mut self) -> Result<bool, BundleError> {
        if !MAGIC.starts_with(&self.buffer[..self.buffer.len().min(MAGIC.len())]) {
            return Err(BundleError::Foreign);
        }
        match self
            .buffer
            .get(MAGIC.len()..)
            .and_then(<[u8]>::first_chunk)
            .map(|bytes| u32::from_be_bytes(*bytes))
        {
            None => return Ok(false),
            Some(VERSION) => {}
            Some(version @ VERSION..IMPLAUSIBLE_VERSION) => {
                return Err(BundleError::Newer(version));
            }
            Some(_) => return Err(BundleError::Altered(0)),
        }
        self.at = (MAGIC.len() + U32_BYTES) as u64;
        self.buffer.advance(MAGIC.len() + U32_BYTES);
        Ok(true)
    }

    /// Fails if the bundle lacks its last part. Call this once all bytes have been pushed and all
    /// parts taken.
    pub fn finish(&self) -> Result<(), BundleError> {
        if self.has_ended {
            Ok(())
        } else {
            Err(BundleError::Cut(self.at + self.buffer.len() as u64))
        }
    }
}
