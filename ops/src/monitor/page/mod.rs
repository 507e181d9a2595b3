//! Serves the read-only status page, whose files in `assets/` are compiled into the program.
//!
//! The page is plain JavaScript with no build step. It polls `status.json`, and loads nothing from
//! another origin. A new file must be added to [`FILES`].

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page's Content-Security-Policy. Peers choose some of the text that is shown, so nothing
/// inline may run, and no string may become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const SVG: &str = "image/svg+xml";

/// The entry in [`FILES`] for a file in `assets/`.
macro_rules! asset {
    ($name:literal, $content_type:expr) => {
        (concat!("/assets/", $name), $content_type, include_str!(concat!("assets/", $name)))
    };
}

/// The URL path, content type and content of each file.
const FILES: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("assets/index.html")),
    asset!("icon.svg", SVG),
    asset!("theme.css", CSS),
    asset!("page.css", CSS),
    asset!("map.css", CSS),
    asset!("peers.css", CSS),
    asset!("chart.js", SCRIPT),
    asset!("cluster.js", SCRIPT),
    asset!("condition.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("findings.js", SCRIPT),
    asset!("format.js", SCRIPT),
    asset!("history.js", SCRIPT),
    asset!("main.js", SCRIPT),
    asset!("map.js", SCRIPT),
    asset!("peers.js", SCRIPT),
    asset!("poll.js", SCRIPT),
    asset!("server.js", SCRIPT),
    asset!("verdict.js", SCRIPT),
];

/// A route for each of [`FILES`].
pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(path, content_type, content)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // After an upgrade, a browser must not mix the files of two versions.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, content)))
    })
}
