//! Reading a request's body within limits on its size, its pace, and the memory of all together.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use bytes::Bytes;
use http_body_util::BodyExt;
use tidepost_wire::{RecordsError, limits};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::{Problem, request};
use crate::server::Server;

/// The bodies of all requests that have not been answered.
pub(crate) const BODIES_BYTES: usize = 256 << 20;
/// A body may pause for this long, and after that much time must have averaged this pace.
const PATIENCE: Duration = Duration::from_secs(10);
const LEAST_BYTES_PER_S: u64 = 1024;
/// A body's buffer grows to at most this many times what has come, so it is seldom copied.
const GROWTH: usize = 4;

/// A whole body, and its part of [`BODIES_BYTES`], which the handler holds until it answers.
pub(super) struct Body(pub(super) Bytes, pub(super) Option<OwnedSemaphorePermit>);

impl FromRequest<Arc<Server>> for Body {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, Problem> {
        let declared = request::text(request.headers(), "content-length").and_then(|length| length.parse::<u64>().ok());
        if declared.is_some_and(|length| length > limits::BODY_BYTES as u64) {
            return Err(RecordsError::TooLarge.into());
        }
        let (mut body, began) = (request.into_body(), Instant::now());
        let (mut bytes, mut memory) = (Vec::new(), None::<OwnedSemaphorePermit>);
        loop {
            let earned = began + Duration::from_secs(bytes.len() as u64 / LEAST_BYTES_PER_S);
            let frame =
                timeout_at(earned.min(Instant::now()) + PATIENCE, body.frame()).await.map_err(|_| too_slow())?;
            let cut_short = |_| Problem::bad_request("the body was cut short, so nothing was accepted; send it again");
            let Some(frame) = frame.transpose().map_err(cut_short)? else {
                return Ok(Self(bytes.into(), memory));
            };
            let part = frame.into_data().unwrap_or_default();
            let needed = bytes.len() + part.len();
            if needed > limits::BODY_BYTES {
                return Err(RecordsError::TooLarge.into());
            }
            if needed > bytes.capacity() {
                // Taken as the bytes come, so that a client cannot hold memory by a promise alone.
                let most = declared.map_or(limits::BODY_BYTES.min(2 * bytes.len()), |length| length as usize);
                let capacity = most.min(needed * GROWTH).max(needed);
                let more = server.body_memory.clone().try_acquire_many_owned((capacity - bytes.capacity()) as u32);
                match (&mut memory, more.map_err(|_| too_busy())?) {
                    (Some(memory), more) => memory.merge(more),
                    (None, more) => memory = Some(more),
                }
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&part);
        }
    }
}

fn too_slow() -> Problem {
    let detail = format!(
        "a body may pause for {PATIENCE:?} and must average 1 KiB a second; nothing was accepted, so send it again"
    );
    Problem::new(StatusCode::REQUEST_TIMEOUT, detail).counted("slow_client")
}

fn too_busy() -> Problem {
    let detail = "the requests in progress hold 256 MiB, which is the limit; nothing was accepted, so send it again";
    Problem::too_busy(detail)
}
