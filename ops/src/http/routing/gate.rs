//! The entrance to the API on a member of a cluster, which is one server on several machines.
//!
//! Only the coordinator, the member that holds the role (a lease), has the data open, and a member
//! may gain or lose the role at any time. The [`Gate`] lets a request through to the data only
//! while this member is sure to be the coordinator, and checks that again after a read, so that no
//! stale data is served. A standby answers 503 and names the coordinator, except that any member
//! gives its own status and serves `GET /v1/admin/cluster` and a forced recovery.
//!
//! A write is acknowledged only once every in-sync member has it, as in Kafka. If one of those is
//! gone, a write that has begun waits for its outcome. Any other request waits for a bounded time,
//! and then gets 503.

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

use super::bearer::{self, Bearer};
use super::{admission, routes};
use crate::base::wording::listed;
use crate::cluster::Member;
use crate::http::listener::Handler;
use crate::http::request::access::AdminHashSource;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::contract::{FOLLOW_HEADER, MEMBERS_HEADER, PROOF_HEADER, STANDBY_HEADER};
use crate::schema::{Coordinator, holds_role};

/// However short `api.wait` is, a member that has failed gets this long to leave the in-sync set.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// How often a request that waits looks whether it can begin.
const POLL_TO_BEGIN: Duration = Duration::from_millis(10);
/// How often a request that has begun looks whether writes are waiting for a member.
const POLL_BLOCKED: Duration = Duration::from_millis(250);

/// The route for which every member can give an answer of its own.
const STATUS: &str = "/v1/admin/status";
/// The prefix of the routes that need no open server.
const CLUSTER: &str = "/v1/admin/cluster";
/// The routes that change the server's files in several steps. They run on a task of their own, so
/// that a client that leaves cannot cut them short between the cluster's journal and the node.
const EDITS: [&str; 3] = ["/v1/admin/peers", "/v1/admin/tokens", "/v1/admin/join"];

/// The API as the network sees it, on a member of a cluster.
pub(crate) struct Gate {
    member: Arc<Member>,
    /// The routes under [`CLUSTER`].
    cluster_routes: Router,
    /// The open server, while this member is the coordinator.
    served: RwLock<Option<Served>>,
}

/// An open server, and the routes over it.
#[derive(Clone)]
struct Served {
    server: Arc<Server>,
    router: Router,
}

impl AdminHashSource for Member {
    fn admin(&self) -> blake3::Hash {
        Member::admin(self)
    }
}

impl Gate {
    pub(crate) fn new(member: Arc<Member>) -> Arc<Self> {
        let cluster_routes = routes::with_fallbacks(crate::http::admin::cluster::routes().into());
        Arc::new(Self { member, cluster_routes, served: RwLock::default() })
    }

    /// Lets requests through to `server`, or with `None` closes the gate.
    pub(crate) fn open_to(&self, server: Option<&Arc<Server>>) {
        let served = server.map(|server| Served {
            server: server.clone(),
            router: routes::router(server.clone()),
        });
        *self.served.write().unwrap_or_else(PoisonError::into_inner) = served;
    }

    /// Whether a request would reach a server now.
    pub(crate) fn is_open(&self) -> bool {
        self.serving().is_some()
    }

    /// The function that a listener calls for each request.
    pub(crate) fn handler(self: Arc<Self>) -> Handler {
        Arc::new(move |request| Box::pin(self.clone().answer(request)))
    }

    async fn answer(self: Arc<Self>, request: Request) -> Response {
        if request.method() != Method::OPTIONS && self.may_lack_token(request.headers()).await {
            let detail = "this member does not know the token, and cannot ask a coordinator now; try again in a moment";
            return ([(header::CONNECTION, "close")], Problem::try_again(detail)).into_response();
        }
        let member = &self.member;
        let follows = request.headers().contains_key(FOLLOW_HEADER);
        let proof =
            if follows && request.method() == Method::OPTIONS { member.own_proof() } else { None };
        let route = |request, bearer| self.route(request, bearer, follows);
        let mut response =
            admission::answer(member.config(), member.admin(), &member.observer, request, route)
                .await;
        if let Some(proof) = proof.and_then(|proof| HeaderValue::try_from(proof.to_string()).ok()) {
            response.headers_mut().insert(PROOF_HEADER, proof);
        }
        response
    }

    /// Whether the request's token may be valid although this member does not know it. A standby
    /// learns of a new token a moment after the coordinator, and a client takes a 401 as final. So
    /// this waits a moment for the token, and then says yes unless the member is known to be up to
    /// date.
    async fn may_lack_token(&self, headers: &HeaderMap) -> bool {
        let member = &self.member;
        let began = Instant::now();
        while bearer::shows_unknown_token(&member.config(), member.admin(), headers)
            && !self.is_open()
        {
            if began.elapsed() >= LEAST_PATIENCE {
                let status = member.cluster.status();
                let is_up_to_date =
                    status.hears_coordinator && status.in_sync().any(|name| *name == status.member);
                // With `api.auth` off, an application's request needs no token, so it is not held
                // up any longer.
                return !is_up_to_date && member.config().api.auth;
            }
            sleep(POLL_TO_BEGIN).await;
        }
        false
    }

    /// Answers an admitted request. A command that `follows` the coordinator is also told of all
    /// members. A member's proof is a value that only members can compute, by which the command
    /// recognises the coordinator before it sends its token.
    async fn route(&self, request: Request, bearer: Bearer, follows: bool) -> Response {
        let mut response = self.dispatch(request, bearer, follows).await.into_response();
        if !follows {
            return response;
        }
        for member in self.member.cluster.status().members {
            // The client gets only a hash of the proof, so that it cannot pass for that member.
            let check = blake3::hash(self.member.proof(&member.name, &member.api).as_bytes());
            if let Ok(value) = HeaderValue::try_from(format!("{check} {}", member.api)) {
                response.headers_mut().append(MEMBERS_HEADER, value);
            }
        }
        response
    }

    /// Sends a request to the cluster's routes or to the server, or says where else to send it.
    async fn dispatch(
        &self,
        mut request: Request,
        bearer: Bearer,
        follows: bool,
    ) -> Result<Response, Problem> {
        let path = request.uri().path();
        if let Some(rest) = path.strip_prefix(CLUSTER) {
            let status = self.member.cluster.status();
            // The cluster's status and a forced recovery must work while nobody holds the role.
            if !["", "/recover"].contains(&rest) && !holds_role(&status) {
                return Err(not_here(&status));
            }
            request.extensions_mut().insert(self.member.clone());
            return Ok(self.cluster_routes.clone().oneshot(request).await.into_response());
        }
        let is_read = request.method().is_safe();
        let is_status = is_read && path == STATUS;
        let is_edit = !is_read && EDITS.contains(&path);
        // A command that follows the coordinator wants the coordinator's status, and not a
        // standby's.
        let takes_own_status = is_status && !follows;
        let patience = self.member.config().api.wait.max(LEAST_PATIENCE);
        if takes_own_status && !self.is_open() {
            return Ok(self.own_status());
        }
        let Served { server, router } = self.wait_to_begin(is_read, patience).await?;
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
            // A write that has begun waits for its outcome. Clients take a 503 to mean that nothing
            // was done, and would send it again.
            problem = self.blocked_too_long(patience), if is_read && !is_status => {
                return Err(problem);
            }
        };
        // A write is answered only once every in-sync member has it, so its answer stands.
        if !is_read || read_still_stands(&server, &response) {
            Ok(response)
        } else if takes_own_status {
            Ok(self.own_status())
        } else {
            Err(not_here(&self.member.cluster.status()))
        }
    }

    /// The status of this member, which needs no open server.
    fn own_status(&self) -> Response {
        axum::Json(self.member.status()).into_response()
    }

    /// The open server, if this member is still sure to be the coordinator.
    fn serving(&self) -> Option<Served> {
        let served = self.served.read().unwrap_or_else(PoisonError::into_inner).clone();
        served.filter(|served| served.server.node.is_serving())
    }

    /// Waits for up to `patience` until the server can take the request. A write that cannot be
    /// made durable is not begun, since every read would then wait behind it.
    async fn wait_to_begin(&self, is_read: bool, patience: Duration) -> Result<Served, Problem> {
        let began = Instant::now();
        loop {
            if let Some(served) = self
                .serving()
                .filter(|_| is_read || self.member.cluster.status().waits_for.is_empty())
            {
                return Ok(served);
            }
            let status = self.member.cluster.status();
            if !holds_role(&status) || (began.elapsed() >= patience && status.waits_for.is_empty())
            {
                return Err(not_here(&status));
            } else if began.elapsed() >= patience {
                return Err(waiting(&status)
                    .and("no new write is begun meanwhile")
                    .before_the_body());
            }
            sleep(POLL_TO_BEGIN).await;
        }
    }

    /// Returns once writes have waited for a member for all of `patience`, without a break.
    async fn blocked_too_long(&self, patience: Duration) -> Problem {
        let mut since = Instant::now();
        loop {
            sleep(POLL_BLOCKED).await;
            match self.member.cluster.status() {
                status if status.waits_for.is_empty() => since = Instant::now(),
                status if since.elapsed() >= patience => return waiting(&status),
                _ => {}
            }
        }
    }
}

/// Whether the answer to a read may be sent. If another member may have taken over meanwhile, the
/// data may be out of date, and an error from a node that has ended says nothing of the request.
fn read_still_stands(server: &Server, response: &Response) -> bool {
    let has_ended = || server.node.ended().now_or_never().is_some();
    server.node.is_serving() && !(response.status().is_server_error() && has_ended())
}

/// The answer while writes wait for an in-sync member that does not respond.
fn waiting(status: &ClusterStatus) -> Problem {
    let detail = format!(
        "writes wait for {}, which must have each of them and does not answer; see `tidepost cluster status`",
        listed(&status.waits_for)
    );
    Problem::try_again(detail)
}

/// The answer to a request that has changed nothing, and so can be sent to the coordinator as it
/// is.
fn not_here(status: &ClusterStatus) -> Problem {
    let own = &status.member;
    let holder = status.coordinator.as_ref();
    let holder =
        status.members.iter().find(|member| Some(&member.name) == holder && member.name != *own);
    let detail = match holder {
        _ if holds_role(status) => {
            format!("{own} is becoming the coordinator, or ceasing to be; try again in a moment")
        }
        Some(holder) => {
            format!("{own} is a standby; the coordinator is {}, at {}", holder.name, holder.api)
        }
        None => format!(
            "{own} is a standby, and knows of no coordinator; try again, or see `tidepost cluster status`"
        ),
    };
    let coordinator =
        holder.map(|holder| Coordinator { member: holder.name.clone(), url: holder.api.clone() });
    Problem::try_again(detail)
        .with_header(STANDBY_HEADER, own)
        .with_coordinator(coordinator)
        .before_the_body()
}
