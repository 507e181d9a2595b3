//! Leader election by leases. A *role* is a named lock that one member holds at a time.
//!
//! Members claim and renew the lease by conditional appends to a log that they all read, so the log
//! does all the ordering. Each new claim has a higher *epoch*, which is its position in the log.
//!
//! - `fold` has `Role`: the roster and the lease that result from the log's records.
//! - `log` has `RoleLog`, the trait by which a cluster reads and appends to such a log.
//! - `worker` has `Election`, which decides which of an application's processes holds a role.
//!
//! A cluster's members claim by rules of their own, in `cluster::core`. Nothing here does I/O or
//! reads a clock.

mod fold;
mod log;
mod worker;

pub use self::fold::Role;
pub use self::log::{LogTail, Pending, RoleLog, RoleLogError};
pub use self::worker::{Election, RosterFull, Worker};
