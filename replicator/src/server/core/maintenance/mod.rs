//! Background work: expiry, retention, retirement and erasure.

mod expiry;
mod forget;
mod retention;
mod space;
mod upkeep;
mod users;

pub(crate) use self::expiry::{AlarmReview, note_read, note_use};
pub(crate) use self::forget::Forgetting;
pub(crate) use self::retention::Sweep;
pub use self::space::LEAST_RESERVE;
pub(crate) use self::upkeep::Upkeep;
pub(crate) use self::users::CaughtUp;
