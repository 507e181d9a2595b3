//! What tests ask a running server over HTTP: its status, its metrics, and appends and reads.
//! Requests go to the server's loopback ports, with its admin token unless a method says otherwise.
//! The methods of [`Server`] that make a request panic if the server does not listen.

use std::fs;
use std::path::PathBuf;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

use super::server::listening;
use super::{Server, wait_until};

/// A handle on a server's API, for a thread that keeps using it while another kills and restarts
/// the server.
pub struct Api {
    dir: PathBuf,
    token: String,
    http: Client,
}

impl Api {
    /// A request with the admin token to the server's present port, or `None` while it does not
    /// listen.
    pub fn request(&self, method: Method, path: &str) -> Option<RequestBuilder> {
        let address = listening(&self.dir, "api")?;
        Some(self.http.request(method, format!("http://{address}{path}")).bearer_auth(&self.token))
    }
}

impl Server {
    pub fn api(&self) -> Api {
        Api { dir: self.dir.clone(), token: self.token(), http: self.http.clone() }
    }

    /// The admin token.
    pub fn token(&self) -> String {
        fs::read_to_string(self.dir.join("admin.token")).unwrap().trim().into()
    }

    /// A request to one of the listeners, with no token.
    pub fn anonymous(&self, method: Method, listener: &str, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://{}{path}", self.address(listener)))
    }

    /// A request to the API, with the admin token.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, "api", path).bearer_auth(self.token())
    }

    /// Gets a path of the API, and parses the JSON of the response.
    pub fn get(&self, path: &str) -> Value {
        self.request(Method::GET, path).send().unwrap().json().unwrap()
    }

    pub fn status(&self) -> Value {
        self.get("/v1/admin/status")
    }

    /// Waits until the first peer's `field` in the status has this value.
    pub fn wait_for_peer(&self, field: &str, value: impl Into<Value>) {
        let value = value.into();
        wait_until(&format!("{field} to be {value} at {}", self.name), || {
            self.status()["peers"][0][field] == value
        });
    }

    /// Waits until the status has this `state`, such as `ready`.
    pub fn wait_for_state(&self, state: &str) {
        wait_until(&format!("{} to be {state}", self.name), || self.status()["state"] == state);
    }

    /// Waits until `status` reports a finding (a problem with its remedy) of this level that holds
    /// all these words.
    pub fn wait_for_finding(&self, level: &str, words: &[&str]) {
        let is_it = |finding: &Value| {
            let text = ["what", "next"].map(|field| finding[field].as_str().unwrap()).join("\n");
            finding["level"] == level && words.iter().all(|words| text.contains(words))
        };
        wait_until(&format!("a finding with {words:?}"), || {
            self.json(&["status"])["findings"].as_array().unwrap().iter().any(is_it)
        });
    }

    /// The entry of a stream in `tidepost streams`, or null.
    pub fn stream(&self, stream: &str) -> Value {
        let all = self.json(&["streams"]);
        all.as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["stream"] == stream)
            .cloned()
            .unwrap_or_default()
    }

    /// Appends these JSON records to a stream, which is made if it is missing, and gives the
    /// status.
    pub fn post_json(&self, stream: &str, records: &str) -> u16 {
        let request = self
            .request(Method::POST, &format!("/v1/stream/{stream}?create=true"))
            .body(records.to_owned());
        request.header("content-type", "application/json").send().unwrap().status().as_u16()
    }

    /// The committed version of a stream here, which is the number of its last record, or 0.
    pub fn version(&self, stream: &str) -> u64 {
        self.get(&format!("/v1/records/{stream}?limit=0"))["version"].as_u64().unwrap_or(0)
    }

    /// How often the server has refused something for this reason, by its metrics.
    pub fn refusals(&self, reason: &str) -> u64 {
        self.metric(&format!("tidepost_refused_total{{reason=\"{reason}\"}}")).unwrap_or(0.0) as u64
    }

    /// Appends bytes to a binary stream, which is made if it is missing, and returns the HTTP
    /// status. Unless it `waits`, the answer comes once the write is queued.
    pub fn post_bytes(&self, stream: &str, body: Vec<u8>, waits: bool) -> u16 {
        let request =
            self.request(Method::POST, &format!("/v1/stream/{stream}?create=true")).body(body);
        let request = request
            .header("content-type", "application/octet-stream")
            .header("prefer", if waits { "" } else { "respond-async" });
        request.send().unwrap().status().as_u16()
    }

    /// The value of one series, which is written as in the scrape.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let scrape =
            self.anonymous(Method::GET, "metrics", "/metrics").send().unwrap().text().unwrap();
        scrape.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}
