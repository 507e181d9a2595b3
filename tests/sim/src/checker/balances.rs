//! Checks promise 4 of "Guarantees" in `docs/concepts.md` (no silent divergence) for application
//! state: on every disk, a ledger's balances are the sum of the records that it has applied. A
//! violation panics, and no store is changed.
//!
//! The ledger is the example `Apply`, a set of rules that commits its state in the same transaction
//! as each write. Only the streams named `stock` use it. The expected sums come from the runs
//! (consecutive writes) that the stream's host, the server that orders it, has committed.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_queues::{StateId, Store, StoredRun};
use tidepost_wire::{Hash, Run, ServerName, StreamRef};

use super::promise;
use crate::base::ledger::GLASS;

/// What the ledgers have committed.
#[derive(Default)]
pub(super) struct Balances {
    /// The item and the change of each record in a stream's present life, by the history hash after
    /// each committed run. Both branches of a fork are there.
    movements: BTreeMap<Hash, Vec<(String, i64)>>,
    /// The streams that have had such a run.
    streams: BTreeSet<StreamRef>,
}

/// The version at which a ledger's state stands, and its balances.
pub(crate) fn stored_balances(store: &Store, stream: &StreamRef) -> (u64, BTreeMap<String, i64>) {
    let place = store.stream_state(stream).unwrap().mark.place;
    let of = StateId { stream, since: place.since };
    let text = |bytes: &[u8]| str::from_utf8(bytes).unwrap().to_owned();
    let entries = store.state_from(of, b"", usize::MAX).unwrap();
    let balances = entries
        .iter()
        .map(|(item, balance)| (text(item), text(balance).parse().unwrap()))
        .collect();
    (store.lagging_version(of).unwrap().unwrap_or(place.version), balances)
}

impl Balances {
    /// Notes the records of a run that a host has committed.
    pub(super) fn committed(&mut self, stored: &StoredRun, run: &Run) {
        let place = stored.after.place;
        if stored.stream.name.as_str() != "stock" {
            return;
        }
        let mut records = Vec::new();
        for (_, delta) in run.deltas() {
            // Erased records commit only in a stream that has lost its rules with its create.
            if delta.records().is_erased() {
                records.resize(records.len() + delta.records().count() as usize, &[][..]);
            } else {
                records.extend(delta.records().split().unwrap());
            }
        }
        // A run that ends in a delete leaves no state to check.
        let Some(before) = (place.version as usize).checked_sub(records.len()) else { return };
        let mut movements = match before {
            0 => Vec::new(),
            _ => self.movements[&stored.placement.before.hash].clone(),
        };
        movements.extend(records.iter().map(|record| {
            let value: serde_json::Value = serde_json::from_slice(record).unwrap_or_default();
            (
                value["item"].as_str().unwrap_or_default().into(),
                value["change"].as_i64().unwrap_or(i64::MIN),
            )
        }));
        // A run that comes back may have lost its records by then.
        self.movements.entry(stored.after.hash).or_insert(movements);
        self.streams.insert(stored.stream.clone());
    }

    /// Compares each ledger's state in a store with the sum of its records.
    pub(super) fn audit(&self, name: &ServerName, store: &Store) {
        for stream in &self.streams {
            let state = store.stream_state(stream).unwrap();
            // The stream does not exist here, or was created as a plain stream with no ledger.
            if state.life.is_none_or(|life| life.apply.is_none()) {
                continue;
            }
            // A repair is erasing the state, which no reader is given meanwhile.
            if store.is_forgetting(stream).unwrap() {
                let of = StateId { stream, since: state.mark.place.since };
                let is_behind = store.lagging_version(of).unwrap().is_some();
                promise!(4, is_behind, "{name} shows a state of {stream} that is being erased");
                continue;
            }
            let (version, stored) = stored_balances(store, stream);
            let mut sums = BTreeMap::new();
            let is_whole = version == state.mark.place.version;
            // A follower may lack the `Apply` or some records. So may a host that has lost data and
            // taken its history back from peers, or whose state is rebuilt after a fork.
            let recovered = store.recovered(stream).unwrap();
            let may_lag = stream.host != *name || recovered.index > 0 || recovered.forked > 0;
            promise!(4, is_whole || may_lag, "the state of {stream} lags at its host");
            for (item, change) in &self.movements[&state.mark.hash][..version as usize] {
                let sum: &mut i64 = sums.entry(item.clone()).or_default();
                *sum += change;
                promise!(
                    2,
                    *sum >= 0 && item != GLASS,
                    "{stream} holds a record that its rules reject"
                );
            }
            sums.retain(|_, sum| *sum != 0);
            promise!(
                4,
                stored == sums,
                "the balances of {stream} at {name} are {stored:?}, and not {sums:?}"
            );
        }
    }
}
