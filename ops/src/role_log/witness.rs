//! Keeps a cluster's role log, the record of which member is its coordinator, in a JSON stream on a
//! witness, which is another Tidepost server. Each record is one *page*, which restates the whole
//! state. The offset at the stream's end serves as the log's *tail*, and an append is a write with
//! `If-Match` on that offset.
//!
//! Every request demands that the witness be the stream's host, the one server that orders its
//! writes. So no replica that may be stale is read, and no append waits in a queue to be forwarded.
//! An append whose outcome is not known is an error. A witness trims old pages itself, except
//! one of release 0.1.0, so they are also trimmed from here if the token allows it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use reqwest::RequestBuilder;
use tidepost_replicator::{LogTail, Pending, RoleLog, RoleLogError};
use tidepost_wire::RolePage;

use super::transport::{Answer, Transport, send};
use crate::base::url::escaped;
use crate::schema::ProblemBody;
use crate::schema::contract::{AT_HOST_HEADER, NO_ROUTE, STANDBY_HEADER};
use crate::schema::offset::Offset;

/// How many pages a trim leaves. There is a trim each time that as many have been appended.
const KEPT_PAGES: u64 = 256;

/// A role log on a witness.
pub(super) struct Witness {
    transport: Transport,
    /// The base URL of the witness's API.
    server: String,
    /// The stream's name, escaped for a URL.
    stream: String,
    /// What every request carries, the token among it.
    headers: HeaderMap,
    /// True until the witness has refused this token a trim.
    may_trim: Arc<AtomicBool>,
}

impl Witness {
    pub(super) fn new(
        transport: Transport,
        server: &str,
        stream: &str,
        token: Option<String>,
    ) -> Result<Self> {
        let mut headers = HeaderMap::new();
        headers.insert(AT_HOST_HEADER, HeaderValue::from_static("true"));
        // A member of release 0.1 sends no `User-Agent`. With one, the witness knows that it may
        // give offsets that have a history hash.
        headers.insert(
            header::USER_AGENT,
            HeaderValue::from_static(concat!("tidepost/", env!("CARGO_PKG_VERSION"))),
        );
        if let Some(token) = token.as_deref().map(str::trim).filter(|token| !token.is_empty()) {
            let mut bearer = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
                anyhow!(
                    "TIDEPOST_ROLES_TOKEN is no token; set it to the one word that the witness gave"
                )
            })?;
            bearer.set_sensitive(true);
            headers.insert(header::AUTHORIZATION, bearer);
        }
        Ok(Self {
            transport,
            server: server.into(),
            stream: escaped(stream),
            headers,
            may_trim: Arc::new(true.into()),
        })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.transport
            .request(method, &format!("{}{path}", self.server))
            .headers(self.headers.clone())
    }

    fn error(&self, why: impl std::fmt::Display) -> RoleLogError {
        RoleLogError(format!("the witness at {} {why}", self.server))
    }

    async fn ask(&self, request: RequestBuilder) -> Result<Answer, RoleLogError> {
        send(request).await.map_err(|unanswered| self.error(unanswered.why))
    }

    /// Reads the stream from `offset`.
    async fn get(&self, offset: impl std::fmt::Display) -> Result<Answer, RoleLogError> {
        self.ask(self.request(Method::GET, &format!("/v1/stream/{}?offset={offset}", self.stream)))
            .await
    }

    /// The error for an answer that is not the one expected, with its remedy.
    fn refusal(&self, answer: &Answer) -> RoleLogError {
        let stream = &self.stream;
        match (answer.status, problem(answer)) {
            (
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN,
                Some(ProblemBody { rejected: false, .. }),
            ) => self.error(format_args!(
                "answered {}; set TIDEPOST_ROLES_TOKEN to a token that was added there with \
                     --read and --append for {stream}",
                answer.status
            )),
            (_, Some(problem)) => self.error(format_args!("answered: {}", problem.detail)),
            (status, None) => self.error(format_args!(
                "answered {status}, and not as Tidepost does; check that the address is the \
                 witness's api.listen"
            )),
        }
    }

    /// The offset that an answer gives as the stream's end. This fails unless it is a success.
    fn end(&self, answer: &Answer) -> Result<Offset, RoleLogError> {
        let offset = answer
            .headers
            .get("stream-next-offset")
            .and_then(|offset| Offset::parse(offset.to_str().ok()?));
        offset.filter(|_| answer.status.is_success()).ok_or_else(|| self.refusal(answer))
    }

    async fn newest(&self) -> Result<(LogTail, RolePage), RoleLogError> {
        let answer = self.get("now").await?;
        if is_missing(&answer) {
            return Ok(Default::default());
        }
        let end = self.end(&answer)?;
        let Some(version) = end.version.checked_sub(1) else {
            return Ok((tail_at(end), RolePage::default()));
        };
        // The read starts before the last page that was just seen. More may have come since, so the
        // tail is taken from this answer.
        let answer = self.get(Offset { version, history: None, ..end }).await?;
        if answer.status == StatusCode::GONE {
            return Err(self.error(format_args!(
                "no longer has the newest page of {}; if that lasts, delete the stream there, and \
                 limit it by max_bytes alone",
                self.stream
            )));
        }
        let end = self.end(&answer)?;
        let page = serde_json::from_slice::<Vec<serde_json::Value>>(&answer.body)
            .ok()
            .and_then(|mut pages| pages.pop());
        let foreign = || {
            self.error(format_args!(
                "has other records in {}; give a stream of its own",
                self.stream
            ))
        };
        Ok((tail_at(end), super::parse_page(page.unwrap_or_default(), foreign)?))
    }

    /// Appends `page` if the log still ends at `tail`, and gives the new tail. `None` means that
    /// the log had moved on, and that the page was certainly not appended.
    async fn append_at(
        &self,
        tail: &LogTail,
        page: &RolePage,
    ) -> Result<Option<LogTail>, RoleLogError> {
        let path = format!("/v1/stream/{}", self.stream);
        // An empty tail means that there is no stream yet. Of several members that create it, one
        // gets `201`, and only that one's page is kept.
        let creates = tail.0.is_empty();
        let request = if creates {
            self.request(Method::PUT, &path)
        } else {
            self.request(Method::POST, &path).header(header::IF_MATCH, format!("\"{}\"", tail.0))
        };
        let won = if creates { StatusCode::CREATED } else { StatusCode::NO_CONTENT };
        let lost = if creates { StatusCode::OK } else { StatusCode::PRECONDITION_FAILED };
        let answer = self.ask(request.json(&[page])).await?;
        if answer.status == won {
            let end = self.end(&answer)?;
            self.trim_if_due(end.version);
            return Ok(Some(tail_at(end)));
        }
        // A standby of a cluster has done nothing. Any other `503` may follow an accepted write.
        let is_undecided =
            problem(&answer).is_some() && answer.status == StatusCode::SERVICE_UNAVAILABLE;
        if answer.status == StatusCode::ACCEPTED
            || (is_undecided && !answer.headers.contains_key(STANDBY_HEADER))
        {
            return Err(self.error(
                "has not decided on the append; check that it is ready, and neither paused nor \
                 recovering",
            ));
        }
        // The status counts only if the answer is Tidepost's own, and not that of a proxy.
        let is_lost =
            answer.status == lost && (self.end(&answer).is_ok() || problem(&answer).is_some());
        if is_lost || is_missing(&answer) { Ok(None) } else { Err(self.refusal(&answer)) }
    }

    /// Starts a trim in the background, if one is due now that the stream ends at `version`. The
    /// next trim makes up for one that fails.
    fn trim_if_due(&self, version: u64) {
        if version <= KEPT_PAGES
            || !version.is_multiple_of(KEPT_PAGES)
            || !self.may_trim.load(Ordering::Relaxed)
        {
            return;
        }
        let stream = self.stream.clone();
        let may_trim = self.may_trim.clone();
        let path = format!("/v1/admin/trim?stream={stream}&before={}", version - KEPT_PAGES + 1);
        let request = self.request(Method::POST, &path);
        tokio::spawn(async move {
            let Ok(answer) = send(request).await else { return };
            if matches!(answer.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
                may_trim.store(false, Ordering::Relaxed);
                tracing::info!(
                    "this token may not trim {stream} at the witness; if that runs release 0.1.0, \
                     give it a retention rule"
                );
            }
        });
    }
}

fn tail_at(end: Offset) -> LogTail {
    LogTail(end.to_string())
}

/// The body of the answer, if it is one of Tidepost's errors.
fn problem(answer: &Answer) -> Option<ProblemBody> {
    serde_json::from_slice(&answer.body).ok()
}

/// Whether the answer says that the stream does not exist, and so that the log is empty. A `404`
/// from a proxy, or for a route that is not there, says nothing of the log.
fn is_missing(answer: &Answer) -> bool {
    answer.status == StatusCode::NOT_FOUND
        && problem(answer).is_some_and(|problem| problem.detail != NO_ROUTE)
}

impl RoleLog for Witness {
    fn read(&self) -> Pending<'_, (LogTail, RolePage)> {
        Box::pin(self.newest())
    }

    fn append<'a>(&'a self, tail: &'a LogTail, page: &'a RolePage) -> Pending<'a, Option<LogTail>> {
        Box::pin(self.append_at(tail, page))
    }
}
