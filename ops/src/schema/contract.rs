//! The headers and limits that the API and its clients agree on.

/// The id of a write's delta, on every answer that has one.
pub(crate) const RECEIPT_HEADER: &str = "tidepost-receipt";
/// `queued`, on the answer to a write that is on the disk here and has no outcome yet.
pub(crate) const STATE_HEADER: &str = "tidepost-state";
/// The most record bytes that the stream's host admits in one delta, where that is known.
pub(crate) const MAX_DELTA_HEADER: &str = "tidepost-max-delta";
/// The stream's content type, on the refusal of a `HEAD` to a token that may append and not read.
pub(crate) const CONTENT_TYPE_HEADER: &str = "tidepost-content-type";
/// On a request that only the stream's host may answer.
pub(crate) const AT_HOST_HEADER: &str = "tidepost-at-host";
/// The `Apply` that a stream is created with.
pub(crate) const APPLY_HEADER: &str = "tidepost-apply";
/// The detail of the one 404 that is not about a thing that is missing. Members of other releases compare a witness's
/// answer with it, so its words must stay.
pub(crate) const NO_ROUTE: &str = "there is no such route; streams are at /v1/stream/NAME@HOST";
/// On an answer that has changed nothing, the name of the member that gave it and is not serving.
pub(crate) const STANDBY_HEADER: &str = "tidepost-standby";
/// With that, the name of the coordinator and the URL of its API, if they are known.
pub(crate) const COORDINATOR_HEADER: &str = "tidepost-coordinator";
pub(crate) const COORDINATOR_URL_HEADER: &str = "tidepost-coordinator-url";
/// On the requests of a command that follows the coordinator. Only that one then gives the status.
pub(crate) const FOLLOW_HEADER: &str = "tidepost-follow";
/// In answer to those, for each member the hash of its proof and its URL.
pub(crate) const MEMBERS_HEADER: &str = "tidepost-member";
/// In answer to such an `OPTIONS`, the proof of the member that holds the role.
pub(crate) const PROOF_HEADER: &str = "tidepost-proof";
/// Records in one request that makes a delta of each.
pub(crate) const KEYED_RECORDS: usize = 4096;
