//! A request to a running server, and what to say when that does not answer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http::{Request, Response};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::call::{Download, Upload};

const UNTRUSTED: &str = "the server's certificate cannot be trusted; use a name that it covers, and set SSL_CERT_FILE to it or to its authority";

/// The server did not answer, so a write may or may not have been accepted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NoAnswer(pub(super) String);

pub(super) fn http_client(with_tls: bool) -> Result<reqwest::Client> {
    // A proxy from the environment would see the token, and a redirect would turn a write into a read that succeeds.
    let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let http = http.connect_timeout(Duration::from_secs(10));
    // Before the server would close an idle connection, so that no request meets it doing so.
    let http = http.pool_idle_timeout(Duration::from_secs(5));
    // The system's roots take time to load, and a machine may have none.
    if with_tls { http.build().context(UNTRUSTED) } else { Ok(http.tls_certs_only([]).build()?) }
}

/// Returns once the head of the answer has come.
pub(super) async fn send(
    client: &reqwest::Client,
    url: &str,
    token: Option<&str>,
    request: Request<Upload>,
) -> Result<Response<Download>> {
    let (head, body) = request.into_parts();
    let mut request =
        client.request(head.method, format!("{url}{}", head.uri)).headers(head.headers).body(body.for_http());
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    let mut answer = request.send().await.map_err(|error| unanswered(url, error))?;
    let mut response = Response::new(());
    (*response.status_mut(), *response.headers_mut()) = (answer.status(), std::mem::take(answer.headers_mut()));
    let body = stream::try_unfold(answer, async |mut answer| {
        answer.chunk().await.map(|piece| piece.map(|piece| (piece, answer)))
    });
    let url = url.to_owned();
    Ok(response.map(|()| body.map_err(move |error| unanswered(&url, error)).boxed()))
}

pub(super) fn unanswered(url: &str, error: reqwest::Error) -> anyhow::Error {
    if error.is_builder() {
        return anyhow!("the request cannot be sent; check --url and TIDEPOST_TOKEN");
    }
    // rustls's error is inside I/O errors that do not give it as their source.
    match anyhow::Error::from(error).root_cause().to_string() {
        cause if cause.contains("certificate") => {
            anyhow!("{UNTRUSTED} ({})", cause.split(" {").next().unwrap_or_default())
        }
        cause if cause.contains("corrupt message") => {
            anyhow!("{url} does not speak TLS; use http://, or set api.cert there")
        }
        cause => NoAnswer(format!("the server at {url} did not answer ({cause}); check that it is running")).into(),
    }
}

pub(super) fn local_url(mut listener: SocketAddr) -> String {
    if listener.ip().is_unspecified() {
        listener.set_ip(if listener.is_ipv4() {
            IpAddr::from(Ipv4Addr::LOCALHOST)
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("http://{listener}")
}
