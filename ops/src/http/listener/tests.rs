//! Tests of an HTTP connection's timeouts. An idle connection and a slow request head must be
//! closed on time, a slow handler must not be, and a client may stop reading its answer only while
//! the memory for such clients lasts. The tests run in tokio's paused time and over a pipe in
//! memory, so a day passes at once and no port is opened.

use axum::http::uri::Scheme;
use axum::routing::get;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::Instant;

use super::activity::{HEAD_TIME, IDLE_TIME, PAUSED_AFTER};
use super::*;

const DAY: Duration = Duration::from_secs(86_400);
/// Two such answers are more than paused clients may hold.
const LARGE_BYTES: usize = PAUSED_BYTES / 2 + 1;

/// The shared state of a listener with three routes, and no socket.
struct Listener {
    shared: Arc<Shared>,
    _stop: watch::Sender<bool>,
}

impl Listener {
    fn new() -> Self {
        let late = async || {
            sleep(DAY).await;
            "ok"
        };
        let router = Router::new()
            .route("/", get(async || "ok"))
            .route("/late", get(late))
            .route("/large", get(async || vec![0_u8; LARGE_BYTES]));
        let (stop, stopped) = watch::channel(false);
        let http = Http {
            handler: handler_of(router),
            requests: 8,
            is_exempt: |_| false,
            certificate: None,
            observer: Arc::new(|_: &_| {}),
            stop: stopped,
        };
        Self { shared: Shared::new(http), _stop: stop }
    }

    fn connect(&self) -> DuplexStream {
        let (client, server) = duplex(64 << 10);
        tokio::spawn(
            Connection::new(self.shared.clone(), Activity::new()).serve_http(server, Scheme::HTTP),
        );
        client
    }
}

async fn ask(client: &mut DuplexStream, path: &str) {
    client.write_all(format!("GET {path} HTTP/1.1\r\nhost: x\r\n\r\n").as_bytes()).await.unwrap();
}

async fn assert_served(client: &mut DuplexStream, path: &str) {
    ask(client, path).await;
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\nok") {
        assert_ne!(client.read_buf(&mut answer).await.unwrap(), 0, "the connection was closed");
    }
}

/// Returns the number of bytes that came before the close.
async fn read_to_close(client: &mut DuplexStream) -> usize {
    tokio::io::copy(client, &mut tokio::io::sink()).await.unwrap() as usize
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_outlasts_a_load_balancers_and_is_then_closed() {
    let listener = Listener::new();
    let mut client = listener.connect();
    for _ in 0..3 {
        sleep(Duration::from_secs(74)).await;
        assert_served(&mut client, "/").await;
    }
    let began = Instant::now();
    assert_eq!(read_to_close(&mut client).await, 0);
    assert_eq!(began.elapsed().as_secs(), IDLE_TIME.as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_head_is_timed_from_its_first_byte_and_an_answer_is_not_timed() {
    let listener = Listener::new();
    let mut client = listener.connect();
    assert_served(&mut client, "/late").await;
    sleep(Duration::from_secs(33)).await;
    let began = Instant::now();
    for piece in ["GET", " / HT"] {
        client.write_all(piece.as_bytes()).await.unwrap();
        sleep(HEAD_TIME / 3).await;
    }
    assert_eq!(read_to_close(&mut client).await, 0);
    assert_eq!(began.elapsed().as_secs(), HEAD_TIME.as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_reader_may_pause_for_as_long_as_it_likes_within_the_memory_for_that() {
    let listener = Listener::new();
    let mut first = listener.connect();
    let mut second = listener.connect();
    ask(&mut first, "/large").await;
    sleep(PAUSED_AFTER).await;
    ask(&mut second, "/large").await;
    sleep(DAY).await;
    assert!(read_to_close(&mut second).await < LARGE_BYTES);
    assert!(read_to_close(&mut first).await > LARGE_BYTES);
    assert_eq!(listener.shared.paused_memory.available_permits(), PAUSED_BYTES);
    assert_eq!(listener.shared.request_permits.available_permits(), 8);
}
