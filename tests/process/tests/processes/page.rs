//! Tests of the status page in a real browser, against real servers. The page must follow failures
//! and recoveries without a reload, and show markup in a name as text. `.ci/page` runs the tests
//! that need Chromium.

mod browser;
mod mock;
mod mocked;

use std::sync::{Arc, Mutex};

use reqwest::Method;
use tidepost_tests::process::Server;
use tidepost_tests::proxy::Proxy;

use self::browser::Browser;
use crate::clusters::{Cluster, LONG, Witness};
use crate::{DRAIN, alone, numbers, pair};

const PHONE_WIDTH: u32 = 360;
const MARKUP: &str = "<img src=x onerror=document.title=1>";

fn open(server: &Server) -> Browser {
    Browser::open(&format!("http://{}/", server.address("metrics")))
}

/// The present value of one series of the only peer.
fn legend(measure: &str) -> String {
    format!(".legend [data-measure={measure}] b")
}

/// The unbroken stretches of one line of the only peer, as the heights of their points.
fn stretches(browser: &Browser, measure: &str) -> Vec<Vec<f64>> {
    let path =
        browser.attribute(&format!(".series [data-measure={measure}]"), "d").replace("h0", "");
    let height = |point: &str| -point.split_once(' ').unwrap().1.parse::<f64>().unwrap();
    path.split('M').skip(1).map(|stretch| stretch.split('L').map(height).collect()).collect()
}

#[track_caller]
fn assert_fits_a_phone(browser: &Browser) {
    browser.set_width(PHONE_WIDTH);
    // A card clips what is in it, so what overflows there would not widen the page.
    let too_wide = "[document.documentElement, ...document.querySelectorAll('.card')]
        .filter(e => e.scrollWidth > e.clientWidth).map(e => e.className || e.tagName)";
    assert_eq!(browser.eval("innerWidth"), PHONE_WIDTH);
    assert_eq!(browser.eval(too_wide), serde_json::json!([]));
}

#[test]
fn the_page_needs_no_token_and_allows_only_its_own_files() {
    let server = alone();
    for (path, content_type) in [("/", "text/html"), ("/assets/main.js", "text/javascript")] {
        let response = server.anonymous(Method::GET, "metrics", path).send().unwrap();
        let header = |name: &str| response.headers()[name].to_str().unwrap();
        let policy = header("content-security-policy");
        assert_eq!(response.status(), 200);
        assert!(header("content-type").starts_with(content_type));
        assert_eq!(header("x-content-type-options"), "nosniff");
        assert!(
            policy.starts_with("default-src 'none'; script-src 'self';")
                && !policy.contains("unsafe"),
            "{policy}"
        );
    }
}

#[test]
#[ignore = "needs chromium"]
fn a_healthy_pair_is_shown_as_healthy_on_a_phone_and_in_both_schemes() {
    let (_north, south, _proxy) = pair();
    south.ok(&["append", "notes@north", "--create", "1"]);
    let browser = open(&south);
    browser.wait_for_text("#headline", "Healthy");
    browser.wait_for_text(&legend("ack"), " ms");
    assert_eq!(browser.eval("document.title"), "Healthy · south · Tidepost");
    assert_eq!(browser.texts("#name, .node bdi, .node small"), ["south", "north", "up"]);
    assert_eq!(browser.texts(".unit"), ["deltas", "ms", "messages"]);
    assert_eq!(browser.texts(".finding, .last-error, .old"), [""; 0]);
    let shown = browser.texts("main").concat();
    assert!(
        !shown.contains("undefined") && !shown.contains("NaN"),
        "the status lacks a field: {shown}"
    );
    assert_fits_a_phone(&browser);

    let brightness = |property| -> u32 {
        let colour = browser.styles("html", property).concat();
        colour
            .split(|c: char| !c.is_ascii_digit())
            .filter_map(|channel| channel.parse::<u32>().ok())
            .sum()
    };
    browser.prefer_scheme("light");
    assert!(brightness("background-color") > brightness("color"));
    browser.prefer_scheme("dark");
    assert!(brightness("background-color") < brightness("color"));
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn a_host_that_dies_and_returns_is_followed_without_a_reload() {
    let (mut north, south, _proxy) = pair();
    south.ok(&["append", "notes@north", "--create", "1"]);
    south.ok(DRAIN);
    let browser = open(&south);
    browser.wait_for_text("#headline", "Healthy");
    let (calm, shape) =
        (browser.styles("#verdict", "background-color"), browser.attribute(".node use", "href"));

    north.kill();
    south.wait_for_peer("link", "down");
    south
        .pipe(&["append", "notes@north", "--no-wait", "--id", "late"], numbers(0..37).as_bytes())
        .expect(0, "");
    browser.wait_for_text(&legend("outbound"), "37");
    browser.wait_for_text(".finding:not([data-tone=quiet]) .what", "north");
    browser.wait_for_text(".finding code", "tidepost ");
    browser.wait_for_text(".node small", "down");
    browser.wait_for_text(".peer .state", "down");
    assert_ne!(browser.texts("#headline"), ["Healthy"]);
    assert_ne!(browser.styles("#verdict", "background-color"), calm);
    assert_ne!(browser.attribute(".node use", "href"), shape);
    assert_eq!(browser.texts(&legend("window")), ["unknown"]);
    assert_eq!(browser.texts(&legend("ack")), ["unknown"]);
    let depths = stretches(&browser, "outbound").concat();
    assert!(depths.last() > depths.first(), "{depths:?}");
    assert_fits_a_phone(&browser);

    north.start(&[]);
    south.ok(DRAIN);
    browser.wait_for_text("#headline", "Healthy");
    browser.wait_for_text(".backlog", "nothing waiting");
    assert_eq!(browser.texts(".peer .state, .finding, .last-error"), ["up"]);
    let recovered = stretches(&browser, "outbound").concat();
    assert_eq!(recovered.last(), recovered.first());
    assert!(stretches(&browser, "window").len() > 1, "the time with no connection is a gap");
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn the_page_says_when_its_own_server_stops_and_recovers_by_itself() {
    let (_north, mut south, _proxy) = pair();
    // The listener takes another port at each start, and the page must find it at the same one.
    let listener = Arc::new(Mutex::new(Some(south.address("metrics"))));
    let target = listener.clone();
    let front = Proxy::start(move || *target.lock().unwrap());
    let browser = Browser::open(&format!("http://{}/", front.address()));
    browser.wait_for_text("#headline", "Healthy");
    let fresh = browser.styles(".peer .state", "color");

    *listener.lock().unwrap() = None;
    south.stop();
    browser.wait_for_text("#headline", "The server is not answering");
    browser.wait_for_text("#old-notice", "What you see is old");
    assert_eq!(browser.texts(".peer h3, #peers .old"), ["old", "north"]);
    assert_ne!(browser.styles(".peer .state", "color"), fresh);
    assert_fits_a_phone(&browser);

    south.start(&[]);
    *listener.lock().unwrap() = Some(south.address("metrics"));
    browser.wait_for_text("#headline", "Healthy");
    assert_eq!(browser.texts("#old-notice, .old"), [""; 0]);
    assert!(stretches(&browser, "outbound").len() > 1, "the history is kept, with a gap");
    let complaints = browser.complaints();
    assert!(
        complaints.iter().all(|line| line.contains("status.json - Failed to load")),
        "{complaints:#?}"
    );
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn markup_in_the_name_of_a_broken_stream_stays_text() {
    let (mut north, _south, _proxy) = pair();
    let stream = format!("{MARKUP}@north");
    north.ok(&["append", &stream, "--create", "1"]);
    north.ok(DRAIN);
    north.stop();
    std::fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.ok(&["restore", "--finish"]);
    north.ok(&["append", &stream, "--create", "2", "3"]);
    north.start(&[]);

    let browser = open(&north);
    browser.wait_for_text(".finding", &stream);
    assert_eq!(browser.eval("document.images.length"), 0);
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn a_recovery_is_the_headline_until_the_awaited_peer_has_come() {
    let (mut north, mut south, _proxy) = crate::stopped_pair();
    std::fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.start(&[]);
    let browser = open(&north);
    browser.wait_for_text("#headline", "Recovering");
    browser.wait_for_text("#server dl", "south");
    south.start(&[]);
    browser.wait_for_text("#headline", "Healthy");
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn a_cluster_shows_its_members_on_a_standby_and_whom_writes_wait_for_on_the_coordinator() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    let browser = open(&cluster[1]);
    browser.wait_for_text("#headline", "Standby");
    browser.wait_for_text("#cluster dl", "2 of 2 members");
    assert_eq!(browser.texts(".member bdi, .member .state"), ["a", "coordinator", "b", "in sync"]);

    cluster[0].ok(&["cluster", "handover"]);
    browser.wait_for_text("#headline", "Healthy");
    browser.wait_for_text(".member .progress", "up, lag 0");
    cluster[0].kill();
    browser.wait_for_text(".member[data-tone=error] .state", "writes wait for it");
    browser.wait_for_text(".finding code", "tidepost cluster remove a");
    let shown = browser.texts("main").concat();
    assert!(
        !shown.contains("undefined") && !shown.contains("NaN"),
        "the status lacks a field: {shown}"
    );
    assert_fits_a_phone(&browser);
    browser.assert_well_behaved();
}
