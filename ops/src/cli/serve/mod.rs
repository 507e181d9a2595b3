//! `tidepost serve`, which runs a server until SIGTERM or Ctrl-C.
//!
//! This file has the start of every server: it locks the directory, checks the configuration and
//! binds every port, all before the data is opened. So no two processes ever have the data open,
//! and a mistake in the setup fails at once.
//!
//! - [`single`] then runs a server that has one machine.
//! - [`member`] instead runs one member of a cluster, which is one server on several machines.
//! - [`process`] has the state and the background work that those two share.
//! - `listeners` binds and serves the ports, and `systemd` reports the state to systemd.

mod listeners;
mod member;
mod process;
mod single;
mod systemd;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use tidepost_replicator::{Event, Observer};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tracing::warn;

use self::listeners::Listeners;
use self::process::{Process, Signals};
use self::systemd::Systemd;
use crate::base::home::{Home, Lock};
use crate::base::stderr;
use crate::cli::common::interruption::Interruptions;
use crate::config::{Config, Override};
use crate::http::listener::tls::Certificate;
use crate::monitor::{Monitor, start_logging};

/// How long a start waits for a command that has the data open.
const COMMAND_WAIT: Duration = Duration::from_secs(60);
/// How long a start waits for another server in the directory, which may just be stopping.
const SERVER_WAIT: Duration = Duration::from_secs(2);
/// The time between tries to lock the data.
const LOCK_POLL: Duration = Duration::from_millis(10);

/// The arguments of `tidepost serve`.
#[derive(Debug, Args)]
pub(super) struct ServeArgs {
    /// Override a setting
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Override>,
}

pub(super) async fn run(home: Home, args: ServeArgs) -> Result<()> {
    let overrides = args.set;
    stderr::detach()?;
    home.check_exists()?;
    let config = Config::load(&home, &overrides)?;
    let token = home.token()?;
    config.check_listeners()?;
    start_logging(config.log_format);
    // SIGHUP is caught before the wait for the lock, since by default it would end the process.
    let hangups = signal(SignalKind::hangup())?;
    let lock = Arc::new(lock_data(&home).await?);
    for (path, why) in home.make_private() {
        warn!(
            "every user of this machine may read {}, and its mode could not be changed: {why}",
            path.display()
        );
    }
    let signals = Signals { hangups, interruptions: Interruptions::catch()? };
    // The configuration is read again, since a command that held the lock may have changed it.
    let config = Config::load(&home, &overrides)?;
    config.check_listeners()?;

    let certificate = config.api.tls.as_ref().map(Certificate::load).transpose()?;
    let monitor = Arc::new(Monitor::new(config.node.name.clone()));
    let peers_changed = Arc::new(Notify::new());
    let observer = observer(monitor.clone(), peers_changed.clone());
    let metrics_are_local =
        config.metrics_listen.0.is_some_and(|address| address.ip().is_loopback());
    let monitor_routes = monitor.clone().router(metrics_are_local);
    let (listeners, addresses) =
        Listeners::bind(&config, certificate.clone(), monitor_routes, observer.clone()).await?;
    let systemd = Systemd::start()?;
    // A failure to write `listening.json`, as on a full disk, must not stop the start. `Process`
    // tries again.
    let announcement = Mutex::new(home.announce(&addresses).ok());
    let process = Process {
        home,
        announcement,
        lock,
        overrides,
        addresses,
        certificate,
        monitor,
        observer,
        peers_changed,
        systemd,
    };
    if config.cluster.is_some() {
        member::run(process, config, listeners, signals).await
    } else {
        single::run(process, config, &token, listeners, signals).await
    }
}

/// An observer that gives every event to the monitor, and notifies `peers_changed` when a server
/// becomes a peer by invite, a peer changes its key, or a revocation comes back.
fn observer(monitor: Arc<Monitor>, peers_changed: Arc<Notify>) -> Observer {
    Arc::new(move |event: &Event| {
        monitor.observe(event);
        if matches!(event, Event::Joined { .. } | Event::KeyChanged { .. } | Event::Revoked { .. })
        {
            peers_changed.notify_one();
        }
    })
}

/// Takes the lock on the data. A command that has opened the data is asked to close it, and is
/// waited for. Another server is waited for only briefly.
async fn lock_data(home: &Home) -> Result<Lock> {
    let began = Instant::now();
    let dir = home.dir.display();
    let _queued = home.signal_waiting()?;
    let mut has_warned = false;
    loop {
        if let Some(lock) = home.try_lock()? {
            return Ok(lock);
        }
        if began.elapsed() > SERVER_WAIT {
            if home.addresses().is_some() {
                bail!("a server is running in {dir} already; stop it first, or give another --dir");
            } else if began.elapsed() > COMMAND_WAIT {
                bail!("a tidepost command has {dir} open; let it finish, then start the server");
            } else if !has_warned {
                warn!("waiting for a tidepost command that has {dir} open");
                has_warned = true;
            }
        }
        tokio::time::sleep(LOCK_POLL).await;
    }
}
