//! JSON answers.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;

use super::problem::Problem;

pub(crate) type Answer<T> = Result<axum::Json<T>, Problem>;

pub(crate) fn json_bytes(page: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(page).expect("a record is text, or JSON that was checked")
}

pub(crate) fn json_answer(body: Bytes) -> Response {
    ([(header::CACHE_CONTROL, "no-store"), (header::CONTENT_TYPE, "application/json")], body).into_response()
}
