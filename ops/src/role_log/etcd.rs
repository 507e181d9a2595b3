//! Keeps a cluster's role log, the record of which member is its coordinator, in one key of etcd,
//! through etcd's JSON gateway. Each *page* of the log restates the whole state, so the key holds
//! only the newest. The key's value serves as the log's *tail* (its end position), and an append is
//! a compare-and-swap on that value. Its revision would not do, since an etcd that is restored from
//! a snapshot gives the same revisions out again.
//!
//! Requests are hedged. One goes to the member of etcd that answered last. If that fails or is
//! slow, the next member gets a copy too, and the first answer counts. At most one copy of an
//! append can succeed. A random id in the value, `mark`, tells a copy that failed whether another
//! one succeeded. Below, "member" always means a member of etcd.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::http::Method;
use axum::http::header::AUTHORIZATION;
use data_encoding::{BASE64, HEXLOWER};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidepost_replicator::{LogTail, Pending, RoleLog, RoleLogError};
use tidepost_wire::RolePage;

use super::etcd_login::{self, Login, User, has_token_ended};
use super::transport::{Answer, Transport, Unanswered, send};
use crate::base::random::random_bytes;

/// How long a request may go unanswered before another copy of it is sent.
const HEDGE_AFTER: Duration = Duration::from_millis(400);
/// The most copies of a request that may be unanswered at a time. A member may get several, since
/// those that were sent while etcd elected a leader are lost.
const MAX_COPIES: usize = 12;

/// A role log in etcd.
pub(super) struct Etcd {
    transport: Transport,
    /// The URLs of the members of etcd. There is at least one.
    members: Vec<String>,
    /// The key, in base64 as the gateway takes all bytes.
    key: String,
    /// The user to log in as, if etcd has users.
    login: Option<Login>,
    /// The index in `members` of the one that answered last.
    last_good: AtomicUsize,
}

/// The value of the key: a page, with one more field.
#[derive(Serialize, Deserialize)]
struct Marked {
    /// A random id of the append that wrote this page.
    #[serde(default)]
    mark: String,
    #[serde(flatten)]
    page: serde_json::Value,
}

/// The answer to a read. The gateway leaves out whatever is empty or false.
#[derive(Deserialize)]
struct Range {
    /// This is required, since otherwise any JSON object would pass for an empty log.
    #[serde(rename = "header")]
    _header: Value,
    #[serde(default)]
    kvs: Vec<KeyValue>,
}

/// A key that a read has found.
#[derive(Deserialize)]
struct KeyValue {
    /// The value, in base64.
    #[serde(default)]
    value: String,
}

/// The answer to a compare-and-swap.
#[derive(Deserialize)]
struct Transaction {
    /// This is required, since otherwise any JSON object would pass for a conflict.
    #[serde(rename = "header")]
    _header: Value,
    #[serde(default)]
    succeeded: bool,
    #[serde(default)]
    responses: Vec<OperationResult>,
}

/// The result of one operation in a transaction.
#[derive(Deserialize)]
struct OperationResult {
    response_range: Option<Range>,
}

/// The gateway's answer to a request that has failed.
#[derive(Deserialize)]
struct ErrorBody {
    message: String,
}

/// The first answer to a request of which several copies may have been sent.
struct Hedged<T> {
    answer: T,
    /// Whether another copy may have reached etcd too, or may still do so.
    has_other_copies: bool,
}

impl KeyValue {
    fn marked(&self) -> Option<Marked> {
        serde_json::from_slice(&BASE64.decode(self.value.as_bytes()).ok()?).ok()
    }
}

/// The text of an error. The gateway gives some as JSON, and some as plain text.
fn message_of(answer: &Answer) -> String {
    match serde_json::from_slice(&answer.body) {
        Ok(ErrorBody { message }) => message,
        Err(_) => String::from_utf8_lossy(&answer.body).trim().into(),
    }
}

fn parse<T: DeserializeOwned>(answer: &Answer) -> Result<T, Unanswered> {
    let parsed = serde_json::from_slice(&answer.body).ok().filter(|_| answer.status.is_success());
    parsed.ok_or_else(|| {
        let message = message_of(answer);
        let is_from_etcd = serde_json::from_slice::<ErrorBody>(&answer.body).is_ok();
        let why = match etcd_login::remedy(&message) {
            Some(remedy) => format!("answered \"{message:.200}\"; {remedy}"),
            None if is_from_etcd => format!(
                "answered \"{message:.200}\"; see `etcdctl endpoint health` and \
                 `etcdctl alarm list`"
            ),
            None => format!(
                "answered {}, and not as etcd does; check that it is a client port of etcd 3.4 or \
                 later with enable-grpc-gateway on, and whether it wants TLS",
                answer.status
            ),
        };
        // Even an error may follow a write. At its quota, etcd makes the write and then says that
        // it has no space.
        Unanswered { why, may_have_arrived: true }
    })
}

impl Etcd {
    pub(super) fn new(
        transport: Transport,
        scheme: &str,
        endpoints: &[String],
        key: &str,
        user: Option<User>,
    ) -> Self {
        let members = endpoints.iter().map(|endpoint| format!("{scheme}://{endpoint}")).collect();
        Self {
            transport,
            members,
            key: BASE64.encode(key.as_bytes()),
            login: user.map(Login::new),
            last_good: AtomicUsize::new(0),
        }
    }

    /// Sends one copy of a request to the member with this index.
    async fn ask_one<T: DeserializeOwned>(
        &self,
        member: usize,
        call: &str,
        body: &Value,
    ) -> Result<T, Unanswered> {
        let path = format!("kv/{call}");
        let Some(login) = &self.login else {
            return parse(&self.post(member, &path, body, None).await?);
        };
        if let Some(token) = login.token() {
            let answer = self.post(member, &path, body, Some(&token)).await?;
            if answer.status.is_success() || !has_token_ended(&message_of(&answer)) {
                return parse(&answer);
            }
        }
        let logged_in = self.post(member, "auth/authenticate", &login.request(), None).await;
        let authenticated = logged_in
            .and_then(|answer| parse(&answer))
            .map_err(|failure| Unanswered { may_have_arrived: false, ..failure })?;
        parse(&self.post(member, &path, body, Some(&login.accept(authenticated))).await?)
    }

    async fn post(
        &self,
        member: usize,
        path: &str,
        body: &Value,
        token: Option<&str>,
    ) -> Result<Answer, Unanswered> {
        let url = format!("{}/v3/{path}", self.members[member]);
        let request = self.transport.request(Method::POST, &url).json(body);
        send(match token {
            Some(token) => request.header(AUTHORIZATION, token),
            None => request,
        })
        .await
    }

    /// Sends copies of a request round the members until one answers, or all have failed.
    async fn ask<T: DeserializeOwned>(
        &self,
        call: &str,
        body: Value,
    ) -> Result<Hedged<T>, RoleLogError> {
        let count = self.members.len();
        let body = &body;
        // A member that has failed gets no further copy.
        let mut failures: Vec<Option<String>> = vec![None; count];
        let mut next = self.last_good.load(Ordering::Relaxed);
        let mut copies = FuturesUnordered::new();
        let mut failed_copy_may_have_arrived = false;
        let trial = self.login.as_ref().map(Login::begin_trial);
        loop {
            let candidate = (next..next + count)
                .map(|member| member % count)
                .find(|member| failures[*member].is_none());
            if let Some(member) = candidate
                && copies.len() < MAX_COPIES
            {
                copies.push(async move { (member, self.ask_one(member, call, body).await) });
                next = member + 1;
            }
            match tokio::time::timeout(HEDGE_AFTER, copies.next()).await {
                Ok(Some((member, Ok(answer)))) => {
                    self.last_good.store(member, Ordering::Relaxed);
                    if let Some(trial) = trial {
                        trial.pass();
                    }
                    let has_other_copies = failed_copy_may_have_arrived || !copies.is_empty();
                    return Ok(Hedged { answer, has_other_copies });
                }
                Ok(Some((member, Err(Unanswered { why, may_have_arrived })))) => {
                    failed_copy_may_have_arrived |= may_have_arrived;
                    failures[member] = Some(format!("etcd at {} {why}", self.members[member]));
                }
                Ok(None) => {
                    let first = failures.into_iter().flatten().next().unwrap_or_default();
                    return Err(RoleLogError(
                        first + if count > 1 { "; its other members failed too" } else { "" },
                    ));
                }
                Err(_still_waiting) => {}
            }
        }
    }

    async fn newest(&self) -> Result<(LogTail, RolePage), RoleLogError> {
        // A range is linearizable unless it asks not to be.
        let mut range: Range = self.ask("range", json!({ "key": self.key })).await?.answer;
        let Some(found) = range.kvs.pop() else { return Ok(Default::default()) };
        let foreign = || {
            RoleLogError(
                "that key of etcd holds something else; give the role log a key of its own".into(),
            )
        };
        let Marked { page, .. } = found.marked().ok_or_else(foreign)?;
        Ok((LogTail(found.value), super::parse_page(page, foreign)?))
    }

    /// Writes `page` if the log still ends at `tail`, and gives the new tail. `None` means that the
    /// log had moved on, and that the page was certainly not written.
    async fn append_at(
        &self,
        tail: &LogTail,
        page: &RolePage,
    ) -> Result<Option<LogTail>, RoleLogError> {
        let mark =
            HEXLOWER.encode(&random_bytes::<8>().map_err(|error| RoleLogError(error.to_string()))?);
        let value = serde_json::to_vec(&Marked { mark: mark.clone(), page: json!(page) })
            .expect("a page is JSON");
        let value = BASE64.encode(&value);
        let condition = if tail.0.is_empty() {
            // A key that is missing has the revision 0.
            json!({ "key": self.key, "target": "MOD", "result": "EQUAL", "mod_revision": "0" })
        } else {
            json!({ "key": self.key, "target": "VALUE", "result": "EQUAL", "value": tail.0 })
        };
        let transaction = json!({
            "compare": [condition],
            "success": [{ "request_put": { "key": self.key, "value": value } }],
            "failure": [{ "request_range": { "key": self.key } }],
        });
        let Hedged { answer, has_other_copies } = self.ask("txn", transaction).await?;
        let Transaction { succeeded, responses, .. } = answer;
        if succeeded {
            return Ok(Some(LogTail(value)));
        }
        let mut found = responses
            .into_iter()
            .flat_map(|result| result.response_range)
            .flat_map(|range| range.kvs);
        match found.find(|found| found.marked().is_some_and(|marked| marked.mark == mark)) {
            // Another copy of this append has succeeded.
            Some(ours) => Ok(Some(LogTail(ours.value))),
            // Another copy may have succeeded, and have been overwritten since.
            None if has_other_copies => Err(RoleLogError(
                "etcd was slow, and the outcome of an append is not known; if that lasts, see \
                 `etcdctl endpoint health`"
                    .into(),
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
