//! Reading the state that an `Apply` keeps. Each answer is the result of committed records, and is on disk.

use bytes::Bytes;
use tidepost_queues::{Rows, StateOf, StoreError};
use tidepost_wire::StreamRef;

use super::{Error, Node};
use crate::{State, StatePage, api::apply};

const PAGE_ENTRIES: usize = 256;

impl Node {
    /// The value under `key` in a stream's state.
    pub async fn state_value(&self, stream: StreamRef, key: impl AsRef<[u8]>) -> Result<Option<Bytes>, Error> {
        let key = key.as_ref().to_vec();
        self.read_state(stream, move |rows, of, _| apply::value(rows, of, &key)).await
    }

    /// Up to 256 entries of a stream's state, from the key `from` on. An empty one is the start.
    pub async fn state(&self, stream: StreamRef, from: impl AsRef<[u8]>) -> Result<StatePage, Error> {
        // One byte more than any key has orders it among them as the whole would.
        let from: Vec<_> = from.as_ref().iter().copied().take(State::KEY_BYTES + 1).collect();
        self.read_state(stream, move |rows, of, version| {
            let mut entries = rows.state_from(of, &from, PAGE_ENTRIES + 1)?;
            let next = entries.drain(entries.len().min(PAGE_ENTRIES)..).next().map(|(key, _)| key);
            Ok(StatePage { version, entries, next })
        })
        .await
    }

    async fn read_state<T: Send + 'static>(
        &self,
        stream: StreamRef,
        read: impl FnOnce(&Rows, StateOf<'_>, u64) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        self.inspect(move |core| {
            let state = core.rows().stream_state(&stream)?;
            let of = StateOf { stream: &stream, since: state.mark.place.since };
            Ok(match core.rows().folded_through(of)? {
                _ if state.life.is_none_or(|life| life.apply.is_none()) => Err(Error::NoState(stream)),
                Some(version) => Err(Error::StateBehind { stream, version }),
                None => Ok(read(core.rows(), of, state.mark.place.version)?),
            })
        })
        .await?
    }
}
