//! Checks a request's parameters and headers against a table of what each route takes.
//!
//! The table is made from the routes' OpenAPI descriptions, and a parameter or header that any
//! route declares is refused on the routes that do not. So a condition, key or option that Tidepost
//! knows is honoured or refused, and never ignored. The exception is `Prefer`, which HTTP lets a
//! server ignore. Unknown headers pass, and unknown parameters pass only under `/v1/stream/`.
//! `admission` calls [`check`] after the token and before the handler.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::LazyLock;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::{OpenApi, RefOr};

use crate::base::wording::listed;
use crate::http::request::{encoding, parts};
use crate::http::response::problem::Problem;

/// Clients of the Durable Streams protocol may add parameters of their own to the routes under this
/// path.
const OPEN_PREFIX: &str = "/v1/stream/";
/// Headers of HTTP that change what a request means, and that no route honours.
const NEVER_TAKEN: [HeaderName; 2] = [header::IF_UNMODIFIED_SINCE, header::CONTENT_RANGE];
/// The headers with which the Durable Streams protocol forks a stream, which is not supported.
const FORK_HEADERS: [&str; 3] =
    ["stream-forked-from", "stream-fork-offset", "stream-fork-sub-offset"];
/// HTTP defines a preference as something that a server may pass over, so any request may carry
/// one.
const PREFER: &str = "prefer";

/// The table, which is built at the first request and never changes.
static TABLE: LazyLock<Table> =
    LazyLock::new(|| Table::new(super::routes::described_routes().into_openapi()));

/// What every route takes.
struct Table {
    /// For each path, one route for each of its methods.
    routes: matchit::Router<Vec<Route>>,
    /// Every header that is refused wherever a route does not declare it.
    known_headers: HashSet<HeaderName>,
    /// The parameters of all routes, each in its [plain spelling](plain_spelling).
    known_params: BTreeSet<String>,
}

/// What one method takes at one path.
struct Route {
    method: Method,
    /// The names of the query parameters.
    params: Vec<String>,
    /// The declared headers, each with its spelling in the description, which is used in messages.
    headers: Vec<(HeaderName, String)>,
    takes_body: bool,
}

/// Refuses a request that asks for something that its route does not do. A request for no route
/// passes, and the router answers it with 404 or 405.
pub(crate) fn check(request: &Request) -> Result<(), Problem> {
    let table = &*TABLE;
    let Ok(found) = table.routes.at(request.uri().path()) else { return Ok(()) };
    let with_method = |method: &Method| found.value.iter().find(|route| route.method == method);
    // A route with no `HEAD` of its own answers one as it would a `GET`.
    let as_get = || with_method(&Method::GET).filter(|_| request.method() == Method::HEAD);
    let Some(route) = with_method(request.method()).or_else(as_get) else { return Ok(()) };

    encoding::check_transfer(request.headers())?;
    table.check_params(route, request)?;
    table.check_headers(route, found.value, request.headers())?;
    if !route.takes_body && !request.method().is_safe() && !request.body().is_end_stream() {
        return Err(Problem::bad_request(
            "this request takes no body; give its parameters in the query",
        ));
    }
    Ok(())
}

impl Table {
    fn new(api: OpenApi) -> Self {
        let mut known_headers = HashSet::from(NEVER_TAKEN);
        known_headers.extend(FORK_HEADERS.map(HeaderName::from_static));
        let mut table =
            Self { routes: matchit::Router::new(), known_headers, known_params: BTreeSet::new() };
        for (path, item) in api.paths.paths {
            let operations = [
                (Method::GET, item.get),
                (Method::HEAD, item.head),
                (Method::PUT, item.put),
                (Method::POST, item.post),
                (Method::PATCH, item.patch),
                (Method::DELETE, item.delete),
            ];
            let routes: Vec<_> = operations
                .into_iter()
                .filter_map(|(method, operation)| Some(Route::new(method, operation?)))
                .collect();
            for route in &routes {
                table.known_headers.extend(route.headers.iter().map(|(name, _)| name.clone()));
                table.known_params.extend(route.params.iter().map(|name| plain_spelling(name)));
            }
            table.routes.insert(path, routes).expect("the router has accepted the same paths");
        }
        table
    }

    /// Refuses a query parameter that the route does not take, unless it may be the client's own.
    fn check_params(&self, route: &Route, request: &Request) -> Result<(), Problem> {
        if request.uri().query().is_none() {
            return Ok(());
        }
        let is_open = request.uri().path().starts_with(OPEN_PREFIX);
        for name in parts::params::<BTreeMap<String, String>>(request.uri())?.keys() {
            let is_the_clients_own =
                || is_open && !self.known_params.contains(&plain_spelling(name));
            if !route.params.contains(name) && !is_the_clients_own() {
                let taken = what_is_taken(&route.params);
                return Err(Problem::bad_request(format!(
                    "leave out the parameter {name}; this request takes {taken}"
                )));
            }
        }
        Ok(())
    }

    /// Refuses a known header that the route does not take, or that comes twice. Only
    /// `If-None-Match` may come twice, because it is a list. `siblings` are all the routes at the
    /// same path.
    fn check_headers(
        &self,
        route: &Route,
        siblings: &[Route],
        headers: &HeaderMap,
    ) -> Result<(), Problem> {
        for name in headers.keys().filter(|name| self.known_headers.contains(*name)) {
            if name == header::CONTENT_ENCODING {
                encoding::check(headers, route.takes(name))?;
            } else if FORK_HEADERS.contains(&name.as_str()) {
                let detail = "forks are not supported; read the source stream, and append what you need of it to a new one";
                return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail).before_the_body());
            } else if !route.takes(name) {
                return Err(header_not_taken(name, route, siblings));
            } else if name != header::IF_NONE_MATCH && headers.get_all(name).iter().count() > 1 {
                return Err(Problem::bad_request(format!(
                    "the header {name} is there twice; send it once"
                )));
            }
        }
        Ok(())
    }
}

impl Route {
    fn new(method: Method, operation: Operation) -> Self {
        let mut route = Self {
            method,
            params: Vec::new(),
            headers: Vec::new(),
            takes_body: operation.request_body.is_some(),
        };
        for parameter in operation.parameters.into_iter().flatten() {
            let RefOr::T(parameter) = parameter else {
                panic!("the routes describe their parameters in place")
            };
            match parameter.parameter_in {
                ParameterIn::Query => route.params.push(parameter.name),
                ParameterIn::Header if !parameter.name.eq_ignore_ascii_case(PREFER) => {
                    let name =
                        parameter.name.parse().expect("the routes declare valid header names");
                    route.headers.push((name, parameter.name));
                }
                _ => {}
            }
        }
        route
    }

    fn takes(&self, header: &HeaderName) -> bool {
        self.headers.iter().any(|(name, _)| name == header)
    }
}

/// The refusal of a header, which names the methods at the same path that do take it.
fn header_not_taken(name: &HeaderName, route: &Route, siblings: &[Route]) -> Problem {
    let methods: Vec<_> =
        siblings.iter().filter(|other| other.takes(name)).map(|other| &other.method).collect();
    let elsewhere = if methods.is_empty() {
        String::new()
    } else {
        format!(", which only {} can", listed(&methods))
    };
    let spellings: Vec<_> = route.headers.iter().map(|(_, spelling)| spelling.clone()).collect();
    let taken = what_is_taken(&spellings);
    Problem::bad_request(format!(
        "this request cannot honour the header {name}{elsewhere}; leave it out. Of such headers it takes {taken}"
    ))
}

fn what_is_taken(names: &[String]) -> String {
    if names.is_empty() { "none".into() } else { format!("only {}", listed(names)) }
}

/// Makes `dryRun` and `dry-run` compare equal to `dry_run`, so that such a slip is refused and not
/// taken for a parameter of the client's own.
fn plain_spelling(name: &str) -> String {
    name.replace(['_', '-'], "").to_ascii_lowercase()
}
