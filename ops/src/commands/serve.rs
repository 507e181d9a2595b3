//! `tidepost serve`.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::future::{OptionFuture, join};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tidepost_replicator::{Event, Mode, Observer};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tracing::{error, info, warn};

use crate::config::{Config, Listen, Override};
use crate::home::{Addresses, Home, Lock};
use crate::listener::{Http, handler_of};
use crate::monitor::{Monitor, log_backlog, start_logging};
use crate::server::{Opening, Server, bind};
use crate::tls::Certificate;

/// How long a start waits for a command that has the directory open, and for a server that is ending.
const COMMAND_PATIENCE: Duration = Duration::from_secs(60);
const SERVER_PATIENCE: Duration = Duration::from_secs(2);
/// How long a stop waits for the disk, and then for the last answers to leave.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

const API_CONNECTIONS: u64 = 4096;
/// For metrics, and for commands beside an API with TLS.
const SIDE_CONNECTIONS: u64 = 256;

pub(super) async fn run(home: Home, overrides: Vec<Override>) -> Result<()> {
    home.check_exists()?;
    let (config, token) = (Config::load(&home.config, &overrides)?, home.token()?);
    config.check_listeners()?;
    start_logging(config.log_format);
    let mut hangups = signal(SignalKind::hangup())?;
    let lock = lock(&home).await?;
    let (mut terminations, mut interrupts) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Again, since the command that held the lock may have changed it.
    let config = Config::load(&home.config, &overrides)?;
    config.check_listeners()?;

    let certificate = config.api.tls.as_ref().map(Certificate::load).transpose()?;
    let listener = bind("link.listen", config.link_listen).await?;
    let api = bind("api.listen", Listen(Some(config.api.listen))).await?.context("the API has an address")?;
    let metrics = bind("metrics.listen", config.metrics_listen).await?;
    let commands = bind("api.cert", Listen(certificate.as_ref().map(|_| (Ipv4Addr::LOCALHOST, 0).into()))).await?;
    let address = |listener: &Option<TcpListener>| listener.as_ref().map(TcpListener::local_addr).transpose();
    let addresses = Addresses {
        link: address(&listener)?,
        api: api.local_addr()?,
        commands: address(&commands)?,
        metrics: address(&metrics)?,
    };
    // Commands that come before the data is open wait in the listener's backlog.
    let mut announced = home.announce(&addresses);

    let (monitor, (stop_http, stop), descriptors) =
        (Arc::new(Monitor::new(config.node.name.clone())), watch::channel(false), raise_descriptor_limit());
    let guests = Arc::new(Notify::new());
    let (observing, joins) = (monitor.clone(), guests.clone());
    let observer: Observer = Arc::new(move |event: &_| {
        observing.observe(event);
        if matches!(event, Event::Joined { .. }) {
            joins.notify_one();
        }
    });
    let http = |handler, connections: u64| Http {
        handler,
        connections: connections as u32,
        certificate: None,
        observer: observer.clone(),
        stop: stop.clone(),
    };
    if let Some(metrics) = metrics {
        tokio::spawn(http(handler_of(monitor.clone().router()), SIDE_CONNECTIONS.min(descriptors / 16)).serve(metrics));
    }
    let server = Server::open(Opening {
        home,
        lock,
        config,
        overrides,
        mode: Mode::Serve,
        listener,
        observer: observer.clone(),
    })
    .await?;
    monitor.opened(&server);
    let (name, link, metrics) = (server.config().node.name.clone(), Listen(addresses.link), Listen(addresses.metrics));
    let with_tls = if certificate.is_some() { " with TLS" } else { "" };
    let listening = format!("links on {link}, the API on {}{with_tls}, metrics on {metrics}", addresses.api);
    info!("{name} has started, with tidepost {}: {listening}", env!("CARGO_PKG_VERSION"));

    let handler = crate::api::guarded(server.clone(), &token);
    let main = Http { certificate: certificate.clone(), ..http(handler.clone(), API_CONNECTIONS.min(descriptors / 2)) };
    let commands = commands.map(|commands| http(handler, SIDE_CONNECTIONS.min(descriptors / 16)).serve(commands));
    let api = tokio::spawn(join(main.serve(api), OptionFuture::from(commands)));
    notify(&[NotifyState::Ready, NotifyState::Status(&listening)]);
    // On a full disk the first run has no file to write over.
    let announcing = async {
        if let Err(why) = &announced {
            warn!("until this can be done, commands need --url: {why:#}");
        }
        while announced.is_err() {
            tokio::time::sleep(Duration::from_millis(500)).await;
            announced = server.home.announce(&addresses);
        }
    };
    let reloads = async {
        while hangups.recv().await.is_some() {
            reload(&server, certificate.as_ref(), &listening).await;
            guests.notify_one();
        }
    };
    tokio::select! {
        biased;
        _ = async { tokio::join!(log_backlog(&server.node), reloads, announcing, monitor.upkeep(), adopt(&server, &guests)) } => {}
        _ = terminations.recv() => {}
        _ = interrupts.recv() => {}
        _ = server.node.ended() => {}
    }

    notify(&[NotifyState::Stopping]);
    stop_http.send_replace(true);
    let stopped = tokio::time::timeout(STOP_PATIENCE, server.node.stop()).await;
    let _ = tokio::time::timeout(ANSWER_PATIENCE, api).await;
    stopped.context("the disk did not answer while stopping; all that was acknowledged is on it")??;
    info!("stopped");
    Ok(())
}

/// Writes the peers that have joined into the configuration, now and whenever there may be more.
async fn adopt(server: &Server, guests: &Notify) {
    loop {
        if let Err(why) = server.adopt_guests().await {
            warn!("{why:#}; mend that and reload, or add its table to the file yourself");
        }
        guests.notified().await;
    }
}

/// Gives the limit. Clients get only part of it, so that they cannot take what the disk needs.
fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

async fn lock(home: &Home) -> Result<Lock> {
    let (began, dir) = (Instant::now(), home.dir.display());
    let (mut has_said, _waiting) = (false, home.queue_up()?);
    loop {
        if let Some(lock) = home.try_lock()? {
            return Ok(lock);
        }
        if began.elapsed() > SERVER_PATIENCE {
            if home.addresses().is_some() {
                bail!("a server is running in {dir} already; stop it first, or give another --dir");
            } else if began.elapsed() > COMMAND_PATIENCE {
                bail!("a tidepost command has {dir} open; let it finish, then start the server");
            } else if !std::mem::replace(&mut has_said, true) {
                warn!("waiting for a tidepost command that has {dir} open");
            }
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn reload(server: &Server, certificate: Option<&Certificate>, listening: &str) {
    notify(&[NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect::<Vec<_>>());
    let renew = |()| certificate.zip(server.config().api.tls.as_ref()).map(|(present, files)| present.reload(files));
    let status = match server.reload().await.map(renew) {
        Ok(Some(Err(why))) => {
            error!("reloaded the configuration, and kept the old certificate: {why:#}");
            "the new certificate was refused, and the old one stays; run `tidepost config check`"
        }
        Ok(_) => {
            info!("reloaded the configuration");
            listening
        }
        Err(why) => {
            error!("kept the old configuration: {why:#}");
            "the last reload was refused, and the old configuration stays; run `tidepost config check`"
        }
    };
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

/// Tells systemd, if that started the server.
fn notify(states: &[NotifyState]) {
    if let Err(why) = sd_notify::notify(states) {
        warn!("could not write to NOTIFY_SOCKET: {why}");
    }
}
