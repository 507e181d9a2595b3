//! Finds and starts NATS and RabbitMQ, the brokers that Tidepost is compared with. This file is
//! compiled with the feature `brokers`; without it `no_brokers.rs` takes its place. Nothing is
//! downloaded or installed here: a broker that is not on `PATH` is reported as missing.

use std::path::PathBuf;

use super::daemon::on_path;
use super::nats::Nats;
use super::rabbitmq::{Install, Rabbitmq};
use super::{Pair, Publishing, Route, System, version_of};

const NO_NATS: &str = "`nats-server` is not on PATH; `benches/install-peers` fetches it";
const NO_RABBITMQ: &str = "`rabbitmq-server` with `erl` and `epmd` is not on PATH; \
    `benches/install-peers` fetches it";

/// The brokers that are on `PATH`.
pub(super) struct Brokers {
    nats: Option<PathBuf>,
    rabbitmq: Option<Install>,
}

impl Brokers {
    pub(super) fn find() -> Self {
        Self { nats: on_path("nats-server"), rabbitmq: Install::find() }
    }

    /// The broker's version, or the reason that it cannot run. `broker` must not be Tidepost.
    pub(super) fn version(&self, broker: System) -> Result<String, &'static str> {
        if broker == System::Rabbitmq {
            self.rabbitmq.as_ref().map(Install::version).ok_or(NO_RABBITMQ)
        } else {
            self.nats.as_deref().map(version_of).ok_or(NO_NATS)
        }
    }

    /// Starts a broker's two servers. This panics if [`Self::version`] says that it cannot run.
    pub(super) fn start(&self, broker: System, way: Publishing, route: Route) -> Box<dyn Pair> {
        if broker == System::Rabbitmq {
            Box::new(Rabbitmq::start(self.rabbitmq.as_ref().expect(NO_RABBITMQ)))
        } else {
            let syncs_always = broker == System::NatsAlways;
            Box::new(Nats::start(self.nats.as_ref().expect(NO_NATS), syncs_always, way, route))
        }
    }
}
