//! Moving messages over one connection to a peer, and deciding when to dial for one.
//!
//! This folder is Tidepost's transport logic above TLS. `sender` cuts messages into pieces and
//! keeps them until they are acked, within a congestion `window` and the peer's credit. `receiver`
//! joins pieces again and acks a message only once it is on disk. Nothing here knows what a
//! message holds, and nothing here writes a table.

mod backoff;
mod compressor;
mod dialler;
mod pacer;
mod progress;
mod receiver;
mod sender;
mod window;

pub(crate) use self::backoff::Retry;
pub(crate) use self::dialler::Dialler;
pub(crate) use self::progress::SendProgress;
pub(crate) use self::receiver::Receiver;
pub(crate) use self::sender::Sender;

/// How much of this server's inbound FIFOs one peer may fill, measured by `Message::cost`. A
/// message may start while any of the share is free, so one message can take it past the limit.
pub(crate) const SHARE: u64 = 64 << 20;

/// A message that a lost connection cut off can be resumed only as one of this many first messages
/// of the next connection. After those the receiver frees the part that it had kept.
const RESUMABLE_MESSAGES: u64 = 8;
