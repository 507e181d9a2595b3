//! Records with all that is known of each, and receipts.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidepost_replicator::{Enough, StoredDelta};
use tidepost_wire::ContentType;

use super::Problem;
use super::access::Access;
use super::request::{self, Id, Params, Stream};
use super::shapes::{ReceiptBody, RecordsPage, time_text};
use crate::server::Server;

const DEFAULT_LIMIT: u64 = 1000;
const MOST_RECORDS: u64 = 100_000;
const MOST_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
pub(super) struct GetParams {
    #[serde(default)]
    after: u64,
    limit: Option<u64>,
    #[serde(default)]
    tentative: bool,
}

#[derive(Serialize)]
struct Record<'a> {
    version: u64,
    id: String,
    origin: &'a str,
    time: String,
    lamport: u64,
    committed: bool,
    #[serde(flatten)]
    data: Data<'a>,
}

#[derive(Serialize)]
pub(super) enum Data<'a> {
    #[serde(rename = "data")]
    Json(&'a RawValue),
    #[serde(rename = "data")]
    Text(&'a str),
    #[serde(rename = "data_base64")]
    Binary(String),
}

impl<'a> Data<'a> {
    pub(super) fn new(content_type: &ContentType, record: &'a [u8]) -> Self {
        let readable = match str::from_utf8(record) {
            Ok(text) if content_type.is_json() => serde_json::from_str(text).ok().map(Self::Json),
            Ok(text) if content_type.is_text() => Some(Self::Text(text)),
            _ => None,
        };
        readable.unwrap_or_else(|| Self::Binary(BASE64.encode(record)))
    }
}

pub(super) async fn get(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(GetParams { after, limit, tentative }): Params<GetParams>,
) -> Result<Response, Problem> {
    let head = server.node.head(stream, tentative).await?;
    let (life, limit) = (request::life(&server, &head)?, limit.unwrap_or(DEFAULT_LIMIT).min(MOST_RECORDS));
    let deltas = server.node.read(&head, after, Enough { records: limit, bytes: MOST_BYTES }).await?;
    let mut records = Vec::new();
    each_record(&deltas, after, |delta, version, record| {
        if version - after <= limit {
            let StoredDelta { id, origin, time, lamport, committed, .. } = delta;
            let (id, origin, time, data) =
                (id.to_string(), origin.as_str(), time_text(*time), Data::new(&life.content_type, record));
            records.push(Record { version, id, origin, time, lamport: *lamport, committed: *committed, data });
        }
    })?;
    let page = RecordsPage {
        records,
        version: head.state.mark.place.version,
        hash: head.state.mark.hash.to_string(),
        content_type: life.content_type.clone(),
        incarnation: format!("{:016x}", life.incarnation.0),
        broken: head.broken.clone(),
    };
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(page)).into_response())
}

/// Calls `each` with every record after version `after`, its delta and its version.
pub(super) fn each_record<'a>(
    deltas: &'a [StoredDelta],
    after: u64,
    mut each: impl FnMut(&'a StoredDelta, u64, &'a [u8]),
) -> Result<(), Problem> {
    for delta in deltas {
        let mut version = delta.version;
        let divided = delta.records.for_each(|record| {
            if version > after {
                each(delta, version, record);
            }
            version += 1;
        });
        if divided.is_err() || version - delta.version != u64::from(delta.records.count()) {
            let detail =
                format!("the host committed {} with records that are not what it says; ask its operator", delta.id);
            return Err(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail));
        }
    }
    Ok(())
}

#[derive(Deserialize)]
pub(super) struct ReceiptParams {
    wait: Option<String>,
}

pub(super) async fn receipt(
    State(server): State<Arc<Server>>,
    access: Access,
    Id(id): Id,
    Params(ReceiptParams { wait }): Params<ReceiptParams>,
) -> Result<Json<ReceiptBody>, Problem> {
    let wait = request::duration("wait", wait.as_deref())?;
    // Before the wait too, whose length would tell a stranger when the delta settled.
    if !wait.is_zero()
        && let Some(receipt) = server.node.receipt(id, Duration::ZERO).await?
    {
        access.check_receipt(&receipt.stream)?;
    }
    let Some(receipt) = server.node.receipt(id, wait).await? else {
        let detail = format!("there is no receipt {id} here; ask the server that accepted the delta, or its host");
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    };
    access.check_receipt(&receipt.stream)?;
    Ok(Json(ReceiptBody::from(&receipt)))
}
