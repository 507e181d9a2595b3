//! Sends one request to a running server over HTTP, and explains why it got no answer.
//!
//! Requests carry a secret token, so they go straight to the address given: no proxy is taken from
//! the environment, and no redirect is followed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http::{Request, Response};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::call::{Download, Upload};

/// The longest wait for a connection. An answer may take any time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an idle connection is kept. The server keeps one longer, so that no request is sent on
/// a connection that the server is just closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// The message for a certificate that fails its check.
const UNTRUSTED: &str = "the server's certificate cannot be trusted; use a name that it covers, \
                         and set SSL_CERT_FILE to it or to its authority";

/// The server did not answer, so a write may or may not have been accepted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NoAnswer(pub(super) String);

/// An HTTP client. Only `with_tls` does it load the system's root certificates, since that takes
/// time and a machine may have none.
pub(super) fn http_client(with_tls: bool) -> Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .no_proxy()
        // A redirect would also turn a write into a read that succeeds.
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT);
    if with_tls {
        builder.build().context(UNTRUSTED)
    } else {
        Ok(builder.tls_certs_only([]).build()?)
    }
}

/// Sends a request to the API at `url`, and returns once the head of the answer has come.
pub(super) async fn send(
    client: &reqwest::Client,
    url: &str,
    token: Option<&str>,
    request: Request<Upload>,
) -> Result<Response<Download>> {
    let (head, body) = request.into_parts();
    let mut request = client
        .request(head.method, format!("{url}{}", head.uri))
        .headers(head.headers)
        .body(body.for_http());
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    let mut answer = request.send().await.map_err(|error| explain_failure(url, error))?;
    let status = answer.status();
    let headers = std::mem::take(answer.headers_mut());
    let body = stream::try_unfold(answer, async |mut answer| {
        answer.chunk().await.map(|piece| piece.map(|piece| (piece, answer)))
    });
    let url = url.to_owned();
    let mut response =
        Response::new(body.map_err(move |error| explain_failure(&url, error)).boxed());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    Ok(response)
}

/// Gives the cause and the remedy of a failed request. The error is [`NoAnswer`] only if trying
/// again could help.
pub(super) fn explain_failure(url: &str, error: reqwest::Error) -> anyhow::Error {
    if error.is_builder() {
        return anyhow!("the request cannot be sent; check --url and TIDEPOST_TOKEN");
    }
    // Only the text tells, since rustls's error is inside I/O errors that hide it as their source.
    let cause = anyhow::Error::from(error).root_cause().to_string();
    if cause.contains("certificate") {
        anyhow!("{UNTRUSTED} ({})", cause.split(" {").next().unwrap_or_default())
    } else if cause.contains("corrupt message") {
        anyhow!("{url} does not speak TLS; use http://, or set api.cert there")
    } else {
        NoAnswer(format!("the server at {url} did not answer ({cause}); check that it is running"))
            .into()
    }
}

/// The URL at which a listener on this machine is reached. One on every address is reached on
/// loopback.
pub(super) fn local_url(mut listener: SocketAddr) -> String {
    if listener.ip().is_unspecified() {
        let loopback = if listener.is_ipv4() {
            IpAddr::V4(Ipv4Addr::LOCALHOST)
        } else {
            IpAddr::V6(Ipv6Addr::LOCALHOST)
        };
        listener.set_ip(loopback);
    }
    format!("http://{listener}")
}
