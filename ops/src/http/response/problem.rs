//! Errors as `application/problem+json`, and the status that each refusal and rejection gets.

use std::fmt::{self, Display};

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use tidepost_replicator::{Error, Refusal, RepairError, StoreError};
use tidepost_wire::{NameError, RecordsError, Rejection, StreamRef};

use crate::schema::{Coordinator, Imported, ProblemBody};

#[derive(Debug)]
pub(crate) struct Problem {
    status: StatusCode,
    /// The cause and the remedy.
    detail: String,
    rejected: bool,
    headers: Vec<(&'static str, String)>,
    counted: Option<Counted>,
    is_early: bool,
    imported: Option<Box<Imported>>,
    coordinator: Option<Box<Coordinator>>,
}

/// Marks an answer as a refusal that the node has not counted, with the reason to count it by.
#[derive(Debug, Clone)]
pub(crate) struct Counted(pub(crate) &'static str);

/// Marks an answer that may have been given before the body of its request was read.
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

    /// The request is sound, and the state of the server does not allow it. An error's causes are given too.
    pub(crate) fn conflict(detail: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, format!("{detail:#}"))
    }

    /// The same request may succeed in a moment.
    pub(crate) fn try_again(detail: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail).with_header("retry-after", 1)
    }

    /// All clients together have reached a limit.
    pub(crate) fn too_busy(detail: &str) -> Self {
        Self::try_again(detail).counted("too_busy")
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

    pub(crate) fn counted(self, reason: &'static str) -> Self {
        Self { counted: Some(Counted(reason)), ..self.before_the_body() }
    }

    pub(crate) fn before_the_body(self) -> Self {
        Self { is_early: true, ..self }
    }

    /// Names the member to turn to. The answer to a `HEAD` has no body, so that is in headers too.
    pub(crate) fn naming(self, coordinator: Option<Coordinator>) -> Self {
        let Some(coordinator) = coordinator else { return self };
        let named = self.with_header(crate::schema::contract::COORDINATOR_HEADER, &coordinator.member);
        let named = named.with_header(crate::schema::contract::COORDINATOR_URL_HEADER, &coordinator.url);
        Self { coordinator: Some(coordinator.into()), ..named }
    }

    /// A change of the server's files that is not in force. If the node ended meanwhile, it may yet come to be.
    pub(crate) fn not_in_force(why: anyhow::Error) -> Self {
        match why.downcast_ref() {
            Some(error @ (Error::Deposed | Error::Stopped | Error::Interrupted(_))) => {
                Self::from(error.clone()).and("look first whether the change was made")
            }
            _ => Self::conflict(why),
        }
    }

    /// A producer would take 403 to mean that it has been fenced, so it gets 404 for a missing grant.
    pub(crate) fn for_producer(self, is_producer: bool) -> Self {
        let is_misread = is_producer && self.status == StatusCode::FORBIDDEN;
        Self { status: if is_misread { StatusCode::NOT_FOUND } else { self.status }, ..self }
    }

    /// Makes it another server's word, for which a command exits 3.
    pub(crate) fn rejected(self) -> Self {
        Self { rejected: true, ..self }
    }

    pub(crate) fn after_importing(self, imported: Imported) -> Self {
        Self { imported: Some(Box::new(imported)), ..self }
    }

    /// Adds to the detail.
    pub(crate) fn and(self, more: &str) -> Self {
        Self { detail: format!("{}; {more}", self.detail), ..self }
    }

    pub(crate) fn with_header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub(crate) fn rejection(stream: &StreamRef, rejection: &Rejection) -> Self {
        let status = match rejection {
            Rejection::NotGranted | Rejection::TooManyStreams { .. } | Rejection::StaleEpoch { .. } => {
                StatusCode::FORBIDDEN
            }
            Rejection::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Rejection::Malformed | Rejection::EpochNotFromZero => StatusCode::BAD_REQUEST,
            Rejection::NoStream => StatusCode::NOT_FOUND,
            Rejection::NotAtTail(_) => StatusCode::PRECONDITION_FAILED,
            Rejection::KeyReused | Rejection::Declined(_) | Rejection::ApplyFailed => StatusCode::UNPROCESSABLE_ENTITY,
            _ => StatusCode::CONFLICT,
        };
        let problem = Self::new(status, format!("the delta for {stream} was rejected: {rejection}")).rejected();
        match rejection {
            Rejection::Closed(_) => problem.with_header("stream-closed", true),
            Rejection::StaleEpoch { epoch } => problem.with_header("producer-epoch", epoch),
            _ => problem,
        }
    }
}

/// A problem is also what cuts an answer that has begun.
impl std::error::Error for Problem {}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let (status, rejected) = match refusal {
            Refusal::NotAPeer(_) => (StatusCode::NOT_FOUND, false),
            Refusal::NotGranted(_) | Refusal::Unwelcome(_) => (StatusCode::FORBIDDEN, true),
            Refusal::TooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, true),
            Refusal::QueueFull { .. } => (StatusCode::TOO_MANY_REQUESTS, false),
            Refusal::DiskFull { .. } => (StatusCode::INSUFFICIENT_STORAGE, false),
            Refusal::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, true),
            Refusal::Incoherent => (StatusCode::BAD_REQUEST, false),
            Refusal::Twin { .. } => return Self::try_again(refusal),
            Refusal::HostAway(_) => return Self::try_again(refusal).and("`Prefer: respond-async` queues it anyway"),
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
            RecordsError::TooMany | RecordsError::TooLarge => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, format!("{error}; send them in several requests"))
                    .counted("too_large")
            }
            RecordsError::TooDeep => Self::bad_request(error).counted("too_deep"),
            _ => Self::bad_request(error),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, detail, rejected, headers, counted, is_early, imported, coordinator } = self;
        let (imported, coordinator) = (imported.map(|imported| *imported), coordinator.map(|coordinator| *coordinator));
        let title = status.canonical_reason().unwrap_or_default().to_owned();
        let body = axum::Json(ProblemBody { title, status: status.as_u16(), detail, rejected, imported, coordinator });
        let mut response = (status, [(header::CONTENT_TYPE, "application/problem+json")], body).into_response();
        for (name, value) in headers {
            response
                .headers_mut()
                .extend(HeaderValue::try_from(value).map(|value| (header::HeaderName::from_static(name), value)));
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
