//! [`Problem`], the error of every handler, and the HTTP status that each failure gets.
//!
//! A problem is sent as `application/problem+json`, whose `detail` gives the cause and the remedy.
//! A *refusal* is this server declining to queue a write. A *rejection* is the verdict of the
//! stream's host, the server that orders its writes, on a delta (one write). Clients decide by the
//! status whether to send again, so the mapping is part of the API, and docs/http.md lists it.

use std::fmt::{self, Display};

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use tidepost_replicator::{Error, Refusal, RepairError, StoreError};
use tidepost_wire::{NameError, RecordsError, Rejection, ServerName, StreamRef};

use crate::schema::contract::{COORDINATOR_HEADER, COORDINATOR_URL_HEADER};
use crate::schema::{Coordinator, Imported, ProblemBody};

/// An error answer that is being built.
#[derive(Debug)]
pub(crate) struct Problem {
    status: StatusCode,
    /// The cause and the remedy.
    detail: String,
    /// Whether another server, usually the stream's host, refused the request. A command then exits
    /// 3.
    rejected: bool,
    /// Further headers of the answer. Each name is in lower case.
    headers: Vec<(&'static str, String)>,
    /// The reason under which the refusal is counted, unless the replicator has counted it already.
    counted: Option<Counted>,
    /// Whether the request's body may not have been read.
    is_early: bool,
    /// What a bundle import had stored before it failed.
    imported: Option<Box<Imported>>,
    /// The cluster member to send the request to instead.
    coordinator: Option<Box<Coordinator>>,
}

/// An extension of an answer that asks `routing` to count it as a refusal, for this reason. The
/// reason must be one of those that `monitor::metrics` lists.
#[derive(Debug, Clone)]
pub(crate) struct Counted(pub(crate) &'static str);

/// An extension of an answer that may have been given before the request's body was read. `routing`
/// then closes the connection.
#[derive(Debug, Clone)]
pub(crate) struct Early;

impl Problem {
    pub(crate) fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self {
            status,
            detail: detail.to_string(),
            rejected: false,
            headers: Vec::new(),
            counted: None,
            is_early: false,
            imported: None,
            coordinator: None,
        }
    }

    pub(crate) fn bad_request(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail).counted("malformed")
    }

    /// A 409: the request is sound, but the state of the server does not allow it. If `detail` is
    /// an error, its causes are included.
    pub(crate) fn conflict(detail: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, format!("{detail:#}"))
    }

    /// A 503 with `Retry-After`: the same request may succeed in a moment.
    pub(crate) fn try_again(detail: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail).with_header("retry-after", 1)
    }

    /// A 503 because all clients together have reached a limit.
    pub(crate) fn too_busy(detail: &str) -> Self {
        Self::try_again(detail).counted("too_busy")
    }

    /// A 404 for a server that an operator has named, and that is not a peer.
    pub(crate) fn not_a_peer(name: &ServerName) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            format!("{name} is not a peer; `tidepost peer list` names them"),
        )
    }

    pub(crate) fn is_too_busy(&self) -> bool {
        matches!(self.counted, Some(Counted("too_busy")))
    }

    pub(crate) fn status(&self) -> StatusCode {
        self.status
    }

    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// Has the refusal counted under `reason`. This implies [`Self::before_the_body`].
    pub(crate) fn counted(self, reason: &'static str) -> Self {
        Self { counted: Some(Counted(reason)), ..self.before_the_body() }
    }

    /// Notes that the request's body may not have been read.
    pub(crate) fn before_the_body(self) -> Self {
        Self { is_early: true, ..self }
    }

    /// Names the member to send the request to. The answer to a `HEAD` has no body, so headers name
    /// it too.
    pub(crate) fn with_coordinator(self, coordinator: Option<Coordinator>) -> Self {
        let Some(coordinator) = coordinator else { return self };
        let named = self.with_header(COORDINATOR_HEADER, &coordinator.member);
        let named = named.with_header(COORDINATOR_URL_HEADER, &coordinator.url);
        Self { coordinator: Some(coordinator.into()), ..named }
    }

    /// The problem for a change of the server's files that the running server could not start to
    /// use. If the replicator stopped meanwhile, the change may still take effect, and the detail
    /// says so.
    pub(crate) fn not_in_force(why: anyhow::Error) -> Self {
        match why.downcast_ref() {
            Some(error @ (Error::Deposed | Error::Stopped | Error::Interrupted(_))) => {
                Self::from(error.clone()).and("look first whether the change was made")
            }
            _ => Self::conflict(why),
        }
    }

    /// Turns a 403 into a 404 if the client is an idempotent producer, which would take a 403 to
    /// mean that a later epoch has fenced it.
    pub(crate) fn for_producer(self, is_producer: bool) -> Self {
        let is_misread = is_producer && self.status == StatusCode::FORBIDDEN;
        Self { status: if is_misread { StatusCode::NOT_FOUND } else { self.status }, ..self }
    }

    /// Marks the problem as another server's decision, for which a command exits 3.
    pub(crate) fn rejected(self) -> Self {
        Self { rejected: true, ..self }
    }

    pub(crate) fn after_importing(self, imported: Imported) -> Self {
        Self { imported: Some(Box::new(imported)), ..self }
    }

    /// Appends a clause to the detail.
    pub(crate) fn and(self, more: &str) -> Self {
        Self { detail: format!("{}; {more}", self.detail), ..self }
    }

    /// Adds a header, whose `name` must be in lower case. A value that HTTP cannot carry is left
    /// out.
    pub(crate) fn with_header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    /// The problem for a delta that its host has rejected.
    pub(crate) fn rejection(stream: &StreamRef, rejection: &Rejection) -> Self {
        let status = match rejection {
            _ if rejection.is_stream_full() => StatusCode::TOO_MANY_REQUESTS,
            Rejection::NotGranted
            | Rejection::TooManyStreams { .. }
            | Rejection::StaleEpoch { .. } => StatusCode::FORBIDDEN,
            Rejection::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Rejection::Malformed | Rejection::EpochNotFromZero => StatusCode::BAD_REQUEST,
            Rejection::NoStream => StatusCode::NOT_FOUND,
            Rejection::NotAtTail(_) => StatusCode::PRECONDITION_FAILED,
            Rejection::KeyReused | Rejection::Declined(_) | Rejection::ApplyFailed => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            _ => StatusCode::CONFLICT,
        };
        let problem =
            Self::new(status, format!("the delta for {stream} was rejected: {rejection}"))
                .rejected();
        match rejection {
            Rejection::Closed(_) => problem.with_header("stream-closed", true),
            Rejection::StaleEpoch { epoch } => problem.with_header("producer-epoch", epoch),
            _ => problem,
        }
    }
}

/// A problem is also the error of a streamed body, where it cuts off an answer that has begun.
impl std::error::Error for Problem {}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        // A refusal counts as `rejected` if it repeats or anticipates the decision of the stream's
        // host.
        let (status, rejected) = match refusal {
            Refusal::NotAPeer(_) => (StatusCode::NOT_FOUND, false),
            Refusal::NotGranted(_) | Refusal::Unwelcome(_) => (StatusCode::FORBIDDEN, true),
            Refusal::TooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, true),
            Refusal::QueueFull { .. }
            | Refusal::StreamFull { .. }
            | Refusal::StreamFullAtHost(_) => (StatusCode::TOO_MANY_REQUESTS, false),
            Refusal::DiskFull { .. } => (StatusCode::INSUFFICIENT_STORAGE, false),
            Refusal::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, true),
            Refusal::Incoherent => (StatusCode::BAD_REQUEST, false),
            Refusal::Twin { .. } => return Self::try_again(refusal),
            Refusal::HostAway(_) => {
                return Self::try_again(refusal).and("`Prefer: respond-async` queues it anyway");
            }
            _ => (StatusCode::SERVICE_UNAVAILABLE, false),
        };
        Self { rejected, ..Self::new(status, refusal) }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::Unavailable { disk_full: true, .. } => {
                Self::new(StatusCode::INSUFFICIENT_STORAGE, error).counted("disk_full")
            }
            Error::Stopped
            | Error::Deposed
            | Error::Store(StoreError::Closed)
            | Error::Interrupted(_)
            | Error::Unavailable { .. } => Self::try_again(error),
            Error::Forgotten(_) | Error::VoidCursor | Error::Store(StoreError::Gone { .. }) => {
                Self::new(StatusCode::GONE, error)
            }
            Error::Repair(RepairError::NotAPeer(_)) => Self::new(StatusCode::NOT_FOUND, error),
            Error::Repair(_) | Error::Declined(_) => Self::conflict(error),
            Error::Bundle(_) => Self::new(StatusCode::UNPROCESSABLE_ENTITY, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl From<NameError> for Problem {
    fn from(error: NameError) -> Self {
        Self::bad_request(error)
    }
}

impl From<RecordsError> for Problem {
    fn from(error: RecordsError) -> Self {
        match error {
            RecordsError::TooMany | RecordsError::TooLarge => Self::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("{error}; send them in several requests"),
            )
            .counted("too_large"),
            RecordsError::TooDeep => Self::bad_request(error).counted("too_deep"),
            _ => Self::bad_request(error),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, detail, rejected, headers, counted, is_early, imported, coordinator } =
            self;
        let imported = imported.map(|imported| *imported);
        let coordinator = coordinator.map(|coordinator| *coordinator);
        let title = status.canonical_reason().unwrap_or_default().to_owned();
        let body = axum::Json(ProblemBody {
            title,
            status: status.as_u16(),
            detail,
            rejected,
            imported,
            coordinator,
        });
        let mut response =
            (status, [(header::CONTENT_TYPE, "application/problem+json")], body).into_response();
        for (name, value) in headers {
            if let Ok(value) = HeaderValue::try_from(value) {
                response.headers_mut().insert(name, value);
            }
        }
        if let Some(counted) = counted {
            response.extensions_mut().insert(counted);
        }
        if is_early {
            response.extensions_mut().insert(Early);
        }
        response
    }
}
