//! The JSON of the reads that give each record with its metadata: `/v1/records` for one stream, and
//! `/v1/feed` for all streams merged. A record's version is its number in its stream, and a gap is
//! a range of versions that this server will never have.
//!
//! The pages are generic in their record, because the server writes records that borrow from stored
//! data, while the commands pass each one on as raw JSON.

use serde::{Deserialize, Serialize};
use tidepost_wire::ContentType;
use utoipa::ToSchema;

use super::Gap;

/// Consecutive records of one stream, and the state of that stream.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RecordsPage<R> {
    pub(crate) records: Vec<R>,
    /// The offset after the last record of this page, from which to read on.
    #[schema(value_type = String)]
    pub(crate) offset: Option<String>,
    /// The version of the stream's last record, which may lie beyond this page.
    pub(crate) version: u64,
    /// The first record that is kept here comes after this version.
    pub(crate) floor: u64,
    /// The stream's history hash at `version`.
    pub(crate) hash: String,
    #[schema(value_type = String)]
    pub(crate) content_type: ContentType,
    /// Tells this stream from earlier, deleted ones of the same name.
    pub(crate) incarnation: String,
    pub(crate) closed: bool,
    /// Why the stream is broken, if it is.
    pub(crate) broken: Option<String>,
}

impl<R> RecordsPage<R> {
    /// The page with nothing of its records but their number.
    pub(crate) fn only_counted(self) -> RecordsPage<()> {
        let Self {
            records,
            offset,
            version,
            floor,
            hash,
            content_type,
            incarnation,
            closed,
            broken,
        } = self;
        let records = vec![(); records.len()];
        RecordsPage {
            records,
            offset,
            version,
            floor,
            hash,
            content_type,
            incarnation,
            closed,
            broken,
        }
    }
}

/// One page of the feed, which merges the committed records of all streams.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct FeedBody<R> {
    pub(crate) records: Vec<R>,
    /// The gaps that this page has passed, whether or not a record has followed them yet.
    #[serde(default)]
    pub(crate) gaps: Vec<FeedGap>,
    /// The value to pass as `after` for the next page. Null with `order=lamport`.
    pub(crate) cursor: Option<String>,
    /// False if the page was cut short.
    pub(crate) up_to_date: bool,
}

/// Versions of a stream that this server never got, or has lost.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct FeedGap {
    pub(crate) stream: String,
    #[serde(flatten)]
    pub(crate) gap: Gap,
}

/// The order of the records in the feed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FeedOrder {
    // The comments on the variants are also the help of `tidepost feed --order`.
    /// As they committed here
    Arrival,
    /// As all servers agree. It cannot be resumed or followed
    Lamport,
}
