//! `/v1/roles`: leader election for an application's workers.
//!
//! A role is a named lock with a lease. Each worker sends heartbeats, and the answer says whether
//! it holds the role. `state::elections` times the leases and decides, and the role is stored in
//! the stream `roles/ROLE`. A token needs permission to read that stream to see the role, and
//! permission to append to it to take part. A `run` is a random id of one process of a worker, so
//! that a restarted worker is not taken for the holder.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use serde::Deserialize;
use tidepost_replicator::{Election, Worker};
use tidepost_wire::MemberName;
use utoipa::IntoParams;

use crate::config::parse_duration;
use crate::http::request::access::Access;
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::elections;
use crate::http::state::role_stream::RoleStream;
use crate::http::state::server::Server;
use crate::schema::{HeartbeatBody, RoleBody};

/// The leases that a worker may ask for.
const LEASES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(24 * 3600);
/// The longest `run`, the text that tells one process of a worker from the next.
const RUN_BYTES: usize = 128;

/// Parses a lease, for a heartbeat or for `tidepost role run`.
pub(crate) fn parse_lease(text: &str) -> Result<Duration, String> {
    let lease = parse_duration(text)?;
    LEASES.contains(&lease).then_some(lease).ok_or_else(|| "give a lease from 1s to 24h".into())
}

/// The role and the worker that the path names. It is extracted only if the sender has the grant.
pub(crate) struct RolePath {
    stream: RoleStream,
    /// `None` on the route that names no worker.
    member: Option<MemberName>,
}

impl FromRequestParts<Arc<Server>> for RolePath {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, Problem> {
        let path = Path::<BTreeMap<String, String>>::from_request_parts(parts, server).await;
        let Path(names) =
            path.map_err(|_| Problem::bad_request("the path is not percent-encoded UTF-8"))?;
        let stream =
            RoleStream::new(server, names.get("role").map_or("", String::as_str).parse()?)?;
        let access = Access::from_request_parts(parts, server).await?;
        let (is_granted, flag) = match parts.method {
            Method::GET | Method::HEAD => (access.may_read(&stream.name), "--read"),
            _ => (access.may_append(&stream.name), "--append"),
        };
        if !is_granted {
            let detail = format!(
                "this token may not do that to the role; use one that was added with {flag} for {}",
                stream.name
            );
            return Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("not_granted"));
        }
        Ok(Self { stream, member: names.get("member").map(|name| name.parse()).transpose()? })
    }
}

/// The query of a heartbeat.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct HeartbeatParams {
    /// Random text of up to 128 bytes, which a process chooses when it starts, and anew after it
    /// has lost the role.
    run: String,
    /// How long the role stays with its holder after a heartbeat: from `1s` to `24h`, and `10s` by
    /// default.
    lease: Option<String>,
}

/// The query with which a worker leaves.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct LeaveParams {
    /// The `run` that the worker sent with its heartbeats.
    run: String,
}

/// Identifies one process of a worker, by its name and a hash of its `run`.
fn worker(member: Option<MemberName>, run: &str) -> Result<Worker, Problem> {
    let bad = || {
        Problem::bad_request(format!(
            "name a member, and give run 1 to {RUN_BYTES} bytes of random text"
        ))
    };
    let member = member.filter(|_| (1..=RUN_BYTES).contains(&run.len())).ok_or_else(bad)?;
    let start =
        *blake3::hash(run.as_bytes()).as_bytes().first_chunk().expect("a hash has 32 bytes");
    Ok(Worker { member, run: u64::from_be_bytes(start) })
}

fn described(election: &Election, now: Duration) -> RoleBody {
    RoleBody::new(election.role(), election.expires_in(now))
}

/// Tell who holds a role, and who stands by. A role that was never used has neither.
#[utoipa::path(
    get, path = "/v1/roles/{role}", operation_id = "showRole",
    responses((status = 200, description = "The role", body = RoleBody)),
)]
pub(crate) async fn show(
    State(server): State<Arc<Server>>,
    RolePath { stream, .. }: RolePath,
) -> Answer<RoleBody> {
    let (_, role) = stream.read().await?;
    Ok(Json(match server.elections.peek(role.clone()).await {
        Some(election) => described(&election, server.elections.now()),
        None => RoleBody::new(&role, None),
    }))
}

/// Send a heartbeat: register, renew the lease, or claim the role when this member's turn has come.
#[utoipa::path(
    put, path = "/v1/roles/{role}/members/{member}", operation_id = "sendHeartbeat",
    params(HeartbeatParams),
    responses((status = 200, description = "Whether the sender holds the role", body = HeartbeatBody)),
)]
pub(crate) async fn heartbeat(
    State(server): State<Arc<Server>>,
    RolePath { stream, member }: RolePath,
    Params(HeartbeatParams { run, lease }): Params<HeartbeatParams>,
) -> Answer<HeartbeatBody> {
    let lease = parse_lease(lease.as_deref().unwrap_or("10s"));
    let lease = lease.map_err(|why| Problem::bad_request(format!("lease: {why}")))?;
    let worker = worker(member, &run)?;
    let sender = worker.clone();
    let election = elections::decide(&server, stream, move |election, now| {
        election.heartbeat(now, &sender, lease).map_err(Problem::conflict)
    });
    let election = election.await?;
    let now = server.elections.now();
    Ok(Json(HeartbeatBody {
        holds: worker.holds(election.role()),
        next_in_ms: election.next_heartbeat_in(now, &worker).as_micros().div_ceil(1000) as u64,
        role: described(&election, now),
    }))
}

/// Leave the roster, and release the role if this run holds it.
#[utoipa::path(
    delete, path = "/v1/roles/{role}/members/{member}", operation_id = "leaveRole",
    params(LeaveParams),
    responses((status = 200, description = "The role as it is now", body = RoleBody)),
)]
pub(crate) async fn leave(
    State(server): State<Arc<Server>>,
    RolePath { stream, member }: RolePath,
    Params(LeaveParams { run }): Params<LeaveParams>,
) -> Answer<RoleBody> {
    let worker = worker(member, &run)?;
    let election =
        elections::decide(&server, stream, move |election, _| Ok(election.leave(&worker))).await?;
    Ok(Json(described(&election, server.elections.now())))
}
