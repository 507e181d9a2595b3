//! HTTP as both role logs use it: straight to the address given, on connections that are kept, with bounded answers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, Method, StatusCode};
use reqwest::{Certificate, Client, RequestBuilder, redirect};

/// Callers give up sooner. This bounds what they leave behind.
const PATIENCE: Duration = Duration::from_secs(20);
/// Before a witness would close an idle connection, so that no request meets it doing so.
const IDLE: Duration = Duration::from_secs(5);
const ANSWER_BYTES: usize = 8 << 20;

/// Whose certificates are accepted.
pub(super) enum Trust<'a> {
    /// There is no TLS. The system's roots take time to load, and a machine may have none.
    Nobody,
    System,
    /// An authority, as PEM.
    Only(&'a [u8]),
}

#[derive(Clone)]
pub(super) struct Transport(Client);

pub(super) struct Answer {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) body: Vec<u8>,
}

pub(super) struct Unanswered {
    /// The cause and the remedy.
    pub(super) why: String,
    /// False if there was never a connection to send it on.
    pub(super) may_have_arrived: bool,
}

impl Transport {
    pub(super) fn new(trust: Trust) -> Result<Self> {
        let client =
            Client::builder().no_proxy().redirect(redirect::Policy::none()).timeout(PATIENCE).pool_idle_timeout(IDLE);
        let client = match trust {
            Trust::Nobody => client.tls_certs_only([]),
            Trust::System => client,
            Trust::Only(pem) => {
                let roots = Certificate::from_pem_bundle(pem).unwrap_or_default();
                ensure!(!roots.is_empty(), "the role log's CA holds no whole certificate; give it as PEM");
                client.tls_certs_only(roots)
            }
        };
        Ok(Self(client.build().context("there is no usable authority for the role log; give its CA with --roles-ca")?))
    }

    pub(super) fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.0.request(method, url)
    }
}

pub(super) async fn send(request: RequestBuilder) -> Result<Answer, Unanswered> {
    let mut response = request.send().await?;
    let mut answer =
        Answer { status: response.status(), headers: std::mem::take(response.headers_mut()), body: Vec::new() };
    while let Some(piece) = response.chunk().await? {
        if answer.body.len() + piece.len() > ANSWER_BYTES {
            let why = "answered with more than 8 MiB; check that the address is a role log's".into();
            return Err(Unanswered { why, may_have_arrived: true });
        }
        answer.body.extend_from_slice(&piece);
    }
    Ok(answer)
}

impl From<reqwest::Error> for Unanswered {
    fn from(error: reqwest::Error) -> Self {
        let may_have_arrived = !error.is_connect();
        // rustls's error is inside I/O errors that do not give it as their source.
        let why = match anyhow::Error::from(error).root_cause().to_string() {
            cause if cause.contains("certificate") => format!(
                "cannot be trusted ({}); use a name that its certificate covers, and give its CA with --roles-ca",
                cause.split(" {").next().unwrap_or_default()
            ),
            cause if cause.contains("corrupt message") => "does not speak TLS; turn that on there, or off here".into(),
            cause => format!("did not answer ({cause}); check that it runs, the way to it, and whether it wants TLS"),
        };
        Self { why, may_have_arrived }
    }
}
