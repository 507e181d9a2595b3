//! `tidepost serve` on a member of a cluster. It stands by, and opens the server for each term as the coordinator.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tidepost_replicator::{Error, Mode, ServerFiles, Term};
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::listeners::Listeners;
use super::{Process, Signals};
use crate::cluster::{Listening, Member};
use crate::config::Config;
use crate::http::routing::gate::Gate;
use crate::http::state::server::{Opening, Server};
use crate::schema::holds_role;

/// A coordinator's wait for its server and for the role log, and then for the disk.
const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// The wait before files that could not be written are tried again.
const RETRY: Duration = Duration::from_secs(1);

struct Phases<'a> {
    process: &'a Process,
    member: Arc<Member>,
    gate: Arc<Gate>,
    /// It stays bound. Each phase takes connections on a copy.
    link: Option<std::net::TcpListener>,
    reloads: Notify,
}

pub(super) async fn run(process: Process, config: Config, listeners: Listeners, signals: Signals) -> Result<()> {
    let (Listeners { link, members, api }, Signals { mut hangups, mut ends }) = (listeners, signals);
    let listening = members.map(|members| Listening { members, api: process.addresses.api });
    let (place, settings) = ((process.home.clone(), process.lock.clone()), (config, process.overrides.clone()));
    let member = Member::open(place, settings, listening, process.observer.clone()).await?;
    process.monitor.joined(&member);
    let (gate, link) = (Gate::new(member.clone()), link.map(TcpListener::into_std).transpose()?);
    let phases = Phases { process: &process, member: member.clone(), gate: gate.clone(), link, reloads: Notify::new() };
    let api = api.serve(gate.handler());
    process.started(&format!("the member {} of {}", member.cluster.status().member, member.config().node.name));

    let hangups = async {
        while hangups.recv().await.is_some() {
            // An earlier reload may be waiting for the very member that these limits let go.
            let config = Config::load(&process.home, &process.overrides);
            let has_limits = holds_role(&member.cluster.status())
                && config.and_then(|config| member.take_limits(&config.after(&member.config())?)).is_ok();
            if has_limits && !phases.gate.is_open() {
                warn!(
                    "this member is still taking over, so only the limits under [cluster] count, and only until it serves; then make the edit again"
                );
            } else {
                phases.reloads.notify_one();
            }
        }
    };
    let stop = async {
        ends.next().await;
        process.stopping();
        timeout(STOP_PATIENCE, member.cluster.stop()).await
    };
    let stopped = tokio::select! {
        biased;
        stopped = stop => stopped,
        (_, _, never) = async { tokio::join!(phases.alternate(), hangups, process.upkeep()) } => match never {},
    };
    api.stop().await;
    stopped.context("the disk did not answer while stopping; all that was acknowledged is on it")?;
    info!("stopped");
    Ok(())
}

impl Phases<'_> {
    /// Ends once the member has stopped.
    async fn alternate(&self) {
        let mut files = self.member.cluster.files();
        files.mark_changed();
        while let Some(term) = self.stand_by(&mut files).await {
            let (epoch, newest) = (term.epoch(), files.borrow_and_update().clone());
            match self.open(term, newest).await {
                Ok(server) => self.coordinate(server, epoch).await,
                Err(why) => error!("could not open the server, so the role is left to another member: {why:#}"),
            }
        }
    }

    async fn stand_by(&self, files: &mut watch::Receiver<Option<ServerFiles>>) -> Option<Term> {
        // Only on a change: until the member has started afresh, these are older than what it shared as the coordinator.
        let follow = async {
            let mut is_due = self.member.has_trouble();
            loop {
                is_due = tokio::select! {
                    Ok(()) = files.changed() => self.member.take(files.borrow_and_update().clone()).is_err(),
                    () = sleep(RETRY), if is_due => self.member.take(None).is_err(),
                    () = self.reloads.notified() => {
                        self.process.reload(async { self.reload() }).await;
                        self.member.has_trouble()
                    }
                };
            }
        };
        tokio::select! {
            term = self.member.cluster.next_term() => term,
            never = follow => never,
            never = self.turn_peers_away() => match never {},
        }
    }

    /// A file with a mistake is refused and left as it is, so that it can be mended.
    fn reload(&self) -> Result<Arc<Config>> {
        Config::load(&self.process.home, &self.process.overrides)?;
        self.member.take(None).map(|()| self.member.config())
    }

    fn link(&self) -> Result<Option<TcpListener>> {
        let copy = self.link.as_ref().map(|link| TcpListener::from_std(link.try_clone()?));
        copy.transpose().context("could not listen for peers")
    }

    /// A peer then dials the next address at once.
    async fn turn_peers_away(&self) -> Infallible {
        let Ok(Some(listener)) = self.link() else { return pending().await };
        loop {
            if listener.accept().await.is_err() {
                // Out of descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    async fn open(&self, term: Term, files: Option<ServerFiles>) -> Result<Arc<Server>> {
        let (process, member) = (self.process, &self.member);
        member.take(Some(files.context("the store has none of the server's files; restore a backup")?))?;
        Server::open(Opening {
            home: process.home.clone(),
            lock: member.lock.clone(),
            config: Config::clone(&member.config()),
            overrides: process.overrides.clone(),
            mode: Mode::Serve,
            listener: self.link()?,
            observer: process.observer.clone(),
            term: Some((member.clone(), term)),
        })
        .await
    }

    async fn coordinate(&self, server: Arc<Server>, epoch: u64) {
        self.gate.open_to(Some(&server));
        self.process.monitor.opened(Some(&server));
        info!(epoch, "this member is the coordinator, and serves {}", server.config().node.name);
        let reloads = async {
            if let Err(why) = self.member.share_roles(&server.node).await {
                warn!("a new member may be told of a former role log: {why:#}");
            }
            loop {
                self.reloads.notified().await;
                self.process.reload(async { server.reload().await.map(|()| server.config()) }).await;
            }
        };
        let ended = tokio::select! {
            ended = server.node.ended() => ended,
            (_, never) = async { tokio::join!(self.process.tend(&server), reloads) } => never,
        };
        self.gate.open_to(None);
        self.process.monitor.opened(None);
        // The member itself logs why it was deposed.
        if let Some(why) = ended.err().filter(|why| !matches!(why, Error::Deposed)) {
            error!("the server has ended, so the role is left to another member: {why}");
        }
    }
}
