//! The transport logic of a link, the one TLS connection to a peer: flow control, acks, resends and
//! dialling.
//!
//! - `sender` cuts messages into pieces, and keeps each message until it is acked.
//! - `window`, `pacer` and `compressor` decide how much the sender sends, when, and in what form.
//! - `receiver` joins the pieces again, acks them, and gives the peer credit to send more.
//! - `progress` counts cumulative acks, for every kind of traffic.
//! - `dialler` decides when to dial, and `backoff` is the retry timer.
//! - `faults` slows down a link whose connections keep ending in a fault.
//!
//! A whole message is acked only once it is on the receiver's disk. Nothing here looks at what a
//! message holds, writes a table or touches a socket: the caller passes in the time, and frames and
//! dials leave through `Effects`. Of the server's core, the folder imports only `base`.

mod backoff;
mod compressor;
mod dialler;
mod faults;
mod pacer;
mod progress;
mod receiver;
mod sender;
mod window;

pub(crate) use self::backoff::RetryTimer;
pub(crate) use self::dialler::Dialler;
pub(crate) use self::faults::Faults;
pub(crate) use self::progress::SendProgress;
pub(crate) use self::receiver::Receiver;
pub(crate) use self::sender::Sender;
use crate::server::core::base::{Env, Space};

/// How much of this server's inbound FIFOs one peer may fill, measured by `Message::cost`. A
/// message may start while any of the share is free, so one message can take it past the limit.
pub(crate) const SHARE: u64 = 64 << 20;

/// [`SHARE`], or less on a small disk. Credit cannot be taken back once the disk fills, so all
/// peers together get only one share of the disk.
pub(crate) fn inbound_limit(env: &Env, space: Space) -> u64 {
    SHARE.min(space.share_among(env.settings.peers.len()))
}

/// A message that a lost connection cut off can be resumed only as one of this many first messages
/// of the next connection. After those the receiver frees the part that it had kept.
const RESUMABLE_MESSAGES: u64 = 8;
