//! Accepting writes from applications, and telling how far each has come.
//!
//! This is the start of step 1 of the protocol, at a write's origin. A write may first wait in
//! `parked`. `submit` then accepts it unless `refusal` finds a reason not to, and `path` numbers
//! it and puts it into the queue for its host. `receipts` answers later questions about it.
//!
//! A write that is accepted is never answered before it is on disk. A write that is refused leaves
//! no trace in the store.

mod parked;
mod path;
mod receipts;
mod refusal;
mod submit;

pub(crate) use self::parked::ParkedWrites;
pub(crate) use self::path::WritePath;
pub use self::receipts::read_receipt;
pub(crate) use self::receipts::{answer_expired_waiters, watch_receipt};
pub(crate) use self::submit::{WriteGroup, refusal_of_requeue, submit_group, submit_requeued};
