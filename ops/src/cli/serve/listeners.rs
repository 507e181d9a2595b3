//! The ports of `tidepost serve`: for peers, for the API, for commands, for metrics, and for the
//! other members of a cluster.
//!
//! All are bound before the data is opened, and stay bound until the process ends. Each HTTP port
//! has its own share of the process's file descriptors, so that a flood at one port can starve
//! neither the others nor the disk.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::Request;
use axum::http::Method;
use futures_util::future::join;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidepost_replicator::Observer;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::base::home::Addresses;
use crate::config::{Config, Listen};
use crate::http::listener::tls::Certificate;
use crate::http::listener::{Handler, Http, handler_of};
use crate::http::state::server::bind;

/// How long a stop waits for the last answers to leave.
const LAST_ANSWERS_TIMEOUT: Duration = Duration::from_secs(1);

/// The most requests in progress at `api.listen`, and again at the port for commands.
const API_REQUESTS: u64 = 4096;
/// The most requests in progress at `metrics.listen`.
const METRICS_REQUESTS: u64 = 256;

/// The bound ports that nothing accepts on yet.
pub(super) struct Listeners {
    /// The port for peers, unless `link.listen` is none.
    pub(super) link: Option<TcpListener>,
    /// The port for the other members, if this is a member of a cluster.
    pub(super) members: Option<TcpListener>,
    pub(super) api: Api,
}

/// The API's two ports. Requests that come before [`Api::serve`] wait in their backlogs.
pub(super) struct Api {
    /// The port at `api.listen`.
    main: TcpListener,
    /// A port on loopback with no TLS, so that commands need not compete with applications.
    commands: TcpListener,
    certificate: Option<Certificate>,
    /// How the metrics are served. The API differs in its handler, its limits and its certificate.
    metrics_http: Http,
    /// The process's limit on open files.
    descriptors: u64,
    /// Setting this stops all three HTTP ports, the one for metrics too.
    stop: watch::Sender<bool>,
}

/// The API while it is being served.
pub(super) struct Serving {
    stop: watch::Sender<bool>,
    task: JoinHandle<((), ())>,
}

impl Listeners {
    /// Binds every port, and gives the addresses that they got. The port for metrics answers from
    /// now on, with the routes in `monitor`.
    pub(super) async fn bind(
        config: &Config,
        certificate: Option<Certificate>,
        monitor: Router,
        observer: Observer,
    ) -> Result<(Self, Addresses)> {
        let link = bind("link.listen", config.link_listen)?;
        let main = bind("api.listen", Listen(Some(config.api.listen)))?
            .context("the API has an address")?;
        let metrics = bind("metrics.listen", config.metrics_listen)?;
        let members =
            bind("cluster.listen", Listen(config.cluster.as_ref().map(|own| own.identity.listen)))?;
        let commands = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
        let commands = commands.context(
            "could not listen for commands on 127.0.0.1; bring the loopback interface up",
        )?;
        let address = |listener: &Option<TcpListener>| {
            listener.as_ref().map(TcpListener::local_addr).transpose()
        };
        let addresses = Addresses {
            link: address(&link)?,
            api: main.local_addr()?,
            commands: Some(commands.local_addr()?),
            metrics: address(&metrics)?,
            cluster: address(&members)?,
        };
        let (stop, stopped) = watch::channel(false);
        let descriptors = raise_descriptor_limit();
        let metrics_http = Http {
            handler: handler_of(monitor),
            requests: METRICS_REQUESTS.min(descriptors / 32) as usize,
            // No request to the metrics port is turned away for the limit. Every answer is short,
            // and a health check that failed would have the server restarted.
            is_exempt: |_| true,
            certificate: None,
            observer,
            stop: stopped,
        };
        if let Some(metrics) = metrics {
            tokio::spawn(metrics_http.clone().serve(metrics));
        }
        let api = Api { main, commands, certificate, metrics_http, descriptors, stop };
        Ok((Self { link, members, api }, addresses))
    }
}

impl Api {
    /// Starts answering on both ports, each with its own limit on the requests in progress.
    pub(super) fn serve(self, handler: Handler) -> Serving {
        let requests = API_REQUESTS.min(self.descriptors / 8) as usize;
        let commands = Http { handler, requests, is_exempt: is_control, ..self.metrics_http };
        let requests = API_REQUESTS.min(self.descriptors / 3) as usize;
        let main = Http { requests, certificate: self.certificate, ..commands.clone() };
        Serving {
            stop: self.stop,
            task: tokio::spawn(join(main.serve(self.main), commands.serve(self.commands))),
        }
    }
}

/// Whether a request is an operator's, a heartbeat of `tidepost role run`, or a client's search for
/// a cluster's leader. Readers and writers must not crowd these out. Exempting them is safe, since
/// without the right token each is refused before its body is read.
fn is_control(request: &Request) -> bool {
    let path = request.uri().path();
    path.starts_with("/v1/admin/")
        || path.starts_with("/v1/roles/")
        || request.method() == Method::OPTIONS
}

impl Serving {
    /// Takes no more requests from this call on. The future waits briefly for those in progress.
    pub(super) fn stop(self) -> impl Future<Output = ()> {
        self.stop.send_replace(true);
        async move {
            let _ = tokio::time::timeout(LAST_ANSWERS_TIMEOUT, self.task).await;
            drop(self.stop);
        }
    }
}

/// Raises the limit on open files as far as is allowed, and gives it. The HTTP ports get 61% of it,
/// spare connections included, which leaves room for links and the disk.
fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If the limit cannot be raised, the shares are taken from the present one.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
