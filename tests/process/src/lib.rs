//! The harness for the tests and benchmarks that run real `tidepost` processes on loopback.
//!
//! [`process`] starts servers and drives them by commands and HTTP, and [`proxy`] puts a faulty
//! line between them. [`backlog`] and [`trace`] supply data. The harness panics on anything that it
//! does not expect, which fails the test that called it.

pub mod backlog;
pub mod process;
pub mod proxy;
pub mod trace;
