//! The HTTP client with which a cluster reaches its role log, the external store that records who
//! its coordinator is. That store is etcd or a witness, which is another Tidepost server.
//!
//! A request goes straight to the address given, with no proxy and no redirect, and its time and
//! the size of its answer are bounded. A failure says whether the request may have arrived, since
//! an append that may have been made must not be reported as one that was not.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, Method, StatusCode};
use reqwest::{Certificate, Client, Identity, RequestBuilder, redirect};

/// The longest that a request may take. The cluster gives up on its own requests sooner, so this
/// bounds the others, such as a trim in the background.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// How long an idle connection is kept. A witness keeps one longer, so that no request is sent on a
/// connection that it is just closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The largest answer that is read.
const MAX_ANSWER_BYTES: usize = 8 << 20;

/// Whose certificates are accepted.
pub(super) enum Trust<'a> {
    /// For plain HTTP. The system's roots are not loaded, since that takes time and a machine may
    /// have none.
    Nobody,
    /// The system's root certificates.
    System,
    /// Only this certificate authority, as PEM.
    Only(&'a [u8]),
}

/// An HTTP client that keeps its connections between requests.
#[derive(Clone)]
pub(super) struct Transport(Client);

/// A whole answer, with any status.
pub(super) struct Answer {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) body: Vec<u8>,
}

/// The failure of a request that got no usable answer.
pub(super) struct Unanswered {
    /// The cause and the remedy, as the rest of a sentence that begins with who was asked.
    pub(super) why: String,
    /// False if there was never a connection to send the request on.
    pub(super) may_have_arrived: bool,
}

impl Transport {
    /// `certificate` is a client certificate with its key, as PEM.
    pub(super) fn new(trust: Trust, certificate: Option<&str>) -> Result<Self> {
        let mut client = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .timeout(REQUEST_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if let Some(pem) = certificate {
            ensure!(
                !matches!(trust, Trust::Nobody),
                "a client certificate needs TLS; give the role log's CA with --roles-ca"
            );
            client = client.identity(Identity::from_pem(pem.as_bytes()).context(
                "cluster.roles_cert and cluster.roles_key must hold a certificate and its private \
                 key, as PEM and with no passphrase",
            )?);
        }
        let client = match trust {
            Trust::Nobody => client.tls_certs_only([]),
            Trust::System => client,
            Trust::Only(pem) => {
                let roots = Certificate::from_pem_bundle(pem).unwrap_or_default();
                ensure!(
                    !roots.is_empty(),
                    "the role log's CA holds no whole certificate; give it as PEM"
                );
                client.tls_certs_only(roots)
            }
        };
        Ok(Self(client.build().context(
            "there is no usable authority for the role log, or the client certificate does not go \
             with its key; check --roles-ca, --roles-cert and --roles-key",
        )?))
    }

    pub(super) fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.0.request(method, url)
    }
}

/// Sends a request, and reads its whole answer.
pub(super) async fn send(request: RequestBuilder) -> Result<Answer, Unanswered> {
    let mut response = request.send().await?;
    let mut answer = Answer {
        status: response.status(),
        headers: std::mem::take(response.headers_mut()),
        body: Vec::new(),
    };
    while let Some(piece) = response.chunk().await? {
        if answer.body.len() + piece.len() > MAX_ANSWER_BYTES {
            let why =
                "answered with more than 8 MiB; check that the address is a role log's".into();
            return Err(Unanswered { why, may_have_arrived: true });
        }
        answer.body.extend_from_slice(&piece);
    }
    Ok(answer)
}

impl From<reqwest::Error> for Unanswered {
    fn from(error: reqwest::Error) -> Self {
        let may_have_arrived = !error.is_connect();
        // Only the text tells, since rustls's error is inside I/O errors that hide it as a source.
        let cause = anyhow::Error::from(error).root_cause().to_string();
        let why = if cause.contains("received fatal alert") {
            format!(
                "refused this member ({cause}); give a client certificate that it trusts, with \
                 cluster.roles_cert and cluster.roles_key"
            )
        } else if cause.contains("certificate") {
            format!(
                "cannot be trusted ({}); use a name that its certificate covers, and give its CA \
                 with --roles-ca",
                cause.split(" {").next().unwrap_or_default()
            )
        } else if cause.contains("corrupt message") {
            "does not speak TLS; turn that on there, or off here".into()
        } else {
            format!(
                "did not answer ({cause}); check that it runs, the way to it, and whether it wants \
                 TLS or a client certificate"
            )
        };
        Self { why, may_have_arrived }
    }
}
