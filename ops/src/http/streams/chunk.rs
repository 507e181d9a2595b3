//! Turns stored deltas into the bytes of an answer.
//!
//! A delta is one atomic write, and holds one or more records, each with its own version, which is
//! its number in the stream. A [`Chunk`] is a range of consecutive records that is sent in one
//! piece, and may begin or end inside a delta. `reader` decides which deltas to read. Nothing here
//! does I/O.

use axum::http::StatusCode;
use tidepost_replicator::{Enough, StoredDelta};
use tidepost_wire::Framing;

use crate::http::response::problem::Problem;
use crate::schema::offset::Offset;

/// How long a chunk is.
#[derive(Clone, Copy)]
pub(super) enum Size {
    /// The chunk ends with the delta that takes it past this many bytes.
    About(usize),
    /// The chunk has as many records as fit in this many bytes, and at least one.
    AtMost(usize),
}

/// Where a range of records lies in its stream.
pub(super) struct Chunk {
    /// The chunk's records come after this version.
    pub(super) start: u64,
    /// The offset after the chunk's last record. Its version is at least `start`.
    pub(super) next: Offset,
    /// Whether the chunk reaches the end that the stream had when the reader last looked.
    pub(super) is_up_to_date: bool,
    /// Whether the chunk reaches the end of a closed stream.
    pub(super) is_last: bool,
    /// The last few bytes before the chunk, if it may start inside a UTF-8 character or a CRLF and
    /// the reader was asked to look back. Otherwise empty.
    pub(super) before: Vec<u8>,
}

impl Chunk {
    pub(super) fn is_empty(&self) -> bool {
        self.next.version == self.start
    }
}

/// The last version such that the records after `after` fit in `bytes` once they are framed. The
/// first record always counts as fitting.
pub(super) fn last_that_fits(
    deltas: &[StoredDelta],
    after: u64,
    bytes: usize,
) -> Result<u64, Problem> {
    let is_array =
        deltas.first().is_some_and(|first| first.records.framing() == Framing::JsonArray);
    let mut length = usize::from(is_array);
    let mut last = after;
    each_record(deltas, after, |delta, version, record| {
        let separator = usize::from(delta.records.framing() != Framing::Whole);
        length += record.len() + separator;
        if length <= bytes || version == after + 1 {
            last = version;
        }
    })?;
    Ok(last)
}

/// The body for a chunk: an array of the records in a JSON stream, and otherwise their bytes end to
/// end, each line with its line feed.
pub(super) fn framed(
    deltas: &[StoredDelta],
    chunk: &Chunk,
    is_json: bool,
) -> Result<Vec<u8>, Problem> {
    let mut body = Vec::with_capacity(size_of(deltas).bytes + 2);
    if is_json {
        body.push(b'[');
    }
    each_record(deltas, chunk.start, |delta, version, record| {
        if version > chunk.next.version {
            return;
        }
        if is_json && version > chunk.start + 1 {
            body.push(b',');
        }
        body.extend_from_slice(record);
        if delta.records.framing() == Framing::Lines {
            body.push(b'\n');
        }
    })?;
    if is_json {
        body.push(b']');
    }
    Ok(body)
}

/// The number of records in the deltas, and their bytes.
pub(super) fn size_of<'a>(deltas: impl IntoIterator<Item = &'a StoredDelta>) -> Enough {
    deltas.into_iter().fold(Enough { records: 0, bytes: 0 }, |size, StoredDelta { records, .. }| {
        Enough {
            records: size.records + u64::from(records.count()),
            bytes: size.bytes + records.body().len(),
        }
    })
}

/// Calls `each` with the delta, the version and the bytes of every record after version `after`.
/// Fails if a delta's body cannot be split into the records that it declares.
fn each_record<'a>(
    deltas: &'a [StoredDelta],
    after: u64,
    mut each: impl FnMut(&'a StoredDelta, u64, &'a [u8]),
) -> Result<(), Problem> {
    for delta in deltas {
        let records = delta.records.split().map_err(|_| mislabelled(delta))?;
        for (version, record) in
            (delta.version..).zip(records).filter(|(version, _)| *version > after)
        {
            each(delta, version, record);
        }
    }
    Ok(())
}

/// The problem for a delta whose body cannot be split into the records that it declares.
pub(super) fn mislabelled(delta: &StoredDelta) -> Problem {
    let detail = format!(
        "the host committed {} with records that are not what it says; ask its operator",
        delta.id
    );
    Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail)
}
