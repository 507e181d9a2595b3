//! Moving messages over one connection, and getting a connection. Nothing here knows what they hold.

mod dialler;
mod receiver;
mod retry;
mod sender;

pub(super) use dialler::Dialler;
pub(super) use receiver::{Receiver, Vouched};
pub(super) use retry::Retry;
pub(super) use sender::Sender;

/// A message takes no more items once it holds this many bytes.
pub(super) const MESSAGE_TARGET: u64 = 256 * 1024;
