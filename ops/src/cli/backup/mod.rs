//! `tidepost backup` and `tidepost restore`.

mod restore;
mod save;
mod staging;

pub(super) use self::restore::run as restore;
pub(super) use self::save::run as save;

const HOLDS: &str = "the key, the configuration, the tokens, the queues and all history";
