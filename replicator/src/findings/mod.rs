//! Diagnosis of a server or a cluster member. Each *finding* is one problem, such as a link that is
//! down or a full disk, with its cause and the *remedies* that an operator can try.
//!
//! - `finding`, `cause` and `remedy` are the types of a server's findings.
//! - `server` gathers them, by its own rules and those in `links`, `mesh`, `history` and `files`.
//! - `route` decides whether a peer is expected to have a direct link.
//! - `cluster` has the types and the rules for a member of a cluster.
//!
//! [`of_server`] and [`of_cluster`] are pure functions of a status snapshot and the settings. They
//! decide which findings are raised, how severe each is, and which remedies are advised. The
//! `tidepost` program puts the result into words, and the simulator's tests carry the remedies out.
//!
//! These types are not part of the stable API. The enums are exhaustive on purpose, so that a new
//! cause or remedy does not compile until the program has words for it.

mod cause;
mod cluster;
mod files;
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
