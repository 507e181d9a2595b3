//! `tidepost serve`.

mod listeners;
mod member;
mod systemd;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use sd_notify::NotifyState;
use tidepost_replicator::{Event, Mode, Observer};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use tracing::{error, info, warn};

use self::listeners::Listeners;
use self::systemd::Systemd;
use crate::base::home::{Addresses, Home, Lock};
use crate::base::{memory, stderr};
use crate::cli::common::interruption::Interruptions;
use crate::config::{Config, Listen, Override};
use crate::http::listener::tls::Certificate;
use crate::http::routing::auth::Guard;
use crate::http::state::server::{Opening, Server};
use crate::monitor::{Monitor, log_backlog, set_log_format, start_logging};

/// How long a start waits for a command that has the directory open, and for a server that is ending.
const COMMAND_PATIENCE: Duration = Duration::from_secs(60);
const SERVER_PATIENCE: Duration = Duration::from_secs(2);
/// How long a stop waits for the disk.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const ANNOUNCE_EVERY: Duration = Duration::from_millis(500);

/// What a single server and a member of a cluster both run with.
struct Process {
    home: Home,
    /// Before the lock, so that whoever gets that next does not take this process for running.
    announced: Mutex<Option<Lock>>,
    lock: Arc<Lock>,
    overrides: Vec<Override>,
    addresses: Addresses,
    certificate: Option<Certificate>,
    monitor: Arc<Monitor>,
    observer: Observer,
    /// Told whenever a peer may have joined.
    guests: Arc<Notify>,
    systemd: Systemd,
}

struct Signals {
    hangups: Signal,
    ends: Interruptions,
}

pub(super) async fn run(home: Home, overrides: Vec<Override>) -> Result<()> {
    stderr::detach()?;
    home.check_exists()?;
    let (config, token) = (Config::load(&home, &overrides)?, home.token()?);
    config.check_listeners()?;
    start_logging(config.log_format);
    let hangups = signal(SignalKind::hangup())?;
    let lock = Arc::new(lock(&home).await?);
    for (path, why) in home.make_private() {
        warn!("every user of this machine may read {}, and its mode could not be changed: {why}", path.display());
    }
    let signals = Signals { hangups, ends: Interruptions::catch()? };
    // Again, since the command that held the lock may have changed it.
    let config = Config::load(&home, &overrides)?;
    config.check_listeners()?;

    let certificate = config.api.tls.as_ref().map(Certificate::load).transpose()?;
    let (monitor, guests) = (Arc::new(Monitor::new(config.node.name.clone())), Arc::new(Notify::new()));
    let (observing, joins) = (monitor.clone(), guests.clone());
    let observer: Observer = Arc::new(move |event: &_| {
        observing.observe(event);
        if matches!(event, Event::Joined { .. }) {
            joins.notify_one();
        }
    });
    let monitor_routes = monitor.clone().router(config.metrics_listen.0.is_some_and(|at| at.ip().is_loopback()));
    let (listeners, addresses) =
        Listeners::bind(&config, certificate.clone(), monitor_routes, observer.clone()).await?;
    let systemd = Systemd::start()?;
    let announced = Mutex::new(home.announce(&addresses).ok());
    let process =
        Process { home, announced, lock, overrides, addresses, certificate, monitor, observer, guests, systemd };
    match config.cluster {
        Some(_) => member::run(process, config, listeners, signals).await,
        None => run_alone(process, config, &token, listeners, signals).await,
    }
}

async fn run_alone(
    process: Process,
    config: Config,
    token: &str,
    listeners: Listeners,
    signals: Signals,
) -> Result<()> {
    let Signals { mut hangups, mut ends } = signals;
    let server = Server::open(Opening {
        overrides: process.overrides.clone(),
        listener: listeners.link,
        observer: process.observer.clone(),
        ..Opening::for_command(process.home.clone(), process.lock.clone(), config, Mode::Serve)
    })
    .await?;
    process.monitor.opened(Some(&server));
    let guard = Guard::new(server.clone(), token);
    let api = listeners.api.serve(guard.clone().handler());
    process.started(server.config().node.name.as_str());
    let reloads = async {
        while hangups.recv().await.is_some() {
            let reloaded = async {
                let token = process.home.token()?;
                server.reload().await?;
                guard.replace_admin_token(&token);
                Ok(server.config())
            };
            process.reload(reloaded).await;
        }
    };
    tokio::select! {
        biased;
        _ = async { tokio::join!(process.tend(&server), reloads, process.upkeep()) } => {}
        () = ends.next() => {}
        _ = server.node.ended() => {}
    }

    process.stopping();
    let answered = api.stop();
    let stopped = tokio::time::timeout(STOP_PATIENCE, server.node.stop()).await;
    answered.await;
    stopped.context("the disk did not answer while stopping; all that was acknowledged is on it")??;
    info!("stopped");
    Ok(())
}

impl Process {
    fn listening(&self) -> String {
        let Addresses { link, api, metrics, cluster, .. } = self.addresses;
        let with_tls = if self.certificate.is_some() { " with TLS" } else { "" };
        let members = cluster.map_or(String::new(), |address| format!(", members on {address}"));
        format!("links on {}, the API on {api}{with_tls}, metrics on {}{members}", Listen(link), Listen(metrics))
    }

    fn started(&self, who: &str) {
        let listening = self.listening();
        info!("{who} has started, with tidepost {}: {listening}", env!("CARGO_PKG_VERSION"));
        self.systemd.notify(&[NotifyState::Ready, NotifyState::Status(&listening)]);
    }

    fn stopping(&self) {
        self.systemd.notify(&[NotifyState::Stopping]);
    }

    async fn upkeep(&self) -> Infallible {
        let (_, (), never) = tokio::join!(self.keep_announced(), self.monitor.upkeep(), memory::keep_releasing());
        never
    }

    /// Commands find the server by `listening.json`. On a full disk the first run cannot make it, and later it may be removed.
    async fn keep_announced(&self) -> Infallible {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(ANNOUNCE_EVERY).await;
            let mut announced = self.announced.lock().unwrap_or_else(PoisonError::into_inner);
            announced.take_if(|_| !self.home.addresses_file().exists());
            if announced.is_none() {
                match self.home.announce(&self.addresses) {
                    Ok(lock) => (*announced, has_warned) = (Some(lock), false),
                    Err(_) if has_warned => {}
                    Err(why) => {
                        warn!("until this can be done, commands need --url: {why:#}");
                        has_warned = true;
                    }
                }
            }
        }
    }

    /// Logs the backlog, and writes the peers that have joined into the configuration, now and whenever there may be more.
    async fn tend(&self, server: &Server) {
        let adopt = async {
            loop {
                if let Err(why) = server.adopt_guests().await {
                    warn!("{why:#}; mend that and reload, or add its table to the file yourself");
                }
                self.guests.notified().await;
            }
        };
        let _: (_, Infallible) = tokio::join!(log_backlog(&server.node), adopt);
    }

    /// `reloaded` gives the configuration that it has put in force.
    async fn reload(&self, reloaded: impl Future<Output = Result<Arc<Config>>>) {
        let reloading: Vec<_> = [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect();
        self.systemd.notify(&reloading);
        let renew = |config: Arc<Config>| {
            set_log_format(config.log_format);
            self.certificate.as_ref().zip(config.api.tls.as_ref()).map(|(present, files)| present.reload(files))
        };
        let listening = self.listening();
        let status = match reloaded.await.map(renew) {
            Ok(Some(Err(why))) => {
                error!("reloaded the configuration, and kept the old certificate: {why:#}");
                "the new certificate was refused, and the old one stays; run `tidepost config check`"
            }
            Ok(_) => {
                info!("reloaded the configuration");
                &listening
            }
            Err(why) => {
                error!("kept the old configuration: {why:#}");
                "the last reload was refused, and the old configuration stays; run `tidepost config check`"
            }
        };
        self.systemd.notify(&[NotifyState::Ready, NotifyState::Status(status)]);
        // A file that could not take a peer which has joined may have been mended.
        self.guests.notify_one();
    }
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
