//! Tests of how a real server agrees on a protocol version. The test plays its peer over TLS, as an
//! older release, a newer one or another implementation. With no version in common, the server must
//! say which side to upgrade.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName, Error, HandshakeKind,
    ServerConfig, ServerConnection, SignatureScheme, StreamOwned,
};
use serde_json::json;
use tidepost_tests::process::{Server, wait_for, wait_until};
use tidepost_wire::{
    Capabilities, Frame, Invite, Joining, MemberFrame, RosterEntry, SecretKey, decode, encode,
};

use crate::bundles::apart;
use crate::clusters::{Cluster, LONG, Witness};
use crate::{alone, init};

type Client = StreamOwned<ClientConnection, TcpStream>;

fn south_key() -> SecretKey {
    SecretKey::from_seed([1; 32])
}

/// A TLS identity that shows south's public key, and signs with `signer`.
fn identity(signer: &SecretKey) -> Arc<CertifiedKey> {
    let signer = default_provider()
        .key_provider
        .load_private_key(PrivateKeyDer::Pkcs8(signer.to_der().into()));
    Arc::new(CertifiedKey::new(vec![south_key().public().to_spki().into()], signer.unwrap()))
}

/// north, running, with the test as its peer south.
fn north_with_south(flags: &[&str]) -> Server {
    let mut north = init("north");
    north
        .ok(&[&["peer", "add", "south", "--key", &south_key().public().to_string()], flags]
            .concat());
    north.start(&[]);
    north
}

fn names(protocols: &[&str]) -> Vec<Vec<u8>> {
    protocols.iter().map(|name| name.as_bytes().into()).collect()
}

/// A TLS client that offers these protocols, and would resume a session if it were given one.
fn offering(protocols: &[&str], signer: &SecretKey) -> Arc<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyKey))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(identity(
            signer,
        ))));
    config.alpn_protocols = names(protocols);
    config.into()
}

fn patient(socket: TcpStream) -> TcpStream {
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket
}

fn dial_with(address: SocketAddr, config: &Arc<ClientConfig>) -> Client {
    let connection = ClientConnection::new(config.clone(), address.ip().into()).unwrap();
    StreamOwned::new(connection, patient(TcpStream::connect(address).unwrap()))
}

fn dial(address: SocketAddr, protocols: &[&str]) -> Client {
    dial_with(address, &offering(protocols, &south_key()))
}

/// Answers the next dial as south, taking one of these protocols, or none if there are none.
fn answer(
    listener: &TcpListener,
    protocols: &[&str],
    signer: &SecretKey,
) -> StreamOwned<ServerConnection, TcpStream> {
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(Arc::new(AnyKey))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity(signer))));
    config.alpn_protocols = names(protocols);
    listener.set_nonblocking(true).unwrap();
    let (socket, _) = wait_for("a dial", || listener.accept().ok());
    socket.set_nonblocking(false).unwrap();
    StreamOwned::new(ServerConnection::new(config.into()).unwrap(), patient(socket))
}

/// Answers the next dial as a release does that speaks only this.
fn answer_with_list(listener: &TcpListener, list: &str) {
    let mut stream = answer(listener, &[], &south_key());
    stream.write_all(list.as_bytes()).unwrap();
    stream.conn.send_close_notify();
    stream.flush().unwrap();
}

fn hear<F: serde::de::DeserializeOwned>(stream: &mut impl Read) -> io::Result<F> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut bytes)?;
    Ok(decode(&bytes).unwrap())
}

fn say(stream: &mut impl Write, frame: &impl serde::Serialize) {
    let bytes = encode(frame);
    stream.write_all(&[&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()).unwrap();
}

/// Answers north's hello with the same from south, which offers every capability that there may
/// ever be.
fn greet(stream: &mut (impl Read + Write)) {
    assert!(matches!(hear(stream).unwrap(), Frame::Lineage(_)));
    let Frame::Introduction(mut introduction) = hear(stream).unwrap() else {
        panic!("an introduction comes next")
    };
    introduction.capabilities = Capabilities::from_bits_retain(u64::MAX);
    let Frame::Hello(mut hello) = hear(stream).unwrap() else {
        panic!("a hello follows the introduction")
    };
    std::mem::swap(&mut hello.from, &mut hello.to);
    say(stream, &Frame::Lineage(south_key().lineage().clone()));
    say(stream, &Frame::Introduction(introduction));
    say(stream, &Frame::Hello(hello));
}

fn wait_for_error(north: &Server, words: &str) {
    wait_until(words, || north.peer("south")["last_error"].to_string().contains(words));
}

#[test]
fn a_peer_that_speaks_this_version_and_a_newer_settles_on_this_one_whoever_dials() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let north = north_with_south(&["--address", &listener.local_addr().unwrap().to_string()]);
    let mut answered = answer(&listener, &["tidepost/3", "tidepost/2"], &south_key());
    greet(&mut answered);
    assert_eq!(answered.conn.alpn_protocol(), Some(&b"tidepost/2"[..]));
    north.wait_for_peer("link", "up");

    let north = north_with_south(&[]);
    let mut dialled = dial(north.address("link"), &["tidepost/3", "tidepost/2"]);
    greet(&mut dialled);
    assert_eq!(dialled.conn.alpn_protocol(), Some(&b"tidepost/2"[..]));
    north.wait_for_peer("link", "up");
}

#[test]
fn a_peer_that_offers_only_newer_versions_is_refused_by_name_and_told_ours() {
    let north = north_with_south(&[]);
    let told = io::read_to_string(dial(
        north.address("link"),
        &["tidepost/4", "h2", "tidepost/3", "tidepost/\n"],
    ));
    assert_eq!(told.unwrap(), "tidepost/2 tidepost/1 tidepost-join/1");
    let why = "it speaks tidepost/4, tidepost/3, and this end speaks tidepost/2, tidepost/1, tidepost-join/1; upgrade tidepost here";
    wait_until("the log line", || north.log().contains(why));
    let refused = &north.status()["refused"][0];
    let last = refused["last"].as_str().unwrap();
    assert!(
        refused["reason"] == "version" && last.contains("from south at") && last.ends_with(why),
        "{refused}"
    );
    assert_eq!((north.refusals("version"), &north.peer("south")["link"]), (1, &json!("down")));
}

#[test]
fn a_server_that_dials_a_newer_or_an_older_peer_says_what_each_speaks_and_which_to_upgrade() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let north = north_with_south(&["--address", &listener.local_addr().unwrap().to_string()]);
    for (list, why) in [
        (
            "tidepost/3",
            "it speaks tidepost/3, and this end speaks tidepost/2, tidepost/1; upgrade tidepost here",
        ),
        (
            "tidepost-join/1 tidepost/0",
            "tidepost/0, and this end speaks tidepost/2, tidepost/1; upgrade tidepost there",
        ),
        ("tidepost-member/1", "check the address"),
    ] {
        answer_with_list(&listener, list);
        wait_for_error(&north, why);
        assert!(north.run(&["status"]).text().contains(why));
    }
    // Another implementation may only send TLS's alert.
    assert!(answer(&listener, &["tidepost/3"], &south_key()).flush().is_err());
    wait_for_error(&north, "it does not speak tidepost/2, tidepost/1");
}

#[test]
fn a_guest_settles_on_this_version_of_joining_and_one_that_cannot_uses_no_invite_up() {
    let north = alone();
    let address = north.address("link");
    let invite: Invite =
        north.ok(&["invite", "south", "--address", &address.to_string()]).parse().unwrap();
    assert_eq!(
        io::read_to_string(dial(address, &["tidepost-join/2"])).unwrap(),
        "tidepost/2 tidepost/1 tidepost-join/1"
    );
    north.wait_for_log("it speaks tidepost-join/2");

    let mut guest = dial(address, &["tidepost-join/2", "tidepost-join/1"]);
    assert!(matches!(hear(&mut guest).unwrap(), Frame::Lineage(_)));
    say(&mut guest, &Frame::Join(invite.request()));
    assert_eq!(hear::<Frame>(&mut guest).unwrap(), Frame::Joined(Joining::Welcome));
}

#[test]
fn a_member_settles_on_this_version_or_is_refused_by_name() {
    let witness = Witness::start();
    let cluster = Cluster::of(1, &witness.roles, LONG);
    let address = cluster[0].address("cluster");
    let mut joiner = dial(address, &["tidepost-member/3", "tidepost-member/2"]);
    say(
        &mut joiner,
        &MemberFrame::Join {
            member: "b".parse().unwrap(),
            secret: [0; 16],
            entry: RosterEntry::default(),
        },
    );
    assert!(
        matches!(hear(&mut joiner).unwrap(), MemberFrame::Refused(why) if why.contains("cluster invite"))
    );

    assert_eq!(
        io::read_to_string(dial(address, &["tidepost-member/3"])).unwrap(),
        "tidepost-member/2"
    );
    let why =
        "it speaks tidepost-member/3, and this end speaks tidepost-member/2; upgrade tidepost here";
    wait_until("the log line", || cluster[0].log().contains(why));

    let word = cluster[0].ok(&["cluster", "invite", "b"]).replacen("tpm1", "tpm2", 1);
    let machine = Server::vacant(None, &crate::program(), "b");
    machine
        .run(&["cluster", "join", word.trim(), "--cluster-listen", "127.0.0.1:0"])
        .expect(1, "has format 2, which this release cannot read");
    assert!(!machine.dir().exists());
}

#[test]
fn an_invite_of_a_newer_format_is_refused_and_changes_nothing() {
    let (north, south) = (alone(), init("south"));
    let word = north.ok(&["invite", "south", "--address", &north.address("link").to_string()]);
    let before = south.config_text();
    south
        .run(&["join", &word.replacen("tpi1", "tpi3", 1)])
        .expect(1, "has format 3, which this release cannot read");
    assert_eq!(south.config_text(), before);
    south.run(&["join", &word]).expect(0, "joined north");
}

#[test]
fn a_bundle_of_a_newer_format_is_refused_and_changes_nothing() {
    let (ship, port) = apart();
    ship.queue("doc@port", "1");
    let file = ship.bundle_for(&port, "bundle");
    let mut newer = fs::read(&file).unwrap();
    newer["tidepost bundle\n".len() + 3] = 2;
    port.run(&["bundle", "import", &ship.file("newer", newer)])
        .expect(1, "has format 2, and this release reads 1");
    assert_eq!(port.json(&["streams"]), json!([]));
    let imported = port.json(&["bundle", "import", &file]);
    assert_eq!((&imported["old"], &imported["deltas"]), (&json!(false), &json!(1)));
}

#[test]
fn an_end_that_shows_a_peers_key_and_does_not_hold_it_is_told_nothing() {
    let (listener, other) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), SecretKey::from_seed([9; 32]));
    let north = north_with_south(&["--address", &listener.local_addr().unwrap().to_string()]);
    assert!(hear::<Frame>(&mut answer(&listener, &["tidepost/1"], &other)).is_err());
    wait_for_error(&north, "BadSignature");
    assert!(
        hear::<Frame>(&mut dial_with(north.address("link"), &offering(&["tidepost/1"], &other)))
            .is_err()
    );
    wait_until("the count", || north.refusals("handshake") == 1);
}

#[test]
fn an_end_that_names_no_protocol_of_ours_is_told_nothing_and_no_session_is_resumed() {
    let north = north_with_south(&[]);
    for protocols in [&[][..], &["h2"]] {
        assert!(dial(north.address("link"), protocols).read_exact(&mut [0]).is_err());
    }
    wait_until("the counts", || north.refusals("handshake") == 2);

    let config = offering(&["tidepost/1"], &south_key());
    for _ in 0..2 {
        let mut stream = dial_with(north.address("link"), &config);
        hear::<Frame>(&mut stream).unwrap();
        assert_eq!(
            (stream.conn.handshake_kind(), stream.conn.tls13_tickets_received()),
            (Some(HandshakeKind::Full), 0)
        );
    }
}

/// A verifier for the test's own TLS ends, which takes any raw public key.
#[derive(Debug)]
struct AnyKey;

type Checked = Result<HandshakeSignatureValid, Error>;

macro_rules! any_signature {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Checked {
            panic!("a link is TLS 1.3")
        }

        fn verify_tls13_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Checked {
            Ok(HandshakeSignatureValid::assertion())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyKey {
    any_signature!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyKey {
    any_signature!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}
