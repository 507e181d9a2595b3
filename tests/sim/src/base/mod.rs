//! The simulated hardware, and the test data that runs over it.
//!
//! - `disk`, `network` and `clocks` stand in for a machine's disk, its connections and its time.
//! - `files` is what the disk's real storage runs on, and `contents` a model of what that holds.
//! - `sabotage` lists the bugs that a test can plant.
//! - `submissions` builds the writes that tests submit.
//! - `ledger` is an example application, whose rules run on each write to its streams.
//! - `traffic` records what the servers have sent each other, and `trace` prints what happens.
//!
//! Nothing here does real I/O or imports another folder of the simulator. The caller supplies the
//! time and the seeds, because a scenario must replay exactly from its seed.

pub(crate) mod clocks;
pub(crate) mod contents;
pub(crate) mod disk;
pub(crate) mod files;
pub(crate) mod ledger;
pub(crate) mod network;
pub(crate) mod sabotage;
pub(crate) mod submissions;
pub(crate) mod trace;
pub(crate) mod traffic;
