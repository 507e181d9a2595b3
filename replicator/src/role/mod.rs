//! Roles: one member at a time holds a lease, by conditional appends to a log that they all read.

mod fold;
mod log;

pub use self::fold::Role;
pub use self::log::{LogTail, Pending, RoleLog, RoleLogError};
