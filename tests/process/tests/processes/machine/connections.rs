//! Tests of a real server's HTTP connections: slow bodies, idle connections, and a crowd of clients
//! that uses up every descriptor. The operator's commands must still get in.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use reqwest::blocking::{Client, Response};
use reqwest::{Certificate, Method};
use tidepost_tests::process::{Ran, Server, wait_until};

use crate::tls::with_tls;
use crate::{alone, init};

/// A limit that leaves 85 requests to the API, 32 to the port for commands, and 8 to the metrics.
const FEW_DESCRIPTORS: &str = "ulimit -n 256";
const API_REQUESTS: usize = 85;
const LIVE_READ: &str = "/v1/stream/a?offset=-1&live=sse";

/// Sends a request whose answer has no body, and gives the status line, which is empty if the
/// server has closed.
fn ask(mut socket: &TcpStream, request: &str) -> String {
    let _ = socket.write_all(request.as_bytes());
    let head: Vec<_> = BufReader::new(socket)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    head.into_iter().next().unwrap_or_default()
}

const PREFLIGHT: &str = "OPTIONS / HTTP/1.1\r\nhost: localhost\r\n\r\n";

fn connect(server: &Server, listener: &str) -> TcpStream {
    TcpStream::connect(server.address(listener)).unwrap()
}

#[test]
fn a_chunked_append_of_ten_tokens_a_second_is_taken() {
    let north = alone();
    let (mut socket, token) = (connect(&north, "api"), north.token());
    let head = format!(
        "host: x\r\nauthorization: Bearer {token}\r\ncontent-type: text/plain\r\ntransfer-encoding: chunked"
    );
    write!(socket, "POST /v1/stream/a?create=true HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    for _ in 0..120 {
        sleep(Duration::from_millis(100));
        let _ = socket.write_all(b"5\r\nword \r\n");
    }
    assert_eq!(ask(&socket, "0\r\n\r\n"), "HTTP/1.1 204 No Content");
    assert_eq!(
        north.request(Method::GET, "/v1/stream/a").send().unwrap().text().unwrap(),
        "word ".repeat(120)
    );
}

#[test]
fn a_token_that_is_removed_while_its_body_comes_writes_nothing() {
    let north = alone();
    let token = north.ok(&["token", "add", "till", "--write", "*"]).trim().to_owned();
    let head = format!(
        "host: x\r\nauthorization: Bearer {token}\r\ntransfer-encoding: chunked\r\nexpect: 100-continue"
    );
    let sockets = ["POST /v1/stream/a?create=true", "PUT /v1/stream/a"].map(|target| {
        let socket = connect(&north, "api");
        let begun = format!("{target} HTTP/1.1\r\n{head}\r\ncontent-type: text/plain\r\n\r\n");
        assert_eq!(ask(&socket, &begun), "HTTP/1.1 100 Continue");
        socket
    });
    north.ok(&["token", "remove", "till"]);
    for socket in sockets {
        assert_eq!(ask(&socket, "4\r\nlate\r\n0\r\n\r\n"), "HTTP/1.1 403 Forbidden");
    }
    north.run(&["read", "a"]).expect(1, "does not exist");
}

#[test]
fn an_idle_connection_outlasts_the_time_for_a_head() {
    let north = alone();
    let socket = connect(&north, "api");
    assert_eq!(ask(&socket, PREFLIGHT), "HTTP/1.1 204 No Content");
    sleep(Duration::from_secs(12));
    assert_eq!(ask(&socket, PREFLIGHT), "HTTP/1.1 204 No Content");
}

#[test]
fn the_connections_that_have_been_idle_longest_give_way() {
    let mut north = init("north");
    north.start_after(FEW_DESCRIPTORS);
    let served = |_| {
        let socket = connect(&north, "api");
        assert_eq!(ask(&socket, PREFLIGHT), "HTTP/1.1 204 No Content");
        socket
    };
    let idle: Vec<_> = (0..2 * API_REQUESTS).map(served).collect();
    assert_eq!(north.post_json("a", "1"), 204);
    assert_eq!(ask(&idle[0], PREFLIGHT), "");
    assert_eq!(ask(&idle[idle.len() - 1], PREFLIGHT), "HTTP/1.1 204 No Content");
}

/// Opens live reads until the server takes no more.
fn crowd(client: &Client, url: &str, token: &str) -> Vec<Response> {
    let read = || client.get(format!("{url}{LIVE_READ}")).bearer_auth(token).send().ok();
    std::iter::from_fn(read).take_while(|answer| answer.status() == 200).collect()
}

/// Requires that commands work while readers take every request that the API and the port for
/// commands allow, and silent clients take every connection.
fn assert_operator_gets_in(mut north: Server, certificate: Option<&str>) {
    north.ok(&["append", "a", "--create", "1"]);
    let token = north.ok(&["token", "add", "reader", "--read", "a"]).trim().to_owned();
    let mut serve = std::process::Command::new("sh");
    serve
        .args(["-c", &format!("{FEW_DESCRIPTORS}; exec \"$0\" --dir \"$1\" serve")])
        .arg(crate::program())
        .arg(north.dir());
    north.start_as(serve);
    let trusted = certificate.map(|pem| Certificate::from_pem(pem.as_bytes()).unwrap());
    let client =
        Client::builder().no_proxy().tls_certs_only(trusted).timeout(None).build().unwrap();
    let url = format!(
        "{}://{}",
        if certificate.is_some() { "https" } else { "http" },
        north.address("api")
    );

    let readers = crowd(&client, &url, &token);
    assert_eq!(readers.len(), API_REQUESTS);
    north.ok(&["append", "a", "2"]);
    let _local_readers = crowd(&client, &format!("http://{}", north.address("commands")), &token);
    let _silent =
        ["api", "commands", "metrics"].map(|listener| [(); 50].map(|()| connect(&north, listener)));
    assert_eq!(north.json(&["status"])["state"], "ready");
    assert_eq!(north.ok(&["health"]), "ready\n");
    let mut by_url = north.command(&["health", "--url", &url]);
    by_url
        .env("TIDEPOST_TOKEN", north.token())
        .env("SSL_CERT_FILE", north.file("ca", certificate.unwrap_or("")));
    Ran::of(by_url.spawn().unwrap()).expect(0, "");
    for probe in ["/healthz", "/readyz"] {
        assert_eq!(north.anonymous(Method::GET, "metrics", probe).send().unwrap().status(), 200);
    }
    north.ok(&["token", "remove", "reader"]);
}

#[test]
fn the_operator_gets_in_while_readers_take_every_connection() {
    assert_operator_gets_in(init("north"), None);
}

#[test]
fn the_operator_gets_in_while_readers_take_every_connection_with_tls() {
    let (north, certificate) = with_tls();
    assert_operator_gets_in(north, Some(&certificate));
}

#[test]
fn the_disk_keeps_its_descriptors_while_clients_fill_every_port() {
    let mut north = init("north");
    north.start_after("ulimit -n 1024");
    north.ok(&["append", "a", "--create", "1"]);
    let client = Client::builder().no_proxy().tls_certs_only([]).timeout(None).build().unwrap();
    let readers = ["api", "commands"].map(|listener| {
        crowd(&client, &format!("http://{}", north.address(listener)), &north.token())
    });
    assert!(readers[1].len() > 100);
    let silent = [("api", 130), ("commands", 30), ("metrics", 40), ("link", 256)];
    let _silent = silent
        .map(|(listener, count)| (0..count).map(|_| connect(&north, listener)).collect::<Vec<_>>());
    north.ok(&["retire"]);
    north.ok(&["backup", &north.file("backup", "")]);
}

#[test]
fn a_worker_gets_its_role_while_readers_take_every_connection() {
    let mut north = init("north");
    north.ok(&["append", "a", "--create", "1"]);
    north.start_after(FEW_DESCRIPTORS);
    let client = Client::builder().no_proxy().tls_certs_only([]).timeout(None).build().unwrap();
    let url = format!("http://{}", north.address("api"));
    let mut readers = Vec::new();
    wait_until("the limit", || {
        readers.extend(crowd(&client, &url, &north.token()));
        readers.len() == API_REQUESTS
    });
    let mut run = north
        .command(&["--url", &url, "role", "run", "mailer", "--member", "a", "--", "echo", "holds"]);
    run.env("TIDEPOST_TOKEN", north.token());
    let ran = Ran::of(run.spawn().unwrap()).expect(0, "");
    assert!(!ran.stderr.contains("waiting"), "{}", ran.stderr);
    assert_eq!(ran.text(), "holds\n");
}

#[test]
fn health_checks_pass_while_clients_of_the_metrics_read_nothing() {
    let mut north = init("north");
    north.start_after(FEW_DESCRIPTORS);
    let scrapes = "GET /assets/page.css HTTP/1.1\r\nhost: localhost\r\n\r\n".repeat(1000);
    let _stuck = [(); 20].map(|()| {
        let mut socket = connect(&north, "metrics");
        let _ = socket.write_all(scrapes.as_bytes()).and_then(|()| socket.read(&mut [0]));
        socket
    });
    assert_eq!(north.anonymous(Method::GET, "metrics", "/readyz").send().unwrap().status(), 200);
}
