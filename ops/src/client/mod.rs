//! How a command reaches its server: over HTTP while that runs, and otherwise by opening the data
//! itself and calling the same routes. From a standby of a cluster it follows to the coordinator.

mod members;

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use axum::Router;
use axum::body::{Body, HttpBody};
use axum::http::{Method, Request, Response, StatusCode, header, request};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::StreamBody;
use hyper::body::Frame;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidepost_replicator::Mode;
use tokio::sync::mpsc;
use tower::ServiceExt;

use self::members::Members;
pub(crate) use self::members::OutOfReach;
use crate::api::shapes::{Page, ProblemBody, State, StatusBody};
use crate::api::{FOLLOW_HEADER, STANDBY_HEADER};
use crate::config::Config;
use crate::failure::NotDone;
use crate::home::{Home, Lock};
use crate::server::{Opening, Server, bind};

/// How long a command waits for a directory that another command has open.
pub(crate) const LOCK_PATIENCE: Duration = Duration::from_secs(30);
/// How long a request that is safe to repeat is tried again, and how much of that it gives a server
/// that has died to come back before it opens the directory itself.
const RETRY_PATIENCE: Duration = Duration::from_secs(30);
const RESTART_PATIENCE: Duration = Duration::from_secs(5);
/// A command that has had the data open for this long lets in whoever waits for it.
const TURN: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(25);
/// The time between looks for a cluster's next coordinator.
const FAILOVER_POLL: Duration = Duration::from_millis(50);

const UNTRUSTED: &str = "the server's certificate cannot be trusted; use a name that it covers, and set SSL_CERT_FILE to it or to its authority";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/').remove(b'@');

/// Text as it stands in a path or a query.
pub(crate) fn escaped(text: impl ToString) -> String {
    utf8_percent_encode(&text.to_string(), ESCAPED).to_string()
}

/// The server did not answer, so a write may or may not have been accepted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NoAnswer(String);

/// The body of an answer, as it arrives.
pub(crate) type Download = BoxStream<'static, Result<Bytes>>;

/// The body of a request.
enum Upload {
    Whole(Bytes),
    Pieces(mpsc::Receiver<Bytes>),
}

impl Upload {
    fn for_router(self) -> Body {
        match self {
            Self::Whole(bytes) => bytes.into(),
            Self::Pieces(pieces) => Body::new(streamed(pieces)),
        }
    }

    fn for_http(self) -> reqwest::Body {
        match self {
            Self::Whole(bytes) => bytes.into(),
            Self::Pieces(pieces) => reqwest::Body::wrap(streamed(pieces)),
        }
    }
}

fn streamed(mut pieces: mpsc::Receiver<Bytes>) -> impl HttpBody<Data = Bytes, Error = Infallible> + Send + Sync {
    StreamBody::new(stream::poll_fn(move |context| pieces.poll_recv(context)).map(|piece| Ok(Frame::data(piece))))
}

pub(crate) enum Target {
    Dir(Home),
    Url { url: String, token: Option<String> },
}

enum Route {
    Http { url: String, token: Option<String> },
    Opened(Arc<Server>, Router),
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
    found_at: Instant,
    http: reqwest::Client,
}

/// A request, which can be sent more than once.
pub(crate) struct Call {
    head: request::Builder,
    body: Bytes,
}

impl Call {
    pub(crate) fn new(method: Method, path: impl AsRef<str>) -> Self {
        Self { head: Request::builder().method(method).uri(path.as_ref()), body: Bytes::new() }
    }

    pub(crate) fn header(self, name: &'static str, value: impl ToString) -> Self {
        Self { head: self.head.header(name, value.to_string()), ..self }
    }

    pub(crate) fn body(self, content_type: impl ToString, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self.header("content-type", content_type) }
    }

    pub(crate) fn json(self, body: &impl Serialize) -> Result<Self> {
        Ok(self.body("application/json", serde_json::to_vec(body)?))
    }

    fn build(self) -> Result<Request<Bytes>> {
        self.head.body(self.body).context("the request cannot be written in HTTP")
    }
}

impl Client {
    pub(crate) fn new(target: Target) -> Result<Self> {
        let url = if let Target::Url { url, .. } = &target { Some(url.as_str()) } else { None };
        let (http, members) = (http_client(url.is_some_and(|url| url.starts_with("https:")))?, Members::new(url));
        Ok(Self {
            target,
            mode: Mode::Inspect,
            asks_for_turns: true,
            may_open: true,
            follows: true,
            members,
            route: None,
            found_at: Instant::now(),
            http,
        })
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
        if let Some(Route::Opened(server, _)) = self.route.take() {
            server.node.stop().await?;
        }
        Ok(())
    }

    /// Sends a request once. Any answer is given back, a problem too.
    pub(crate) async fn send(&mut self, call: Call) -> Result<Response<Bytes>> {
        self.attempt(call.build()?).await
    }

    /// Sends a request that is safe to repeat, and repeats it while the server does not answer.
    pub(crate) async fn send_patiently(&mut self, call: Call) -> Result<Response<Bytes>> {
        let (request, mut failing_since) = (call.build()?, None::<Instant>);
        loop {
            let result = self.attempt(request.clone()).await;
            let is_passing = match &result {
                Ok(response) => response.status() == StatusCode::SERVICE_UNAVAILABLE && !self.is_offline(),
                Err(error) => error.is::<NoAnswer>(),
            };
            let since = *failing_since.get_or_insert_with(Instant::now);
            if !is_passing || since.elapsed() > RETRY_PATIENCE {
                return result;
            }
            self.route = None;
            tokio::time::sleep(POLL).await;
            while !self.finds_it_running() && since.elapsed() < RESTART_PATIENCE {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    pub(crate) async fn get<T: DeserializeOwned>(&mut self, path: impl AsRef<str>) -> Result<T> {
        parsed(&self.send(Call::new(Method::GET, path)).await?)
    }

    pub(crate) async fn post<T: DeserializeOwned>(&mut self, path: impl AsRef<str>) -> Result<T> {
        parsed(&self.send(Call::new(Method::POST, path)).await?)
    }

    /// Gets an answer of any size. A stopped server stays open until the next request or [`Client::rest`].
    pub(crate) async fn download(&mut self, call: Call) -> Result<Download> {
        let response = self.begin_at_coordinator(call.build()?).await?;
        if response.status().is_success() {
            return Ok(response.into_body());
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
            let page: Page<T> = parsed(&self.send(Call::new(method.clone(), format!("{path}{after}"))).await?)?;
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
                None => self.members.check_reach(&self.http, url, response.headers()).await?,
            }
        }
    }

    async fn begin(&mut self, request: Request<Upload>) -> Result<Response<Download>> {
        self.take_turns().await?;
        let route = match self.route.take() {
            Some(route) => route,
            None => self.find().await.inspect(|_| self.found_at = Instant::now())?,
        };
        match self.route.insert(route) {
            Route::Opened(server, router) => {
                let (head, body) = router.clone().oneshot(request.map(Upload::for_router)).await?.into_parts();
                if head.status == StatusCode::SERVICE_UNAVAILABLE {
                    server.node.stop().await?;
                }
                Ok(Response::from_parts(head, body.into_data_stream().err_into().boxed()))
            }
            Route::Http { url, token } => {
                let (head, body) = request.into_parts();
                let mut request = self
                    .members
                    .secure
                    .as_ref()
                    .unwrap_or(&self.http)
                    .request(head.method, format!("{url}{}", head.uri))
                    .headers(head.headers)
                    .body(body.for_http());
                if let Some(token) = token {
                    request = request.bearer_auth(token);
                }
                if self.follows {
                    request = request.header(FOLLOW_HEADER, "true");
                }
                let mut answer = tokio::select! {
                    answer = request.send() => answer.map_err(|error| unanswered(url, error))?,
                    error = self.members.replaced(&self.http, url), if self.follows && self.members.are_known() => return Err(error),
                };
                self.members.learn(answer.headers(), token);
                let mut response = Response::new(());
                (*response.status_mut(), *response.headers_mut()) =
                    (answer.status(), std::mem::take(answer.headers_mut()));
                let body = stream::try_unfold(answer, async |mut answer| {
                    answer.chunk().await.map(|piece| piece.map(|piece| (piece, answer)))
                });
                let url = url.clone();
                Ok(response.map(|()| body.map_err(move |error| unanswered(&url, error)).boxed()))
            }
        }
    }

    async fn take_turns(&mut self) -> Result<()> {
        let Some(Route::Opened(server, _)) = self.route.as_ref().filter(|_| self.found_at.elapsed() > TURN) else {
            return Ok(());
        };
        let home = server.home.clone();
        if home.is_wanted() {
            self.rest().await?;
            let began = Instant::now();
            while home.is_wanted() && began.elapsed() < TURN {
                tokio::time::sleep(POLL).await;
            }
        }
        Ok(())
    }

    async fn find(&self) -> Result<Route> {
        if self.follows
            && let Some(url) = self.members.coordinator(&self.http, None).await
        {
            let token = self.home().and_then(|home| home.token().ok()).or_else(|| self.members.token.clone());
            return Ok(Route::Http { url, token });
        }
        let home = match &self.target {
            Target::Url { url, token } => return Ok(Route::Http { url: url.clone(), token: token.clone() }),
            Target::Dir(home) => home,
        };
        if self.members.are_known() && home.addresses().is_none() {
            let dir = home.dir.display();
            return Err(NoAnswer(format!("the member in {dir} has stopped, and no other is the coordinator")).into());
        }
        home.check_exists()?;
        let (began, mut waiting) = (Instant::now(), None);
        while began.elapsed() < LOCK_PATIENCE {
            if let Some(addresses) = home.addresses() {
                let url = local_url(addresses.commands.unwrap_or(addresses.api));
                return Ok(Route::Http { url, token: Some(home.token()?) });
            }
            if !self.may_open {
                return Err(NoAnswer(format!("the server in {} is not running", home.dir.display())).into());
            }
            if let Some(lock) = home.try_lock()? {
                drop(waiting);
                let server = self.open(home.clone(), lock).await?;
                return Ok(Route::Opened(server.clone(), crate::api::trusted(server)));
            }
            if !self.asks_for_turns {
                break;
            }
            waiting = Some(home.queue_up()?);
            tokio::time::sleep(POLL).await;
        }
        bail!(
            "another tidepost command has {} open; wait for it, or start the server so that both can use it",
            home.dir.display()
        )
    }

    async fn open(&self, home: Home, lock: Lock) -> Result<Arc<Server>> {
        let (config, mode) = (Config::load(&home.config, &[])?, self.mode);
        let listener = if mode == Mode::Serve { bind("link.listen", config.link_listen).await? } else { None };
        Server::open(Opening { listener, ..Opening::for_command(home, lock.into(), config, mode) }).await
    }
}

fn http_client(with_tls: bool) -> Result<reqwest::Client> {
    let http = reqwest::Client::builder().no_proxy().connect_timeout(Duration::from_secs(10));
    // Before the server would close an idle connection, so that no request meets it doing so.
    let http = http.pool_idle_timeout(Duration::from_secs(5));
    // The system's roots take time to load, and a machine may have none.
    if with_tls { http.build().context(UNTRUSTED) } else { Ok(http.tls_certs_only([]).build()?) }
}

async fn collected(response: Response<Download>) -> Result<Response<Bytes>> {
    let (head, body) = response.into_parts();
    let mut pieces: Vec<_> = body.try_collect().await?;
    Ok(Response::from_parts(head, if pieces.len() == 1 { pieces.swap_remove(0) } else { pieces.concat().into() }))
}

fn unanswered(url: &str, error: reqwest::Error) -> anyhow::Error {
    if error.is_builder() {
        return anyhow!("the request cannot be sent; check --url and TIDEPOST_TOKEN");
    }
    // rustls's error is inside I/O errors that do not give it as their source.
    match anyhow::Error::from(error).root_cause().to_string() {
        cause if cause.contains("certificate") => {
            anyhow!("{UNTRUSTED} ({})", cause.split(" {").next().unwrap_or_default())
        }
        cause if cause.contains("corrupt message") => {
            anyhow!("{url} does not speak TLS; use http://, or set api.cert there")
        }
        cause => NoAnswer(format!("the server at {url} did not answer ({cause}); check that it is running")).into(),
    }
}

fn local_url(mut listener: SocketAddr) -> String {
    if listener.ip().is_unspecified() {
        listener.set_ip(if listener.is_ipv4() {
            IpAddr::from(Ipv4Addr::LOCALHOST)
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("http://{listener}")
}

/// Turns a problem into the error that it describes.
pub(crate) fn succeeded(response: &Response<Bytes>) -> Result<()> {
    if response.status().is_success() {
        return Ok(());
    }
    let is_problem =
        response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/problem+json");
    match serde_json::from_slice::<ProblemBody>(response.body()).ok().filter(|_| is_problem) {
        Some(problem) if problem.rejected => Err(NotDone(problem.detail).into()),
        Some(problem) => Err(anyhow!(problem.detail)),
        None => bail!(
            "the answer was {}, and not Tidepost's; check that the address is the server's api.listen",
            response.status()
        ),
    }
}

pub(crate) fn parsed<'a, T: serde::Deserialize<'a>>(response: &'a Response<Bytes>) -> Result<T> {
    succeeded(response)?;
    serde_json::from_slice(response.body()).context("the server's answer is not what this release expects")
}
