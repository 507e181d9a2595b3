//! The ports of a running server. All are bound before the data is opened, and stay so until the process ends.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use futures_util::future::{OptionFuture, join};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidepost_replicator::Observer;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::config::{Config, Listen};
use crate::home::Addresses;
use crate::listener::{Handler, Http, handler_of};
use crate::server::bind;
use crate::tls::Certificate;

/// How long a stop waits for the last answers to leave.
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

const API_CONNECTIONS: u64 = 4096;
/// For metrics, and for commands beside an API with TLS.
const SIDE_CONNECTIONS: u64 = 256;

pub(super) struct Listeners {
    pub(super) link: Option<TcpListener>,
    /// For the other members of a cluster.
    pub(super) members: Option<TcpListener>,
    pub(super) api: Api,
}

/// Requests that come before it is served wait in the listeners' backlog.
pub(super) struct Api {
    main: TcpListener,
    commands: Option<TcpListener>,
    certificate: Option<Certificate>,
    /// How the metrics are served. The API differs in its handler, its limit and its certificate.
    side: Http,
    descriptors: u64,
    stop: watch::Sender<bool>,
}

pub(super) struct Serving {
    stop: watch::Sender<bool>,
    task: JoinHandle<((), Option<()>)>,
}

impl Listeners {
    /// The metrics listener answers from now on, with `monitor`.
    pub(super) async fn bind(
        config: &Config,
        certificate: Option<Certificate>,
        monitor: Router,
        observer: Observer,
    ) -> Result<(Self, Addresses)> {
        let link = bind("link.listen", config.link_listen).await?;
        let main = bind("api.listen", Listen(Some(config.api.listen))).await?.context("the API has an address")?;
        let metrics = bind("metrics.listen", config.metrics_listen).await?;
        let members = bind("cluster.listen", Listen(config.cluster.as_ref().map(|own| own.place.listen))).await?;
        let commands = bind("api.cert", Listen(certificate.as_ref().map(|_| (Ipv4Addr::LOCALHOST, 0).into()))).await?;
        let address = |listener: &Option<TcpListener>| listener.as_ref().map(TcpListener::local_addr).transpose();
        let addresses = Addresses {
            link: address(&link)?,
            api: main.local_addr()?,
            commands: address(&commands)?,
            metrics: address(&metrics)?,
            cluster: address(&members)?,
        };
        let ((stop, stopped), descriptors) = (watch::channel(false), raise_descriptor_limit());
        let connections = SIDE_CONNECTIONS.min(descriptors / 16) as u32;
        let side = Http { handler: handler_of(monitor), connections, certificate: None, observer, stop: stopped };
        if let Some(metrics) = metrics {
            tokio::spawn(side.clone().serve(metrics));
        }
        Ok((Self { link, members, api: Api { main, commands, certificate, side, descriptors, stop } }, addresses))
    }
}

impl Api {
    pub(super) fn serve(self, handler: Handler) -> Serving {
        let (side, connections) = (Http { handler, ..self.side }, API_CONNECTIONS.min(self.descriptors / 2) as u32);
        let main = Http { certificate: self.certificate, connections, ..side.clone() };
        let commands = OptionFuture::from(self.commands.map(|commands| side.serve(commands)));
        Serving { stop: self.stop, task: tokio::spawn(join(main.serve(self.main), commands)) }
    }
}

impl Serving {
    /// No more requests are taken from now on. The future waits a little for those that have begun.
    pub(super) fn stop(self) -> impl Future<Output = ()> {
        self.stop.send_replace(true);
        async move { drop((tokio::time::timeout(ANSWER_PATIENCE, self.task).await, self.stop)) }
    }
}

/// Gives the limit. Clients get only part of it, so that they cannot take what the disk needs.
fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
