//! Starts and drives the systems under test, behind the [`Pair`] trait. A pair is two servers of
//! one system, as processes on loopback with TLS between them. Their files are in temporary
//! directories, and they end when the pair is dropped. A failure of a server panics.
//!
//! - `tidepost` is Tidepost's pair, and `cluster` makes one server a cluster.
//! - `http` and `events` are the clients of Tidepost and of Electric.
//! - `nats` is the pair of NATS JetStream, and `jetstream` its client.
//! - `rabbitmq` is RabbitMQ's pair, and `amqp` its client.
//! - `brokers` finds those two systems on `PATH`, and `certificates` gives them TLS.
//! - `electric` is Electric's Durable Streams server, which runs [alone](Alone) and not as a pair.
//! - `daemon` runs the processes of all systems but Tidepost.
//!
//! The clients of NATS and RabbitMQ take long to build, so they are compiled only with the feature
//! `brokers`. Without it those systems count as missing. Of the other folders, this one imports
//! only `base`.

#[cfg(feature = "brokers")]
mod amqp;
#[cfg_attr(not(feature = "brokers"), path = "no_brokers.rs")]
mod brokers;
#[cfg(feature = "brokers")]
mod certificates;
mod cluster;
mod daemon;
mod electric;
mod events;
mod http;
#[cfg(feature = "brokers")]
mod jetstream;
#[cfg(feature = "brokers")]
mod nats;
#[cfg(feature = "brokers")]
mod rabbitmq;
mod tidepost;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tidepost_tests::process::Server;

use self::brokers::Brokers;
pub(crate) use self::cluster::{Cluster, in_sync};
use self::electric::Electric;
pub(crate) use self::events::Events;
pub(crate) use self::http::{Connection, Poster, Target, in_turn};
pub(crate) use self::tidepost::{Link, Route, SETTINGS, Tidepost};
use crate::base::records::{Audit, Format, Records};

/// How records are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Load {
    /// One writer sends the records in order, without waiting for each ack. Tidepost takes
    /// `per_request` records in a request.
    Batches { per_request: usize },
    /// Each of `writers` concurrent writers sends one record, and waits for its ack before the
    /// next.
    Singles { writers: usize },
}

impl Load {
    /// The number of writers, each of whose records must be read back in their own order.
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

/// A way to publish in bulk. Only NATS has more than the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Publishing {
    /// Each message has its own ack, and many are outstanding.
    Pipelined,
    /// Messages go in atomic batches, with one ack for each batch.
    Atomic,
    /// All messages form one long batch, with acks for flow control.
    FastIngest,
}

impl Publishing {
    pub(crate) const ALL: [Self; 3] = [Self::Pipelined, Self::Atomic, Self::FastIngest];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Pipelined => "pipelined",
            Self::Atomic => "atomic batches",
            Self::FastIngest => "fast ingest",
        }
    }
}

/// Two connected servers of one system. Records are written at the first, and read at the second.
/// With some of Tidepost's routes, one server is both.
pub(crate) trait Pair {
    /// Writes the records, and returns once every one is acknowledged.
    fn write(&self, records: &Records, load: Load);

    /// How many records can be read at the second server.
    fn readable(&self) -> usize;

    /// Reads records into the audit until it has seen them all. This can be called only once, since
    /// a broker may consume what is read.
    fn read(&self, audit: &mut Audit<'_>);

    /// Writes each record once the one before has been acknowledged and read. Returns the times
    /// from write to read.
    fn one_at_a_time(&self, records: &Records) -> Vec<Duration>;

    /// Stops the second server cleanly, so that later writes queue at the first.
    fn stop_second(&mut self);

    /// Starts the second server again on its data. It may not be connected to the first yet.
    fn start_second(&mut self);

    /// The fsyncs that both servers have made, if the system reports them.
    fn syncs(&self) -> Option<f64> {
        None
    }
}

/// One server with no peer, which speaks Durable Streams. It ends when this is dropped.
pub(crate) enum Alone {
    Tidepost(Server),
    Electric(Electric),
}

impl Alone {
    pub(crate) fn target(&self) -> Target {
        match self {
            Self::Tidepost(server) => Target::of(server),
            Self::Electric(server) => server.target.clone(),
        }
    }
}

/// A system under test. `NatsAlways` is NATS with an fsync for every write.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum System {
    Tidepost,
    Nats,
    NatsAlways,
    Rabbitmq,
    Electric,
}

impl System {
    /// The systems that run as a [`Pair`].
    pub(crate) const PAIRS: [Self; 4] =
        [Self::Tidepost, Self::Nats, Self::NatsAlways, Self::Rabbitmq];
    /// The systems that run [`Alone`].
    pub(crate) const ALONE: [Self; 2] = [Self::Tidepost, Self::Electric];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tidepost => "Tidepost",
            Self::Nats => "NATS default",
            Self::NatsAlways => "NATS always",
            Self::Rabbitmq => "RabbitMQ",
            Self::Electric => "Electric",
        }
    }
}

/// The paths of the server programs.
pub(crate) struct Programs {
    tidepost: PathBuf,
    brokers: Brokers,
    electric: Option<PathBuf>,
}

impl Programs {
    /// Looks for the other systems on `PATH`.
    pub(crate) fn find(tidepost: PathBuf) -> Self {
        Self { tidepost, brokers: Brokers::find(), electric: electric::find() }
    }

    /// The system's version, or the reason that it cannot run.
    pub(crate) fn version(&self, system: System) -> Result<String, &'static str> {
        match system {
            System::Tidepost => Ok(version_of(&self.tidepost)),
            // It has no option that prints its version.
            System::Electric if self.electric.is_some() => Ok("found".into()),
            System::Electric => Err(electric::MISSING),
            broker => self.brokers.version(broker),
        }
    }

    /// Starts a pair. The caller must have checked with [`Self::version`] that the system can run.
    /// `format` applies only to Tidepost, and `way` only to NATS.
    pub(crate) fn start(
        &self,
        system: System,
        way: Publishing,
        route: Route,
        format: Format,
    ) -> Box<dyn Pair> {
        match system {
            System::Tidepost => {
                Box::new(Tidepost::start(&self.tidepost, route, format, Link::Direct))
            }
            broker => self.brokers.start(broker, way, route),
        }
    }

    /// Starts one server of a system among [`System::ALONE`], which must be able to run.
    pub(crate) fn start_alone(&self, system: System) -> Alone {
        if system == System::Electric {
            return Alone::Electric(Electric::start(
                self.electric.as_ref().expect(electric::MISSING),
            ));
        }
        let mut server = Server::init(&self.tidepost, "north", &[]);
        server.start(&SETTINGS);
        Alone::Tidepost(server)
    }

    pub(crate) fn tidepost(&self) -> &Path {
        &self.tidepost
    }
}

/// A single-threaded runtime for a client, so that the servers have the other cores.
pub(crate) fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Awaits `work`, and panics if a server leaves it waiting for two minutes.
pub(crate) async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    let done = tokio::time::timeout(Duration::from_secs(120), work).await;
    done.unwrap_or_else(|_| panic!("waited in vain for {what}"))
}

/// The last word that `--version` prints.
fn version_of(program: &Path) -> String {
    let printed = Command::new(program).arg("--version").output().unwrap().stdout;
    String::from_utf8_lossy(&printed)
        .split_whitespace()
        .last()
        .unwrap_or("unknown")
        .trim_start_matches('v')
        .into()
}
