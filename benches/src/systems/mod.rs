//! The systems that are compared. Each runs as two processes on loopback with TLS between them.

mod amqp;
mod cluster;
mod daemon;
mod http;
mod jetstream;
mod nats;
mod rabbitmq;
mod tidepost;

use std::path::PathBuf;
use std::time::Duration;

pub(crate) use self::cluster::{Cluster, in_sync};
pub(crate) use self::http::Poster;
pub(crate) use self::jetstream::Publishing;
pub(crate) use self::tidepost::{Route, Tidepost};
use crate::records::{Audit, Format, Records};

/// How records are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Load {
    /// By one writer, in order, without waiting for each ack. Tidepost takes so many in a request.
    Batches { per_request: usize },
    /// By so many writers, which take the records in turn and wait for the ack of each.
    Singles { writers: usize },
}

impl Load {
    pub(crate) fn writers(self) -> usize {
        match self {
            Self::Batches { .. } => 1,
            Self::Singles { writers } => writers,
        }
    }

    /// The records that Tidepost's client has in flight.
    pub(crate) fn in_flight(self) -> usize {
        match self {
            Self::Batches { per_request } => per_request * tidepost::PIPELINE,
            Self::Singles { writers } => writers,
        }
    }
}

/// Two servers that have met. Records are written at the first, and read at the second.
pub(crate) trait Pair {
    /// Returns once every record is acknowledged.
    fn write(&self, records: &Records, load: Load);

    /// How many records can be read.
    fn readable(&self) -> usize;

    /// Reads until the audit is whole.
    fn read(&self, audit: &mut Audit<'_>);

    /// Writes each record once the last has been acknowledged and read. Gives the times from write to read.
    fn one_at_a_time(&self, records: &Records) -> Vec<Duration>;

    fn stop_second(&mut self);

    fn start_second(&mut self);

    /// The syncs that both servers have made, if they tell.
    fn syncs(&self) -> Option<f64> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum System {
    Tidepost,
    Nats,
    NatsAlways,
    Rabbitmq,
}

impl System {
    pub(crate) const ALL: [Self; 4] = [Self::Tidepost, Self::Nats, Self::NatsAlways, Self::Rabbitmq];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tidepost => "Tidepost",
            Self::Nats => "NATS default",
            Self::NatsAlways => "NATS always",
            Self::Rabbitmq => "RabbitMQ",
        }
    }
}

/// Where the programs are.
pub(crate) struct Programs {
    tidepost: PathBuf,
    nats: Option<PathBuf>,
    rabbitmq: Option<rabbitmq::Install>,
}

impl Programs {
    /// The peers are looked for on `PATH`.
    pub(crate) fn find(tidepost: PathBuf) -> Self {
        Self { tidepost, nats: daemon::on_path("nats-server"), rabbitmq: rabbitmq::Install::find() }
    }

    /// The system's version, or the programs that are missing.
    pub(crate) fn version(&self, system: System) -> Result<String, &'static str> {
        match system {
            System::Tidepost => Ok(daemon::version(&self.tidepost)),
            System::Nats | System::NatsAlways => self.nats.as_deref().map(daemon::version).ok_or("`nats-server`"),
            System::Rabbitmq => {
                self.rabbitmq.as_ref().map(rabbitmq::Install::version).ok_or("`rabbitmq-server` with `erl` and `epmd`")
            }
        }
    }

    /// Starts a system that has a [version](Self::version). Only Tidepost heeds the route and the format.
    pub(crate) fn start(&self, system: System, way: Publishing, route: Route, format: Format) -> Box<dyn Pair> {
        match system {
            System::Tidepost => Box::new(Tidepost::start(&self.tidepost, route, format, false)),
            System::Nats | System::NatsAlways => {
                Box::new(nats::Nats::start(self.nats.as_ref().unwrap(), system == System::NatsAlways, way))
            }
            System::Rabbitmq => Box::new(rabbitmq::Rabbitmq::start(self.rabbitmq.as_ref().unwrap())),
        }
    }

    pub(crate) fn tidepost(&self) -> &std::path::Path {
        &self.tidepost
    }
}

/// Every client runs on one thread.
pub(crate) fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Gives up on a server that does not answer.
async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    let done = tokio::time::timeout(Duration::from_secs(120), work).await;
    done.unwrap_or_else(|_| panic!("waited in vain for {what}"))
}
