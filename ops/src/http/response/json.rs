//! JSON answers. Most handlers return an [`Answer`]. Those that send records encode the body first,
//! so that it can be counted against the memory for reads, and then call [`json_answer`].

use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;

use super::problem::Problem;

/// What a handler with a JSON body returns.
pub(crate) type Answer<T> = Result<axum::Json<T>, Problem>;

/// Encodes a value whose serialisation cannot fail, such as a page of records.
pub(crate) fn json_bytes(page: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(page).expect("a record is text, or JSON that was checked")
}

/// An answer whose JSON is already encoded. No cache may store it.
pub(crate) fn json_answer(body: Bytes) -> Response {
    ([(header::CACHE_CONTROL, "no-store"), (header::CONTENT_TYPE, "application/json")], body)
        .into_response()
}
