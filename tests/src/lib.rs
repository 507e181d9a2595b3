//! The means of Tidepost's tests: a seeded simulator, real server processes, and editing traces.

pub mod sim;
