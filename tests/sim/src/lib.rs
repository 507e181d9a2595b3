//! Tidepost's deterministic simulator. It runs the real protocol and queue code in virtual time,
//! over a disk that loses or tears unsynced writes and a network that cuts, delays and repeats. One
//! seed replays a whole scenario.
//!
//! A test drives a [`Sim`], or calls one of the `random_` scenarios. After every step a checker
//! compares what the servers said with what is synced on their disks, and panics at the first
//! broken promise of `docs/protocol.md`.
//!
//! Each folder uses only those before it: `base`, `checker`, `world`, `control`, `random`.

mod base;
mod checker;
mod control;
mod random;
mod world;

pub use self::base::clocks::YEAR;
pub use self::base::disk::Sabotage;
pub use self::base::ledger::{GLASS, create_ledger, movements, stock_as, with_stock};
pub use self::base::network::{Path, PathState};
pub use self::base::submissions::{append, append_only, change, noise, patterns};
pub use self::base::traffic::{Identity, Traffic};
pub use self::control::{MachineImage, Puppet, Sim, Snapshot};
pub use self::random::{Weather, random_cluster, random_mesh, random_rehearsal, random_run};
pub use self::world::WITNESS;
