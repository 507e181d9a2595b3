//! Tidepost's deterministic simulator. It runs the real protocol and queue code in virtual time,
//! over a disk that loses or tears unsynced writes and a network that cuts, delays and repeats. It
//! uses no real socket, file or clock, so one seed replays a whole scenario.
//!
//! A test drives a [`Sim`], or calls one of the `random_` scenarios. A checker compares what the
//! servers say with what is synced on their disks, and panics at the first broken promise. The
//! promises are the numbered list under "Guarantees" in `docs/concepts.md`.
//!
//! - `base` is the simulated hardware and the test data. It imports no other folder.
//! - `checker` checks the promises, and imports `base`.
//! - `world` is the event loop, and imports `base` and `checker`.
//! - `control` has the methods of `Sim`, and imports `base`, `checker` and `world`.
//! - `random` has the random scenarios, and imports the other four.

mod base;
mod checker;
mod control;
mod random;
mod world;

pub use self::base::clocks::YEAR;
pub use self::base::ledger::{GLASS, create_ledger, movements, stock_as, with_stock};
pub use self::base::network::{Path, PathState};
pub use self::base::sabotage::Sabotage;
pub use self::base::submissions::{append, append_only, change, incompressible, noise, patterns};
pub use self::base::traffic::{Identity, Traffic};
pub use self::control::{MachineImage, Puppet, Sim, Snapshot};
pub use self::random::{
    Weather, random_cluster, random_mesh, random_rehearsal, random_run, random_storage,
};
pub use self::world::WITNESS;
