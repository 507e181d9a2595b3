//! Tests of TLS on a real server's HTTP API: clients and commands that use it, a certificate that
//! is renewed by SIGHUP, and the rule that an address off loopback needs one.

use reqwest::blocking::Client;
use reqwest::{Certificate, Method};
use rustix::process::Signal;
use tidepost_tests::process::{Ran, Server, wait_until};

use crate::http::{expect, header};
use crate::init;

/// Writes a new certificate and its key into the directory, and gives the certificate.
fn renew(server: &Server) -> String {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(server.dir().join("api.pem"), made.cert.pem()).unwrap();
    std::fs::write(server.dir().join("api.key"), made.signing_key.serialize_pem()).unwrap();
    made.cert.pem()
}

pub(crate) fn with_tls() -> (Server, String) {
    let north = init("north");
    north.edit_config(|text| text.replace("[api]", "[api]\ncert = 'api.pem'\nkey = 'api.key'"));
    let certificate = renew(&north);
    (north, certificate)
}

/// Runs a command over TLS, trusting one certificate.
fn run(server: &Server, trusted: &str, arguments: &[&str]) -> Ran {
    let mut command = server.command(arguments);
    command
        .args(["--url", &format!("https://{}", server.address("api"))])
        .env("TIDEPOST_TOKEN", server.token());
    Ran::of(command.env("SSL_CERT_FILE", server.file("trusted.pem", trusted)).spawn().unwrap())
}

#[test]
#[cfg(target_os = "linux")]
fn the_api_speaks_tls_to_clients_and_commands_and_tells_one_that_does_not() {
    let (mut north, certificate) = with_tls();
    north.launch(&[]);
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only(Certificate::from_pem(certificate.as_bytes()))
        .build();
    let url = format!("https://{}/v1/stream/a", north.address("api"));
    let create = client
        .unwrap()
        .put(&url)
        .bearer_auth(north.token())
        .header("content-type", "application/json");
    assert_eq!(header(&expect(create, 201), "location"), url);
    run(&north, &certificate, &["append", "a", "1"]).expect(0, "committed");
    assert_eq!(north.ok(&["read", "a"]), "1\n");
    assert!(
        expect(north.anonymous(Method::GET, "api", "/v1/stream/a"), 400)
            .text()
            .unwrap()
            .contains("use https://")
    );
    expect(north.anonymous(Method::GET, "commands", "/v1/stream/a"), 401);
    north.stop();
}

#[test]
#[cfg(target_os = "linux")]
fn sighup_takes_a_new_certificate_and_keeps_the_old_one_over_a_bad() {
    let (mut north, old) = with_tls();
    north.launch(&[]);
    let new = renew(&north);
    run(&north, &new, &["health"]).expect(1, "SSL_CERT_FILE");
    north.signal(Signal::HUP);
    wait_until("the new certificate", || run(&north, &new, &["health"]).code == Some(0));

    std::fs::write(north.dir().join("api.pem"), old).unwrap();
    north.signal(Signal::HUP);
    north.wait_for_log("kept the old certificate");
    run(&north, &new, &["health"]).expect(0, "");
    north.run(&["config", "check"]).expect(1, "is not the key of the first certificate");
}

#[test]
fn off_loopback_the_api_needs_a_usable_certificate() {
    let (north, _) = with_tls();
    let check = |server: &Server, setting| {
        server.run(&["config", "check", "--set", "api.listen=0.0.0.0:0", "--set", setting])
    };
    check(&init("south"), "api.auth=true").expect(1, "set api.cert and api.key");
    check(&north, "api.auth=true").expect(0, "");
    check(&north, "api.auth=false").expect(1, "api.auth = false is for");
    check(&north, "api.cert=missing.pem").expect(1, "could not read");
    check(&north, "api.cert=api.key").expect(1, "holds no whole certificate");
    check(&north, "api.key=api.pem").expect(1, "holds no private key");
}
