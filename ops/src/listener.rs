//! Serves HTTP within limits, so that slow or idle clients cannot use up the server.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::uri::Scheme;
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tidepost_replicator::{Event, Observer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio_io_timeout::TimeoutStream;
use tower::ServiceExt;

use crate::api::PROTECTIONS;
use crate::tls::Certificate;

/// The time for a TLS handshake, and for a request's head to arrive, which is also how long an idle connection is kept.
const HEAD_TIME: Duration = Duration::from_secs(10);
const HEAD_BYTES: usize = 64 * 1024;
/// A client that takes nothing of its answer for this long is dropped.
const WRITE_TIME: Duration = Duration::from_secs(30);
/// Connections that are being told that there are too many. Any more are just closed.
const TURNED_AWAY: usize = 64;
/// How long a client may go on sending after its last answer. Closing on unread bytes would destroy that answer.
const LINGER: Duration = Duration::from_secs(1);

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

/// What answers the requests.
pub(crate) type Handler = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, Response> + Send + Sync>;

pub(crate) fn handler_of(router: Router) -> Handler {
    Arc::new(move |request| router.clone().oneshot(request).map(IntoResponse::into_response).boxed())
}

#[derive(Clone)]
pub(crate) struct Http {
    pub(crate) handler: Handler,
    pub(crate) connections: u32,
    pub(crate) certificate: Option<Certificate>,
    pub(crate) observer: Observer,
    /// Once it is true, requests that have begun are finished and no others are taken.
    pub(crate) stop: watch::Receiver<bool>,
}

impl Http {
    pub(crate) async fn serve(mut self, listener: TcpListener) {
        let (places, turned_away) =
            (Arc::new(Semaphore::new(self.connections as usize)), Arc::new(Semaphore::new(TURNED_AWAY)));
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = self.stop.changed() => break,
            };
            let Ok((socket, _)) = accepted else {
                // Out of descriptors, most likely. Connections that end will free some.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            if let Ok(place) = places.clone().try_acquire_owned() {
                let http = self.clone();
                tokio::spawn(async move { (http.connection(socket).await, place) });
                continue;
            }
            let detail = format!("at most {} connections may be open; close some, or try again", self.connections);
            self.refused("too_many_connections", &detail);
            // A handshake is too dear a way to say so.
            if let (None, Ok(place)) = (&self.certificate, turned_away.clone().try_acquire_owned()) {
                tokio::spawn(async move { (turn_away(socket, StatusCode::SERVICE_UNAVAILABLE, &detail).await, place) });
            }
        }
        drop(listener);
        let _ = places.acquire_many(self.connections).await;
    }

    fn refused(&self, reason: &'static str, limit: &str) {
        (self.observer)(&Event::Refused { peer: None, reason, detail: format!("an HTTP client: {limit}") });
    }

    async fn connection(mut self, socket: TcpStream) {
        let _ = socket.set_nodelay(true);
        let Some(acceptor) = self.certificate.as_ref().map(Certificate::acceptor) else {
            return self.converse(socket, Scheme::HTTP).await;
        };
        let handshake = async {
            let mut first = [0];
            // A check of the port sends nothing, and is no refusal.
            socket.peek(&mut first).await.ok().filter(|length| *length > 0)?;
            if first == [HANDSHAKE] {
                return Some(
                    acceptor.accept(socket).await.map_err(|error| format!("its TLS handshake failed: {error}")),
                );
            }
            let detail =
                "this port speaks TLS; use https:// in place of http://, and replace any token that was sent here";
            turn_away(socket, StatusCode::BAD_REQUEST, detail).await;
            Some(Err("it spoke plain HTTP to a port with TLS".into()))
        };
        let shaken = tokio::select! {
            shaken = tokio::time::timeout(HEAD_TIME, handshake) => shaken,
            _ = self.stop.changed() => return,
        };
        match shaken {
            Ok(Some(Ok(secured))) => self.converse(secured, Scheme::HTTPS).await,
            Ok(Some(Err(why))) => self.refused("handshake", &why),
            Ok(None) => {}
            Err(_) => self.refused("handshake_timeout", &format!("a TLS handshake must end within {HEAD_TIME:?}")),
        }
    }

    async fn converse(mut self, mut socket: impl Socket, scheme: Scheme) {
        self.answer(&mut socket, scheme).await;
        if !*self.stop.borrow() {
            let _ = tokio::time::timeout(LINGER, finish(socket)).await;
        }
    }

    async fn answer(&mut self, socket: impl Socket, scheme: Scheme) {
        let (mut socket, has_asked) = (TimeoutStream::new(socket), AtomicBool::new(false));
        socket.set_write_timeout(Some(WRITE_TIME));
        let service = service_fn(|mut request: Request<_>| {
            has_asked.store(true, Ordering::Relaxed);
            request.extensions_mut().insert(scheme.clone());
            (self.handler)(request.map(Body::new)).map(Ok::<_, Infallible>)
        });
        let mut builder = http1::Builder::new();
        // Otherwise hyper may copy an answer, which would then no longer count as held.
        builder.writev(true);
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIME)
            .max_buf_size(HEAD_BYTES)
            .max_header_size(HEAD_BYTES);
        let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(Box::pin(socket)), service));
        let ended = tokio::select! {
            ended = &mut connection => ended,
            _ = self.stop.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        let Err(error) = ended else { return };
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
        if error.is_timeout() && !has_asked.load(Ordering::Relaxed) {
            self.refused("slow_client", &format!("a request's head must arrive within {HEAD_TIME:?}"));
        } else if cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::TimedOut) {
            self.refused("slow_client", &format!("it took nothing of its answer for {WRITE_TIME:?}"));
        } else if error.is_parse_too_large() {
            self.refused("too_large", "a request's head may take at most 64 KiB");
        } else if error.is_parse() {
            self.refused("malformed", "it does not speak HTTP/1.1");
        }
    }
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// Answers without reading the request.
async fn turn_away(mut socket: TcpStream, status: StatusCode, detail: &str) {
    let (title, code) = (status.canonical_reason(), status.as_u16());
    let body = serde_json::json!({ "title": title, "status": code, "detail": detail, "rejected": false }).to_string();
    let retry = status.is_server_error().then_some(("retry-after", "1"));
    let headers = [("content-type", "application/problem+json"), ("connection", "close")].into_iter();
    let headers: String =
        headers.chain(retry).chain(PROTECTIONS).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let answer = format!("HTTP/1.1 {status}\r\n{headers}content-length: {}\r\n\r\n{body}", body.len());
    let send = async move {
        socket.write_all(answer.as_bytes()).await?;
        finish(socket).await
    };
    let _ = tokio::time::timeout(LINGER, send).await;
}

async fn finish(mut socket: impl Socket) -> std::io::Result<()> {
    socket.shutdown().await?;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
}
