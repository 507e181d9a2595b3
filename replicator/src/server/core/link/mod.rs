//! Moving messages over one connection, and getting a connection. Nothing here knows what they hold.

mod dialler;
mod pacer;
mod packer;
mod progress;
mod receiver;
mod retry;
mod sender;
mod window;

pub(crate) use self::dialler::Dialler;
pub(crate) use self::progress::SendProgress;
pub(crate) use self::receiver::Receiver;
pub(crate) use self::retry::Retry;
pub(crate) use self::sender::Sender;

/// How much of the inbound FIFOs one peer may fill, in the cost that credit counts. A message may
/// start while any of it is free, so the share can be passed by one message.
pub(crate) const SHARE: u64 = 64 << 20;

/// A message that was cut off can be resumed only among the first few of the next connection.
const RESUMABLE_MESSAGES: u64 = 8;
