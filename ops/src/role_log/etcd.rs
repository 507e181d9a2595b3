//! A role log in one key of etcd, through its JSON gateway. The key holds the newest page, and its revision is the tail.
//!
//! A request goes to the member that answered last. If that fails or is slow, the next gets it too, and the first
//! answer counts. Of the copies of an append at most one is made, and a random mark in the value tells whether it was.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::http::Method;
use data_encoding::{BASE64, HEXLOWER};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidepost_replicator::{LogTail, Pending, RoleLog, RoleLogError};
use tidepost_wire::RolePage;

use super::transport::{Transport, Unanswered, send};
use crate::base::random::random_bytes;

/// How long a request has to itself.
const HEAD_START: Duration = Duration::from_millis(400);
/// The copies of a request that may be unanswered. They go round the members again, since those that were sent
/// while etcd elected a leader are lost.
const MOST_COPIES: usize = 12;

pub(super) struct Etcd {
    transport: Transport,
    /// Their URLs.
    members: Vec<String>,
    /// In base64, as the gateway takes all bytes.
    key: String,
    last_good: AtomicUsize,
}

/// The value of the key.
#[derive(Serialize, Deserialize)]
struct Marked {
    #[serde(default)]
    mark: String,
    #[serde(flatten)]
    page: serde_json::Value,
}

/// The gateway writes numbers as text, and leaves out whatever is empty or false.
#[derive(Deserialize)]
struct Header {
    revision: String,
}

#[derive(Deserialize)]
struct Range {
    /// Without it, any JSON object would pass for an empty log.
    #[serde(rename = "header")]
    _header: Value,
    #[serde(default)]
    kvs: Vec<KeyValue>,
}

#[derive(Deserialize)]
struct KeyValue {
    mod_revision: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
struct Transaction {
    header: Header,
    #[serde(default)]
    succeeded: bool,
    #[serde(default)]
    responses: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    response_range: Option<Range>,
}

#[derive(Deserialize)]
struct Complaint {
    message: String,
}

impl KeyValue {
    fn marked(&self) -> Option<Marked> {
        serde_json::from_slice(&BASE64.decode(self.value.as_bytes()).ok()?).ok()
    }
}

impl Etcd {
    pub(super) fn new(transport: Transport, scheme: &str, endpoints: &[String], key: &str) -> Self {
        let members = endpoints.iter().map(|endpoint| format!("{scheme}://{endpoint}")).collect();
        Self { transport, members, key: BASE64.encode(key.as_bytes()), last_good: AtomicUsize::new(0) }
    }

    async fn ask_one<T: DeserializeOwned>(&self, member: usize, call: &str, body: &Value) -> Result<T, Unanswered> {
        let url = format!("{}/v3/kv/{call}", self.members[member]);
        let answer = send(self.transport.request(Method::POST, &url).json(body)).await?;
        let parsed = serde_json::from_slice(&answer.body).ok().filter(|_| answer.status.is_success());
        parsed.ok_or_else(|| {
            let why = match serde_json::from_slice(&answer.body) {
                Ok(Complaint { message }) => {
                    format!("answered \"{message:.200}\"; see `etcdctl endpoint health` and `etcdctl alarm list`")
                }
                Err(_) => format!(
                    "answered {}, and not as etcd does; check that it is a client port of etcd 3.4 or later with enable-grpc-gateway on, and whether it wants TLS",
                    answer.status
                ),
            };
            // Even a complaint may follow a write: at its quota, etcd makes one and then says that it has no space.
            Unanswered { why, may_have_arrived: true }
        })
    }

    /// The first answer, and whether another copy of the request may have arrived too.
    async fn ask<T: DeserializeOwned>(&self, call: &str, body: Value) -> Result<(T, bool), RoleLogError> {
        let (count, body) = (self.members.len(), &body);
        let mut failures: Vec<Option<String>> = vec![None; count];
        let (mut next, mut copies, mut has_strays) =
            (self.last_good.load(Ordering::Relaxed), FuturesUnordered::new(), false);
        loop {
            let untried = (next..next + count).map(|member| member % count).find(|member| failures[*member].is_none());
            if let Some(member) = untried.filter(|_| copies.len() < MOST_COPIES) {
                copies.push(async move { (member, self.ask_one(member, call, body).await) });
                next = member + 1;
            }
            match tokio::time::timeout(HEAD_START, copies.next()).await {
                Ok(Some((member, Ok(answer)))) => {
                    self.last_good.store(member, Ordering::Relaxed);
                    return Ok((answer, has_strays || !copies.is_empty()));
                }
                Ok(Some((member, Err(Unanswered { why, may_have_arrived })))) => {
                    has_strays |= may_have_arrived;
                    failures[member] = Some(format!("etcd at {} {why}", self.members[member]));
                }
                Ok(None) => {
                    let first = failures.into_iter().flatten().next().unwrap_or_default();
                    return Err(RoleLogError(first + if count > 1 { "; its other members failed too" } else { "" }));
                }
                Err(_still_waiting) => {}
            }
        }
    }

    async fn newest(&self) -> Result<(LogTail, RolePage), RoleLogError> {
        // A range is linearizable unless it asks not to be.
        let (Range { mut kvs, .. }, _) = self.ask("range", json!({ "key": self.key })).await?;
        let Some(found) = kvs.pop() else { return Ok(Default::default()) };
        let foreign =
            || RoleLogError("that key of etcd holds something else; give the role log a key of its own".into());
        let Marked { page, .. } = found.marked().ok_or_else(foreign)?;
        Ok((LogTail(found.mod_revision), super::page_of(page, foreign)?))
    }

    async fn append_at(&self, tail: &LogTail, page: &RolePage) -> Result<Option<LogTail>, RoleLogError> {
        let mark = HEXLOWER.encode(&random_bytes::<8>().map_err(|error| RoleLogError(error.to_string()))?);
        let value = serde_json::to_vec(&Marked { mark: mark.clone(), page: json!(page) }).expect("a page is JSON");
        // A key that is missing has the revision 0.
        let revision = if tail.0.is_empty() { "0" } else { &tail.0 };
        let transaction = json!({
            "compare": [{ "key": self.key, "target": "MOD", "result": "EQUAL", "mod_revision": revision }],
            "success": [{ "request_put": { "key": self.key, "value": BASE64.encode(&value) } }],
            "failure": [{ "request_range": { "key": self.key } }],
        });
        let (Transaction { header, succeeded, responses }, has_copies) = self.ask("txn", transaction).await?;
        if succeeded {
            return Ok(Some(LogTail(header.revision)));
        }
        let mut found = responses.into_iter().flat_map(|step| step.response_range).flat_map(|range| range.kvs);
        match found.find(|found| found.marked().is_some_and(|marked| marked.mark == mark)) {
            Some(ours) => Ok(Some(LogTail(ours.mod_revision))),
            // A copy may have been made, and written over since.
            None if has_copies => Err(RoleLogError(
                "etcd was slow, and the outcome of an append is not known; if that lasts, see `etcdctl endpoint health`".into(),
            )),
            None => Ok(None),
        }
    }
}

impl RoleLog for Etcd {
    fn read(&self) -> Pending<'_, (LogTail, RolePage)> {
        Box::pin(self.newest())
    }

    fn append<'a>(&'a self, tail: &'a LogTail, page: &'a RolePage) -> Pending<'a, Option<LogTail>> {
        Box::pin(self.append_at(tail, page))
    }
}
