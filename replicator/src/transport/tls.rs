//! Mutual TLS 1.3 with raw ed25519 public keys (RFC 7250). There are no certificates and no
//! authority.
//!
//! The handshake accepts any well-formed key, and only proves that the other end holds it. The
//! caller must decide whether that key is trusted, because an unknown one may be a peer's after a
//! rotation. The protocol's version is negotiated by ALPN, and no stream is returned without one.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{Acceptor, AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName,
    Error, ServerConfig, SignatureScheme,
};
use tidepost_wire::{JOIN_PROTOCOL, PROTOCOLS, PublicKey, SecretKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, TlsStream};

use super::socket::Socket;
use super::versions::{LIST_BYTES, Mismatch, Protocols};

/// A connection whose handshake is complete.
pub(crate) type Stream = TlsStream<Socket>;

/// This end's key, with what is needed to accept and to dial under it.
#[derive(Clone)]
pub(crate) struct Tls {
    provider: Arc<CryptoProvider>,
    identity: Arc<CertifiedKey>,
    /// The configuration for incoming connections, with the protocols that this end speaks.
    accepting: Arc<ServerConfig>,
}

impl Tls {
    /// The TLS of a server, which accepts peers and servers that present an invite.
    pub(crate) fn for_peers(key: &SecretKey) -> Result<Self, Error> {
        Self::new(key, &[PROTOCOLS, &[JOIN_PROTOCOL]].concat())
    }

    /// Accepts the `protocols`, in this order of preference.
    pub(crate) fn new(key: &SecretKey, protocols: &[&[u8]]) -> Result<Self, Error> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let signer =
            provider.key_provider.load_private_key(PrivateKeyDer::Pkcs8(key.to_der().into()))?;
        let identity = Arc::new(CertifiedKey::new(vec![key.public().to_spki().into()], signer));
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(AnyRawKey { provider: provider.clone() }))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity.clone())));
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        // A resumed session proves no key, and would let a removed one back in.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { provider, identity, accepting: Arc::new(config) })
    }

    /// Runs the handshake of an incoming connection, and returns the key that the other end has
    /// proved.
    pub(crate) async fn accept(&self, socket: TcpStream) -> io::Result<(Stream, PublicKey)> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), Socket::new(socket)?).await?;
        let ours = Protocols::among(self.accepting.alpn_protocols.iter().map(Vec::as_slice));
        let offered = || start.client_hello().alpn().into_iter().flatten();
        let theirs = Protocols::among(offered());
        let is_spoken =
            offered().any(|name| self.accepting.alpn_protocols.iter().any(|own| own == name));
        if is_spoken || theirs.is_empty() {
            let stream = start.into_stream(self.accepting.clone()).await?.into();
            let key = proven_key(&stream)?;
            // rustls lets through a client that offers no protocol at all.
            return if has_protocol(&stream) { Ok((stream, key)) } else { Err(not_tidepost()) };
        }
        // The other end speaks only other versions, so finish the handshake and tell it ours.
        let mut config = ServerConfig::clone(&self.accepting);
        config.alpn_protocols.clear();
        let mut stream = start.into_stream(Arc::new(config)).await?.into();
        let key = proven_key(&stream)?;
        // The mismatch is the cause, whether or not the other end stays to hear of it.
        let _ = stream.write_all(ours.to_list().as_bytes()).await.and(stream.shutdown().await);
        Err(io::Error::other(Mismatch { key, ours, theirs }))
    }

    /// Connects, offering these protocols, and returns the key that the other end has proved. It
    /// succeeds even if the other end then refuses this end's key, because TLS 1.3 shows that one
    /// last.
    pub(crate) async fn dial(
        &self,
        address: impl ToSocketAddrs,
        protocols: &[&[u8]],
    ) -> io::Result<(Stream, PublicKey)> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyRawKey {
                provider: self.provider.clone(),
            }))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                self.identity.clone(),
            )));
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        config.resumption = Resumption::disabled();
        let socket = TcpStream::connect(address).await?;
        // TLS is given the IP address as the name, so that no host name goes out in the clear.
        let name = ServerName::from(socket.peer_addr()?.ip());
        let ours = Protocols::among(protocols.iter().copied());
        let connected =
            TlsConnector::from(Arc::new(config)).connect(name, Socket::new(socket)?).await;
        let stream = connected.map_err(|error| explain(error, &ours))?.into();
        let key = proven_key(&stream)?;
        if has_protocol(&stream) {
            return Ok((stream, key));
        }
        // With no protocol chosen, a Tidepost server lists those that it speaks, and closes.
        let mut list = Vec::new();
        // What came before an error still counts.
        let _ = stream.take(LIST_BYTES as u64).read_to_end(&mut list).await;
        let theirs = Protocols::from_list(&list);
        Err(if theirs.is_empty() {
            not_tidepost()
        } else {
            io::Error::other(Mismatch { key, ours, theirs })
        })
    }
}

fn has_protocol(stream: &Stream) -> bool {
    stream.get_ref().1.alpn_protocol().is_some()
}

fn not_tidepost() -> io::Error {
    io::Error::other("the other end does not speak Tidepost's protocol")
}

fn proven_key(stream: &Stream) -> io::Result<PublicKey> {
    let spki = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    PublicKey::from_spki(spki.ok_or_else(|| io::Error::other("it showed no key"))?)
        .map_err(io::Error::other)
}

/// Whether the connection is only for presenting an invite.
pub(crate) fn is_joining(stream: &Stream) -> bool {
    speaks(stream, JOIN_PROTOCOL)
}

/// Whether the handshake has settled on this protocol.
pub(crate) fn speaks(stream: &Stream, protocol: &[u8]) -> bool {
    stream.get_ref().1.alpn_protocol() == Some(protocol)
}

/// Replaces the common errors of a handshake by their likely cause and remedy.
fn explain(error: io::Error, offered: &Protocols) -> io::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidMessage(_)) => {
            io::Error::other("it does not speak TLS; give the peer's link.listen port")
        }
        Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
            io::Error::other(format!(
                "it does not speak {offered}, and does not say what it speaks; check the address, or upgrade tidepost here"
            ))
        }
        _ => error,
    }
}

/// The verifier for both ends. It accepts any ed25519 key whose holder signs the handshake.
#[derive(Debug)]
struct AnyRawKey {
    provider: Arc<CryptoProvider>,
}

impl AnyRawKey {
    fn check(&self, spki: &CertificateDer<'_>) -> Result<(), Error> {
        PublicKey::from_spki(spki).map_err(|_| CertificateError::BadEncoding)?;
        Ok(())
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            spki: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let spki = SubjectPublicKeyInfoDer::from(&spki[..]);
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &spki, signed, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyRawKey {
    signature_checks!();

    fn verify_server_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(spki).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyRawKey {
    signature_checks!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(spki).map(|()| ClientCertVerified::assertion())
    }
}
