//! The node's calls that read a stream's state, the keys and values that an embedding program's
//! `Apply` keeps beside its records.
//!
//! The reads change nothing, and run between two inputs of the protocol's state machine. Each
//! answer is the result of all of the stream's committed records, and is on disk. A state can lag
//! behind its records, as when the server ran without that `Apply`. Reading it is then an error.

use bytes::Bytes;
use tidepost_queues::{Rows, StateId, StoreError};
use tidepost_wire::StreamRef;

use super::Node;
use crate::api::{Error, State, StatePage, apply};

/// The most entries in one page of a state.
const PAGE_ENTRIES: usize = 256;

impl Node {
    /// The value under `key` in a stream's state.
    pub async fn state_value(
        &self,
        stream: StreamRef,
        key: impl AsRef<[u8]>,
    ) -> Result<Option<Bytes>, Error> {
        let key = key.as_ref().to_vec();
        self.read_state(stream, move |rows, of, _| apply::value(rows, of, &key)).await
    }

    /// Up to 256 entries of a stream's state, from the key `from` on. An empty key is the start.
    pub async fn state(
        &self,
        stream: StreamRef,
        from: impl AsRef<[u8]>,
    ) -> Result<StatePage, Error> {
        // Cut to one byte more than any key can have, `from` sorts among the keys as it did whole.
        let from: Vec<_> = from.as_ref().iter().copied().take(State::KEY_BYTES + 1).collect();
        self.read_state(stream, move |rows, of, version| {
            let mut entries = rows.state_from(of, &from, PAGE_ENTRIES + 1)?;
            let next = entries.drain(entries.len().min(PAGE_ENTRIES)..).next().map(|(key, _)| key);
            Ok(StatePage { version, entries, next })
        })
        .await
    }

    /// Calls `read` with the stream's state and its version, if the state exists and is up to date.
    async fn read_state<T: Send + 'static>(
        &self,
        stream: StreamRef,
        read: impl FnOnce(&Rows, StateId<'_>, u64) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        self.read_synced(move |core| {
            let state = core.rows().stream_state(&stream)?;
            let of = StateId { stream: &stream, since: state.mark.place.since };
            Ok(match core.rows().lagging_version(of)? {
                _ if state.life.is_none_or(|life| life.apply.is_none()) => {
                    Err(Error::NoState(stream))
                }
                Some(version) => Err(Error::StateBehind { stream, version }),
                None => Ok(read(core.rows(), of, state.mark.place.version)?),
            })
        })
        .await?
    }
}
