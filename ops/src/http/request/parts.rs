//! Extractors and parsers for the path, the query and the headers that many routes share.
//!
//! [`Stream`] is the important one: it resolves the stream's name and checks that the sender's
//! token may use it, so a handler that takes it is authorised. A stream's host is the one server
//! that orders its writes. `routing` refuses a header that one route declares in its OpenAPI
//! description on every route that does not, so some types here do nothing but declare one.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use serde::de::DeserializeOwned;
use tidepost_replicator::Head;
use tidepost_wire::{ContentType, DeltaId, Life, NameError, StreamRef};
use utoipa::openapi::Required;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::{IntoParams, PartialSchema};

use super::access::Access;
use crate::config::parse_duration;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::contract::{AT_HOST_HEADER, CONTENT_TYPE_HEADER, MAX_DELTA_HEADER};

/// The stream that the path names. It is extracted only if the sender may do what the request asks.
pub(crate) struct Stream(pub(crate) StreamRef);

impl FromRequestParts<Arc<Server>> for Stream {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, Problem> {
        let path = Path::<String>::from_request_parts(parts, server).await;
        let Path(text) = path
            .map_err(|_| Problem::bad_request("the stream's name is not percent-encoded UTF-8"))?;
        let stream = StreamRef::parse(&text, &server.config().api.default_host)?;
        if stream.name.as_str().split('/').next() == Some("__ds") {
            let detail = "subscriptions are not supported, and __ds is reserved for them; follow /v1/feed instead";
            return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail));
        }
        let access = Access::from_request_parts(parts, server).await?;
        parts.extensions.insert(stream.clone());
        match access.check(parts, &stream) {
            Ok(()) => {
                check_host(server, &parts.headers, &stream)?;
                Ok(Self(stream))
            }
            // A token that may append but not read is still told how to form its writes.
            Err(refusal) if parts.method == Method::HEAD && access.may_append(&stream) => {
                let with_tentative = false;
                Err(with_append_hints(
                    refusal,
                    server,
                    server.node.head(stream, with_tentative).await?,
                )
                .await?)
            }
            Err(refusal) => Err(refusal),
        }
    }
}

/// Declares the header `Tidepost-At-Host` for a route that calls [`check_host`], as the extractor
/// [`Stream`] does.
pub(crate) struct AtHost;

impl IntoParams for AtHost {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        vec![header_parameter(
            "Tidepost-At-Host",
            "`true`: a server that does not host the stream answers 421",
        )]
    }
}

/// Describes an optional header for OpenAPI.
pub(crate) fn header_parameter(name: &str, description: &str) -> Parameter {
    let parameter = ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Header)
        .required(Required::False);
    parameter.description(Some(description)).schema(Some(String::schema())).build()
}

/// Refuses a request with `Tidepost-At-Host: true` unless this server is the stream's host.
pub(crate) fn check_host(
    server: &Server,
    headers: &HeaderMap,
    stream: &StreamRef,
) -> Result<(), Problem> {
    let insists = match headers
        .get(AT_HOST_HEADER)
        .map(|value| value.as_bytes().to_ascii_lowercase())
        .as_deref()
    {
        None | Some(b"false") => false,
        Some(b"true") => true,
        Some(_) => return Err(Problem::bad_request("write Tidepost-At-Host as true or false")),
    };
    if !insists || stream.host == server.config().node.name {
        return Ok(());
    }
    let here = &server.config().node.name;
    let detail =
        format!("{stream} is not hosted here; ask its host, or name a stream that ends in @{here}");
    Err(Problem::new(StatusCode::MISDIRECTED_REQUEST, detail).counted("malformed"))
}

/// Adds the stream's content type and size limit to the refusal of a `HEAD`. A writer needs them to
/// form its requests, and would otherwise learn them by having a write rejected.
pub(crate) async fn with_append_hints(
    mut refusal: Problem,
    server: &Server,
    head: Head,
) -> Result<Problem, Problem> {
    let content_type = match head.state.life {
        Some(life) => Some(life.content_type),
        None => server.node.queued_type(head.stream).await?,
    };
    if let Some(content_type) = content_type {
        refusal = refusal.with_header(CONTENT_TYPE_HEADER, content_type);
    }
    if let Some(limit) = head.max_delta {
        refusal = refusal.with_header(MAX_DELTA_HEADER, limit);
    }
    Ok(refusal)
}

/// The id of the delta, or write, that the path names.
pub(crate) struct Id(pub(crate) DeltaId);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = Path::<String>::from_request_parts(parts, state).await;
        Ok(Self(path.map(|Path(id)| id).unwrap_or_default().parse()?))
    }
}

/// The parsed query string.
pub(crate) struct Params<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        params(&parts.uri).map(Self)
    }
}

/// Parses the query string. Parameters that `T` lacks are ignored; `route_table` has checked them.
pub(crate) fn params<T: DeserializeOwned>(uri: &Uri) -> Result<T, Problem> {
    Query::try_from_uri(uri).map(|Query(params)| params).map_err(|error| {
        let text = error.body_text();
        let cause = text.split_once(": ").map_or(&*text, |(_, cause)| cause);
        Problem::bad_request(format!(
            "the query is not valid: {cause}; /v1/openapi.json lists what this route takes"
        ))
    })
}

/// The names of the query parameters that `T` declares.
pub(crate) fn names_of<T: IntoParams>() -> Vec<String> {
    T::into_params(|| None).into_iter().map(|parameter| parameter.name).collect()
}

/// Parses the parameter `name` as a duration, which is zero if it is left out.
pub(crate) fn duration(name: &str, text: Option<&str>) -> Result<Duration, Problem> {
    parse_duration(text.unwrap_or("0"))
        .map_err(|why| Problem::bad_request(format!("{name}: {why}")))
}

/// Parses the parameter `wait` of a read, and caps it at 5 minutes.
pub(crate) fn wait(text: Option<&str>) -> Result<Duration, Problem> {
    Ok(duration("wait", text)?.min(Duration::from_secs(300)))
}

/// A header's first value, if there is one and it is visible ASCII.
pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Parses a header that holds a validated name, such as a content type, if it is there.
pub(crate) fn named<T: FromStr<Err = NameError>>(
    headers: &HeaderMap,
    header: &str,
) -> Result<Option<T>, Problem> {
    Ok(headers
        .get(header)
        .map(|value| String::from_utf8_lossy(value.as_bytes()).parse())
        .transpose()?)
}

pub(crate) fn content_type(headers: &HeaderMap) -> Result<Option<ContentType>, Problem> {
    named(headers, "content-type")
}

/// The properties of the stream, such as its content type, if it exists on this server. If it does
/// not, this fails with a 404 that says why that may be.
pub(crate) fn life<'a>(server: &Server, head: &'a Head) -> Result<&'a Life, Problem> {
    head.state.life.as_ref().ok_or_else(|| {
        let stream = &head.stream;
        let config = server.config();
        let detail = match &head.broken {
            Some(reason) => format!("{stream} is broken here, and has nothing committed: {reason}"),
            None if stream.host == config.node.name => format!("{stream} does not exist; create it first"),
            None if config.node.peers.contains_key(&stream.host) => format!(
                "there is no copy of {stream} here: it does not exist, has not arrived yet, or {} has not granted --read",
                stream.host
            ),
            None => tidepost_replicator::Refusal::NotAPeer(stream.host.clone()).to_string(),
        };
        Problem::new(StatusCode::NOT_FOUND, detail)
    })
}
