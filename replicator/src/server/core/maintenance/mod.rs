//! The background jobs of a server, which remove what has expired and give disk space back.
//!
//! | File | Job |
//! |---|---|
//! | `expiry`, `users` | Deletes the streams hosted here whose time is up |
//! | `retention`, `followers` | Trims old records by the retention rules |
//! | `untrimmed` | Counts what those rules have to leave for followers |
//! | `recovery_trims` | Says how far those rules trim at a host that is recovering |
//! | `upkeep` | Erases what was trimmed, compacts segments, and moves old history to the archive |
//! | `lanes`, `keys` | For `upkeep`, reduce old lanes, receipts and idempotency keys to a few bytes each |
//! | `folding` | Shrinks each deleted stream that is hosted here to one small row |
//! | `forget` | Erases the local copy of a stream, or a discarded branch of one |
//! | `space` | Reacts to measurements of the disk, and makes room for new data |
//!
//! Each job has its own state, and the `Core` calls it in each turn of work or after a measurement.
//! A job takes one bounded step at a time, so that it never delays writes for long, and it finds
//! its place again from the store after a restart. The jobs write to the store's open transaction
//! and do no I/O themselves. The folder imports `base`, `follower`, `host`, `mesh`, `origin`,
//! `peer` and `writes`.

mod expiry;
mod folding;
mod followers;
mod forget;
mod keys;
mod lanes;
mod recovery_trims;
mod retention;
mod space;
mod untrimmed;
mod upkeep;
mod users;

pub(crate) use self::expiry::StreamExpiry;
pub(crate) use self::folding::Folding;
pub(crate) use self::followers::FollowerProgress;
pub(crate) use self::forget::{Erasure, Forgetting, forget_copy};
pub(crate) use self::retention::Retention;
pub(crate) use self::space::DiskWatch;
pub(crate) use self::upkeep::Upkeep;
pub(crate) use self::users::report_read;
