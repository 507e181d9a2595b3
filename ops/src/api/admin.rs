//! `/v1/admin`: the operations behind the commands.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use data_encoding::BASE64URL_NOPAD;
use serde::Deserialize;
use tidepost_replicator::{Error, Head, Mode, QueueCursor};
use tidepost_wire::{Pattern, ServerName, StreamRef, decode, encode};

use super::Problem;
use super::request::{self, Params};
use super::shapes::{Page, QueueEntry, StatusBody, StreamEntry, VerifyEntry};
use crate::server::Server;

type Answer<T> = Result<Json<T>, Problem>;

pub(super) async fn status(State(server): State<Arc<Server>>) -> Answer<StatusBody> {
    Ok(Json(StatusBody::new(&server.node.status().await?, server.mode == Mode::Serve)))
}

#[derive(Deserialize)]
pub(super) struct StreamsParams {
    after: Option<String>,
    /// Only this one.
    stream: Option<String>,
}

async fn heads(server: &Server, params: StreamsParams) -> Result<Page<Head>, Problem> {
    if let Some(stream) = params.stream {
        let head = server.node.head(StreamRef::parse(&stream, &server.config().api.default_host)?, false).await?;
        if head.broken.is_none() {
            request::life(server, &head)?;
        }
        return Ok(Page { items: vec![head], next: None });
    }
    let items = server.node.streams(params.after.map(|after| after.parse()).transpose()?).await?;
    Ok(Page { next: items.last().map(|last| last.stream.to_string()), items })
}

pub(super) async fn streams(
    State(server): State<Arc<Server>>,
    Params(params): Params<StreamsParams>,
) -> Answer<Page<StreamEntry>> {
    let Page { items, next } = heads(&server, params).await?;
    Ok(Json(Page { items: items.iter().filter_map(StreamEntry::new).collect(), next }))
}

pub(super) async fn verify(
    State(server): State<Arc<Server>>,
    Params(params): Params<StreamsParams>,
) -> Answer<Page<VerifyEntry>> {
    let (Page { items: heads, next }, mut items) = (heads(&server, params).await?, Vec::new());
    for head in heads {
        let (verified, error) = match server.node.verify(&head).await {
            Ok(verified) => (verified, head.broken.as_ref().map(|reason| format!("it is broken: {reason}"))),
            Err(Error::Store(damage)) => (Default::default(), Some(damage.to_string())),
            Err(error) => return Err(error.into()),
        };
        items.push(VerifyEntry::new(&head, verified, error));
    }
    Ok(Json(Page { items, next }))
}

#[derive(Deserialize)]
pub(super) struct QueueParams {
    after: Option<String>,
    peer: Option<ServerName>,
    /// A pattern, which may end in `@HOST`.
    stream: Option<String>,
    #[serde(default)]
    dead: bool,
}

pub(super) async fn queue(
    State(server): State<Arc<Server>>,
    Params(params): Params<QueueParams>,
) -> Answer<Page<QueueEntry>> {
    let cursor = match &params.after {
        Some(after) => BASE64URL_NOPAD.decode(after.as_bytes()).ok().and_then(|bytes| decode(&bytes).ok()),
        None => Some(if params.dead { QueueCursor::dead_letters() } else { QueueCursor::start() }),
    };
    let cursor = cursor.ok_or_else(|| Problem::bad_request("after is not the `next` of an earlier page"))?;
    let streams = params.stream.as_deref().unwrap_or("*");
    let (pattern, host): (Pattern, Option<ServerName>) = match streams.rsplit_once('@') {
        Some((pattern, host)) => (pattern.parse()?, Some(host.parse()?)),
        None => (streams.parse()?, None),
    };
    let (mut deltas, next) = server.node.list_queues(cursor).await?;
    deltas.retain(|delta| params.peer.as_ref().is_none_or(|peer| *peer == delta.peer));
    deltas.retain(|delta| {
        pattern.matches(&delta.stream.name) && host.as_ref().is_none_or(|host| *host == delta.stream.host)
    });
    let next = next.map(|cursor| BASE64URL_NOPAD.encode(&encode(&cursor)));
    Ok(Json(Page { items: deltas.iter().map(QueueEntry::from).collect(), next }))
}

pub(super) async fn pause(State(server): State<Arc<Server>>) -> Answer<()> {
    Ok(Json(server.node.set_paused(true).await?))
}

pub(super) async fn resume(State(server): State<Arc<Server>>) -> Answer<()> {
    Ok(Json(server.node.set_paused(false).await?))
}
