//! Tests that the exit status of a real `tidepost` command says what happened, whatever its pipes
//! and its server do. This file has what they share, including a mock web server on loopback.
//!
//! - `appending` covers `append`, and `draining` covers `queue drain`.
//! - `printing` covers output that is closed, full or not read.
//! - `saving` covers backups and exports of damaged data.
//! - `cleartext` checks that no token crosses a network without TLS unasked.

mod appending;
mod cleartext;
mod draining;
mod printing;
mod saving;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

use tidepost_tests::process::Ran;

/// Runs a command whose standard output is a pipe with no reader.
fn run_unread(mut command: Command) -> Ran {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    Ran::of(command.stdout(writer).spawn().unwrap())
}

/// A web server on loopback that is not Tidepost.
struct Mock {
    url: String,
    /// The first line of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// Starts the mock. `answer` is given a request's first line, and returns a status and any
    /// header lines.
    fn start(answer: impl Fn(&str) -> &'static str + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let requests = mock.requests.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let mut reader = BufReader::new(&socket);
                let head: Vec<_> = (&mut reader)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let Some(first) = head.first() else { continue };
                let length = head
                    .iter()
                    .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                reader.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
                requests.lock().unwrap().push(first.clone());
                let _ = write!(
                    &socket,
                    "HTTP/1.1 {}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n",
                    answer(first)
                );
            }
        });
        mock
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}
