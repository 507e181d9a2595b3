//! A minimal HTTP client for a server on loopback. The client shares its cores with the servers, so
//! it does as little as it can. Any answer but a success panics. [`Connection`] writes its requests
//! by hand, and needs any response that has a body to give its `content-length`.

use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::http1::handshake;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tidepost_tests::process::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Where a server listens, and the token that it takes.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) address: SocketAddr,
    /// It is `None` for a server that checks no token.
    pub(crate) token: Option<String>,
}

impl Target {
    pub(crate) fn of(server: &Server) -> Self {
        Self { address: server.address("api"), token: Some(server.token()) }
    }

    async fn socket(&self) -> TcpStream {
        let socket = TcpStream::connect(self.address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        socket
    }

    /// Sends a GET, and returns the response, whose body is a stream.
    pub(crate) async fn get(&self, path: &str) -> Response<Incoming> {
        let (mut sender, carrying) = handshake(TokioIo::new(self.socket().await)).await.unwrap();
        tokio::spawn(carrying);
        let mut request = Request::get(path).header(HOST, "localhost");
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(Empty::<Bytes>::new()).unwrap();
        let response = sender.send_request(request).await.unwrap();
        assert!(response.status().is_success(), "a request got {}", response.status());
        response
    }

    /// Reads the Durable Streams stream at `path` from its start to its end, and calls `each` with
    /// the body of every answer.
    pub(crate) async fn read_stream(&self, path: &str, mut each: impl FnMut(Bytes)) {
        // The offset -1 is the start of the stream.
        let mut offset = "-1".to_owned();
        loop {
            let (head, body) = self.get(&format!("{path}?offset={offset}")).await.into_parts();
            each(body.collect().await.unwrap().to_bytes());
            if head.headers.contains_key("stream-up-to-date") {
                return;
            }
            offset = head.headers["stream-next-offset"].to_str().unwrap().into();
        }
    }

    /// Connects. `headers` are sent with every request, and each must end in CRLF.
    pub(crate) async fn connect(&self, headers: &str) -> Connection {
        let token = self.token.as_ref().map(|token| format!("authorization: Bearer {token}\r\n"));
        Connection {
            socket: self.socket().await,
            headers: format!("host: localhost\r\n{}{headers}", token.unwrap_or_default()),
            head: Vec::new(),
            answer: Vec::new(),
        }
    }
}

/// One connection that sends one request at a time, as a load generator does.
pub(crate) struct Connection {
    socket: TcpStream,
    /// The headers that all requests have.
    headers: String,
    /// The buffer for the head of a request.
    head: Vec<u8>,
    /// The buffer for a response.
    answer: Vec<u8>,
}

impl Connection {
    /// Sends a request with these further `headers`, each ending in CRLF. Returns the body of the
    /// response.
    pub(crate) async fn send(
        &mut self,
        method: &str,
        path: &str,
        headers: &str,
        body: &[u8],
    ) -> &[u8] {
        self.head.clear();
        let (shared, length) = (&self.headers, body.len());
        write!(self.head, "{method} {path} HTTP/1.1\r\n{shared}{headers}").unwrap();
        write!(self.head, "content-length: {length}\r\n\r\n").unwrap();
        self.socket.write_all_buf(&mut Buf::chain(&self.head[..], body)).await.unwrap();
        self.answer.clear();
        loop {
            self.answer.reserve(4096);
            let read = self.socket.read_buf(&mut self.answer).await.unwrap();
            assert!(read > 0, "the connection was closed");
            if let Some(start) = start_of_whole_body(&self.answer) {
                return &self.answer[start..];
            }
        }
    }
}

/// One connection that posts to one path repeatedly.
pub(crate) struct Poster {
    connection: Connection,
    path: String,
}

impl Poster {
    /// Connects. `headers` are sent with every request, and each must end in CRLF.
    pub(crate) async fn to(server: &Server, path: &str, headers: &str) -> Self {
        Self { connection: Target::of(server).connect(headers).await, path: path.into() }
    }

    /// Posts `body` with these further `headers`, each ending in CRLF, and waits for the whole
    /// response.
    pub(crate) async fn post(&mut self, headers: &str, body: &[u8]) {
        self.connection.send("POST", &self.path, headers, body).await;
    }
}

/// Where the body begins in `answer`, if that holds a complete response. Panics if its status is
/// not a success.
fn start_of_whole_body(answer: &[u8]) -> Option<usize> {
    let mut headers = [httparse::EMPTY_HEADER; 24];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_bytes) = response.parse(answer).unwrap() else {
        return None;
    };
    assert!(
        matches!(response.code, Some(200..300)),
        "a request got {}",
        String::from_utf8_lossy(answer)
    );
    let mut headers = response.headers.iter();
    let length = headers.find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = length.map_or(0, |header| str::from_utf8(header.value).unwrap().parse().unwrap());
    (answer.len() >= head_bytes + length).then_some(head_bytes)
}

/// Times `count` numbered requests with JSON bodies, which `clients` connections take in turn.
pub(crate) async fn in_turn(
    target: &Target,
    clients: usize,
    count: usize,
    request: impl AsyncFn(&mut Connection, usize),
) -> Duration {
    let mut connections = Vec::new();
    for _ in 0..clients {
        connections.push(target.connect("content-type: application/json\r\n").await);
    }
    let request = &request;
    let began = Instant::now();
    let clients = connections.iter_mut().enumerate().map(|(first, connection)| async move {
        for number in (first..count).step_by(clients) {
            request(connection, number).await;
        }
    });
    join_all(clients).await;
    began.elapsed()
}
