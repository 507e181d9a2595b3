//! How a command reaches its server: over HTTP while that runs, and otherwise by opening the data
//! itself and calling the same routes. From a standby of a cluster it follows to the coordinator.

mod call;
mod connect;
mod http;
mod members;
mod offline;
mod retry;
mod spool;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::http::{HeaderValue, Method, Request, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use tidepost_replicator::Mode;
use tokio::sync::mpsc;

pub(crate) use self::call::{Call, Download, foreign, parsed, succeeded};
use self::call::{Upload, collected};
pub(crate) use self::connect::LOCK_PATIENCE;
use self::connect::Route;
pub(crate) use self::http::NoAnswer;
use self::http::{http_client, local_url};
use self::members::Members;
pub(crate) use self::members::OutOfReach;
pub(crate) use self::retry::Patience;
use self::spool::spooled;
use crate::base::failure::WrongUsage;
use crate::base::home::Home;
use crate::base::url::{escaped, is_cleartext};
use crate::schema::contract::{FOLLOW_HEADER, STANDBY_HEADER};
use crate::schema::{Page, State, StatusBody};

/// How long a request that is safe to repeat is tried again.
const RETRY_PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(25);
/// The time between looks for a cluster's next coordinator.
const FAILOVER_POLL: Duration = Duration::from_millis(50);

pub(crate) enum Target {
    Dir(Home),
    Url { url: String, token: Option<String> },
}

pub(crate) struct Client {
    target: Target,
    /// What a stopped server is opened for.
    mode: Mode,
    /// Whether it waits for a command that has the data open, which then has to let go of it for a moment.
    pub(crate) asks_for_turns: bool,
    /// Whether it opens a stopped server's data at all.
    pub(crate) may_open: bool,
    /// Whether only a cluster's coordinator will do, and not the member that it was pointed at.
    pub(crate) follows: bool,
    members: Members,
    route: Option<Route>,
    /// Whether any request has had an answer, so that the address is known to be right.
    was_answered: bool,
    http: reqwest::Client,
}

impl Client {
    pub(crate) fn new(target: Target) -> Result<Self> {
        let url = if let Target::Url { url, .. } = &target { Some(url.as_str()) } else { None };
        let http = http_client(url.is_some_and(|url| url.starts_with("https:")))?;
        Ok(Self {
            target,
            mode: Mode::Inspect,
            asks_for_turns: true,
            may_open: true,
            follows: true,
            members: Members::new(false),
            route: None,
            was_answered: false,
            http,
        })
    }

    /// A client for what the user gave. Only with `allows_cleartext` does its token cross a network without TLS.
    pub(crate) fn for_user(target: Target, allows_cleartext: bool) -> Result<Self> {
        if let Target::Url { url, .. } = &target {
            let why = "--url is plain HTTP off loopback, so the token would cross the network in the clear; \
                       use https://, or give --allow-cleartext if the way there is private";
            ensure!(allows_cleartext || !is_cleartext(url), WrongUsage(why.into()));
        }
        Ok(Self { members: Members::new(allows_cleartext), ..Self::new(target)? })
    }

    /// Sets what a stopped server is opened for. At first that is only to report.
    pub(crate) async fn open_for(&mut self, mode: Mode) -> Result<()> {
        self.mode = mode;
        self.rest().await
    }

    /// Whether a member of a cluster has answered.
    pub(crate) fn has_met_a_cluster(&self) -> bool {
        self.members.are_known()
    }

    /// Whether the last request found the server stopped.
    pub(crate) fn is_offline(&self) -> bool {
        matches!(self.route, Some(Route::Opened(..)))
    }

    /// Lets go of a stopped server's data, so that it can be started. The next request looks for the server anew.
    pub(crate) async fn rest(&mut self) -> Result<()> {
        if let Some(Route::Opened(opened)) = self.route.take() {
            opened.close().await?;
        }
        Ok(())
    }

    /// Sends a request once. Any answer is given back, a problem too.
    pub(crate) async fn send(&mut self, call: Call) -> Result<Response<Bytes>> {
        self.attempt(call.build()?).await
    }

    /// Sends a request that is safe to repeat, and repeats it for a while if the server is away.
    pub(crate) async fn send_patiently(&mut self, call: Call) -> Result<Response<Bytes>> {
        self.send_insisting(call, Patience::WhileAway).await
    }

    /// The same for a command's next read. Its first is not repeated, so that a wrong address fails at once.
    pub(crate) async fn send_resuming(&mut self, call: Call) -> Result<Response<Bytes>> {
        if self.was_answered { self.send_patiently(call).await } else { self.send(call).await }
    }

    pub(crate) async fn get<T: DeserializeOwned>(&mut self, path: impl AsRef<str>) -> Result<T> {
        parsed(&self.send(Call::new(Method::GET, path)).await?)
    }

    /// Gets the next of several answers, also through a restart of the server.
    pub(crate) async fn get_resuming<T: DeserializeOwned>(&mut self, path: impl AsRef<str>) -> Result<T> {
        parsed(&self.send_resuming(Call::new(Method::GET, path)).await?)
    }

    pub(crate) async fn post<T: DeserializeOwned>(&mut self, path: impl AsRef<str>) -> Result<T> {
        parsed(&self.send(Call::new(Method::POST, path)).await?)
    }

    /// Gets an answer of any size, which may be read at any pace. Drop it before the next request.
    pub(crate) async fn download(&mut self, call: Call) -> Result<Download> {
        let response = self.begin_at_coordinator(call.build()?).await?;
        if response.status().is_success() {
            return Ok(spooled(response.into_body(), self.home().filter(|_| self.is_offline()).cloned()));
        }
        succeeded(&collected(response).await?).map(|()| stream::empty().boxed())
    }

    /// Sends a body of any size, in place of the call's own. Any answer is given back, a problem too.
    pub(crate) async fn upload(&mut self, call: Call, pieces: mpsc::Receiver<Bytes>) -> Result<Response<Bytes>> {
        // The pieces cannot be sent twice, so another request finds the coordinator first.
        if self.finds_it_running() {
            self.send(Call::new(Method::HEAD, "/v1/openapi.json")).await?;
        }
        collected(self.begin(call.build()?.map(|_| Upload::Pieces(pieces))).await?).await
    }

    /// Gives each page of a listing to `each`. `path` ends in `?` or `&`.
    pub(crate) async fn pages<T: DeserializeOwned>(
        &mut self,
        path: &str,
        mut each: impl FnMut(Vec<T>) -> Result<()>,
    ) -> Result<()> {
        self.pages_until(Method::GET, path, |page| each(page).map(ControlFlow::Continue)).await
    }

    /// The same, until `each` has had enough.
    pub(crate) async fn pages_until<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        mut each: impl FnMut(Vec<T>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut query = Some(String::new());
        while let Some(after) = query {
            let call = Call::new(method.clone(), format!("{path}{after}"));
            let response = if method.is_safe() { self.send_resuming(call).await } else { self.send(call).await };
            let page: Page<T> = parsed(&response?)?;
            let goes_on = each(page.items)?.is_continue();
            query = page.next.filter(|_| goes_on).map(|next| format!("after={}", escaped(next)));
        }
        Ok(())
    }

    /// The server's directory, unless it is reached by a URL.
    pub(crate) fn home(&self) -> Option<&Home> {
        if let Target::Dir(home) = &self.target { Some(home) } else { None }
    }

    pub(crate) fn check_exists(&self) -> Result<()> {
        self.home().map_or(Ok(()), Home::check_exists)
    }

    /// Whether there is a server to ask, as far as can be told without asking it.
    pub(crate) fn finds_it_running(&self) -> bool {
        self.members.are_known() || !matches!(&self.target, Target::Dir(home) if home.addresses().is_none())
    }

    /// After `patience`, the status that the metrics listener gives, if the server is still opening its data.
    pub(crate) fn status_while_starting(&self, patience: Duration) -> impl Future<Output = Option<StatusBody>> + use<> {
        let (http, home) = (self.http.clone(), self.home().cloned());
        async move {
            tokio::time::sleep(patience).await;
            let url = local_url(home?.addresses()?.metrics?) + "/status.json";
            let status: StatusBody = http.get(url).send().await.ok()?.json().await.ok()?;
            (status.state == State::Starting).then_some(status)
        }
    }

    async fn attempt(&mut self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        collected(self.begin_at_coordinator(request).await?).await
    }

    /// A standby has done nothing, so any request can be sent on from there, and can wait out a failover.
    /// So can a read that a coordinator has left unanswered.
    async fn begin_at_coordinator(&mut self, request: Request<Bytes>) -> Result<Response<Download>> {
        let (began, mut pause) = (Instant::now(), Duration::ZERO);
        loop {
            let answer = self.begin(request.clone().map(Upload::Whole)).await;
            let is_lost_read = request.method().is_safe() && answer.as_ref().is_err_and(|error| error.is::<NoAnswer>());
            if is_lost_read && self.follows && self.members.are_known() && began.elapsed() < RETRY_PATIENCE {
                self.route = None;
                tokio::time::sleep(FAILOVER_POLL).await;
                continue;
            }
            let response = answer?;
            let goes_on =
                self.follows && response.headers().contains_key(STANDBY_HEADER) && began.elapsed() < RETRY_PATIENCE;
            let Some(Route::Http { url, .. }) = self.route.as_mut().filter(|_| goes_on) else { return Ok(response) };
            tokio::time::sleep(std::mem::replace(&mut pause, FAILOVER_POLL)).await;
            match self.members.coordinator(&self.http, None).await {
                Some(coordinator) => *url = coordinator,
                None => {
                    let mut own = vec![url.clone()];
                    // A member in a directory is asked at its port for commands, and the roster has its API's.
                    own.extend(self.home().and_then(Home::addresses).map(|addresses| local_url(addresses.api)));
                    self.members.check_reach(&self.http, &own, response.headers()).await?;
                }
            }
        }
    }

    async fn begin(&mut self, mut request: Request<Upload>) -> Result<Response<Download>> {
        let response = match (self.find_route().await?, &self.route) {
            (Some(turn), _) => turn.ask(request.map(Upload::for_router)).await?,
            (None, Some(Route::Http { url, token })) => {
                let client = self.members.secure.as_ref().unwrap_or(&self.http);
                let watches = self.follows && self.members.are_known();
                if self.follows {
                    request.headers_mut().insert(FOLLOW_HEADER, HeaderValue::from_static("true"));
                }
                let response = tokio::select! {
                    response = http::send(client, url, token.as_deref(), request) => response?,
                    error = self.members.replaced(&self.http, url), if watches => return Err(error),
                };
                self.members.learn(response.headers(), token);
                response
            }
            (None, _) => unreachable!("a route to a stopped server comes with a turn"),
        };
        self.was_answered = true;
        Ok(response)
    }
}
