//! The random scenarios. Each takes a seed, makes random writes and faults, then ends the faults
//! and requires everything to drain.
//!
//! A seed must replay exactly, so all choices come from seeded generators. Changing the order of
//! their draws changes what every seed does, which shows in the fingerprints.

mod cluster;
mod federation;
mod mesh;
mod workload;

pub use self::cluster::random_cluster;
pub use self::federation::{random_rehearsal, random_run};
pub use self::mesh::{Weather, random_mesh};
