//! How far each idempotent producer has come, as the server that accepts its writes (the origin)
//! knows it.
//!
//! A producer is a client that numbers its writes within an epoch. The stream's *host*, the server
//! that orders its writes, has the final say on those numbers, but may be out of reach. These rows
//! let the origin check a write's number when it accepts it. Each belongs to one incarnation
//! (lifetime) of a stream, and is erased with it.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Incarnation, Producer, StreamRef};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::OriginTables;
use crate::engine::rows::Rows;

/// A producer's writes that this server has accepted, corrected by the outcomes that have come
/// since.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnProducer {
    /// The value of [`Rows::own_deletes`] when the row was written. After a further delete, the row
    /// describes a stream that is gone.
    pub deletes: u64,
    pub epoch: u64,
    /// The number that the host will expect next, if all that is queued commits. `None` for an
    /// epoch that began at another server.
    pub next: Option<u64>,
    /// The highest number of this epoch whose write is a dead letter here, or was dropped.
    pub dead_through: Option<u64>,
}

/// The key of a producer's row. `life` is the incarnation of this server's copy of the stream, or
/// the default if there is no copy.
fn own_producer_key(
    stream: &StreamRef,
    life: Incarnation,
    producer: &Producer,
) -> Key<OwnProducer> {
    Key::new(Table::OwnProducers).stream(stream).number(life.0).bytes(producer.id())
}

impl Rows {
    /// What is known here of a producer on one incarnation of a stream.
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
    pub fn set_own_producer(
        &mut self,
        stream: &StreamRef,
        life: Incarnation,
        producer: &Producer,
        row: &OwnProducer,
    ) {
        self.put(own_producer_key(stream, life, producer), row);
    }
}
