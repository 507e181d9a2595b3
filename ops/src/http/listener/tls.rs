//! Loads the API's TLS certificate from `api.cert` and `api.key`, and replaces it on a reload.
//!
//! This is the ordinary X.509 certificate that applications see; links between servers use their
//! own keys. A reload that fails leaves the old certificate in use. No error quotes the private
//! key.

use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::base::text;
use crate::base::user::as_invoker;
use crate::config::TlsFiles;

/// The certificate in use. All clones share it.
#[derive(Clone)]
pub(crate) struct Certificate(Arc<RwLock<TlsAcceptor>>);

impl Certificate {
    pub(crate) fn load(files: &TlsFiles) -> Result<Self> {
        Ok(Self(Arc::new(RwLock::new(acceptor(files)?))))
    }

    /// Reads the files again. Open connections keep the old certificate, and so do new ones if this
    /// fails.
    pub(crate) fn reload(&self, files: &TlsFiles) -> Result<()> {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = acceptor(files)?;
        Ok(())
    }

    /// The acceptor for one new connection.
    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn acceptor(TlsFiles { cert, key }: &TlsFiles) -> Result<TlsAcceptor> {
    // The server's user may be allowed to read these files through a group, which root does not
    // have while it acts as that user. So root reads them as itself.
    let cert_text = as_invoker(|| text::read_file(cert)).context("api.cert")?;
    let key_text = as_invoker(|| text::read_file(key)).context("api.key")?;
    let cert = cert.display();
    let key = key.display();
    let chain: Vec<_> = CertificateDer::pem_slice_iter(cert_text.as_bytes())
        .collect::<Result<_, _>>()
        .unwrap_or_default();
    ensure!(
        !chain.is_empty(),
        "api.cert: {cert} holds no whole certificate; give the chain as PEM, the server's own first"
    );
    // The parser's error is left out, because it could quote the key.
    let secret = PrivateKeyDer::from_pem_slice(key_text.as_bytes()).map_err(|_| {
        anyhow!("api.key: {key} holds no private key; give it as PEM, with no passphrase")
    })?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain, secret).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            anyhow!("api.key: {key} is not the key of the first certificate in {cert}; give a pair that belong together")
        }
        error => anyhow!("api.cert and api.key cannot be used ({error}); give an X.509 v3 certificate with an RSA, ECDSA or ed25519 key"),
    })?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
