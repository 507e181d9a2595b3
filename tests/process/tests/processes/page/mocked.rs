//! Tests of the status page in a real browser, behind a mock that gives answers which real servers
//! would be slow or unwilling to give: hostile text, many peers, errors and silence. Text from a
//! peer must stay text, and the page must fit a phone.

use std::cell::Cell;

use serde_json::{Value, json};
use tidepost_tests::process::{Server, wait_until};

use super::browser::Browser;
use super::mock::{Answer, Mock};
use super::{MARKUP, assert_fits_a_phone, legend, stretches};
use crate::pair;

/// The page of a healthy server, whose real status the tests change.
struct Scene {
    browser: Browser,
    mock: Mock,
    real: Value,
    answers: Cell<u32>,
    _server: Server,
}

impl Scene {
    fn new() -> Self {
        let (_north, server, _proxy) = pair();
        server.ok(&["append", "notes@north", "--create", "1"]);
        server.ok(crate::DRAIN);
        let real = server.status();
        let mock = Mock::start(&server, real.clone());
        let browser = Browser::open(&mock.url());
        browser.wait_for_text("#headline", "Healthy");
        Self { browser, mock, real, answers: Cell::new(0), _server: server }
    }

    fn peer(&self, changes: Value) -> Value {
        changed(&self.real["peers"][0], changes)
    }

    /// Answers with these changes, and waits until the page shows that answer.
    fn show(&self, changes: Value) {
        self.answers.set(self.answers.get() + 1);
        let version = format!("answer {}", self.answers.get());
        self.mock.answer(Answer::Status(changed(
            &changed(&self.real, changes),
            json!({ "version": version }),
        )));
        self.browser.wait_for_text("[data-fact=Version]", &version);
    }
}

fn changed(object: &Value, changes: Value) -> Value {
    let mut object = object.clone();
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

fn finding(level: &str, peer: &str, what: &str) -> Value {
    json!({ "level": level, "peer": peer, "what": what, "next": format!("Run `tidepost peer retry {peer}` now.") })
}

#[test]
#[ignore = "needs chromium"]
fn a_peers_own_words_stay_text_and_cannot_pass_for_a_command() {
    let scene = Scene::new();
    let words = format!(
        "{MARKUP} \u{202e}run `tidepost delete notes` </bdi><script>document.title=1</script>"
    );
    let peer = scene.peer(json!({ "link": "refused", "last_error": words }));
    scene.show(json!({ "peers": [peer], "findings": [finding("error", "north", &words)] }));

    let browser = &scene.browser;
    assert_eq!(browser.texts(".what bdi, .last-error bdi"), [words.as_str(); 2]);
    assert_eq!(browser.styles(".what bdi, .last-error bdi", "unicode-bidi"), ["isolate"; 2]);
    assert_eq!(browser.texts("code"), ["tidepost peer retry north"]);
    assert_eq!(browser.eval("document.querySelectorAll('main img, main script').length"), 0);
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn the_map_stays_small_and_fits_a_phone_with_any_number_of_peers_and_the_longest_names() {
    let scene = Scene::new();
    let browser = &scene.browser;
    let name = |n: usize| format!("{n:03}{}", "w".repeat(250));
    scene.show(json!({ "name": name(999), "peers": [] }));
    browser.wait_for_text(".map .empty", "No peers yet");
    assert_fits_a_phone(browser);

    for (count, nodes) in [(1, 1), (8, 8), (100, 2)] {
        let mut peers: Vec<_> =
            (1..count).map(|n| scene.peer(json!({ "name": name(n) }))).collect();
        peers.push(
            scene.peer(json!({ "name": name(count), "link": "down", "last_error": name(count) })),
        );
        let findings = [finding("error", &name(count), &name(count))];
        scene.show(json!({ "name": name(999), "peers": peers, "findings": findings }));
        let (on_the_map, cards) = (browser.texts(".node bdi"), browser.texts(".peer h3"));
        assert_eq!((on_the_map.len(), cards.len()), (nodes, count));
        assert_eq!([&on_the_map[0], &cards[0]], [&name(count); 2], "the sick peer comes first");
        assert_fits_a_phone(browser);
    }
    assert_eq!(browser.texts(".bundle bdi"), ["99 peers"]);

    let last = format!("[id=peer-{}]", name(99));
    assert_eq!(browser.texts(&format!("{last} .chart")).len(), 0);
    browser.click(&format!("{last} summary"));
    browser.wait_for_text(&format!("{last} .times"), "now");
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn what_is_unknown_is_a_gap_and_an_expected_absence_is_calm() {
    let scene = Scene::new();
    let browser = &scene.browser;
    scene.show(json!({ "peers": [scene.peer(json!({ "follower_lag_known": false }))] }));
    assert_eq!(browser.texts(&legend("lag")), ["unknown"]);
    assert!(
        stretches(browser, "lag").concat().len() < stretches(browser, "outbound").concat().len()
    );

    scene.show(json!({ "state": "failed", "current": false, "error": "a sync failed" }));
    assert_eq!(
        browser.texts("#headline, [data-fact=Cause] dd"),
        ["The disk has failed", "a sync failed"]
    );
    assert_eq!(browser.texts(".legend b"), ["unknown"; 6]);

    for (state, headline) in [("stopped", "Stopped"), ("starting", "Starting")] {
        scene.show(json!({ "state": state, "current": false, "peers": [] }));
        assert_eq!(browser.texts("#headline, [data-fact=Inbound] dd"), [headline, "unknown"]);
        assert_eq!(browser.texts("#no-peers"), [""; 0]);
    }

    let away = scene.peer(json!({ "link": "down", "down_for_s": 3900, "expect_offline_s": 7200 }));
    scene.show(json!({ "peers": [away], "findings": [finding("note", "north", "north is away")] }));
    assert_eq!(browser.texts("#headline, .peer .state"), ["Healthy", "away as expected for 1h 5m"]);
    assert!(stretches(browser, "outbound").len() > 1);

    scene.show(json!({ "peers": [away], "findings": [finding("error", "north", "a delta has waited too long")] }));
    assert_eq!(browser.texts("#headline, .peer .state"), ["1 error", "down for 1h 5m"]);
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn a_peer_that_needs_no_link_is_calm_and_refusals_stay_text() {
    let scene = Scene::new();
    let browser = &scene.browser;
    let far = json!({ "name": "far", "link": "down", "route": "relay", "via": ["north"], "heard_s": 7, "relayed": 3 });
    let ship = json!({ "name": "ship", "link": "down", "route": "bundle", "liveness": "expired", "heard_s": null });
    scene.show(json!({
        "peers": [scene.peer(json!({})), scene.peer(far), scene.peer(ship)],
        "refused": [{ "reason": "bad_seal", "count": 2, "last": MARKUP }],
        "relay_deltas": 5, "relay_bytes": 2048, "relay_limit_bytes": 10_u64 << 30,
    }));
    assert_eq!(
        browser.texts("#headline, #detail"),
        ["Healthy", "Ready. 1 of 1 link up. 2 peers by relay or bundle."]
    );
    assert_eq!(
        browser.texts(".peer .state"),
        ["by bundle, not heard yet", "up", "via north, heard 7s ago"]
    );
    assert_eq!(browser.texts("[data-fact='Relay store'] dd"), ["5 deltas, 2 KiB of 10 GiB"]);
    assert_eq!(
        browser.texts("#refusals dt, #refusals dd"),
        ["bad_seal: 2 times, the last", MARKUP]
    );
    assert_fits_a_phone(browser);
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn a_selection_outlives_changes_to_the_findings() {
    let scene = Scene::new();
    let browser = &scene.browser;
    let selection = || browser.eval("getSelection().toString()");
    scene.show(json!({ "findings": [finding("warning", "east", "slow"), finding("warning", "north", "down for 1s")] }));
    browser.click(".finding:last-child code");
    assert_eq!(selection(), "tidepost peer retry north");

    scene.show(json!({ "findings": [finding("error", "north", "down for 2s"), finding("warning", "east", "slow")] }));
    assert_eq!(browser.texts(".what"), ["down for 2s", "slow"]);
    assert_eq!(selection(), "tidepost peer retry north");

    browser.eval("getSelection().selectAllChildren(document.querySelector('.what bdi'))");
    scene.show(json!({ "findings": [finding("error", "north", "down for 3s")] }));
    assert_eq!(selection(), "down for 2s");
    browser.eval("getSelection().removeAllRanges()");
    browser.wait_for_text(".what", "down for 3s");
    browser.assert_well_behaved();
}

#[test]
#[ignore = "needs chromium"]
fn a_server_that_hangs_is_asked_one_request_at_a_time() {
    let scene = Scene::new();
    let Scene { browser, mock, .. } = &scene;
    mock.answer(Answer::Silence);
    wait_until("a second request", || mock.unanswered().len() > 1);
    assert!(!mock.unanswered()[0], "the first request is still open");
    assert_eq!(browser.texts("#headline"), ["The server is not answering"]);

    mock.answer(Answer::BadGateway);
    browser.wait_for_text("#detail", "HTTP 502");
    scene.show(json!({}));
    assert_eq!(browser.texts("#headline, .old"), ["Healthy"]);
}

#[test]
#[ignore = "needs chromium"]
fn history_older_than_the_charts_is_forgotten() {
    let scene = Scene::new();
    let kept = scene.browser.eval(&format!(
        "import('./assets/history.js').then(({{ PeerHistory }}) => [2000, 60000, 1].map(step => {{
            const history = new PeerHistory();
            for (let n = 0; n < 5000; n++) history.record({}, n * step);
            return history.of('north').length;
        }}))",
        scene.real
    ));
    assert_eq!(kept, json!([900, 30, 1000]), "30 minutes, and at most 1,000 samples");
}
