//! Helpers for tests of several real servers: one server's view of a named peer, the receipt that
//! says what became of a queued write, and bundles (files that carry a link's traffic). Only
//! `wait_for_named_peer` needs a running server. The others run commands or read files, and panic
//! if that fails.

use serde_json::Value;

use super::{Server, wait_until};

impl Server {
    /// What `status` says of a peer, whether or not the server runs.
    pub fn peer(&self, name: &str) -> Value {
        named(&self.json(&["status"])["peers"], name)
    }

    /// The entry of a peer in `peer list`, or null.
    pub fn listed_peer(&self, name: &str) -> Value {
        named(&self.json(&["peer", "list"]), name)
    }

    /// Waits until `field` of this peer has this value in a running server's status.
    pub fn wait_for_named_peer(&self, name: &str, field: &str, value: impl Into<Value>) {
        let value = value.into();
        let what = format!("{field} of {name} to be {value} at {}", self.name);
        wait_until(&what, || named(&self.status()["peers"], name)[field] == value);
    }

    /// Appends records without waiting for the server that orders the stream to commit them, and
    /// gives the id of the last write.
    pub fn queue(&self, stream: &str, records: &str) -> String {
        let ran =
            self.pipe(&["append", stream, "--create", "--no-wait", "--json"], records.as_bytes());
        serde_json::from_slice::<Value>(&ran.expect(0, "").stdout).unwrap()["id"]
            .as_str()
            .unwrap()
            .into()
    }

    /// The state that `receipt` shows for the write with this id.
    pub fn receipt_state(&self, id: &str) -> String {
        self.json(&["receipt", id])["state"].as_str().unwrap().into()
    }

    /// Exports a bundle to a file of this name beside the directory, and gives its path.
    pub fn bundle_for(&self, peer: &Self, name: &str) -> String {
        let file = self.file(name, "");
        self.ok(&["bundle", "export", "--for", &peer.name, &file]);
        file
    }

    /// Carries a bundle to the peer, and gives what its import says.
    pub fn carry_to(&self, peer: &Self) -> Value {
        peer.json(&["bundle", "import", &self.bundle_for(peer, "carried")])
    }

    pub fn config_text(&self) -> String {
        std::fs::read_to_string(self.dir.join("tidepost.toml")).unwrap()
    }
}

/// The entry with this name in a JSON array, or null.
fn named(entries: &Value, name: &str) -> Value {
    entries
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["name"] == name)
        .cloned()
        .unwrap_or_default()
}
