//! A mock reverse proxy for the tests of the status page. It serves a real server's page under a
//! path prefix, and answers `status.json` as the test says.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;
use tidepost_tests::process::Server;

const PREFIX: &str = "/ops/tidepost";

pub(super) enum Answer {
    Status(Value),
    BadGateway,
    /// The connection stays open, and nothing comes.
    Silence,
}

struct State {
    answer: Answer,
    unanswered: Vec<TcpStream>,
    closed: bool,
}

pub(super) struct Mock {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub(super) fn start(server: &Server, status: Value) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State { answer: Answer::Status(status), unanswered: Vec::new(), closed: false };
        let mock =
            Self { address: listener.local_addr().unwrap(), state: Arc::new(Mutex::new(state)) };
        let (state, upstream) = (mock.state.clone(), server.address("metrics"));
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !state.lock().unwrap().closed)
            {
                let state = state.clone();
                thread::spawn(move || serve(client, upstream, &state));
            }
        });
        mock
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}{PREFIX}/", self.address)
    }

    pub(super) fn answer(&self, answer: Answer) {
        self.state.lock().unwrap().answer = answer;
    }

    /// For each request that met silence, whether the browser still waits for its answer.
    pub(super) fn unanswered(&self) -> Vec<bool> {
        let is_open = |client: &TcpStream| {
            client.peek(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
        };
        self.state.lock().unwrap().unanswered.iter().map(is_open).collect()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.state.lock().unwrap().closed = true;
        let _ = TcpStream::connect(self.address);
    }
}

fn serve(mut client: TcpStream, upstream: SocketAddr, state: &Mutex<State>) -> io::Result<()> {
    let head: Vec<_> = BufReader::new(&client)
        .lines()
        .map_while(Result::ok)
        .take_while(|l| !l.is_empty())
        .collect();
    match head.first().and_then(|request| request.split(' ').nth(1)?.strip_prefix(PREFIX)) {
        Some("/status.json") => {
            let mut state = state.lock().unwrap();
            match &state.answer {
                Answer::Status(status) => respond(client, "200 OK", &status.to_string()),
                Answer::BadGateway => respond(client, "502 Bad Gateway", "<h1>Bad Gateway</h1>"),
                Answer::Silence => {
                    client.set_nonblocking(true).map(|()| state.unanswered.push(client))
                }
            }
        }
        Some(path) => {
            let mut server = TcpStream::connect(upstream)?;
            write!(server, "GET {path} HTTP/1.1\r\nhost: {upstream}\r\nconnection: close\r\n\r\n")?;
            io::copy(&mut server, &mut client).map(drop)
        }
        None => respond(client, "404 Not Found", ""),
    }
}

fn respond(mut client: TcpStream, status: &str, body: &str) -> io::Result<()> {
    write!(
        client,
        "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}",
        body.len()
    )
}
