//! One connection to Tidepost's API. It has no pool above it, since the client shares the servers' cores.

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::http::request::Builder;
use hyper_util::rt::TokioIo;
use tidepost_tests::process::Server;
use tokio::net::TcpStream;

pub(super) struct Connection {
    sender: SendRequest<Full<Bytes>>,
    token: HeaderValue,
}

impl Connection {
    pub(super) async fn to(server: &Server) -> Self {
        let socket = TcpStream::connect(server.address("api")).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, carrying) = handshake(TokioIo::new(socket)).await.unwrap();
        tokio::spawn(carrying);
        Self { sender, token: format!("Bearer {}", server.token()).parse().unwrap() }
    }

    /// Gives the body of the answer, which must be a success.
    pub(super) async fn send(&mut self, request: Builder, body: Bytes) -> Incoming {
        let request = request.header(HOST, HeaderValue::from_static("localhost")).header(AUTHORIZATION, &self.token);
        self.sender.ready().await.unwrap();
        let response = self.sender.send_request(request.body(Full::new(body)).unwrap()).await.unwrap();
        assert!(response.status().is_success(), "a request got {}", response.status());
        response.into_body()
    }
}
