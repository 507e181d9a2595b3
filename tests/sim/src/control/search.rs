//! Searches all that a simulated server has on its disk for given bytes, to show where a record
//! still is. Nothing here changes a server or lets time pass.
//!
//! The search follows each kind of row that has a payload (the stored bytes of writes), and names
//! the kind. Bytes that have been released, and only wait for the storage to clean them, do not
//! count.

use std::collections::BTreeSet;

use bytes::Bytes;
use tidepost_queues::{Extent, Store};
use tidepost_wire::{Place, Position, ServerName};

use super::Sim;
use crate::base::submissions::name;
use crate::checker::synced;

impl Sim {
    /// The kinds of data in which the server's disk has `text`, such as `history` or `sent`.
    pub fn holders_of(&self, server: &str, text: &str) -> Vec<&'static str> {
        let store = synced(&name(server), &self.world.servers[&name(server)].disk);
        let has_text = |bytes: &[u8]| bytes.windows(text.len()).any(|part| part == text.as_bytes());
        let payloads = payloads(&store, self.world.servers.keys());
        let kinds = payloads.into_iter().filter(|(_, bytes)| has_text(bytes)).map(|(kind, _)| kind);
        kinds.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// Every payload that can hold records, with the kind of row that refers to it.
fn payloads<'a>(
    store: &Store,
    servers: impl Iterator<Item = &'a ServerName>,
) -> Vec<(&'static str, Bytes)> {
    let mut found = Vec::new();
    for position in (1..=store.position().0).map(Position) {
        let entry = store.load_history(position).unwrap();
        found.extend(entry.map(|entry| ("history", entry.run.loaded_payload.unwrap())));
    }
    let mut add = |kind, payload: Extent| found.push((kind, store.payload(&payload).unwrap()));
    for row in store.streams_after(None, usize::MAX).unwrap() {
        for run in store.runs_set_aside(&row.stream, usize::MAX).unwrap() {
            add("aside", run.payload);
        }
    }
    for number in store.host_fifo() {
        add("inbound", store.host_entry(number).unwrap().payload);
    }
    // The staged batches are applied in order, so none is left once there is no first.
    if let Some(staged) = store.first_staged().unwrap() {
        add("staged", staged.entry.payload);
    }
    for queue in store.relay_queues().unwrap() {
        for item in store.relay_items_after(&queue, Place::default(), usize::MAX).unwrap() {
            add("relayed", item.payload);
        }
    }
    for host in servers {
        for inbound in store.inbound_runs(host, 0, usize::MAX).unwrap() {
            add("inbound", inbound.run.payload);
        }
        for sent in store.sent_batches(host, 0, u64::MAX - 1, usize::MAX).unwrap() {
            add("sent", sent.payload);
        }
    }
    for queue in store.dead_queues().unwrap() {
        for letter in store.dead_letters(&queue.host, 0..u64::MAX, usize::MAX).unwrap() {
            let delta = store.read_dead_letter(&letter).unwrap();
            found.push(("dead", delta.records().body().clone()));
        }
    }
    found
}
