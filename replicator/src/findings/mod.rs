//! Diagnosis of a server or a cluster member: what is stuck, why, and what an operator can do.
//!
//! [`of_server`] and [`of_cluster`] are pure functions of a status snapshot. They alone decide
//! which findings are raised, how severe each is, and which remedies are advised. The `tidepost`
//! program puts the result into words, and the simulator's tests carry the remedies out.
//!
//! These types are not part of the stable API. The enums are exhaustive on purpose, so that a new
//! cause or remedy does not compile until the program has words for it.

mod cause;
mod cluster;
mod finding;
mod history;
mod links;
mod mesh;
mod remedy;
mod route;
mod server;
#[cfg(test)]
mod tests;

pub use self::cause::{Cause, IndirectBacklog, IndirectPath, Outage, RelayPath};
pub use self::cluster::{ClusterCause, ClusterFinding, ClusterRemedy, holds_role, of_cluster};
pub use self::finding::{Finding, Severity};
pub use self::history::MAX_NAMED;
pub use self::mesh::unused_relays;
pub use self::remedy::Remedy;
pub use self::route::Route;
pub use self::server::of_server;
