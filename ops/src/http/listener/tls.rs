//! The API's certificate, which can be replaced while the server runs.

use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::base::text;
use crate::base::user::as_invoker;
use crate::config::TlsFiles;

#[derive(Clone)]
pub(crate) struct Certificate(Arc<RwLock<TlsAcceptor>>);

impl Certificate {
    pub(crate) fn load(files: &TlsFiles) -> Result<Self> {
        Ok(Self(Arc::new(RwLock::new(acceptor(files)?))))
    }

    /// Connections that are open keep the old one. So do new ones, if the files are bad.
    pub(crate) fn reload(&self, files: &TlsFiles) -> Result<()> {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = acceptor(files)?;
        Ok(())
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn acceptor(TlsFiles { cert, key }: &TlsFiles) -> Result<TlsAcceptor> {
    // The server's user may read them through a group, which root does not have while it acts as that user.
    let cert_text = as_invoker(|| text::read_file(cert)).context("api.cert")?;
    let key_text = as_invoker(|| text::read_file(key)).context("api.key")?;
    let (cert, key) = (cert.display(), key.display());
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(cert_text.as_bytes()).collect::<Result<_, _>>().unwrap_or_default();
    ensure!(
        !chain.is_empty(),
        "api.cert: {cert} holds no whole certificate; give the chain as PEM, the server's own first"
    );
    // The parser's own words could quote the key.
    let secret = PrivateKeyDer::from_pem_slice(key_text.as_bytes())
        .map_err(|_| anyhow!("api.key: {key} holds no private key; give it as PEM, with no passphrase"))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain, secret).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            anyhow!("api.key: {key} is not the key of the first certificate in {cert}; give a pair that belong together")
        }
        error => anyhow!("api.cert and api.key cannot be used ({error}); give an X.509 v3 certificate with an RSA, ECDSA or ed25519 key"),
    })?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
