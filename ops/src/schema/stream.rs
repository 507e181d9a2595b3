//! The JSON that describes whole streams: an entry of `tidepost streams`, and what deleting a
//! stream or a local copy removes. A stream's version is the number of its last record.
//!
//! A stream is hosted at the one server that orders its writes, and any other server, a remote, may
//! keep a copy. A stream is broken when two histories of it conflict. The replicator's `Head` is a
//! snapshot of where a stream stands on this server.

use serde::{Deserialize, Serialize};
use tidepost_replicator::Head;
use tidepost_wire::ContentType;
use utoipa::ToSchema;

use super::Gap;

/// What a delete would remove.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct DryDelete {
    pub(crate) stream: String,
    pub(crate) dry_run: bool,
    /// The number of records that are kept here. Null at a remote that has no copy.
    pub(crate) records: Option<u64>,
}

/// The local copy that `forget` deleted, or would delete.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Forgotten {
    pub(crate) stream: String,
    pub(crate) dry_run: bool,
    /// The version that the copy had reached.
    pub(crate) records: u64,
    /// Why the copy was broken, if it was.
    pub(crate) broken: Option<String>,
    /// Whether the stream is still followed and granted, so that it will be copied again.
    pub(crate) followed: bool,
}

/// A stream that is hosted or copied here.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct StreamEntry {
    pub(crate) stream: String,
    pub(crate) version: u64,
    /// The history hash at `version`. Copies with the same hash have the same history.
    pub(crate) hash: String,
    /// `open`, `closed`, `gap` or `broken`.
    pub(crate) state: String,
    #[schema(value_type = Option<String>)]
    pub(crate) content_type: Option<ContentType>,
    /// Why the stream is broken, if it is.
    pub(crate) reason: Option<String>,
    /// The first record that is kept here comes after this version.
    pub(crate) floor: u64,
    /// The size of the stream's history here, before compression.
    #[serde(default)]
    pub(crate) bytes: u64,
    /// The ranges of versions that this server lacks for good.
    pub(crate) gaps: Vec<Gap>,
}

impl StreamEntry {
    /// Returns `None` for a stream that has been deleted and is not broken.
    pub(crate) fn new(head: &Head) -> Option<Self> {
        let mark = head.state.mark;
        let life = head.state.life.as_ref();
        let gaps = Gap::all_of(head);
        let state = match head.broken {
            Some(_) => "broken",
            None if life.is_some() && !gaps.is_empty() => "gap",
            None if life?.closed => "closed",
            None => "open",
        };
        Some(Self {
            stream: head.stream.to_string(),
            version: mark.place.version,
            hash: mark.hash.to_string(),
            state: state.into(),
            content_type: life.map(|life| life.content_type.clone()),
            reason: head.broken.clone(),
            floor: head.floor(),
            bytes: head.bytes,
            gaps,
        })
    }
}
