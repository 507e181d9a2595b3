//! Reads in the Durable Streams protocol. They serve committed data only.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Deserialize;
use tidepost_replicator::{Enough, StoredDelta};
use tidepost_wire::{Framing, Life, Tail};

use super::offset::Offset;
use super::records::each_record;
use super::request::{self, Params, Stream};
use super::stream_write::tail_headers;
use super::{MAX_DELTA_HEADER, Problem};
use crate::server::Server;

const ANSWER: Enough = Enough { records: u64::MAX, bytes: 4 << 20 };

#[derive(Deserialize)]
pub(super) struct GetParams {
    offset: Option<String>,
    live: Option<String>,
}

pub(super) async fn head(State(server): State<Arc<Server>>, Stream(stream): Stream) -> Result<Response, Problem> {
    let head = server.node.head(stream, false).await?;
    let about = request::life(&server, &head).map(|life| {
        let tail = Tail { incarnation: life.incarnation, version: head.state.mark.place.version, closed: life.closed };
        (content_headers(life), tail_headers(tail), ())
    });
    Ok((AppendHeaders(head.max_delta.map(|limit| (MAX_DELTA_HEADER, limit))), about).into_response())
}

pub(super) async fn get(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(params): Params<GetParams>,
) -> Result<Response, Problem> {
    if params.live.is_some() {
        return Err(Problem::new(
            StatusCode::NOT_IMPLEMENTED,
            "live reads are not supported; poll from Stream-Next-Offset",
        ));
    }
    let head = server.node.head(stream, false).await?;
    let (life, end) = (request::life(&server, &head)?, head.state.mark.place.version);
    let is_host = head.stream.host == server.config().node.name;
    let after = match params.offset.as_deref() {
        None | Some("-1") => 0,
        Some("now") => end,
        Some(text) => match Offset::parse(text) {
            // A copy may not have come as far as an offset that its host gave out. The host always has.
            Some(offset) if offset.incarnation == life.incarnation && offset.version > end && is_host => {
                return Err(Problem::bad_request(
                    "that offset lies beyond the end of the stream; send one that was given out",
                ));
            }
            Some(offset) if offset.incarnation == life.incarnation => offset.version,
            Some(_) => {
                let detail = "that offset is of another stream of this name, which was deleted; start again from -1";
                return Err(Problem::new(StatusCode::GONE, detail));
            }
            None => return Err(Problem::bad_request("that is no offset; send -1, now, or a Stream-Next-Offset")),
        },
    };
    let deltas = server.node.read(&head, after, ANSWER).await?;
    let version = deltas.last().map_or(after, |last| last.version + u64::from(last.records.count()) - 1);
    let body = if life.content_type.is_json() { json_array(&deltas, after)? } else { concatenation(&deltas, after)? };
    let tail = Tail { incarnation: life.incarnation, version, closed: life.closed && version >= end };
    let up_to_date = AppendHeaders((version >= end).then_some(("stream-up-to-date", "true")));
    Ok((content_headers(life), tail_headers(tail), up_to_date, body).into_response())
}

/// Whatever a stream holds, a browser must not run it.
fn content_headers(life: &Life) -> [(header::HeaderName, String); 4] {
    [
        (header::CONTENT_TYPE, life.content_type.to_string()),
        (header::CACHE_CONTROL, "no-store".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'".into()),
    ]
}

fn room_for(deltas: &[StoredDelta]) -> Vec<u8> {
    Vec::with_capacity(deltas.iter().map(|delta| delta.records.body().len()).sum::<usize>() + 2)
}

fn json_array(deltas: &[StoredDelta], after: u64) -> Result<Vec<u8>, Problem> {
    let mut body = room_for(deltas);
    body.push(b'[');
    each_record(deltas, after, |_, version, record| {
        if version > after + 1 {
            body.push(b',');
        }
        body.extend_from_slice(record);
    })?;
    body.push(b']');
    Ok(body)
}

fn concatenation(deltas: &[StoredDelta], after: u64) -> Result<Vec<u8>, Problem> {
    let mut body = room_for(deltas);
    each_record(deltas, after, |delta, _, record| {
        body.extend_from_slice(record);
        if delta.records.framing() == Framing::Lines {
            body.push(b'\n');
        }
    })?;
    Ok(body)
}
