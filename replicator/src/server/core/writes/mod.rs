//! Accepting writes from applications, and telling how far each has come.
//!
//! This is the start of step 1 of `docs/protocol.md`. An accepted write becomes a *delta* in the
//! stored queue for its stream's *host*, the one server that orders that stream, which may be this
//! one.
//!
//! | File | Job |
//! |---|---|
//! | `parked` | Holds a write while a host that had refused this server is dialled again |
//! | `room` | Holds a write while space is being freed for it |
//! | `refusal` | Finds any reason not to accept the write |
//! | `submit` | Accepts or refuses a group of writes, and arranges the answers |
//! | `path` | Numbers the delta, and puts it into the queue for its host |
//! | `receipts` | Answers later questions about the delta's progress |
//!
//! A write that is accepted is never answered before it is on disk. A write that is refused leaves
//! no trace in the store. The folder does no I/O, and imports `base`, `host`, `origin` and `peer`.

mod parked;
mod path;
mod receipts;
mod refusal;
mod room;
mod submit;

pub(crate) use self::parked::ParkedWrites;
pub(crate) use self::path::WritePath;
pub use self::receipts::read_receipt;
pub(crate) use self::receipts::{answer_expired_waiters, watch_receipt};
pub(crate) use self::room::AwaitingRoom;
pub(crate) use self::submit::{WriteGroup, refusal_of_requeue, submit_group, submit_requeued};
