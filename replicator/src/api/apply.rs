//! An embedding program's own rules for a stream, and the key-value state that they keep.
//!
//! The protocol calls `run` for each delta (one atomic write) of such a stream. It does so at the
//! stream's host, the server that orders its writes, and at the followers, which keep copies. The
//! rules are foreign code, so `run` catches their panics and bounds their writes. It buffers those
//! writes, and puts them into the open transaction only if the delta is accepted. So the state
//! always commits together with the records.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use tidepost_queues::{HistoryTables, Rows, StateId, StoreError};
use tidepost_wire::{ApplyName, limits};

use super::reading::StoredDelta;

/// Judges each delta of a stream, and keeps state from those that it accepts.
///
/// The stream's host runs it, and its writes commit in the transaction that commits the delta and
/// takes it from the queue. A follower that has it too runs it on what the host committed, and so
/// has the same state.
///
/// It must be a pure function of the delta and the state: no clock, no randomness, no I/O and no
/// memory of its own. It is called again for the same delta after a crash. All other streams wait
/// for it, so it must be quick.
pub trait Apply: Send + Sync {
    /// Judges one delta, and updates `state`. It is not called for a delta with no records.
    ///
    /// An error rejects the delta, and its text goes to the delta's origin, the server where it was
    /// submitted. A panic rejects it too. Either way the writes to `state` are dropped.
    fn apply(
        &self,
        delta: &StoredDelta,
        state: &mut State<'_>,
    ) -> Result<(), Box<dyn std::error::Error>>;
}

/// The rules that a node runs with, by the name that a stream is created with.
pub type Applies = BTreeMap<ApplyName, Arc<dyn Apply>>;

/// The keys and values of one stream, with the writes of the present delta. A write that passes a
/// limit rejects the delta, as a panic does.
pub struct State<'a> {
    rows: &'a Rows,
    of: StateId<'a>,
    /// The present delta's writes. `None` is a deletion.
    writes: BTreeMap<Bytes, Option<Bytes>>,
    /// The bytes of the keys and values in `writes`.
    written: usize,
    /// Whether a write has passed a limit. It and all later writes are then dropped.
    is_over_limit: bool,
    /// The first read that failed. The `Apply` saw no value for that key, so `run` ignores its
    /// verdict and returns this error.
    failure: OnceCell<StoreError>,
}

impl State<'_> {
    /// The length of the longest key, in bytes.
    pub const KEY_BYTES: usize = 1024;
    /// The length of the longest value, in bytes.
    pub const VALUE_BYTES: usize = 64 << 10;
    /// The most bytes of keys and values that one delta may write.
    pub const DELTA_BYTES: usize = 16 << 20;

    /// The value under `key`, if there is one.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<Bytes> {
        if let Some(written) = self.writes.get(key.as_ref()) {
            return written.clone();
        }
        match value(self.rows, self.of, key.as_ref()) {
            Ok(stored) => stored,
            Err(error) => {
                // Only the first failure is kept.
                let _ = self.failure.set(error);
                None
            }
        }
    }

    /// Sets the value under `key`.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.write(key.as_ref(), Some(value.as_ref()));
    }

    /// Removes `key`, if it is there.
    pub fn delete(&mut self, key: impl AsRef<[u8]>) {
        self.write(key.as_ref(), None);
    }

    fn write(&mut self, key: &[u8], value: Option<&[u8]>) {
        let length = |value: Option<&[u8]>| value.map_or(0, <[u8]>::len);
        let replaced = self.writes.get(key).map_or(0, |old| key.len() + length(old.as_deref()));
        let written = self.written - replaced + key.len() + length(value);
        self.is_over_limit |= key.len() > Self::KEY_BYTES
            || length(value) > Self::VALUE_BYTES
            || written > Self::DELTA_BYTES;
        if !self.is_over_limit {
            self.written = written;
            self.writes.insert(Bytes::copy_from_slice(key), value.map(Bytes::copy_from_slice));
        }
    }
}

/// Reads one value of a stream's state. A key over the limit cannot have been written, and is not
/// looked up, because the database has a limit of its own.
pub(crate) fn value(rows: &Rows, of: StateId<'_>, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
    if key.len() > State::KEY_BYTES { Ok(None) } else { rows.state_value(of, key) }
}

/// Part of a stream's state, in the order of its keys.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StatePage {
    /// The state is the result of the stream's records through this version.
    pub version: u64,
    /// Keys and their values.
    pub entries: Vec<(Bytes, Bytes)>,
    /// The key with which the next page starts, if there is one.
    pub next: Option<Bytes>,
}

/// Why an `Apply` did not take a delta.
pub(crate) enum Objection {
    /// The rules returned an error with this text, which goes to the delta's origin.
    Declined(String),
    /// The rules panicked or passed a limit. The text is for this server's operator alone.
    Failed(String),
}

/// Runs `apply` on one delta, and puts its writes into the open transaction unless it objects.
pub(crate) fn run(
    apply: &dyn Apply,
    tables: &mut HistoryTables,
    of: StateId<'_>,
    delta: &StoredDelta,
) -> Result<Option<Objection>, StoreError> {
    let mut state = State {
        rows: tables,
        of,
        writes: BTreeMap::new(),
        written: 0,
        is_over_limit: false,
        failure: OnceCell::new(),
    };
    let verdict = catch_unwind(AssertUnwindSafe(|| {
        apply.apply(delta, &mut state).map_err(|why| why.to_string())
    }));
    let State { writes, is_over_limit, failure, .. } = state;
    if let Some(error) = failure.into_inner() {
        return Err(error);
    }
    Ok(match verdict {
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Some(Objection::Failed(format!(
                "it panicked: {}",
                shortened(text.unwrap_or("with no text"))
            )))
        }
        Ok(_) if is_over_limit => Some(Objection::Failed(
            "it wrote a key over 1 KiB, a value over 64 KiB, or over 16 MiB in all".into(),
        )),
        Ok(Err(reason)) => Some(Objection::Declined(shortened(&reason).into())),
        Ok(Ok(())) => {
            for (key, value) in writes {
                tables.set_state_value(of, key, value);
            }
            None
        }
    })
}

/// Cuts a text to the length that a rejection may carry.
fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(limits::REASON_BYTES)]
}
