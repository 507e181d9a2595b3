//! Drives a headless Chromium over WebDriver, for the tests of the status page. It can evaluate
//! JavaScript, wait for text, and report the console and the page's requests. The browser ends when
//! it is dropped.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use reqwest::blocking::Client;
use rustix::process::geteuid;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidepost_tests::process::{wait_for, wait_until};

const FLAGS: &[&str] = &[
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    // With a pipe, the browser ends when its driver does.
    "--remote-debugging-pipe",
];
/// The longest wait. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);
/// The pause between polls. Polling without one would take a core from the page.
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

pub(super) struct Browser {
    driver: Child,
    http: Client,
    /// The URL of the driver's sessions, and then of this one.
    session: String,
    page: String,
    scratch: TempDir,
}

impl Browser {
    pub(super) fn open(page: &str) -> Self {
        let scratch = TempDir::new().unwrap();
        let driver = Command::new("chromedriver")
            .arg("--port=0")
            .env("TMPDIR", scratch.path())
            .stdout(File::create(scratch.path().join("driver.log")).unwrap())
            .stderr(Stdio::null())
            .spawn()
            .expect("chromedriver is on PATH");
        let http =
            Client::builder().tls_certs_only([]).no_proxy().timeout(PATIENCE).build().unwrap();
        let mut browser = Self { driver, http, session: String::new(), page: page.into(), scratch };
        browser.session = format!("http://127.0.0.1:{}/session", browser.driver_port());
        let session =
            browser.post("", json!({ "capabilities": { "alwaysMatch": capabilities() } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.set_width(1200);
        browser.post("/url", json!({ "url": page }));
        browser
    }

    fn driver_port(&self) -> u16 {
        wait_for("chromedriver to listen", || {
            let log = fs::read_to_string(self.scratch.path().join("driver.log")).unwrap();
            log.split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        })
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let response =
            self.http.post(format!("{}{path}", self.session)).json(&body).send().unwrap();
        let (status, mut answer) = (response.status(), response.json::<Value>().unwrap());
        assert!(status.is_success(), "{path} {body}: {}", answer["value"]["message"]);
        answer["value"].take()
    }

    fn devtools(&self, command: &str, parameters: Value) {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": parameters }));
    }

    pub(super) fn set_width(&self, width: u32) {
        let screen =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    pub(super) fn prefer_scheme(&self, scheme: &str) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.devtools("Emulation.setEmulatedMedia", features);
    }

    /// The value of a JavaScript expression in the page.
    #[track_caller]
    pub(super) fn eval(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// An expression's value for each element `e` that matches and is shown.
    fn each(&self, selector: &str, expression: &str) -> Vec<String> {
        let shown = format!(
            "[...document.querySelectorAll({})].filter(e => e.checkVisibility())",
            json!(selector)
        );
        serde_json::from_value(self.eval(&format!("{shown}.map(e => {expression})"))).unwrap()
    }

    pub(super) fn texts(&self, selector: &str) -> Vec<String> {
        self.each(selector, "e.textContent")
    }

    pub(super) fn attribute(&self, selector: &str, name: &str) -> String {
        self.each(selector, &format!("e.getAttribute('{name}') ?? ''")).concat()
    }

    /// The computed values of a CSS property.
    pub(super) fn styles(&self, selector: &str, property: &str) -> Vec<String> {
        self.each(selector, &format!("getComputedStyle(e).getPropertyValue('{property}')"))
    }

    pub(super) fn click(&self, selector: &str) {
        let found = self.post("/element", json!({ "using": "css selector", "value": selector }));
        let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{element}/click"), json!({}));
    }

    pub(super) fn wait_until(&self, what: &str, holds: impl Fn() -> bool) {
        wait_until(what, || {
            std::thread::sleep(BETWEEN_LOOKS);
            holds()
        });
    }

    /// Waits until an element that matches is shown with these words in it.
    pub(super) fn wait_for_text(&self, selector: &str, words: &str) {
        let is_shown = || self.texts(selector).iter().any(|text| text.contains(words));
        self.wait_until(&format!("{words:?} in {selector}"), is_shown);
    }

    /// The warnings and errors in the console since the last call.
    pub(super) fn complaints(&self) -> Vec<String> {
        self.log("browser")
    }

    fn log(&self, kind: &str) -> Vec<String> {
        let entries = self.post("/se/log", json!({ "type": kind }));
        entries
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["message"].as_str().unwrap().into())
            .collect()
    }

    /// Asserts that the console is clean, and that the page was loaded once and asked only for what
    /// lies under it.
    #[track_caller]
    pub(super) fn assert_well_behaved(&self) {
        assert_eq!(self.complaints(), [""; 0]);
        let events = self
            .log("performance")
            .into_iter()
            .map(|event| serde_json::from_str::<Value>(&event).unwrap());
        let requests: Vec<String> = events
            .filter(|event| event["message"]["method"] == "Network.requestWillBeSent")
            .map(|event| event["message"]["params"]["request"]["url"].as_str().unwrap().into())
            // The browser's own first tab comes before.
            .skip_while(|url| *url != self.page)
            .collect();
        assert!(requests.iter().all(|url| url.starts_with(&self.page)), "{requests:#?}");
        assert_eq!(requests.iter().filter(|url| **url == self.page).count(), 1, "{requests:#?}");
    }
}

fn capabilities() -> Value {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let program = std::env::split_paths(&path)
        .map(|dir| dir.join("chromium"))
        .find(|program| program.is_file());
    // Chromium refuses to start its sandbox as root.
    let flags: Vec<_> =
        FLAGS.iter().copied().chain(geteuid().is_root().then_some("--no-sandbox")).collect();
    json!({
        "goog:chromeOptions": { "binary": program.expect("chromium is on PATH"), "args": flags },
        "goog:loggingPrefs": { "browser": "WARNING", "performance": "ALL" },
    })
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = json!({ "script": "return document.body.innerText", "args": [] });
            let shown =
                self.http.post(format!("{}/execute/sync", self.session)).json(&script).send();
            eprintln!(
                "the page showed: {}",
                shown.and_then(|response| response.text()).unwrap_or_default()
            );
        }
        let _ = self.http.delete(&self.session).send();
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
