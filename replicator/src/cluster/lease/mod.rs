//! Leader election by leases. A *role* is a named lock that one member holds at a time.
//!
//! Members claim and renew the lease by conditional appends to a log that they all read, so the log
//! does all the ordering. `Role` is the state that the log's records give, and `RoleLog` is the
//! interface to such a log. `Election` applies them to an application's workers. A cluster's
//! members have their own rules, in `cluster::core`. Nothing here does I/O or reads a clock.

mod fold;
mod log;
mod worker;

pub use self::fold::Role;
pub use self::log::{LogTail, Pending, RoleLog, RoleLogError};
pub use self::worker::{Election, RosterFull, Worker};
