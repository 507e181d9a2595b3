//! `tidepost serve` for a member of a cluster, which is one server on several machines.
//!
//! The member alternates between two phases. As a standby it keeps the server's key, token and
//! configuration in its directory as the cluster has them, and turns peers away. For each *term* as
//! the coordinator, the member that leads and serves, it writes the newest of those *shared files*
//! to its directory, and only then opens the server. Its ports stay bound throughout, and a
//! [`Gate`] in front of the API decides who answers. Which member holds the coordinator's *role* is
//! recorded in the role log, an external store, and is not decided here.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tidepost_replicator::findings::holds_role;
use tidepost_replicator::{Error, Mode, ServerFiles, Term};
use tokio::net::TcpListener;
use tokio::signal::unix::Signal;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::listeners::Listeners;
use super::process::{Process, Signals};
use crate::cluster::{Listening, Member, MemberOpening};
use crate::config::Config;
use crate::http::routing::gate::Gate;
use crate::http::state::server::{Opening, Server};

/// How long a stop waits for the server, the role log and the disk together.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before shared files that could not be written are tried again.
const INSTALL_RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The pause after a failure to accept a connection, which most likely means no free descriptor.
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A running member, with what both of its phases use.
struct RunningMember<'a> {
    process: &'a Process,
    member: Arc<Member>,
    gate: Arc<Gate>,
    /// The port for peers, if there is one. Each phase accepts on its own copy of this socket.
    link: Option<std::net::TcpListener>,
    /// Passes a SIGHUP to the phase that is running, which makes the reload.
    reload_wanted: Notify,
}

pub(super) async fn run(
    process: Process,
    config: Config,
    listeners: Listeners,
    signals: Signals,
) -> Result<()> {
    let Listeners { link, members, api } = listeners;
    let Signals { hangups, mut interruptions } = signals;
    let member = Member::open(MemberOpening {
        home: process.home.clone(),
        lock: process.lock.clone(),
        config,
        overrides: process.overrides.clone(),
        listening: members.map(|members| Listening { members, api: process.addresses.api }),
        observer: process.observer.clone(),
    })
    .await?;
    process.monitor.joined(&member);
    let gate = Gate::new(member.clone());
    let running = RunningMember {
        process: &process,
        member: member.clone(),
        gate: gate.clone(),
        link: link.map(TcpListener::into_std).transpose()?,
        reload_wanted: Notify::new(),
    };
    let api = api.serve(gate.handler());
    let own_name = member.cluster.status().member;
    process.report_started(&format!("the member {own_name} of {}", member.config().node.name));

    let stop = async {
        interruptions.next().await;
        process.report_stopping();
        timeout(STOP_TIMEOUT, member.cluster.stop()).await
    };
    let work = async {
        tokio::join!(running.run_phases(), running.handle_hangups(hangups), process.run_upkeep())
    };
    let stopped = tokio::select! {
        biased;
        stopped = stop => stopped,
        (_, _, never) = work => match never {},
    };
    api.stop().await;
    stopped
        .context("the disk did not answer while stopping; all that was acknowledged is on it")?;
    info!("stopped");
    Ok(())
}

impl RunningMember<'_> {
    async fn handle_hangups(&self, mut hangups: Signal) {
        while hangups.recv().await.is_some() {
            // The limits are applied at once, since an earlier reload may be waiting for an absent
            // member, which a lower `cluster.min_in_sync` would let the cluster go on without. If
            // the file is bad, the full reload below reports that.
            let has_new_limits =
                holds_role(&self.member.cluster.status()) && self.reload_limits().is_ok();
            if has_new_limits && !self.gate.is_open() {
                warn!(
                    "this member is still taking over, so only the limits under [cluster] count, \
                     and only until it serves; then make the edit again"
                );
            } else {
                self.reload_wanted.notify_one();
            }
        }
    }

    fn reload_limits(&self) -> Result<()> {
        let config = Config::load(&self.process.home, &self.process.overrides)?;
        self.member.apply_limits(&config.reloaded_over(&self.member.config())?)
    }

    /// Alternates between standing by and coordinating, until the member has stopped.
    async fn run_phases(&self) {
        let mut files = self.member.cluster.files();
        files.mark_changed();
        while let Some(term) = self.stand_by(&mut files).await {
            let epoch = term.epoch();
            let newest = files.borrow_and_update().clone();
            match self.open_server(term, newest).await {
                Ok(server) => self.coordinate(server, epoch).await,
                Err(why) => error!(
                    "could not open the server, so the role is left to another member: {why:#}"
                ),
            }
        }
    }

    /// Stands by until this member has won the role. `None` means that it has stopped.
    async fn stand_by(&self, files: &mut watch::Receiver<Option<ServerFiles>>) -> Option<Term> {
        tokio::select! {
            term = self.member.cluster.next_term() => term,
            never = self.keep_files_current(files) => match never {},
            never = self.turn_peers_away() => match never {},
        }
    }

    /// Installs the cluster's shared files whenever they change, and reloads when asked to.
    ///
    /// What `files` holds at the start is not installed unless it is marked as changed. Right after
    /// a term it is older than what this member shared as the coordinator.
    async fn keep_files_current(
        &self,
        files: &mut watch::Receiver<Option<ServerFiles>>,
    ) -> Infallible {
        let mut must_retry = self.member.has_files_error();
        loop {
            must_retry = tokio::select! {
                Ok(()) = files.changed() => {
                    let newer = files.borrow_and_update().clone();
                    self.member.install_files(newer).is_err()
                }
                () = sleep(INSTALL_RETRY_PAUSE), if must_retry => {
                    // With `None`, the newest files that the member has had are installed again.
                    self.member.install_files(None).is_err()
                }
                () = self.reload_wanted.notified() => {
                    self.process.reload(async { self.reload_as_standby() }).await;
                    self.member.has_files_error()
                }
            };
        }
    }

    /// Applies the settings that are this member's own, such as its log format. A file with a
    /// mistake is refused, and is left as it is so that it can be mended.
    fn reload_as_standby(&self) -> Result<Arc<Config>> {
        Config::load(&self.process.home, &self.process.overrides)?;
        self.member.install_files(None)?;
        Ok(self.member.config())
    }

    fn copy_link_listener(&self) -> Result<Option<TcpListener>> {
        let copy = self.link.as_ref().map(|link| TcpListener::from_std(link.try_clone()?));
        copy.transpose().context("could not listen for peers")
    }

    /// Accepts each peer's connection and closes it, so that the peer dials its next address at
    /// once.
    async fn turn_peers_away(&self) -> Infallible {
        let Ok(Some(listener)) = self.copy_link_listener() else { return pending().await };
        loop {
            if listener.accept().await.is_err() {
                sleep(ACCEPT_RETRY_PAUSE).await;
            }
        }
    }

    /// Installs the shared files, and then opens the server for this term.
    async fn open_server(&self, term: Term, files: Option<ServerFiles>) -> Result<Arc<Server>> {
        let files = files.context("the store has none of the server's files; restore a backup")?;
        self.member.install_files(Some(files))?;
        Server::open(Opening {
            home: self.process.home.clone(),
            lock: self.member.lock.clone(),
            config: Config::clone(&self.member.config()),
            overrides: self.process.overrides.clone(),
            mode: Mode::Serve,
            listener: self.copy_link_listener()?,
            observer: self.process.observer.clone(),
            term: Some((self.member.clone(), term)),
        })
        .await
    }

    /// Serves until the term ends.
    async fn coordinate(&self, server: Arc<Server>, epoch: u64) {
        self.gate.open_to(Some(&server));
        self.process.monitor.opened(Some(&server));
        info!(epoch, "this member is the coordinator, and serves {}", server.config().node.name);
        let background = async {
            tokio::join!(
                self.process.run_server_upkeep(&server),
                self.reload_as_coordinator(&server)
            )
        };
        let ended = tokio::select! {
            ended = server.node.ended() => ended,
            (_, never) = background => match never {},
        };
        // The term is over, so the API and the metrics stop using this server.
        self.gate.open_to(None);
        self.process.monitor.opened(None);
        // The member itself logs why it was deposed.
        if let Err(why) = ended
            && !matches!(why, Error::Deposed)
        {
            error!("the server has ended, so the role is left to another member: {why}");
        }
    }

    /// Shares the address of this member's role log, and then reloads whenever asked to.
    async fn reload_as_coordinator(&self, server: &Server) -> Infallible {
        if let Err(why) = self.member.share_roles(&server.node).await {
            warn!("a new member may be told of a former role log: {why:#}");
        }
        loop {
            self.reload_wanted.notified().await;
            let reload = async {
                server.reload().await?;
                Ok(server.config())
            };
            self.process.reload(reload).await;
        }
    }
}
