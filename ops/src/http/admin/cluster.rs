//! `/v1/admin/cluster`: shows and changes the membership of a cluster, one logical server on
//! several machines.
//!
//! The member that holds the role, a lease in the external role log, is the coordinator and serves
//! requests. The in-sync members have all that it has acknowledged, and the roster lists all
//! members. These routes do not need the data to be open. `routing::gate` lets the status and a
//! forced recovery through on any member, and the rest only on the one that holds the role. A
//! server that is in no cluster answers 409.

use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use tidepost_wire::MemberName;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::cluster::{Member, NOT_A_MEMBER};
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::schema::{ClusterBody, ForcedRecovery, HandedOver, MemberInvited, MemberRemoval};

/// The routes of this file. They take no state, so the gate can serve them without a server.
pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> OpenApiRouter<S> {
    OpenApiRouter::new()
        .routes(routes!(status))
        .routes(routes!(invite))
        .routes(routes!(hand_over))
        .routes(routes!(remove))
        .routes(routes!(recover))
}

/// The member that the request has reached, which the gate puts in the request's extensions.
struct ThisMember(Arc<Member>);

impl<S: Sync> FromRequestParts<S> for ThisMember {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        parts.extensions.get().cloned().map(Self).ok_or_else(|| Problem::conflict(NOT_A_MEMBER))
    }
}

/// Tell who the coordinator is, and which members are in sync.
#[utoipa::path(
    get, path = "/v1/admin/cluster", operation_id = "getCluster",
    responses((status = 200, description = "The cluster, as this member sees it", body = ClusterBody)),
)]
async fn status(ThisMember(own): ThisMember) -> Json<ClusterBody> {
    Json(own.describe())
}

/// The query of an invite.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InviteParams {
    /// The name that the new member is to have.
    #[param(value_type = String)]
    member: MemberName,
}

/// Make an invite, with which one machine can become a member, once and within an hour.
#[utoipa::path(
    post, path = "/v1/admin/cluster/invites", operation_id = "inviteMember",
    params(InviteParams),
    responses((status = 200, description = "The invite. Whoever uses it gets the server's key", body = MemberInvited)),
)]
async fn invite(
    ThisMember(own): ThisMember,
    Params(InviteParams { member }): Params<InviteParams>,
) -> Result<impl IntoResponse, Problem> {
    let invite = own.cluster.invite(member.clone())?.to_string();
    tracing::info!(%member, "an operator invited the member {member}");
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(MemberInvited { member, invite })))
}

/// The query of a handover.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct HandOverParams {
    /// The member that is to take over. By default, the first standby that is in sync.
    #[param(value_type = Option<String>)]
    member: Option<MemberName>,
}

/// Give the role to another member.
#[utoipa::path(
    post, path = "/v1/admin/cluster/handover", operation_id = "handOver",
    params(HandOverParams),
    responses((status = 200, description = "The role is free, and that member is about to serve", body = HandedOver)),
)]
async fn hand_over(
    ThisMember(own): ThisMember,
    Params(HandOverParams { member }): Params<HandOverParams>,
) -> Answer<HandedOver> {
    let from = own.cluster.status().member;
    let coordinator = own.cluster.hand_over(member).await?;
    tracing::info!("an operator handed the role over to {coordinator}");
    Ok(Json(HandedOver { from, coordinator }))
}

/// The query of a removal.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RemoveParams {
    #[param(value_type = String)]
    member: MemberName,
    /// Remove nobody, and tell who would stay in sync.
    #[serde(default)]
    dry_run: bool,
}

/// Take a member off the roster, and stop waiting for it.
#[utoipa::path(
    delete, path = "/v1/admin/cluster/members", operation_id = "removeMember",
    params(RemoveParams),
    responses((status = 200, description = "The removal is in the role log", body = MemberRemoval)),
)]
async fn remove(
    ThisMember(own): ThisMember,
    Params(RemoveParams { member, dry_run }): Params<RemoveParams>,
) -> Answer<MemberRemoval> {
    let status = own.cluster.status();
    let Some(listed) = status.members.iter().find(|listed| listed.name == member) else {
        let detail = format!("there is no member {member}; `tidepost cluster status` lists them");
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    };
    let in_sync: Vec<_> = status.in_sync().filter(|name| **name != member).cloned().collect();
    let least = status.min_in_sync.min(status.members.len() - 1);
    // The cluster checks a real removal itself. The other branches repeat its checks for a dry run.
    if !dry_run {
        own.cluster.remove(member.clone()).await?;
        tracing::info!(%member, "an operator removed the member {member}");
    } else if member == status.member {
        return Err(Problem::conflict(format!(
            "{member} is the coordinator; run `tidepost cluster handover` first"
        )));
    } else if listed.in_sync && in_sync.len() < least {
        return Err(Problem::conflict(format!(
            "without {member}, fewer than {least} members would be in sync; first let another catch up, or remove those that are not in sync"
        )));
    }
    Ok(Json(MemberRemoval { member, dry_run, in_sync }))
}

/// The query of a forced recovery.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RecoverParams {
    /// Must be true, since what was acknowledged may be lost.
    force: bool,
    /// Change nothing, and tell what may be lost.
    #[serde(default)]
    dry_run: bool,
}

/// Make this member the only one in sync, so that it takes the role with what it has.
///
/// The request first waits out the lease, and gets `409` if another member holds the role.
#[utoipa::path(
    post, path = "/v1/admin/cluster/recover", operation_id = "recoverCluster",
    params(RecoverParams),
    responses((status = 200, description = "What may be lost", body = ForcedRecovery)),
)]
async fn recover(
    ThisMember(own): ThisMember,
    Params(RecoverParams { force, dry_run }): Params<RecoverParams>,
) -> Answer<ForcedRecovery> {
    if !force {
        return Err(Problem::bad_request(
            "a recovery may lose what was acknowledged; send force=true to accept that",
        ));
    }
    let forced = own.cluster.recover(dry_run).await?;
    if !dry_run {
        tracing::warn!(
            may_lose = forced.may_lose,
            "an operator recovered the cluster by force, from this member"
        );
    }
    Ok(Json(ForcedRecovery::new(own.cluster.status().member, dry_run, forced)))
}
