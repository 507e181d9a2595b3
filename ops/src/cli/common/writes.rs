//! Sends a write to a stream and reports on it, for `create`, `close`, `delete` and `append`.
//!
//! Each write becomes a *delta*, which only the stream's *host*, the one server that orders it, can
//! commit. A delta's *receipt* says how far it has come. One that is on this server's disk and has
//! no decision from the host yet is reported as queued. That is a success, since the delta is then
//! delivered without any further action.

use anyhow::{Context, Result};
use axum::http::{Method, Response, StatusCode};
use bytes::Bytes;
use tidepost_replicator::Mode;
use tidepost_wire::ContentType;

use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::client::{Call, Client, check_success, parse_json};
use crate::schema::ReceiptBody;
use crate::schema::contract::RECEIPT_HEADER;

/// A write that changes a stream as a whole, and carries no records.
pub(crate) enum StreamChange<'a> {
    Create(&'a ContentType),
    Close,
    Delete,
}

/// The words with which one kind of [`StreamChange`] is reported.
struct Wording {
    /// Before the stream's name, if the change was made.
    done: &'static str,
    /// After the stream's name, if the change had been made before.
    already: &'static str,
    /// The name of the change, if it is only queued.
    noun: &'static str,
}

impl StreamChange<'_> {
    fn call(&self, stream: &str) -> Call {
        match self {
            Self::Create(content_type) => {
                stream_call(Method::PUT, stream).header("content-type", content_type)
            }
            Self::Close => stream_call(Method::POST, stream).header("stream-closed", true),
            Self::Delete => stream_call(Method::DELETE, stream),
        }
    }

    fn wording(&self) -> Wording {
        match self {
            Self::Create(_) => {
                Wording { done: "created", already: "exists already", noun: "create" }
            }
            Self::Close => Wording { done: "closed", already: "is closed already", noun: "close" },
            Self::Delete => Wording { done: "deleted", already: "is gone already", noun: "delete" },
        }
    }
}

/// Makes the change, and tells the user whether it has committed or is queued.
pub(crate) async fn change_stream(
    client: &mut Client,
    stream: &str,
    change: StreamChange<'_>,
    json: bool,
) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let response = client.send(change.call(stream)).await?;
    let receipt = receipt_of(client, &response).await?;
    if json {
        return output::json(&receipt);
    }
    let Wording { done, already, noun } = change.wording();
    let stream = &receipt.stream;
    match receipt.state.as_str() {
        "committed" => tell!("{done} {stream}"),
        "duplicate" => tell!("{stream} {already}"),
        _ => tell!("queued the {noun} of {stream}: {}", queued_advice(client, &receipt)),
    }
    Ok(())
}

/// A request to a stream's own URL.
pub(crate) fn stream_call(method: Method, stream: &str) -> Call {
    Call::new(method, format!("/v1/stream/{}", escaped(stream)))
}

/// The receipt of the write that `response` answers. A `202` has it as its body. Any other success
/// only names it, so it is fetched.
pub(crate) async fn receipt_of(
    client: &mut Client,
    response: &Response<Bytes>,
) -> Result<ReceiptBody> {
    check_success(response)?;
    if response.status() == StatusCode::ACCEPTED {
        return parse_json(response);
    }
    let id = response.headers().get(RECEIPT_HEADER).and_then(|id| id.to_str().ok());
    let path = format!("/v1/receipts/{}", escaped(id.context("the answer has no receipt")?));
    parse_json(&client.send_retrying(Call::new(Method::GET, path)).await?)
}

/// What to tell the user about a delta that is on disk and has no outcome yet.
pub(crate) fn queued_advice(client: &Client, receipt: &ReceiptBody) -> String {
    let when = if client.is_offline() {
        "once this server runs and can reach the host"
    } else {
        "when the host gets to it"
    };
    let relay = if receipt.state == "relayed" { " and at a relay" } else { "" };
    format!(
        "it is on disk here{relay}, and is applied {when}; see `tidepost receipt {}`",
        receipt.id
    )
}
