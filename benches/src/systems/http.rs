//! A minimal HTTP client for Tidepost's API on loopback. The client shares its cores with the
//! servers, so it does as little as it can. Any answer but a success panics. [`Poster`] writes its
//! requests by hand, and needs any response that has a body to give its `content-length`.

use std::io::Write;

use bytes::{Buf, Bytes};
use http_body_util::Empty;
use hyper::Request;
use hyper::body::Incoming;
use hyper::client::conn::http1::handshake;
use hyper::header::{AUTHORIZATION, HOST};
use hyper_util::rt::TokioIo;
use tidepost_tests::process::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

async fn connect(server: &Server) -> TcpStream {
    let socket = TcpStream::connect(server.address("api")).await.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

/// Sends a GET, and returns the body as a stream.
pub(super) async fn get(server: &Server, path: &str) -> Incoming {
    let (mut sender, carrying) = handshake(TokioIo::new(connect(server).await)).await.unwrap();
    tokio::spawn(carrying);
    let request = Request::get(path).header(HOST, "localhost");
    let request = request
        .header(AUTHORIZATION, format!("Bearer {}", server.token()))
        .body(Empty::<Bytes>::new());
    let response = sender.send_request(request.unwrap()).await.unwrap();
    assert!(response.status().is_success(), "a request got {}", response.status());
    response.into_body()
}

/// One connection that posts to one path repeatedly, as a load generator does.
pub(crate) struct Poster {
    socket: TcpStream,
    /// The head of the latest request.
    head: Vec<u8>,
    /// The length of the start of `head` that all requests share.
    fixed_bytes: usize,
    /// The buffer for a response.
    answer: Vec<u8>,
}

impl Poster {
    /// Connects. `headers` are sent with every request, and each must end in CRLF.
    pub(crate) async fn to(server: &Server, path: &str, headers: &str) -> Self {
        let token = server.token();
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n{headers}"
        );
        Self {
            socket: connect(server).await,
            fixed_bytes: head.len(),
            head: head.into(),
            answer: Vec::new(),
        }
    }

    /// Posts `body` with these further `headers`, each ending in CRLF, and waits for the whole
    /// response.
    pub(crate) async fn post(&mut self, headers: &str, body: &[u8]) {
        self.head.truncate(self.fixed_bytes);
        write!(self.head, "{headers}content-length: {}\r\n\r\n", body.len()).unwrap();
        self.socket.write_all_buf(&mut Buf::chain(&self.head[..], body)).await.unwrap();
        self.answer.clear();
        while !is_whole(&self.answer) {
            self.answer.reserve(1024);
            assert!(
                self.socket.read_buf(&mut self.answer).await.unwrap() > 0,
                "the connection was closed"
            );
        }
    }
}

/// Whether `answer` holds a complete response. Panics if its status is not a success.
fn is_whole(answer: &[u8]) -> bool {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_bytes) = response.parse(answer).unwrap() else {
        return false;
    };
    assert!(
        matches!(response.code, Some(200..300)),
        "a request got {}",
        String::from_utf8_lossy(answer)
    );
    let length = response.headers.iter().find(|header| header.name == "content-length");
    answer.len()
        >= head_bytes
            + length.map_or(0, |header| str::from_utf8(header.value).unwrap().parse().unwrap())
}
