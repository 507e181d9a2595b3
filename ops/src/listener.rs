//! Serves HTTP within limits, so that slow or idle clients cannot use up the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tidepost_replicator::{Event, Observer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio_io_timeout::TimeoutStream;
use tower::ServiceExt;

use crate::api::PROTECTIONS;

/// The time for a request's head to arrive, which is also how long an idle connection is kept.
const HEAD_TIME: Duration = Duration::from_secs(10);
const HEAD_BYTES: usize = 64 * 1024;
/// A client that takes nothing of its answer for this long is dropped.
const WRITE_TIME: Duration = Duration::from_secs(30);
/// Connections that are being told that there are too many. Any more are just closed.
const TURNED_AWAY: usize = 64;
/// How long a client may go on sending after its last answer. Closing on unread bytes would destroy that answer.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Http {
    pub(crate) router: Router,
    pub(crate) connections: u32,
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
            if let Ok(place) = turned_away.clone().try_acquire_owned() {
                tokio::spawn(async move { (tokio::time::timeout(LINGER, turn_away(socket, &detail)).await, place) });
            }
        }
        drop(listener);
        let _ = places.acquire_many(self.connections).await;
    }

    fn refused(&self, reason: &'static str, limit: &str) {
        (self.observer)(&Event::Refused { peer: None, reason, detail: format!("an HTTP client: {limit}") });
    }

    async fn connection(mut self, mut socket: TcpStream) {
        let _ = socket.set_nodelay(true);
        self.answer(&mut socket).await;
        if !*self.stop.borrow() {
            let _ = tokio::time::timeout(LINGER, finish(socket)).await;
        }
    }

    async fn answer(&mut self, socket: &mut TcpStream) {
        let (mut socket, has_asked) = (TimeoutStream::new(socket), AtomicBool::new(false));
        socket.set_write_timeout(Some(WRITE_TIME));
        let service = service_fn(|request| {
            has_asked.store(true, Ordering::Relaxed);
            self.router.clone().oneshot(request)
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME).max_buf_size(HEAD_BYTES);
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

/// Answers without reading the request.
async fn turn_away(mut socket: TcpStream, detail: &str) -> std::io::Result<()> {
    let body =
        serde_json::json!({ "title": "Service Unavailable", "status": 503, "detail": detail, "rejected": false })
            .to_string();
    let head = "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/problem+json\r\nretry-after: 1\r\nconnection: close";
    let protections = PROTECTIONS.map(|(name, value)| format!("{name}: {value}\r\n")).concat();
    socket.write_all(format!("{head}\r\n{protections}content-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    finish(socket).await
}

async fn finish(mut socket: TcpStream) -> std::io::Result<()> {
    socket.shutdown().await?;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
}
