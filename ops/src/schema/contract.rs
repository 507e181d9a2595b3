//! The headers, texts and limits that the API and its clients must agree on.
//!
//! The clients include the commands and the cluster members of other releases, so no value here may
//! change. A delta is one atomic write, and a stream's host is the server that orders its writes.
//! In a cluster only one member, the coordinator, serves requests; the others are standbys.

/// Gives the id of a write's delta, on every answer that has one.
pub(crate) const RECEIPT_HEADER: &str = "tidepost-receipt";
/// Says `queued` on the answer to a write that is on disk here and has no outcome yet.
pub(crate) const STATE_HEADER: &str = "tidepost-state";
/// Gives the most record bytes that the stream's host admits in one delta, if that is known.
pub(crate) const MAX_DELTA_HEADER: &str = "tidepost-max-delta";
/// Gives the stream's content type on a `HEAD` that is refused: to a token that may append but not
/// read, or because the stream's create is still queued.
pub(crate) const CONTENT_TYPE_HEADER: &str = "tidepost-content-type";
/// Marks a request that only the stream's host may answer.
pub(crate) const AT_HOST_HEADER: &str = "tidepost-at-host";
/// Names the `Apply`, the embedding program's validation logic, that a stream is created with.
pub(crate) const APPLY_HEADER: &str = "tidepost-apply";
/// The detail of the 404 for an unknown route. A cluster member compares its witness's answer with
/// this text, to tell a wrong URL from a missing stream.
pub(crate) const NO_ROUTE: &str = "there is no such route; streams are at /v1/stream/NAME@HOST";
/// Names the member that answered and is not serving. The request has changed nothing.
pub(crate) const STANDBY_HEADER: &str = "tidepost-standby";
/// Names the coordinator on a standby's answer, if the standby knows it.
pub(crate) const COORDINATOR_HEADER: &str = "tidepost-coordinator";
/// Gives the URL of the coordinator's API on a standby's answer, if the standby knows it.
pub(crate) const COORDINATOR_URL_HEADER: &str = "tidepost-coordinator-url";
/// Marks the requests of a command that will go on to the coordinator. A standby refuses such a
/// request for the status, rather than give its own.
pub(crate) const FOLLOW_HEADER: &str = "tidepost-follow";
/// Answers [`FOLLOW_HEADER`], once for each member, with the hash of its proof and its URL.
pub(crate) const MEMBERS_HEADER: &str = "tidepost-member";
/// Answers an `OPTIONS` that has [`FOLLOW_HEADER`] with the coordinator's proof, a value that only
/// members can compute. A command sends its token only to a URL that shows the right proof.
pub(crate) const PROOF_HEADER: &str = "tidepost-proof";
/// The most records in one `POST /v1/records`, which makes a delta of each.
pub(crate) const KEYED_RECORDS: usize = 4096;
