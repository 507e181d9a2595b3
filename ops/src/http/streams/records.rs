//! `/v1/records`: records with all that is known of each.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidepost_replicator::{Enough, StoredDelta};
use tidepost_wire::ContentType;
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::reader::{Reader, Start, View};
use crate::http::request::access::Access;
use crate::http::request::parts::{self, Params, Stream};
use crate::http::response::json::{json_answer, json_bytes};
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{RecordsPage, time_text};

const DEFAULT_LIMIT: u64 = 1000;
const MOST_RECORDS: u64 = 100_000;
const MOST_BYTES: usize = 8 << 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct GetParams {
    /// A version. The first record is version 1. Without it, the page starts at the first record that is kept.
    after: Option<u64>,
    /// In the place of `after`: the `offset` of an earlier page. It gets 410 if that history has been replaced.
    offset: Option<String>,
    /// 1,000 by default, and at most 100,000.
    limit: Option<u64>,
    /// Also give what the host has applied and not yet committed.
    #[serde(default)]
    tentative: bool,
    /// How long to wait for a committed record, such as `20s`. At most 5 minutes.
    wait: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Record<'a> {
    version: u64,
    id: String,
    origin: &'a str,
    time: String,
    lamport: u64,
    committed: bool,
    #[serde(flatten)]
    data: Data<'a>,
}

impl<'a> Record<'a> {
    pub(crate) fn new(delta: &'a StoredDelta, version: u64, content_type: &ContentType, data: &'a [u8]) -> Self {
        let StoredDelta { id, origin, time, lamport, committed, .. } = delta;
        let (id, origin, time, data) =
            (id.to_string(), origin.as_str(), time_text(*time), Data::new(content_type, data));
        Self { version, id, origin, time, lamport: *lamport, committed: *committed, data }
    }
}

/// When a page that was asked for with this `limit` has enough.
pub(crate) fn enough(limit: Option<u64>) -> Enough {
    Enough { records: limit.unwrap_or(DEFAULT_LIMIT).min(MOST_RECORDS), bytes: MOST_BYTES }
}

/// One of the two is there.
#[derive(Serialize, ToSchema)]
pub(crate) struct Data<'a> {
    /// The JSON value, or the text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Value, required = false)]
    data: Option<Readable<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data_base64: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Readable<'a> {
    Json(&'a RawValue),
    Text(&'a str),
}

impl<'a> Data<'a> {
    pub(crate) fn new(content_type: &ContentType, record: &'a [u8]) -> Self {
        let data = match str::from_utf8(record) {
            Ok(text) if content_type.is_json() => serde_json::from_str(text).ok().map(Readable::Json),
            Ok(text) if content_type.is_text() => Some(Readable::Text(text)),
            _ => None,
        };
        Self { data_base64: data.is_none().then(|| BASE64.encode(record)), data }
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
    Params(GetParams { after, offset, limit, tentative, wait }): Params<GetParams>,
) -> Result<Response, Problem> {
    let (deadline, enough) = (Instant::now() + parts::wait(wait.as_deref())?, enough(limit));
    let start = match (offset, after) {
        (Some(_), Some(_)) => return Err(Problem::bad_request("give after or offset, and not both")),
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
    let turn = server.answers.turn().await;
    let enough = turn.enough(enough);
    let deltas = reader.deltas(enough).await?;
    Ok(json_answer(turn.encode(size_of(&deltas), || page(&reader, &deltas, enough.records)).await?))
}

fn page(reader: &Reader, deltas: &[StoredDelta], most: u64) -> Result<Vec<u8>, Problem> {
    let (head, life, start) = (reader.head(), reader.life(), reader.position());
    let mut records = Vec::new();
    each_record(deltas, start.version, |delta, version, data| {
        if version - start.version <= most {
            records.push(Record::new(delta, version, &life.content_type, data));
        }
    })?;
    let next = records.last().map_or(start, |last| reader.offset_in(deltas, last.version));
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

pub(crate) fn size_of<'a>(deltas: impl IntoIterator<Item = &'a StoredDelta>) -> Enough {
    deltas.into_iter().fold(Enough { records: 0, bytes: 0 }, |size, StoredDelta { records, .. }| Enough {
        records: size.records + u64::from(records.count()),
        bytes: size.bytes + records.body().len(),
    })
}

/// Calls `each` with every record after version `after`, its delta and its version.
pub(crate) fn each_record<'a>(
    deltas: &'a [StoredDelta],
    after: u64,
    mut each: impl FnMut(&'a StoredDelta, u64, &'a [u8]),
) -> Result<(), Problem> {
    for delta in deltas {
        let records = delta.records.split().map_err(|_| {
            let detail =
                format!("the host committed {} with records that are not what it says; ask its operator", delta.id);
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail)
        })?;
        for (version, record) in (delta.version..).zip(records).filter(|(version, _)| *version > after) {
            each(delta, version, record);
        }
    }
    Ok(())
}
