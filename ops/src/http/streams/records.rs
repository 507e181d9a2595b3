//! `GET /v1/records`: one page of a stream's records, each with its version (its number in the
//! stream), the id of the write that made it, its origin (the server where that write was
//! submitted) and its time.
//!
//! Unlike `/v1/stream`, this always answers in JSON, can start at a plain version, and can include
//! tentative records, which the stream's host (the server that orders its writes) has put in order
//! but is not yet known to have on disk. Unlike in Raft, such a record is called applied before it
//! is committed. The feed and `queue show` write their records with the same [`Record`] and
//! [`Data`].

use std::sync::Arc;

use axum::extract::State;

use axum::response::Response;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidepost_replicator::{Enough, StoredDelta};
use tidepost_wire::{ContentType, Framing};
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::chunk::{mislabelled, size_of};
use super::reader::{Reader, Start, View};
use crate::http::request::access::Access;
use crate::http::request::parts::{self, Params, Stream};
use crate::http::response::json::{json_answer, json_bytes};
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{RecordsPage, time_text};

/// The number of records in a page, unless the client gives `limit`.
const DEFAULT_LIMIT: u64 = 1000;
/// The cap on `limit`.
const MOST_RECORDS: u64 = 100_000;
/// A page ends once it has about this many bytes of records.
const MOST_BYTES: usize = 8 << 20;

/// The query of `GET /v1/records`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct GetParams {
    /// Start after this version. The first record is version 1. By default, the page starts at the
    /// first record that is kept.
    after: Option<u64>,
    /// In place of `after`: the `offset` of an earlier page. The answer is 410 if that history has
    /// been replaced.
    offset: Option<String>,
    /// The most records to give: 1,000 by default, and at most 100,000.
    limit: Option<u64>,
    /// Also give what the host has applied and not yet committed.
    #[serde(default)]
    tentative: bool,
    /// How long to wait for a committed record, such as `20s`. At most 5 minutes.
    wait: Option<String>,
    /// With `false`, each record has only its `data` or `data_base64`, which is quicker.
    meta: Option<bool>,
}

/// One record with its metadata.
#[derive(Serialize, ToSchema)]
pub(crate) struct Record<'a> {
    /// The record's number in its stream, from 1.
    version: u64,
    /// The id of the delta that wrote the record.
    id: &'a str,
    /// The server at which the record was submitted.
    origin: &'a str,
    /// When the stream's host took the record, in RFC 3339.
    time: &'a str,
    /// A logical timestamp, above all that the origin and the host had seen.
    lamport: u64,
    /// False for a tentative record.
    committed: bool,
    #[serde(flatten)]
    data: Data<'a>,
}

/// The texts that all records of one delta show, written once so that each can borrow them.
pub(crate) struct DeltaTexts {
    id: String,
    time: String,
}

impl DeltaTexts {
    pub(crate) fn of(delta: &StoredDelta) -> Self {
        Self { id: delta.id.to_string(), time: time_text(delta.time) }
    }
}

impl<'a> Record<'a> {
    pub(crate) fn new(
        delta: &'a StoredDelta,
        texts: &'a DeltaTexts,
        version: u64,
        data: Data<'a>,
    ) -> Self {
        Self {
            version,
            id: &texts.id,
            origin: delta.origin.as_str(),
            time: &texts.time,
            lamport: delta.lamport,
            committed: delta.committed,
            data,
        }
    }
}

/// The size at which a page ends, given the request's `limit`.
pub(crate) fn enough(limit: Option<u64>) -> Enough {
    Enough { records: limit.unwrap_or(DEFAULT_LIMIT).min(MOST_RECORDS), bytes: MOST_BYTES }
}

/// A record's content. Exactly one of `data` and `data_base64` is present.
#[derive(Serialize, ToSchema)]
pub(crate) struct Data<'a> {
    /// The JSON value, or the text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Value, required = false)]
    data: Option<Readable<'a>>,
    /// The bytes of a record that is neither JSON nor UTF-8 text.
    #[serde(skip_serializing_if = "Option::is_none")]
    data_base64: Option<String>,
}

/// Content that can stand in JSON as it is.
#[derive(Serialize)]
#[serde(untagged)]
enum Readable<'a> {
    Json(&'a RawValue),
    Text(&'a str),
}

impl<'a> Data<'a> {
    pub(crate) fn new(content_type: &ContentType, record: &'a [u8]) -> Self {
        let data = match str::from_utf8(record) {
            Ok(text) if content_type.is_json() => {
                serde_json::from_str(text).ok().map(Readable::Json)
            }
            Ok(text) if content_type.is_text() => Some(Readable::Text(text)),
            _ => None,
        };
        Self { data_base64: data.is_none().then(|| BASE64.encode(record)), data }
    }

    /// The content of each of a delta's records, with its version.
    pub(crate) fn of_each(
        content_type: &ContentType,
        delta: &'a StoredDelta,
    ) -> Result<impl Iterator<Item = (u64, Self)> + use<'a>, Problem> {
        let records = &delta.records;
        let all = if content_type.is_json() && records.framing() == Framing::JsonArray {
            let of_value = |value| Self { data: Some(Readable::Json(value)), data_base64: None };
            records.split_json().map(|all| all.into_iter().map(of_value).collect::<Vec<_>>())
        } else {
            records
                .split()
                .map(|all| all.into_iter().map(|it| Self::new(content_type, it)).collect())
        };
        Ok((delta.version..).zip(all.map_err(|_| mislabelled(delta))?))
    }
}

/// Read records with their versions, ids, origins and times.
#[utoipa::path(
    get, path = "/v1/records/{*stream}", operation_id = "readRecords",
    params(GetParams, parts::AtHost),
    responses((status = 200, description = "A page", body = RecordsPage<Record>)),
)]
pub(crate) async fn get(
    State(server): State<Arc<Server>>,
    access: Access,
    Stream(stream): Stream,
    Params(GetParams { after, offset, limit, tentative, wait, meta }): Params<GetParams>,
) -> Result<Response, Problem> {
    let deadline = Instant::now() + parts::wait(wait.as_deref())?;
    let enough = enough(limit);
    let start = match (offset, after) {
        (Some(_), Some(_)) => {
            return Err(Problem::bad_request("give after or offset, and not both"));
        }
        (Some(offset), None) => Start::parse(&offset)?,
        (None, _) => Start::First,
    };
    let view = match (&wait, tentative) {
        (Some(_), _) => View::Live,
        (None, true) => View::Tentative,
        (None, false) => View::Committed,
    };
    let mut reader = Reader::open(server.clone(), access, stream, start, view).await?;
    if let Some(version) = after {
        reader.skip_to(version);
    }
    if view == View::Live {
        reader.wait(deadline).await?;
        // A wait that has brought no news leaves a head that may be out of date.
        if tentative || !reader.has_news() {
            reader.refresh(tentative).await?;
        }
    }
    let permit = server.read_budget.begin_read().await;
    let enough = permit.enough(enough);
    let deltas = reader.deltas(enough).await?;
    let encode = || {
        if meta == Some(false) {
            return page(&reader, &deltas, enough.records, |_, _, data| data);
        }
        let texts: Vec<_> = deltas.iter().map(DeltaTexts::of).collect();
        let record = |n: usize, version, data| Record::new(&deltas[n], &texts[n], version, data);
        page(&reader, &deltas, enough.records, record)
    };
    Ok(json_answer(permit.encode(size_of(&deltas), encode).await?))
}

/// Encodes the first `most` records of `deltas` that lie after the reader's position.
/// `record_of` makes each from the index of its delta, its version and its content.
fn page<'a, R: Serialize>(
    reader: &Reader,
    deltas: &'a [StoredDelta],
    most: u64,
    record_of: impl Fn(usize, u64, Data<'a>) -> R,
) -> Result<Vec<u8>, Problem> {
    let head = reader.head();
    let life = reader.life();
    let start = reader.position();
    let mut records = Vec::new();
    let mut last = None;
    for (n, delta) in deltas.iter().enumerate() {
        for (version, data) in Data::of_each(&life.content_type, delta)? {
            if version > start.version && version - start.version <= most {
                records.push(record_of(n, version, data));
                last = Some(version);
            }
        }
    }
    let next = last.map_or(start, |last| reader.offset_in(deltas, last));
    let page = RecordsPage {
        records,
        offset: Some(next.to_string()),
        version: head.state.mark.place.version,
        floor: head.floor(),
        hash: head.state.mark.hash.to_string(),
        content_type: life.content_type.clone(),
        incarnation: format!("{:016x}", life.incarnation.0),
        closed: life.closed,
        broken: head.broken.clone(),
    };
    Ok(json_bytes(&page))
}
