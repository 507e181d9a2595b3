//! A running account of a scenario, for finding out why a seed fails. It is written to standard
//! error if `TIDEPOST_TRACE` is set, and never changes what the scenario does.

use std::sync::LazyLock;

pub(crate) static IS_TRACING: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("TIDEPOST_TRACE").is_some());

/// Writes one line of the trace, of at most 500 characters.
macro_rules! trace {
    ($($line:tt)+) => {
        if *$crate::base::trace::IS_TRACING {
            eprintln!("{:.500}", format!($($line)+));
        }
    };
}
pub(crate) use trace;
