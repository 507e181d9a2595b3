//! Tests of a real server's HTTP API as web pages meet it: CORS for the web origins that its
//! configuration lists, and the checks that protect an API which asks for no token. A page from any
//! other origin must not be allowed to read an answer.

use reqwest::Method;
use reqwest::blocking::{RequestBuilder, Response};
use rustix::process::Signal;
use tidepost_tests::process::{Server, wait_until};

use crate::http::{self, header};
use crate::{alone, init, program};

const PAGE: &str = "https://page.example";
const ALLOW_ORIGIN: &str = "access-control-allow-origin";

#[track_caller]
fn expect(request: RequestBuilder, status: u16) -> Response {
    let response = http::expect(request, status);
    assert_eq!(header(&response, "x-content-type-options"), "nosniff");
    assert_eq!(header(&response, "cross-origin-resource-policy"), "same-origin");
    response
}

fn preflight(server: &Server, origin: &str) -> Response {
    let request = server.anonymous(Method::OPTIONS, "api", "/v1/stream/a").header("origin", origin);
    expect(request.header("access-control-request-method", "PUT"), 204)
}

#[test]
fn only_a_listed_page_passes_a_preflight_and_may_see_answers_and_errors() {
    let mut north = init("north");
    north.start(&["api.cors_origins=['HTTPS://Page.example:443/']"]);
    let allowed = preflight(&north, PAGE);
    assert_eq!([header(&allowed, ALLOW_ORIGIN), header(&allowed, "vary")], [PAGE, "Origin"]);
    assert!(header(&allowed, "access-control-allow-methods").contains("DELETE"));
    for name in ["Authorization", "If-None-Match", "Producer-Seq", "Tidepost-At-Host"] {
        assert!(
            header(&allowed, "access-control-allow-headers")
                .split(", ")
                .any(|allowed| allowed == name)
        );
    }
    for other in [
        "http://page.example",
        "https://page.example:8443",
        "https://page.example.other.example",
        "null",
    ] {
        let refused = preflight(&north, other);
        assert!(
            refused.headers().keys().all(|name| !name.as_str().starts_with("access-control")),
            "{other}"
        );
    }
    for (request, status) in [
        (north.request(Method::PUT, "/v1/stream/a"), 201),
        (north.request(Method::PATCH, "/v1/stream/a"), 405),
        (north.request(Method::GET, "/nothing"), 404),
        (north.anonymous(Method::GET, "api", "/v1/stream/a"), 401),
    ] {
        let answer = expect(request.header("origin", PAGE), status);
        assert_eq!(header(&answer, ALLOW_ORIGIN), PAGE);
        let exposed = header(&answer, "access-control-expose-headers");
        assert!(
            ["Stream-Next-Offset", "Tidepost-Content-Type"]
                .iter()
                .all(|name| exposed.contains(name))
        );
    }
}

#[test]
fn the_origins_are_checked_and_reloaded() {
    let north = alone();
    for bad in ["page.example", "https://page.example/app", "https://*.example", "null"] {
        north
            .run(&["config", "check", "--set", &format!("api.cors_origins={bad}")])
            .expect(1, "is no origin");
    }
    assert_eq!(header(&preflight(&north, PAGE), ALLOW_ORIGIN), "");
    north.edit_config(|text| text.replace("[api]", "[api]\ncors_origins = '*'"));
    north.signal(Signal::HUP);
    wait_until("the reload", || header(&preflight(&north, PAGE), ALLOW_ORIGIN) == "*");
}

#[test]
fn with_no_auth_a_listed_page_may_use_the_streams_at_a_local_address_only() {
    let mut north = Server::init(&program(), "north", &["--no-auth"]);
    north.start(&[&format!("api.cors_origins={PAGE}")]);
    let from = |origin, method, path| north.anonymous(method, "api", path).header("origin", origin);
    expect(from("https://other.example", Method::PUT, "/v1/stream/a"), 403);
    expect(from(PAGE, Method::PUT, "/v1/stream/a").header("host", "page.example"), 403);
    expect(from(PAGE, Method::PUT, "/v1/stream/a"), 201);
    expect(from(PAGE, Method::GET, "/v1/records/a"), 200);
    expect(from(PAGE, Method::GET, "/v1/admin/status"), 401);
    expect(from("https://other.example", Method::GET, "/v1/feed"), 403);
    assert!(
        ![401, 403]
            .contains(&from(PAGE, Method::GET, "/v1/feed").send().unwrap().status().as_u16())
    );
}
