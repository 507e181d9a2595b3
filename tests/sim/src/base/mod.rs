//! The simulated hardware and the test data: disk, network, clocks, and the writes that tests
//! submit. These parts know nothing of the event loop or the checker, which both build on them.

pub(crate) mod clocks;
pub(crate) mod disk;
pub(crate) mod ledger;
pub(crate) mod network;
pub(crate) mod submissions;
pub(crate) mod traffic;
