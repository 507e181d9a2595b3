//! Who gets onto a link, over real TLS.

use std::io::{Read, Write};
use std::net::TcpStream;

use tidepost_tests::process::wait_until;

use crate::{alone, init, pair};

#[test]
fn a_dialler_goes_no_further_with_a_server_that_holds_another_key() {
    let (impostor, mut south) = (alone(), init("south"));
    impostor.add_peer(&south, &["--write", "*"]);
    south.add_peer(&init("north"), &["--address", &impostor.address("link").to_string()]);
    south.run(&["append", "notes@north", "--create", "1"]).expect(0, "queued");
    south.start(&[]);
    wait_until("the refusal", || south.status()["peers"][0]["last_error"].to_string().contains("holds another key"));
    assert_eq!((&south.status()["peers"][0]["outbound"], impostor.version("notes")), (&1.into(), 0));
}

#[test]
fn bytes_that_are_not_tls_are_counted_and_disturb_no_link() {
    let (north, south, proxy) = pair();
    let connections = proxy.connections();
    let mut stranger = TcpStream::connect(north.address("link")).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let _ = stranger.read_to_end(&mut Vec::new());
    wait_until("the count", || north.metric(r#"tidepost_refused_total{reason="handshake"}"#) == Some(1.0));
    south.run(&["append", "notes@north", "--create", "1"]).expect(0, "committed");
    assert_eq!(proxy.connections(), connections);
}
