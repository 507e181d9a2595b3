//! Mutual TLS 1.3 with raw ed25519 public keys (RFC 7250): no certificates and no authority.
//!
//! TLS only proves which key the other end holds. Whether that is a peer's is decided afterwards, since a key that
//! is not known may have been rotated to. Until then, nothing is sent but our own lineage.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{Acceptor, AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use tidepost_wire::{JOIN_PROTOCOL, PROTOCOLS, PublicKey, SecretKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, TlsStream};

use super::socket::Socket;
use super::versions::{LIST_BYTES, Mismatch, Protocols};

pub(crate) type Stream = TlsStream<Socket>;

#[derive(Clone)]
pub(crate) struct Tls {
    provider: Arc<CryptoProvider>,
    identity: Arc<CertifiedKey>,
    accepting: Arc<ServerConfig>,
}

impl Tls {
    pub(crate) fn for_peers(key: &SecretKey) -> Result<Self, Error> {
        Self::new(key, &[PROTOCOLS, &[JOIN_PROTOCOL]].concat())
    }

    /// It accepts these protocols, and of several that are offered takes the first here.
    pub(crate) fn new(key: &SecretKey, protocols: &[&[u8]]) -> Result<Self, Error> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let signer = provider.key_provider.load_private_key(PrivateKeyDer::Pkcs8(key.to_der().into()))?;
        let identity = Arc::new(CertifiedKey::new(vec![key.public().to_spki().into()], signer));
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(RawKey { provider: provider.clone() }))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity.clone())));
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        // A resumed session proves no key, and would let a removed one back in.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { provider, identity, accepting: Arc::new(config) })
    }

    pub(crate) async fn accept(&self, socket: TcpStream) -> io::Result<(Stream, PublicKey)> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), Socket::new(socket)?).await?;
        let ours = Protocols::among(self.accepting.alpn_protocols.iter().map(Vec::as_slice));
        let offered = || start.client_hello().alpn().into_iter().flatten();
        let (theirs, is_spoken) = (
            Protocols::among(offered()),
            offered().any(|name| self.accepting.alpn_protocols.iter().any(|own| own == name)),
        );
        if is_spoken || theirs.is_empty() {
            let stream = start.into_stream(self.accepting.clone()).await?.into();
            let key = key_on(&stream)?;
            // rustls lets through a client that offers no protocol at all.
            return if has_protocol(&stream) { Ok((stream, key)) } else { Err(foreign()) };
        }
        let mut config = ServerConfig::clone(&self.accepting);
        config.alpn_protocols.clear();
        let mut stream = start.into_stream(Arc::new(config)).await?.into();
        let key = key_on(&stream)?;
        // The mismatch is the cause, whether or not the other end stays to hear of it.
        let _ = stream.write_all(ours.to_list().as_bytes()).await.and(stream.shutdown().await);
        Err(io::Error::other(Mismatch { key, ours, theirs }))
    }

    /// Offers these protocols. It succeeds even if the other end then refuses our key, since TLS 1.3 shows that one last.
    pub(crate) async fn dial(
        &self,
        address: impl ToSocketAddrs,
        protocols: &[&[u8]],
    ) -> io::Result<(Stream, PublicKey)> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(RawKey { provider: self.provider.clone() }))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.identity.clone())));
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        config.resumption = Resumption::disabled();
        let socket = TcpStream::connect(address).await?;
        // An address in place of a name, so that no name goes out in the clear.
        let (name, ours) = (ServerName::from(socket.peer_addr()?.ip()), Protocols::among(protocols.iter().copied()));
        let connected = TlsConnector::from(Arc::new(config)).connect(name, Socket::new(socket)?).await;
        let stream = connected.map_err(|error| explain(error, &ours))?.into();
        let key = key_on(&stream)?;
        if has_protocol(&stream) {
            return Ok((stream, key));
        }
        let mut list = Vec::new();
        // What came before an error still counts.
        let _ = stream.take(LIST_BYTES as u64).read_to_end(&mut list).await;
        let theirs = Protocols::from_list(&list);
        Err(if theirs.is_empty() { foreign() } else { io::Error::other(Mismatch { key, ours, theirs }) })
    }
}

fn has_protocol(stream: &Stream) -> bool {
    stream.get_ref().1.alpn_protocol().is_some()
}

fn foreign() -> io::Error {
    io::Error::other("the other end does not speak Tidepost's protocol")
}

fn key_on(stream: &Stream) -> io::Result<PublicKey> {
    let spki = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    PublicKey::from_spki(spki.ok_or_else(|| io::Error::other("it showed no key"))?).map_err(io::Error::other)
}

/// Whether the connection is only for presenting an invite.
pub(crate) fn is_joining(stream: &Stream) -> bool {
    speaks(stream, JOIN_PROTOCOL)
}

/// Whether the handshake has settled on this protocol.
pub(crate) fn speaks(stream: &Stream, protocol: &[u8]) -> bool {
    stream.get_ref().1.alpn_protocol() == Some(protocol)
}

fn explain(error: io::Error, offered: &Protocols) -> io::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidMessage(_)) => io::Error::other("it does not speak TLS; give the peer's link.listen port"),
        Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => io::Error::other(format!(
            "it does not speak {offered}, and does not say what it speaks; check the address, or upgrade tidepost here"
        )),
        _ => error,
    }
}

#[derive(Debug)]
struct RawKey {
    provider: Arc<CryptoProvider>,
}

impl RawKey {
    fn check(&self, spki: &CertificateDer<'_>) -> Result<(), Error> {
        PublicKey::from_spki(spki).map(drop).map_err(|_| CertificateError::BadEncoding.into())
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
            let (spki, algorithms) =
                (SubjectPublicKeyInfoDer::from(&spki[..]), &self.provider.signature_verification_algorithms);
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

impl ServerCertVerifier for RawKey {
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

impl ClientCertVerifier for RawKey {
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
