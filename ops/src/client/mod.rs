//! [`Client`]: how a command reaches its server. Every command that touches data goes through one.
//!
//! While the server runs, requests go to it over HTTP. While it is stopped, the client opens the
//! data directory itself and calls the same routes in this process. In a cluster (one server on
//! several machines) only the coordinator serves, so a client that meets a standby finds the
//! coordinator and goes there.
//!
//! - `call` has the request and its answer, and `connect` chooses where a request goes.
//! - `http` sends it to a running server, `offline` to a stopped one, and `members` finds a
//!   coordinator.
//! - `retry` repeats a request that is safe to repeat, and `spool` buffers a download for a slow
//!   reader.
//!
//! Only one process can have the data open, so between requests the client closes it if another
//! process is waiting. A write that had no answer is sent again only if its caller asks for
//! retries.

mod call;
mod connect;
mod http;
mod members;
mod offline;
mod retry;
mod spool;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::http::{HeaderValue, Method, Request, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use tidepost_replicator::Mode;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

pub(crate) use self::call::{Call, Download, check_success, foreign_answer, parse_json};
use self::call::{Upload, collect_body};
use self::connect::Connection;
pub(crate) use self::connect::LOCK_TIMEOUT;
pub(crate) use self::http::NoAnswer;
use self::http::{http_client, local_url};
use self::members::Members;
pub(crate) use self::members::OutOfReach;
pub(crate) use self::retry::RetryPolicy;
use self::spool::spooled;
use crate::base::failure::WrongUsage;
use crate::base::home::Home;
use crate::base::url::{escaped, is_cleartext};
use crate::http::state::server::Server;
use crate::schema::contract::{FOLLOW_HEADER, STANDBY_HEADER};
use crate::schema::{Page, State, StatusBody};

/// How long a request that is safe to repeat is tried again, through a restart or a failover.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// The time between looks at a lock or a file, while waiting for another process.
const POLL: Duration = Duration::from_millis(25);
/// The time between looks for a cluster's next coordinator.
const FAILOVER_POLL: Duration = Duration::from_millis(50);

/// The server that the user has pointed the command at.
pub(crate) enum Target {
    /// The server in this directory, whether it runs or not.
    Dir(Home),
    /// The running server at this URL, with the token to show it.
    Url { url: String, token: Option<String> },
}

/// A command's access to one server. It connects at the first request, and again after
/// [`Client::release`].
pub(crate) struct Client {
    target: Target,
    /// What a stopped server's data is opened for.
    mode: Mode,
    /// Whether to queue for a stopped server's data while another command has it open. That command
    /// then has to let go of it for a moment.
    pub(crate) waits_for_lock: bool,
    /// Whether to open a stopped server's data at all. If not, a request fails with [`NoAnswer`].
    pub(crate) may_open_data: bool,
    /// Whether requests go on to a cluster's coordinator. If not, the target member answers them.
    pub(crate) follows_coordinator: bool,
    members: Members,
    /// `None` before the first request and after a release.
    connection: Option<Connection>,
    /// The task that is opening a stopped server's data. It outlives a request that is interrupted,
    /// so that a release can still close the data cleanly.
    opening: Option<JoinHandle<Result<Arc<Server>>>>,
    /// Whether any request has had an answer, so that the address is known to be right.
    was_answered: bool,
    http: reqwest::Client,
}

impl Client {
    /// A client that never follows a cluster's member to a URL that is plain HTTP off loopback.
    pub(crate) fn new(target: Target) -> Result<Self> {
        let with_tls = matches!(&target, Target::Url { url, .. } if url.starts_with("https:"));
        let allows_cleartext = false;
        Ok(Self {
            target,
            mode: Mode::Inspect,
            waits_for_lock: true,
            may_open_data: true,
            follows_coordinator: true,
            members: Members::new(allows_cleartext),
            connection: None,
            opening: None,
            was_answered: false,
            http: http_client(with_tls)?,
        })
    }

    /// A client for a target that the user gave. Its token crosses a network without TLS only with
    /// `allows_cleartext`.
    pub(crate) fn for_user(target: Target, allows_cleartext: bool) -> Result<Self> {
        if let Target::Url { url, .. } = &target {
            let why = "--url is plain HTTP off loopback, so the token would cross the network in \
                       the clear; use https://, or give --allow-cleartext if the way there is \
                       private";
            ensure!(allows_cleartext || !is_cleartext(url), WrongUsage(why.into()));
        }
        Ok(Self { members: Members::new(allows_cleartext), ..Self::new(target)? })
    }

    /// Sets what later requests open a stopped server's data for. The default is
    /// [`Mode::Inspect`], so a command that changes anything calls this first.
    pub(crate) async fn open_for(&mut self, mode: Mode) -> Result<()> {
        self.mode = mode;
        self.release().await
    }

    /// Whether a member of a cluster has answered.
    pub(crate) fn has_met_a_cluster(&self) -> bool {
        self.members.are_known()
    }

    /// Whether the last request found the server stopped, and this process has opened its data.
    pub(crate) fn is_offline(&self) -> bool {
        matches!(self.connection, Some(Connection::Offline(_)))
    }

    /// Lets go of a stopped server's data, so that the server can be started. The next request
    /// looks for the server anew.
    pub(crate) async fn release(&mut self) -> Result<()> {
        self.close_abandoned_opening().await?;
        if let Some(Connection::Offline(server)) = self.connection.take() {
            server.close().await?;
        }
        Ok(())
    }

    /// Sends a request once. An answer with an error status is returned like any other.
    pub(crate) async fn send(&mut self, call: Call) -> Result<Response<Bytes>> {
        self.attempt(call.build()?).await
    }

    /// Sends a request that is safe to repeat, and repeats it for a while if the server is away.
    pub(crate) async fn send_retrying(&mut self, call: Call) -> Result<Response<Bytes>> {
        self.send_with_policy(call, RetryPolicy::WhileAway).await
    }

    /// Sends one of a series of reads, and repeats it through a restart of the server. The
    /// command's first request is not repeated, so that a wrong address fails at once.
    pub(crate) async fn send_resuming(&mut self, call: Call) -> Result<Response<Bytes>> {
        if self.was_answered { self.send_retrying(call).await } else { self.send(call).await }
    }

    /// Sends a request once, and parses the JSON of its answer. An error status is an error.
    pub(crate) async fn request<T: DeserializeOwned>(&mut self, call: Call) -> Result<T> {
        parse_json(&self.send(call).await?)
    }

    /// Sends a `GET` once, and parses its answer.
    pub(crate) async fn get<T: DeserializeOwned>(&mut self, path: impl AsRef<str>) -> Result<T> {
        self.request(Call::new(Method::GET, path)).await
    }

    /// Sends a `GET` as [`Client::send_resuming`] does, and parses its answer.
    pub(crate) async fn get_resuming<T: DeserializeOwned>(
        &mut self,
        path: impl AsRef<str>,
    ) -> Result<T> {
        parse_json(&self.send_resuming(Call::new(Method::GET, path)).await?)
    }

    /// Sends a `POST` with no body once, and parses its answer.
    pub(crate) async fn post<T: DeserializeOwned>(&mut self, path: impl AsRef<str>) -> Result<T> {
        self.request(Call::new(Method::POST, path)).await
    }

    /// Gets an answer of any size, which may be read at any pace. The download must be dropped
    /// before the next request, since on a stopped server that request waits for its end.
    pub(crate) async fn download(&mut self, call: Call) -> Result<Download> {
        let response = self.begin_at_coordinator(call.build()?).await?;
        if response.status().is_success() {
            let locked = self.home().filter(|_| self.is_offline()).cloned();
            return Ok(spooled(response.into_body(), locked));
        }
        check_success(&collect_body(response).await?)?;
        Ok(stream::empty().boxed())
    }

    /// Sends `pieces` as the body, in place of the call's own. An answer with an error status is
    /// returned like any other.
    pub(crate) async fn upload(
        &mut self,
        call: Call,
        pieces: mpsc::Receiver<Bytes>,
    ) -> Result<Response<Bytes>> {
        // The pieces cannot be sent twice, so a `HEAD` finds the coordinator first.
        if self.seems_running() {
            self.send(Call::new(Method::HEAD, "/v1/openapi.json")).await?;
        }
        let request = call.build()?.map(|_| Upload::Pieces(pieces));
        collect_body(self.begin(request).await?).await
    }

    /// Gives each page of a listing to `each`. `path` ends in `?` or `&`.
    pub(crate) async fn pages<T: DeserializeOwned>(
        &mut self,
        path: &str,
        mut each: impl FnMut(Vec<T>) -> Result<()>,
    ) -> Result<()> {
        self.pages_until(Method::GET, path, |page| each(page).map(ControlFlow::Continue)).await
    }

    /// Gives each page of an answer to `each`, until that breaks off. `path` ends in `?` or `&`.
    pub(crate) async fn pages_until<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        mut each: impl FnMut(Vec<T>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut after = String::new();
        loop {
            let call = Call::new(method.clone(), format!("{path}{after}"));
            let response = if method.is_safe() {
                self.send_resuming(call).await?
            } else {
                self.send(call).await?
            };
            let page: Page<T> = parse_json(&response)?;
            let flow = each(page.items)?;
            match page.next {
                Some(next) if flow.is_continue() => after = format!("after={}", escaped(next)),
                _ => return Ok(()),
            }
        }
    }

    /// The server's directory, unless the server is reached by a URL.
    pub(crate) fn home(&self) -> Option<&Home> {
        match &self.target {
            Target::Dir(home) => Some(home),
            Target::Url { .. } => None,
        }
    }

    /// Fails if the target is a directory that holds no server.
    pub(crate) fn check_exists(&self) -> Result<()> {
        self.home().map_or(Ok(()), Home::check_exists)
    }

    /// Whether there is a running server to ask, as far as can be told without asking it.
    pub(crate) fn seems_running(&self) -> bool {
        self.members.are_known() || self.home().is_none_or(|home| home.addresses().is_some())
    }

    /// Waits for `delay`, and then gives the status from the metrics listener if the server is
    /// still opening its data. The API does not answer until the data is open.
    pub(crate) fn status_while_starting(
        &self,
        delay: Duration,
    ) -> impl Future<Output = Option<StatusBody>> + use<> {
        let http = self.http.clone();
        let home = self.home().cloned();
        async move {
            tokio::time::sleep(delay).await;
            let url = local_url(home?.addresses()?.metrics?) + "/status.json";
            let status: StatusBody = http.get(url).send().await.ok()?.json().await.ok()?;
            (status.state == State::Starting).then_some(status)
        }
    }

    async fn attempt(&mut self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        collect_body(self.begin_at_coordinator(request).await?).await
    }

    /// Sends a request, and follows a cluster to its coordinator for up to [`RETRY_TIMEOUT`].
    ///
    /// A standby changes nothing, so any request that one has answered can be sent again. A request
    /// that had no answer is sent again only if it is a read.
    async fn begin_at_coordinator(
        &mut self,
        request: Request<Bytes>,
    ) -> Result<Response<Download>> {
        let began = Instant::now();
        let mut pause = Duration::ZERO;
        loop {
            let answer = self.begin(request.clone().map(Upload::Whole)).await;
            let may_follow = self.follows_coordinator && began.elapsed() < RETRY_TIMEOUT;
            let is_unanswered = answer.as_ref().is_err_and(|error| error.is::<NoAnswer>());
            if may_follow && is_unanswered && request.method().is_safe() && self.members.are_known()
            {
                self.connection = None;
                tokio::time::sleep(FAILOVER_POLL).await;
                continue;
            }
            let response = answer?;
            if !may_follow || !response.headers().contains_key(STANDBY_HEADER) {
                return Ok(response);
            }
            let Some(Connection::Http { url, .. }) = &mut self.connection else {
                return Ok(response);
            };
            tokio::time::sleep(pause).await;
            pause = FAILOVER_POLL;
            if let Some(coordinator) = self.members.find_coordinator(&self.http, None).await {
                *url = coordinator;
                continue;
            }
            let mut standby_urls = vec![url.clone()];
            // A member in a directory is asked at its port for commands, but the roster lists it
            // under the port of its API.
            let addresses = self.home().and_then(Home::addresses);
            standby_urls.extend(addresses.map(|addresses| local_url(addresses.api)));
            self.members.check_reach(&self.http, &standby_urls, response.headers()).await?;
        }
    }

    /// Sends a request once, and returns when the head of the answer has come.
    async fn begin(&mut self, request: Request<Upload>) -> Result<Response<Download>> {
        let response = match self.connect().await? {
            Some(turn) => turn.send(request.map(Upload::for_router)).await?,
            None => self.begin_over_http(request).await?,
        };
        self.was_answered = true;
        Ok(response)
    }

    async fn begin_over_http(
        &mut self,
        mut request: Request<Upload>,
    ) -> Result<Response<Download>> {
        let Some(Connection::Http { url, token }) = &self.connection else {
            unreachable!("a connection to a stopped server comes with a turn");
        };
        if self.follows_coordinator {
            request.headers_mut().insert(FOLLOW_HEADER, HeaderValue::from_static("true"));
        }
        let client = self.members.client_or(&self.http);
        let watches_for_failover = self.follows_coordinator && self.members.are_known();
        let response = tokio::select! {
            response = http::send(client, url, token.as_deref(), request) => response?,
            error = self.members.replaced(&self.http, url), if watches_for_failover => {
                return Err(error);
            }
        };
        self.members.learn(response.headers(), token.as_deref());
        Ok(response)
    }
}
