//! Each idempotent producer's last write to a stream, and the stream's last sequence, as recorded
//! by its *host*, the server that orders its writes.
//!
//! A producer is a client that numbers its writes within an epoch. A sequence is a byte string that
//! a writer may attach, and that must rise. The host checks each write against these rows, and
//! updates them in the transaction that commits it. They belong to one incarnation (lifetime) of a
//! stream, and are erased with it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{Incarnation, Producer, StreamRef};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;

/// A producer's last write that committed.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LastWrite {
    pub epoch: u64,
    /// The write's number within its epoch.
    pub seq: u64,
    /// Whether the write closed the stream.
    pub closed: bool,
}

fn producer_key(stream: &StreamRef, life: Incarnation, producer: &Producer) -> Key<LastWrite> {
    Key::new(Table::Producers).stream(stream).number(life.0).bytes(producer.id())
}

fn sequence_key(stream: &StreamRef, life: Incarnation) -> Key<Bytes> {
    Key::new(Table::Sequences).stream(stream).number(life.0)
}

impl Rows {
    /// The last write of this producer that committed on the incarnation `life`.
    pub fn last_write(
        &self,
        stream: &StreamRef,
        life: Incarnation,
        producer: &Producer,
    ) -> Result<Option<LastWrite>> {
        self.get(producer_key(stream, life, producer))
    }

    /// The last sequence that committed on the incarnation `life`.
    pub fn last_sequence(&self, stream: &StreamRef, life: Incarnation) -> Result<Option<Bytes>> {
        self.get(sequence_key(stream, life))
    }
}

impl HostTables<'_> {
    /// Records that the write numbered by `producer` has committed. `closed` says whether it closed
    /// the stream.
    pub fn set_last_write(
        &mut self,
        stream: &StreamRef,
        life: Incarnation,
        producer: &Producer,
        closed: bool,
    ) {
        self.put(
            producer_key(stream, life, producer),
            &LastWrite { epoch: producer.epoch, seq: producer.seq, closed },
        );
    }

    /// Forgets a producer, because a repair has taken one of its writes out of the history.
    pub(crate) fn clear_last_write(
        &mut self,
        stream: &StreamRef,
        life: Incarnation,
        producer: &Producer,
    ) {
        self.delete(producer_key(stream, life, producer));
    }

    pub fn set_last_sequence(&mut self, stream: &StreamRef, life: Incarnation, sequence: &Bytes) {
        self.put(sequence_key(stream, life), sequence);
    }
}
