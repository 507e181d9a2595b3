//! Finding a cluster's coordinator among the members that one of them has named.
//!
//! Their URLs come from the role log, and one on loopback may mean another machine's. So a URL gets the token only after
//! it has shown a proof that takes the cluster's key, and never in the clear unless the operator has chosen that.

use std::time::Duration;

use anyhow::Result;
use axum::http::{HeaderMap, Method};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::http::{NoAnswer, http_client, unanswered};
use crate::base::url::is_cleartext;
use crate::schema::contract::{
    COORDINATOR_HEADER, COORDINATOR_URL_HEADER, FOLLOW_HEADER, MEMBERS_HEADER, PROOF_HEADER,
};

/// For one member to say whether it holds the role.
const PROBE_PATIENCE: Duration = Duration::from_secs(2);
/// How often a request that has had no answer looks whether the role has passed on.
const WATCH_EVERY: Duration = Duration::from_secs(1);

/// The coordinator is known, and this command cannot go there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct OutOfReach(String);

pub(super) struct Members {
    /// Each URL with the hash of its proof.
    known: Vec<(String, blake3::Hash)>,
    /// The one that the member which named them took.
    pub(super) token: Option<String>,
    /// Whether the command was given `--allow-cleartext`.
    allows_cleartext: bool,
    /// With the system's roots, once a member has TLS.
    pub(super) secure: Option<reqwest::Client>,
}

impl Members {
    pub(super) fn new(allows_cleartext: bool) -> Self {
        Self { known: Vec::new(), token: None, allows_cleartext, secure: None }
    }

    pub(super) fn are_known(&self) -> bool {
        !self.known.is_empty()
    }

    pub(super) fn learn(&mut self, answer: &HeaderMap, token: &Option<String>) {
        let named = answer.get_all(MEMBERS_HEADER).iter().filter_map(|value| {
            let (check, url) = value.to_str().ok()?.split_once(' ')?;
            Some((url.to_owned(), check.parse().ok()?))
        });
        let named: Vec<_> = named.filter(|(url, _)| self.allows_cleartext || !is_cleartext(url)).collect();
        if self.secure.is_none() && named.iter().any(|(url, _)| url.starts_with("https:")) {
            self.secure = http_client(true).ok();
        }
        if !named.is_empty() {
            (self.known, self.token) = (named, token.clone());
        }
    }

    /// Whether the member there holds the role.
    async fn probe(&self, plain: &reqwest::Client, (url, check): &(String, blake3::Hash)) -> Result<bool> {
        let request = self.secure.as_ref().unwrap_or(plain).request(Method::OPTIONS, format!("{url}/v1/admin/cluster"));
        let answer = request.header(FOLLOW_HEADER, "true").timeout(PROBE_PATIENCE).send().await;
        let answer = answer.map_err(|error| unanswered(url, error))?;
        let proof = answer.headers().get(PROOF_HEADER).and_then(|proof| blake3::Hash::from_hex(proof).ok());
        Ok(proof.is_some_and(|proof| blake3::hash(proof.as_bytes()) == *check))
    }

    /// The URL of the member that holds the role, unless it is `but`.
    pub(super) async fn coordinator(&self, plain: &reqwest::Client, but: Option<&str>) -> Option<String> {
        let others = self.known.iter().filter(|(url, _)| Some(url.as_str()) != but);
        let mut probes: FuturesUnordered<_> = others
            .map(async |member| matches!(self.probe(plain, member).await, Ok(true)).then_some(&member.0))
            .collect();
        while let Some(found) = probes.next().await {
            if found.is_some() {
                return found.cloned();
            }
        }
        None
    }

    /// Fails if there is no use in waiting for the coordinator that a standby has named. `own` are that standby's URLs.
    pub(super) async fn check_reach(&self, plain: &reqwest::Client, own: &[String], answer: &HeaderMap) -> Result<()> {
        let text = |name| answer.get(name).and_then(|value| value.to_str().ok());
        let Some((name, url)) = text(COORDINATOR_HEADER).zip(text(COORDINATOR_URL_HEADER)) else { return Ok(()) };
        let why = match self.known.iter().find(|(known, _)| known == url) {
            None => "the token would go there in the clear; give --allow-cleartext if the way there is private".into(),
            Some(_) if own.iter().any(|own| own == url) => "here that is this member's own address".into(),
            Some(member) => match self.probe(plain, member).await {
                Err(error) if !error.is::<NoAnswer>() => error.to_string(),
                _ => return Ok(()),
            },
        };
        let remedy = "run the command on that member, or give each member an API with TLS that the others can reach";
        Err(OutOfReach(format!("this is a standby, and the coordinator {name} is at {url}, but {why}; {remedy}"))
            .into())
    }

    /// Returns if another member than the one at `url` takes the role. A machine that is lost closes no connection.
    pub(super) async fn replaced(&self, plain: &reqwest::Client, url: &str) -> anyhow::Error {
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            if let Some(other) = self.coordinator(plain, Some(url)).await {
                return NoAnswer(format!("the server at {url} did not answer, and the coordinator is now at {other}"))
                    .into();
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
        for url in ["http://127.0.0.1:1", "http://[::1]:2", "http://b.example:3", "http://127.0.0.1.example:4", "x"] {
            answer.append(MEMBERS_HEADER, format!("{} {url}", blake3::hash(b"")).parse().unwrap());
        }
        for (allows_cleartext, followed) in [(false, 2), (true, 5)] {
            let mut members = Members::new(allows_cleartext);
            members.learn(&answer, &None);
            assert_eq!(members.known.len(), followed);
        }
        assert!(!is_cleartext("https://b.example"));
    }
}
