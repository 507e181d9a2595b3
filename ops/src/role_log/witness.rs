//! A role log in a JSON stream on a Tidepost server, with a page in each record.
//!
//! Every request insists on the stream's host, so no copy is read and no append waits in a queue for a link.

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

/// After this many pages, those that are older than so many are trimmed.
const KEPT_PAGES: u64 = 256;

pub(super) struct Witness {
    transport: Transport,
    server: String,
    /// As it stands in a URL.
    stream: String,
    headers: HeaderMap,
    /// Until the witness says that the token may not.
    may_trim: Arc<AtomicBool>,
}

impl Witness {
    pub(super) fn new(transport: Transport, server: &str, stream: &str, token: Option<String>) -> Result<Self> {
        let mut headers = HeaderMap::new();
        headers.insert(AT_HOST_HEADER, HeaderValue::from_static("true"));
        // This tells the witness that offsets may have their history hashes.
        headers.insert(header::USER_AGENT, HeaderValue::from_static(concat!("tidepost/", env!("CARGO_PKG_VERSION"))));
        if let Some(token) = token.as_deref().map(str::trim).filter(|token| !token.is_empty()) {
            let mut bearer = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
                anyhow!("TIDEPOST_ROLES_TOKEN is no token; set it to the one word that the witness gave")
            })?;
            bearer.set_sensitive(true);
            headers.insert(header::AUTHORIZATION, bearer);
        }
        Ok(Self { transport, server: server.into(), stream: escaped(stream), headers, may_trim: Arc::new(true.into()) })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.transport.request(method, &format!("{}{path}", self.server)).headers(self.headers.clone())
    }

    fn error(&self, why: impl std::fmt::Display) -> RoleLogError {
        RoleLogError(format!("the witness at {} {why}", self.server))
    }

    async fn ask(&self, request: RequestBuilder) -> Result<Answer, RoleLogError> {
        send(request).await.map_err(|unanswered| self.error(unanswered.why))
    }

    async fn get(&self, offset: impl std::fmt::Display) -> Result<Answer, RoleLogError> {
        self.ask(self.request(Method::GET, &format!("/v1/stream/{}?offset={offset}", self.stream))).await
    }

    fn refusal(&self, answer: &Answer) -> RoleLogError {
        let stream = &self.stream;
        match (answer.status, problem(answer)) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Some(ProblemBody { rejected: false, .. })) => {
                self.error(format_args!(
                    "answered {}; set TIDEPOST_ROLES_TOKEN to a token that was added there with --read and --append for {stream}",
                    answer.status
                ))
            }
            (_, Some(problem)) => self.error(format_args!("answered: {}", problem.detail)),
            (status, None) => self.error(format_args!(
                "answered {status}, and not as Tidepost does; check that the address is the witness's api.listen"
            )),
        }
    }

    /// Where the stream ended, by an answer that is a success.
    fn end(&self, answer: &Answer) -> Result<Offset, RoleLogError> {
        let offset = answer.headers.get("stream-next-offset").and_then(|offset| Offset::parse(offset.to_str().ok()?));
        offset.filter(|_| answer.status.is_success()).ok_or_else(|| self.refusal(answer))
    }

    async fn newest(&self) -> Result<(LogTail, RolePage), RoleLogError> {
        let answer = self.get("now").await?;
        if is_missing(&answer) {
            return Ok(Default::default());
        }
        let end = self.end(&answer)?;
        let Some(version) = end.version.checked_sub(1) else { return Ok((tail_at(end), RolePage::default())) };
        // More may have come meanwhile.
        let answer = self.get(Offset { version, history: None, ..end }).await?;
        if answer.status == StatusCode::GONE {
            return Err(self.error(format_args!(
                "no longer has the newest page of {}; if that lasts, delete the stream there, and limit it by max_bytes alone",
                self.stream
            )));
        }
        let end = self.end(&answer)?;
        let page =
            serde_json::from_slice::<Vec<serde_json::Value>>(&answer.body).ok().and_then(|mut pages| pages.pop());
        let foreign = || self.error(format_args!("has other records in {}; give a stream of its own", self.stream));
        Ok((tail_at(end), super::page_of(page.unwrap_or_default(), foreign)?))
    }

    async fn append_at(&self, tail: &LogTail, page: &RolePage) -> Result<Option<LogTail>, RoleLogError> {
        let path = format!("/v1/stream/{}", self.stream);
        // Of several who create a stream, one gets 201, and only that one's records are kept.
        let (request, made, lost) = match tail.0.as_str() {
            "" => (self.request(Method::PUT, &path), StatusCode::CREATED, StatusCode::OK),
            offset => (
                self.request(Method::POST, &path).header(header::IF_MATCH, format!("\"{offset}\"")),
                StatusCode::NO_CONTENT,
                StatusCode::PRECONDITION_FAILED,
            ),
        };
        let answer = self.ask(request.json(&[page])).await?;
        if answer.status == made {
            let end = self.end(&answer)?;
            self.trim_behind(end);
            return Ok(Some(tail_at(end)));
        }
        let is_undecided = problem(&answer).is_some() && answer.status == StatusCode::SERVICE_UNAVAILABLE;
        if answer.status == StatusCode::ACCEPTED || (is_undecided && !answer.headers.contains_key(STANDBY_HEADER)) {
            return Err(
                self.error("has not decided on the append; check that it is ready, and neither paused nor recovering")
            );
        }
        let is_lost = answer.status == lost && (self.end(&answer).is_ok() || problem(&answer).is_some());
        if is_lost || is_missing(&answer) { Ok(None) } else { Err(self.refusal(&answer)) }
    }

    /// No append waits for it, and the next one makes up for one that fails.
    fn trim_behind(&self, Offset { version, .. }: Offset) {
        if version <= KEPT_PAGES || version % KEPT_PAGES != 0 || !self.may_trim.load(Ordering::Relaxed) {
            return;
        }
        let (stream, may_trim) = (self.stream.clone(), self.may_trim.clone());
        let path = format!("/v1/admin/trim?stream={stream}&before={}", version - KEPT_PAGES + 1);
        let request = self.request(Method::POST, &path);
        tokio::spawn(async move {
            if send(request).await.is_ok_and(|answer| [401, 403].contains(&answer.status.as_u16())) {
                may_trim.store(false, Ordering::Relaxed);
                tracing::info!("this token may not trim {stream} at the witness, so a retention rule there has to");
            }
        });
    }
}

fn tail_at(end: Offset) -> LogTail {
    LogTail(end.to_string())
}

fn problem(answer: &Answer) -> Option<ProblemBody> {
    serde_json::from_slice(&answer.body).ok()
}

/// A 404 of a proxy, or for a route that is not there, says nothing of the log.
fn is_missing(answer: &Answer) -> bool {
    answer.status == StatusCode::NOT_FOUND && problem(answer).is_some_and(|problem| problem.detail != NO_ROUTE)
}

impl RoleLog for Witness {
    fn read(&self) -> Pending<'_, (LogTail, RolePage)> {
        Box::pin(self.newest())
    }

    fn append<'a>(&'a self, tail: &'a LogTail, page: &'a RolePage) -> Pending<'a, Option<LogTail>> {
        Box::pin(self.append_at(tail, page))
    }
}
