//! `GET /v1/admin/queue/ID`: describes one queued delta (write) in words, with its records if
//! asked.
//!
//! It only reads. A delta whose bytes are damaged is still shown, with the damage in place of its
//! content, so that an operator can decide what to do with it.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use tidepost_replicator::OpenedDelta;
use tidepost_wire::{Change, Condition, ContentType, Delta};
use utoipa::IntoParams;

use crate::http::request::parts::{Id, Params};
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::http::streams::records::Data;
use crate::schema::{Content, QueueDetail, QueueEntry, ReceiptBody};

/// The query of `queue show`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ShowParams {
    /// Also give the delta's records.
    #[serde(default)]
    payload: bool,
}

/// Show one queued delta.
#[utoipa::path(
    get, path = "/v1/admin/queue/{id}", operation_id = "showQueued",
    params(ShowParams),
    responses((status = 200, description = "The delta", body = QueueDetail)),
)]
pub(crate) async fn show(
    State(server): State<Arc<Server>>,
    Id(id): Id,
    Params(ShowParams { payload }): Params<ShowParams>,
) -> Answer<QueueDetail> {
    let Some(OpenedDelta { queued, delta, may_drop, .. }) = server.node.open_queued(id).await?
    else {
        let fate = match server.node.receipt(id, Default::default()).await? {
            Some(receipt) => format!("its receipt says: {}", ReceiptBody::from(&receipt).state),
            None => "`tidepost queue list` gives the ids".into(),
        };
        return Err(Problem::new(
            StatusCode::NOT_FOUND,
            format!("{id} is in no queue here; {fate}"),
        ));
    };
    Ok(Json(QueueDetail {
        entry: QueueEntry::from(&queued),
        may_drop,
        content: delta.as_ref().ok().map(content),
        payload: delta.as_ref().ok().filter(|_| payload).map(records),
        damage: delta.err().map(|error| error.to_string()),
    }))
}

/// Describes what a delta does, without its records.
fn content(delta: &Delta) -> Content {
    let (change, content_type) = match delta.change() {
        Change::Create { content_type, .. } => ("create", Some(content_type)),
        Change::Append { content_type, create: true, .. } => {
            ("create if missing, append", Some(content_type))
        }
        Change::Append { content_type, .. } => ("append", Some(content_type)),
        Change::Close => ("close", None),
        Change::Delete => ("delete", None),
        _ => ("change", None),
    };
    let and_close =
        if content_type.is_some() && delta.change().ends_stream() { ", close" } else { "" };
    Content {
        change: format!("{change}{and_close}"),
        content_type: content_type.cloned(),
        records: delta.records().count(),
        bytes: delta.records().body().len() as u64,
        has_idempotency_key: delta.idempotency_key().is_some(),
        conditions: delta.conditions().iter().filter_map(condition_text).collect(),
    }
}

/// A condition in words. Returns `None` for a kind that is not shown.
fn condition_text(condition: &Condition) -> Option<String> {
    match condition {
        Condition::AtTail { version, .. } => Some(format!("only at version {version}")),
        Condition::Producer(producer) => {
            Some(format!("as number {} of a producer's epoch {}", producer.seq, producer.epoch))
        }
        Condition::Sequence(sequence) => {
            Some(format!("with the sequence {}", sequence.escape_ascii()))
        }
        Condition::Expired { .. } => Some("for its expiry".into()),
        _ => None,
    }
}

/// The JSON of each record. A body that cannot be divided into records is given whole, as binary.
fn records(delta: &Delta) -> Vec<Box<RawValue>> {
    let content_type = content(delta).content_type.unwrap_or_else(ContentType::binary);
    let mut records = Vec::new();
    let split = delta.records().for_each(|record| records.push(Data::new(&content_type, record)));
    if split.is_err() {
        records = vec![Data::new(&ContentType::binary(), delta.records().body())];
    }
    records
        .iter()
        .map(|data| to_raw_value(data).expect("a record is text, or JSON that was checked"))
        .collect()
}
