//! Background work: expiry, retention, retirement and erasure.

mod expiry;
mod forget;
mod retention;
mod space;
mod upkeep;
mod users;

pub(crate) use self::expiry::AlarmReview;
pub(crate) use self::forget::Forgetting;
pub(crate) use self::retention::Sweep;
pub(crate) use self::upkeep::Upkeep;
