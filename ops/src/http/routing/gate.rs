//! A member's API. It lets a request through to the server only while this member is sure to be the coordinator,
//! and lets none wait for ever on a member that is gone.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use tidepost_replicator::ClusterStatus;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use super::auth::{self, Bearer};
use crate::base::output::listed;
use crate::cluster::Member;
use crate::http::listener::Handler;
use crate::http::request::access::AdminKeeper;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::contract::{FOLLOW_HEADER, MEMBERS_HEADER, PROOF_HEADER, STANDBY_HEADER};
use crate::schema::{Coordinator, holds_role};

/// However short `api.wait` is, a member that has failed gets this long to leave the in-sync set.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// How often a request looks whether it can begin, and one that has begun whether it is held up.
const POLL_TO_BEGIN: Duration = Duration::from_millis(10);
const POLL_HELD_UP: Duration = Duration::from_millis(250);

const STATUS: &str = "/v1/admin/status";
const CLUSTER: &str = "/v1/admin/cluster";
/// These change the server's files in several steps, which must not be cut short between the journal and the node.
const EDITS: [&str; 3] = ["/v1/admin/peers", "/v1/admin/tokens", "/v1/admin/join"];

pub(crate) struct Gate {
    member: Arc<Member>,
    cluster_routes: Router,
    served: RwLock<Option<(Arc<Server>, Router)>>,
}

impl AdminKeeper for Member {
    fn admin(&self) -> blake3::Hash {
        Member::admin(self)
    }
}

impl Gate {
    pub(crate) fn new(member: Arc<Member>) -> Arc<Self> {
        let cluster_routes = crate::http::routing::routes::with_fallbacks(crate::http::admin::cluster::routes().into());
        Arc::new(Self { member, cluster_routes, served: RwLock::default() })
    }

    /// Lets requests through to this server, or with `None` to none.
    pub(crate) fn open_to(&self, server: Option<&Arc<Server>>) {
        let served = server.map(|server| (server.clone(), crate::http::routing::routes::router(server.clone())));
        *self.served.write().unwrap_or_else(PoisonError::into_inner) = served;
    }

    pub(crate) fn is_open(&self) -> bool {
        self.serving().is_some()
    }

    pub(crate) fn handler(self: Arc<Self>) -> Handler {
        Arc::new(move |request| Box::pin(self.clone().answer(request)))
    }

    async fn answer(self: Arc<Self>, request: Request) -> Response {
        if request.method() != Method::OPTIONS && self.may_lack_token(request.headers()).await {
            let detail = "this member does not know the token, and cannot ask a coordinator now; try again in a moment";
            return ([(header::CONNECTION, "close")], Problem::try_again(detail)).into_response();
        }
        let (member, follows) = (&self.member, request.headers().contains_key(FOLLOW_HEADER));
        let proof = (follows && request.method() == Method::OPTIONS).then(|| member.own_proof()).flatten();
        let route = |request, bearer| self.route(request, bearer, follows);
        let mut response = auth::answer(member.config(), member.admin(), &member.observer, request, route).await;
        if let Some(proof) = proof.and_then(|proof| HeaderValue::try_from(proof.to_string()).ok()) {
            response.headers_mut().insert(PROOF_HEADER, proof);
        }
        response
    }

    /// A standby learns of a new token a moment after the coordinator, and a client takes a `401` as final.
    async fn may_lack_token(&self, headers: &HeaderMap) -> bool {
        let (member, began) = (&self.member, Instant::now());
        while auth::shows_unknown_token(&member.config(), member.admin(), headers) && !self.is_open() {
            if began.elapsed() >= LEAST_PATIENCE {
                let status = member.cluster.status();
                let is_level = status.hears_coordinator && status.in_sync().any(|name| *name == status.member);
                return !is_level && member.config().api.auth;
            }
            sleep(POLL_TO_BEGIN).await;
        }
        false
    }

    async fn route(&self, request: Request, bearer: Bearer, follows: bool) -> Response {
        let mut response = self.dispatch(request, bearer, follows).await.into_response();
        for member in follows.then(|| self.member.cluster.status().members).into_iter().flatten() {
            // Only a hash, so that whoever is told cannot pass for that member.
            let check = blake3::hash(self.member.proof(&member.name, &member.api).as_bytes());
            if let Ok(value) = HeaderValue::try_from(format!("{check} {}", member.api)) {
                response.headers_mut().append(MEMBERS_HEADER, value);
            }
        }
        response
    }

    async fn dispatch(&self, mut request: Request, bearer: Bearer, follows: bool) -> Result<Response, Problem> {
        let (path, is_read) = (request.uri().path(), request.method().is_safe());
        if let Some(rest) = path.strip_prefix(CLUSTER) {
            let status = self.member.cluster.status();
            if !["", "/recover"].contains(&rest) && !holds_role(&status) {
                return Err(not_here(&status));
            }
            request.extensions_mut().insert(self.member.clone());
            return Ok(self.cluster_routes.clone().oneshot(request).await.into_response());
        }
        let (is_status, is_edit) = (is_read && path == STATUS, !is_read && EDITS.contains(&path));
        let own_status = (is_status && !follows).then_some(|| axum::Json(self.member.status()).into_response());
        let patience = self.member.config().api.wait.max(LEAST_PATIENCE);
        let (server, router) = match (self.serving(), own_status) {
            (None, Some(status)) => return Ok(status()),
            _ => self.wait_to_begin(is_read, patience).await?,
        };
        request.extensions_mut().insert(bearer.access(&server, self.member.clone()));
        let answer = async {
            let answer = router.oneshot(request);
            let failed = |error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error);
            if is_edit {
                tokio::spawn(answer).await.map_err(failed).into_response()
            } else {
                answer.await.into_response()
            }
        };
        let response = tokio::select! {
            biased;
            response = answer => response,
            problem = self.held_up(patience), if !is_status => {
                return Err(if is_read { problem } else { problem.and("this request may yet take effect") });
            }
        };
        // A write is answered only once every in-sync member has it. What was read may be out of date by now.
        let has_ended = || server.node.ended().now_or_never().is_some();
        match own_status {
            _ if !is_read || (server.node.is_serving() && !(response.status().is_server_error() && has_ended())) => {
                Ok(response)
            }
            Some(status) => Ok(status()),
            None => Err(not_here(&self.member.cluster.status())),
        }
    }

    fn serving(&self) -> Option<(Arc<Server>, Router)> {
        let served = self.served.read().unwrap_or_else(PoisonError::into_inner).clone();
        served.filter(|(server, _)| server.node.is_serving())
    }

    /// A write that cannot be made durable is not begun, since every read would then wait behind it.
    async fn wait_to_begin(&self, is_read: bool, patience: Duration) -> Result<(Arc<Server>, Router), Problem> {
        let began = Instant::now();
        loop {
            if let Some(served) =
                self.serving().filter(|_| is_read || self.member.cluster.status().waits_for.is_empty())
            {
                return Ok(served);
            }
            let status = self.member.cluster.status();
            if !holds_role(&status) || (began.elapsed() >= patience && status.waits_for.is_empty()) {
                return Err(not_here(&status));
            } else if began.elapsed() >= patience {
                return Err(waiting(&status).and("no new write is begun meanwhile").before_the_body());
            }
            sleep(POLL_TO_BEGIN).await;
        }
    }

    /// Returns once writes have waited for a member for all of this time.
    async fn held_up(&self, patience: Duration) -> Problem {
        let mut since = Instant::now();
        loop {
            sleep(POLL_HELD_UP).await;
            match self.member.cluster.status() {
                status if status.waits_for.is_empty() => since = Instant::now(),
                status if since.elapsed() >= patience => return waiting(&status),
                _ => {}
            }
        }
    }
}

fn waiting(status: &ClusterStatus) -> Problem {
    let detail = format!(
        "writes wait for {}, which must have each of them and does not answer; see `tidepost cluster status`",
        listed(&status.waits_for)
    );
    Problem::try_again(detail)
}

/// The answer to a request that has changed nothing, and so can be sent to the coordinator as it is.
fn not_here(status: &ClusterStatus) -> Problem {
    let (own, holder) = (&status.member, status.coordinator.as_ref());
    let holder = status.members.iter().find(|member| Some(&member.name) == holder && member.name != *own);
    let detail = match holder {
        _ if holds_role(status) => {
            format!("{own} is becoming the coordinator, or ceasing to be; try again in a moment")
        }
        Some(holder) => format!("{own} is a standby; the coordinator is {}, at {}", holder.name, holder.api),
        None => format!("{own} is a standby, and knows of no coordinator; try again, or see `tidepost cluster status`"),
    };
    let coordinator = holder.map(|holder| Coordinator { member: holder.name.clone(), url: holder.api.clone() });
    Problem::try_again(detail).with_header(STANDBY_HEADER, own).naming(coordinator).before_the_body()
}
