//! The harness for the tests and benchmarks that run real `tidepost` processes on loopback.
//!
//! - [`process`] starts servers in temporary directories, and drives them by commands and HTTP.
//! - [`proxy`] puts a slow or faulty TCP connection between two of them.
//! - [`backlog`] fills a stopped server's outbound queue directly.
//! - [`trace`] supplies the edits of a document as records.
//!
//! The harness panics on anything that it does not expect, which fails the test that called it.

pub mod backlog;
pub mod process;
pub mod proxy;
pub mod trace;
