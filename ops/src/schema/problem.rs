//! The body of every error that the API answers with, in the style of RFC 9457.
//!
//! `http::response::problem` writes it, and the commands read it. So does `role_log::witness`, with
//! which a cluster calls another Tidepost server, perhaps of another release.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Coordinator, Imported};

/// An error, as `application/problem+json`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ProblemBody {
    /// The standard reason phrase of the HTTP status.
    pub(crate) title: String,
    pub(crate) status: u16,
    /// The cause and the remedy.
    pub(crate) detail: String,
    /// Whether another server, usually the stream's host, refused the request.
    pub(crate) rejected: bool,
    /// What a bundle import had stored before it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) imported: Option<Imported>,
    /// The cluster member to send the request to. Only a standby that knows it gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) coordinator: Option<Coordinator>,
}
