//! The means of Tidepost's tests: a seeded simulator, real server processes, and editing traces.
//!
//! All of it panics on what it does not expect, as tests do.

pub mod backlog;
pub mod process;
pub mod proxy;
pub mod sim;
pub mod trace;
