//! Serves one HTTP connection, from its TLS handshake to its close.
//!
//! hyper parses the requests. This module enforces the listener's limit on requests and the
//! timeouts that `activity` works out, and reports each client that it turns away. How it closes
//! matters: a complete answer must reach its client, and an answer that was cut off must not look
//! complete.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::uri::Scheme;
use axum::http::{HeaderValue, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tidepost_replicator::Event;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Shared;
use super::activity::{
    Activity, Admission, HEAD_TIME, PAUSED_AFTER, Timeout, WatchedBody, WatchedSocket,
};
use super::tls::Certificate;
use crate::http::response::browser::PROTECTIONS;

/// The largest head of a request.
const HEAD_BYTES: usize = 64 * 1024;
/// How long a client may go on sending after its last answer. Closing on unread bytes would destroy
/// that answer.
const LINGER: Duration = Duration::from_secs(1);
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;
/// The content type of the errors that are answered here, before any route.
const PROBLEM_TYPE: (&str, &str) = ("content-type", "application/problem+json");

/// A connection's byte stream: TCP, TLS, or in tests a pipe.
pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// How a connection's last answer ended.
#[derive(PartialEq)]
pub(super) enum Ending {
    /// No answer was left unfinished.
    Orderly,
    /// The last answer had begun and could not be finished.
    AnswerCut,
}

impl Ending {
    /// Under HTTP/1.0, which nginx speaks to its upstreams by default, an orderly close marks the
    /// end of a streamed answer. So a connection whose answer was cut is reset.
    fn prepare_close(self, socket: &TcpStream) {
        if self == Self::AnswerCut {
            let _ = socket.set_zero_linger();
        }
    }
}

/// One accepted connection, which runs as a task of its own.
pub(super) struct Connection {
    shared: Arc<Shared>,
    activity: Activity,
    stop: watch::Receiver<bool>,
}

impl Connection {
    pub(super) fn new(shared: Arc<Shared>, activity: Activity) -> Self {
        Self { stop: shared.http.stop.clone(), shared, activity }
    }

    /// Serves the connection until it closes, over TLS if the listener has a certificate.
    pub(super) async fn serve(mut self, mut socket: TcpStream) {
        let _ = socket.set_nodelay(true);
        let Some(acceptor) = self.shared.http.certificate.as_ref().map(Certificate::acceptor)
        else {
            let ending = self.serve_http(&mut socket, Scheme::HTTP).await;
            return ending.prepare_close(&socket);
        };
        let handshake = tokio::select! {
            handshake = timeout(HEAD_TIME, shake_hands(acceptor, socket)) => handshake,
            _ = self.stop.changed() => return,
        };
        match handshake {
            Ok(Ok(Some(mut secured))) => {
                let ending = self.serve_http(&mut secured, Scheme::HTTPS).await;
                ending.prepare_close(secured.get_ref().0);
            }
            Ok(Ok(None)) => {}
            Ok(Err(why)) => self.shared.refused("handshake", &why),
            Err(_) => {
                self.shared.refused(
                    "handshake_timeout",
                    &format!("a TLS handshake must end within {HEAD_TIME:?}"),
                );
            }
        }
    }

    /// Answers requests until the connection ends. After an orderly end it lingers for [`LINGER`].
    pub(super) async fn serve_http(mut self, mut socket: impl Socket, scheme: Scheme) -> Ending {
        let ending = self.answer_requests(&mut socket, scheme).await;
        if ending == Ending::Orderly && !*self.stop.borrow() {
            let _ = timeout(LINGER, finish(socket)).await;
        }
        ending
    }

    /// Runs hyper on the socket until the client leaves, a timeout runs out, or the listener stops.
    async fn answer_requests(&mut self, socket: impl Socket, scheme: Scheme) -> Ending {
        let Self { shared, activity, stop } = self;
        let service = service_fn(|mut request: Request<_>| {
            request.extensions_mut().insert(scheme.clone());
            shared.answer(request.map(Body::new), activity.clone()).map(Ok::<_, Infallible>)
        });
        let mut builder = http1::Builder::new();
        // Without vectored writes hyper may copy an answer and drop the original, which would then
        // no longer count against the memory for reads.
        builder.writev(true);
        // hyper's own timeout cannot tell an idle connection from a slow head.
        builder.header_read_timeout(None).max_buf_size(HEAD_BYTES).max_header_size(HEAD_BYTES);
        let socket = TokioIo::new(WatchedSocket { socket, activity: activity.clone() });
        let mut connection = std::pin::pin!(builder.serve_connection(socket, service));
        let ended = tokio::select! {
            biased;
            _ = stop.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
            ended = &mut connection => ended,
            timeout = activity.timed_out(&shared.paused_memory) => {
                let ending = if matches!(timeout, Timeout::Paused) { Ending::AnswerCut } else { Ending::Orderly };
                shared.report_timeout(timeout);
                return ending;
            }
        };
        match ended {
            Err(error) if error.is_parse_too_large() => {
                shared.refused("too_large", "a request's head may take at most 64 KiB");
            }
            Err(error) if error.is_parse() => {
                shared.refused("malformed", "it does not speak HTTP/1.1")
            }
            Err(error) if error.is_user() => return Ending::AnswerCut,
            _ => {}
        }
        Ending::Orderly
    }
}

impl Shared {
    /// Gives a request to the handler, or refuses it if the listener is at its limit.
    fn answer(
        &self,
        request: Request<Body>,
        activity: Activity,
    ) -> impl Future<Output = Response<WatchedBody>> + use<> {
        let admission = activity.begin_request(&self.request_permits);
        let response = match admission {
            Admission::WithinLimit => (self.http.handler)(request),
            Admission::OverLimit if (self.http.is_exempt)(&request) => (self.http.handler)(request),
            Admission::OverLimit => ready(self.too_many_requests()).boxed(),
            // The connection's task has been aborted, and ends as soon as it waits.
            Admission::Evicted => pending().boxed(),
        };
        response.map(move |mut response| {
            // The spare connections are few, so each serves one request.
            if matches!(admission, Admission::OverLimit) {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            response.map(|body| WatchedBody { body, activity })
        })
    }

    fn too_many_requests(&self) -> Response {
        let limit = self.http.requests;
        let detail = format!(
            "at most {limit} connections may have a request in progress; end some, or try again"
        );
        self.refused("too_many_connections", &detail);
        let status = StatusCode::SERVICE_UNAVAILABLE;
        (status, [PROBLEM_TYPE, ("retry-after", "1")], PROTECTIONS, problem(status, &detail))
            .into_response()
    }

    fn report_timeout(&self, timeout: Timeout) {
        let detail = match timeout {
            Timeout::Idle => return,
            Timeout::Head => format!("a request's head must arrive within {HEAD_TIME:?}"),
            Timeout::Paused => format!(
                "it took nothing of its answer for {PAUSED_AFTER:?}, and other such clients hold all the memory that they may"
            ),
        };
        self.refused("slow_client", &detail);
    }

    /// Has a refusal logged and counted under `reason`. `limit` says what the client did wrong.
    fn refused(&self, reason: &'static str, limit: &str) {
        (self.http.observer)(&Event::Refused {
            peer: None,
            reason,
            detail: format!("an HTTP client: {limit}"),
        });
    }
}

/// Does the TLS handshake. Returns `None` if the client sends nothing, as a check of the port
/// does, which is no refusal. The error says why the client was refused.
async fn shake_hands(
    acceptor: TlsAcceptor,
    socket: TcpStream,
) -> Result<Option<TlsStream<TcpStream>>, String> {
    let mut first = [0];
    if !matches!(socket.peek(&mut first).await, Ok(1..)) {
        return Ok(None);
    }
    if first != [HANDSHAKE] {
        let _ = timeout(LINGER, refuse_plain_http(socket)).await;
        return Err("it spoke plain HTTP to a port with TLS".into());
    }
    let secured = acceptor.accept(socket).await;
    secured.map(Some).map_err(|error| format!("its TLS handshake failed: {error}"))
}

/// The JSON body of an error, with the fields of the API's own.
fn problem(status: StatusCode, detail: &str) -> String {
    let title = status.canonical_reason();
    let code = status.as_u16();
    serde_json::json!({ "title": title, "status": code, "detail": detail, "rejected": false })
        .to_string()
}

/// Tells a client, in plain HTTP and without reading its request, that this port speaks TLS.
async fn refuse_plain_http(mut socket: TcpStream) -> std::io::Result<()> {
    let status = StatusCode::BAD_REQUEST;
    let detail = "this port speaks TLS; use https:// in place of http://, and replace any token that was sent here";
    let body = problem(status, detail);
    let headers = [PROBLEM_TYPE, ("connection", "close")].into_iter().chain(PROTECTIONS);
    let headers: String = headers.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let answer =
        format!("HTTP/1.1 {status}\r\n{headers}content-length: {}\r\n\r\n{body}", body.len());
    socket.write_all(answer.as_bytes()).await?;
    finish(socket).await
}

/// Closes the sending side, and discards what the client still sends until it closes too.
async fn finish(mut socket: impl Socket) -> std::io::Result<()> {
    socket.shutdown().await?;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?;
    Ok(())
}
