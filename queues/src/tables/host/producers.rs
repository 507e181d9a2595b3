//! At the host: how far each producer of a stream has come, and the stream's last sequence.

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
    pub seq: u64,
    /// Whether it closed the stream.
    pub closed: bool,
}

fn producer_key(stream: &StreamRef, life: Incarnation, producer: &Producer) -> Key<LastWrite> {
    Key::new(Table::Producers).stream(stream).number(life.0).bytes(producer.id())
}

fn sequence_key(stream: &StreamRef, life: Incarnation) -> Key<Bytes> {
    Key::new(Table::Sequences).stream(stream).number(life.0)
}

impl Rows {
    pub fn last_write(&self, stream: &StreamRef, life: Incarnation, producer: &Producer) -> Result<Option<LastWrite>> {
        self.get(producer_key(stream, life, producer))
    }

    pub fn last_sequence(&self, stream: &StreamRef, life: Incarnation) -> Result<Option<Bytes>> {
        self.get(sequence_key(stream, life))
    }
}

impl HostTables<'_> {
    pub fn set_last_write(&mut self, stream: &StreamRef, life: Incarnation, producer: &Producer, closed: bool) {
        self.put(producer_key(stream, life, producer), &LastWrite { epoch: producer.epoch, seq: producer.seq, closed });
    }

    pub(crate) fn clear_last_write(&mut self, stream: &StreamRef, life: Incarnation, producer: &Producer) {
        self.delete(producer_key(stream, life, producer));
    }

    pub fn set_last_sequence(&mut self, stream: &StreamRef, life: Incarnation, sequence: &Bytes) {
        self.put(sequence_key(stream, life), sequence);
    }
}
