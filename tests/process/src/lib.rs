//! The harness for tests and benchmarks that run real `tidepost` processes on loopback.
//!
//! The harness panics on anything that it does not expect, which fails the test that called it.

pub mod backlog;
pub mod process;
pub mod proxy;
pub mod trace;
