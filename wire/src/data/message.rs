//! A message: the unit of data that is sent, acked and resent on a link, the connection between two
//! servers.
//!
//! A message groups encoded batches (signed writes for the server that orders them), runs (pieces
//! of a stream's history) or items (what relays forward). Or it holds one answer to a server that
//! has lost data. The link cuts its bytes into frames, and a bundle file holds them whole. This
//! module encodes and compresses messages, and defines their cost, which both ends must compute
//! alike because flow control counts it. Decoding checks counts and sizes, and leaves the contents
//! encoded.

use bytes::Bytes;

use super::applied::{AppliedRun, Placement};
use crate::base::codec::{Decoder, Encoder, Malformed, ensure};
use crate::base::limits;

// The first byte of a message gives its kind.
const DELTAS: u8 = 0;
const HISTORY: u8 = 1;
/// The tag of a compressed message. The length of the plain message follows, and then its bytes
/// under zstd.
const COMPRESSED: u8 = 2;
const ANSWER: u8 = 3;
const CARRIED: u8 = 4;

/// The fastest zstd level that still uses entropy coding.
const ZSTD_LEVEL: i32 = 1;

/// Data that the receiver must have on disk before it acks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    /// Encoded [`Batch`](crate::Batch)es, from an origin to their host.
    Deltas(Vec<Bytes>),
    /// Applied runs, from a host to a follower.
    History(Vec<AppliedRun>),
    /// An encoded [`Answer`](crate::Answer) to the receiver's question.
    Answer(Bytes),
    /// Encoded [`Item`](crate::Item)s, to or from a relay.
    Carried(Vec<Bytes>),
}

impl Message {
    /// The flow-control credit that one item of this many bytes uses. The surcharge makes the
    /// receiver's quota for a peer bound the number of rows as well as their bytes.
    pub fn cost_of_item(bytes: usize) -> u64 {
        bytes as u64 + 1024
    }

    /// The flow-control credit that the message uses. Compression does not change it.
    pub fn cost(&self) -> u64 {
        match self {
            Self::Deltas(items) | Self::Carried(items) => {
                items.iter().map(|item| Self::cost_of_item(item.len())).sum()
            }
            Self::History(runs) => {
                Self::cost_of_item(0)
                    + runs.iter().map(|applied| Self::cost_of_item(applied.run.len())).sum::<u64>()
            }
            Self::Answer(bytes) => Self::cost_of_item(bytes.len()),
        }
    }

    /// Encodes the message without compression.
    pub fn to_bytes(&self) -> Bytes {
        let mut encoder = Encoder::with_capacity(self.cost() as usize);
        match self {
            Self::Deltas(items) | Self::Carried(items) => {
                let kind = if matches!(self, Self::Deltas(_)) { DELTAS } else { CARRIED };
                encoder.put(&(kind, items.len()));
                for item in items {
                    encoder.put_bytes(item);
                }
            }
            Self::History(runs) => {
                encoder.put(&(HISTORY, runs.len()));
                for applied in runs {
                    encoder.put(&(&applied.placement, &applied.start));
                    encoder.put_bytes(&applied.run);
                }
            }
            Self::Answer(bytes) => {
                encoder.put(&ANSWER);
                encoder.put_bytes(bytes);
            }
        }
        encoder.finish()
    }

    /// Compresses an encoded message. Returns `None` unless that saves at least a tenth.
    pub fn compress(bytes: &[u8]) -> Option<Bytes> {
        let mut packed = vec![0; bytes.len() - bytes.len() / 10];
        let length = zstd::bulk::compress_to_buffer(bytes, &mut packed, ZSTD_LEVEL).ok()?;
        let mut encoder = Encoder::with_capacity(length + 16);
        encoder.put(&(COMPRESSED, bytes.len()));
        encoder.put_bytes(&packed[..length]);
        Some(encoder.finish())
    }

    /// Decodes a plain or a compressed message. The batches and runs of a plain message are slices
    /// of `bytes`.
    pub fn from_bytes(bytes: &Bytes) -> Result<Self, Malformed> {
        if bytes.first() != Some(&COMPRESSED) {
            return Self::from_plain(bytes);
        }
        let mut decoder = Decoder::new(bytes);
        let (_, length): (u8, usize) = decoder.take()?;
        ensure(
            length <= limits::MESSAGE_BYTES,
            "a message would be longer than the limit of 18 MiB when decompressed",
        )?;
        let packed = decoder.take_bytes(limits::MESSAGE_BYTES)?;
        decoder.finish()?;
        let plain =
            zstd::bulk::decompress(&packed, length).ok().filter(|plain| plain.len() == length);
        let plain =
            plain.ok_or(Malformed("a message does not decompress to the length that it states"))?;
        Self::from_plain(&plain.into())
    }

    /// Decodes an uncompressed message. A compressed one fails here, so compression cannot nest.
    fn from_plain(bytes: &Bytes) -> Result<Self, Malformed> {
        let mut decoder = Decoder::new(bytes);
        let kind: u8 = decoder.take()?;
        if kind == ANSWER {
            let answer = decoder.take_bytes(limits::MESSAGE_BYTES)?;
            decoder.finish()?;
            return Ok(Self::Answer(answer));
        }
        let items = 0..decoder.take_count(limits::BATCH_RUNS)?;
        let message = match kind {
            DELTAS => Self::Deltas(
                items.map(|_| decoder.take_bytes(limits::BATCH_BYTES)).collect::<Result<_, _>>()?,
            ),
            CARRIED => Self::Carried(
                items.map(|_| decoder.take_bytes(limits::ITEM_BYTES)).collect::<Result<_, _>>()?,
            ),
            HISTORY => {
                Self::History(items.map(|_| applied_run(&mut decoder)).collect::<Result<_, _>>()?)
            }
            _ => return Err(Malformed("a message is of no known kind")),
        };
        decoder.finish()?;
        Ok(message)
    }
}

/// Reads one run of a history message.
fn applied_run(decoder: &mut Decoder<'_>) -> Result<AppliedRun, Malformed> {
    let (placement, start): (Placement, _) = decoder.take()?;
    ensure(placement.lamport < limits::LAMPORT, "a Lamport stamp is absurd")?;
    Ok(AppliedRun { placement, start, run: decoder.take_bytes(limits::RUN_BYTES)? })
}
