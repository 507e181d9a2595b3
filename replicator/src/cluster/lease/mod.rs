//! Roles: one member at a time holds a lease, by conditional appends to a log that they all read.

mod fold;
mod log;
mod worker;

pub use self::fold::Role;
pub use self::log::{LogTail, Pending, RoleLog, RoleLogError};
pub use self::worker::{Election, RosterFull, Worker};
