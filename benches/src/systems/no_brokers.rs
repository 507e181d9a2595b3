//! Takes the place of `brokers.rs` in a build without the feature `brokers`, which has no client of
//! NATS or RabbitMQ. Both brokers then count as missing, and `compare` runs only Tidepost. The
//! methods here must keep the signatures of those in `brokers.rs`.

use super::{Pair, Publishing, Route, System};

/// An empty set of brokers.
pub(super) struct Brokers;

impl Brokers {
    pub(super) fn find() -> Self {
        Self
    }

    /// The reason that no broker can run.
    pub(super) fn version(&self, _: System) -> Result<String, &'static str> {
        Err("this build lacks its client; build with `--features brokers`")
    }

    /// Never called, since callers start only a broker whose `version` is not an error.
    pub(super) fn start(&self, broker: System, _: Publishing, _: Route) -> Box<dyn Pair> {
        unreachable!("{broker:?} has no version, so nothing starts it")
    }
}
