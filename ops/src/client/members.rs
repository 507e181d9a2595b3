//! Finds a cluster's coordinator, the one member that serves requests, so that a command can follow
//! a failover. The candidates are the members that the headers of an earlier answer named.
//!
//! The members' URLs come from the cluster's roster (its list of members), and a loopback URL there
//! may mean another machine's loopback. So the token goes to a URL only after whatever listens
//! there has shown a proof that only a holder of the cluster's key can compute. It never goes over
//! plain HTTP off loopback, unless the operator has allowed that.

use std::time::Duration;

use anyhow::Result;
use axum::http::{HeaderMap, HeaderValue, Method};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::http::{NoAnswer, explain_failure, http_client};
use crate::base::url::is_cleartext;
use crate::schema::contract::{
    COORDINATOR_HEADER, COORDINATOR_URL_HEADER, FOLLOW_HEADER, MEMBERS_HEADER, PROOF_HEADER,
};

/// How long one member has to say whether it is the coordinator.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a request that waits for its answer checks whether there has been a failover.
const WATCH_EVERY: Duration = Duration::from_secs(1);

/// The coordinator is known, and this command cannot go there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct OutOfReach(String);

/// What a client knows of the cluster that its target belongs to.
pub(super) struct Members {
    /// The members that the client may turn to. It is empty until a member has answered.
    known: Vec<KnownMember>,
    /// The token of the request whose answer named the members.
    pub(super) token: Option<String>,
    /// Whether the command was given `--allow-cleartext`.
    allows_cleartext: bool,
    /// A client with the system's root certificates, which is made once a member has TLS.
    tls_client: Option<reqwest::Client>,
}

/// One member, as an answer named it.
struct KnownMember {
    url: String,
    /// The hash of the proof that this member shows while it is the coordinator.
    proof_hash: blake3::Hash,
}

impl KnownMember {
    /// Parses a header of the form `HASH URL`.
    fn parse(header: &HeaderValue) -> Option<Self> {
        let (proof_hash, url) = header.to_str().ok()?.split_once(' ')?;
        Some(Self { url: url.to_owned(), proof_hash: proof_hash.parse().ok()? })
    }
}

impl Members {
    pub(super) fn new(allows_cleartext: bool) -> Self {
        Self { known: Vec::new(), token: None, allows_cleartext, tls_client: None }
    }

    pub(super) fn are_known(&self) -> bool {
        !self.known.is_empty()
    }

    /// The HTTP client that can reach every known member, which is `default` unless one has TLS.
    pub(super) fn client_or<'a>(&'a self, default: &'a reqwest::Client) -> &'a reqwest::Client {
        self.tls_client.as_ref().unwrap_or(default)
    }

    /// Takes note of the members that an answer names, if it names any.
    pub(super) fn learn(&mut self, answer: &HeaderMap, token: Option<&str>) {
        let named = answer.get_all(MEMBERS_HEADER).iter().filter_map(KnownMember::parse);
        let usable: Vec<_> =
            named.filter(|member| self.allows_cleartext || !is_cleartext(&member.url)).collect();
        if self.tls_client.is_none() && usable.iter().any(|member| member.url.starts_with("https:"))
        {
            // If the system's certificates cannot be loaded, members with TLS fail their probes.
            let with_tls = true;
            self.tls_client = http_client(with_tls).ok();
        }
        if !usable.is_empty() {
            self.known = usable;
            self.token = token.map(str::to_owned);
        }
    }

    /// Whether the member proves that it is the coordinator. The probe carries no token.
    async fn probe(&self, http: &reqwest::Client, member: &KnownMember) -> Result<bool> {
        let url = &member.url;
        let request =
            self.client_or(http).request(Method::OPTIONS, format!("{url}/v1/admin/cluster"));
        let answer = request.header(FOLLOW_HEADER, "true").timeout(PROBE_TIMEOUT).send().await;
        let answer = answer.map_err(|error| explain_failure(url, error))?;
        let proof =
            answer.headers().get(PROOF_HEADER).and_then(|proof| blake3::Hash::from_hex(proof).ok());
        Ok(proof.is_some_and(|proof| blake3::hash(proof.as_bytes()) == member.proof_hash))
    }

    /// Probes all members at once, other than the one at `except`, and gives the coordinator's URL.
    pub(super) async fn find_coordinator(
        &self,
        http: &reqwest::Client,
        except: Option<&str>,
    ) -> Option<String> {
        let others = self.known.iter().filter(|member| Some(member.url.as_str()) != except);
        let mut probes: FuturesUnordered<_> = others
            .map(async |member| {
                matches!(self.probe(http, member).await, Ok(true)).then_some(&member.url)
            })
            .collect();
        while let Some(found) = probes.next().await {
            if found.is_some() {
                return found.cloned();
            }
        }
        None
    }

    /// Fails with [`OutOfReach`] if there is no use in waiting for the coordinator that a standby's
    /// `answer` names.
    pub(super) async fn check_reach(
        &self,
        http: &reqwest::Client,
        standby_urls: &[String],
        answer: &HeaderMap,
    ) -> Result<()> {
        let text = |name| answer.get(name).and_then(|value| value.to_str().ok());
        let Some(name) = text(COORDINATOR_HEADER) else { return Ok(()) };
        let Some(url) = text(COORDINATOR_URL_HEADER) else { return Ok(()) };
        let why = match self.known.iter().find(|member| member.url == url) {
            None => "the token would go there in the clear; give --allow-cleartext if the way \
                     there is private"
                .into(),
            Some(_) if standby_urls.iter().any(|own| own == url) => {
                "here that is this member's own address".into()
            }
            Some(member) => match self.probe(http, member).await {
                Err(error) if !error.is::<NoAnswer>() => error.to_string(),
                _ => return Ok(()),
            },
        };
        Err(OutOfReach(format!(
            "this is a standby, and the coordinator {name} is at {url}, but {why}; run the command \
             on that member, or give each member an API with TLS that the others can reach"
        ))
        .into())
    }

    /// Returns [`NoAnswer`] once another member than the one at `url` is the coordinator. Without
    /// this a request to a lost machine would wait for ever, since nobody closes its connection.
    pub(super) async fn replaced(&self, http: &reqwest::Client, url: &str) -> anyhow::Error {
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            if let Some(other) = self.find_coordinator(http, Some(url)).await {
                let why = format!(
                    "the server at {url} did not answer, and the coordinator is now at {other}"
                );
                return NoAnswer(why).into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_followed_only_on_loopback_or_by_the_operators_choice() {
        let mut answer = HeaderMap::new();
        for url in [
            "http://127.0.0.1:1",
            "http://[::1]:2",
            "http://b.example:3",
            "http://127.0.0.1.example:4",
            "x",
        ] {
            answer.append(MEMBERS_HEADER, format!("{} {url}", blake3::hash(b"")).parse().unwrap());
        }
        for (allows_cleartext, followed) in [(false, 2), (true, 5)] {
            let mut members = Members::new(allows_cleartext);
            members.learn(&answer, None);
            assert_eq!(members.known.len(), followed);
        }
        assert!(!is_cleartext("https://b.example"));
    }
}
