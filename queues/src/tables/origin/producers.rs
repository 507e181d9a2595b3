//! At the origin: how far each producer that writes through this server has come, as far as is known here.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Incarnation, Producer, StreamRef};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::OriginTables;
use crate::engine::rows::Rows;

/// A producer's writes that this server has accepted, corrected by the outcomes that have come since.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnProducer {
    /// [`Rows::own_deletes`] when the row was written. After another delete the row is of a stream that has gone.
    pub deletes: u64,
    pub epoch: u64,
    /// The number that the host will expect next, if all that is queued commits. It is not known for an epoch that
    /// began at another server.
    pub next: Option<u64>,
    /// The highest number of this epoch whose write is a dead letter here, or was dropped.
    pub dead_through: Option<u64>,
}

/// `life` is that of the copy here, or the default if there is none.
fn own_producer_key(stream: &StreamRef, life: Incarnation, producer: &Producer) -> Key<OwnProducer> {
    Key::new(Table::OwnProducers).stream(stream).number(life.0).bytes(producer.id())
}

impl Rows {
    pub fn own_producer(
        &self,
        stream: &StreamRef,
        life: Incarnation,
        producer: &Producer,
    ) -> Result<Option<OwnProducer>> {
        self.get(own_producer_key(stream, life, producer))
    }
}

impl OriginTables<'_> {
    pub fn set_own_producer(&mut self, stream: &StreamRef, life: Incarnation, producer: &Producer, row: &OwnProducer) {
        self.put(own_producer_key(stream, life, producer), row);
    }
}
