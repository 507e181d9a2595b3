//! The random scenarios. Each takes a seed, makes random writes and faults in a new simulation,
//! then ends the faults and requires every queue to drain. A broken guarantee panics.
//!
//! - `federation` runs servers that all have links to each other.
//! - `mesh` runs servers of which most reach each other only through other servers, or by files.
//! - `rehearsal` adds losses of data to either of those, and an operator who follows all advice.
//! - `cluster` runs one server on several machines, with two peers.
//! - `workload` generates the writes for all of them.
//! - `storage` runs one storage by itself, against a model.
//!
//! A seed must replay exactly, so all choices come from seeded generators. Changing the order of
//! their draws changes what every seed does, and so its fingerprint, the hash of its frames and
//! replies.

mod cluster;
mod federation;
mod mesh;
mod rehearsal;
mod storage;
mod workload;

pub use self::cluster::random_cluster;
pub use self::federation::{random_rehearsal, random_run};
pub use self::mesh::{Weather, random_mesh};
pub use self::storage::random_storage;
