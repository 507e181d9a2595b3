//! After a rotation, a batch that an earlier key sealed is sealed anew each time that it is sent. Nothing is rewritten,
//! so a rotation takes no time, however long the backlog.

use bytes::Bytes;
use tidepost_queues::{Result, SentBatch, Store};
use tidepost_wire::Batch;

use super::outbox::Outbox;
use crate::server::core::base::Env;

impl Outbox {
    /// To be called before anything is sealed with a key that may be new. It is stored with the log's next change.
    pub(crate) fn note_key(&mut self, env: &Env) {
        let sealer = env.key.public().fingerprint();
        if self.cursors.sealer != sealer {
            (self.cursors.sealer, self.cursors.resealed) = (sealer, self.cursors.end.deltas);
        }
    }

    /// A batch's bytes, under the present key.
    pub(super) fn sealed(&self, store: &Store, env: &Env, sent: &SentBatch) -> Result<Bytes> {
        if sent.start().deltas >= self.cursors.resealed {
            return store.payload(&sent.payload);
        }
        let batch = store.read_batch(&sent.payload)?;
        Ok(Batch::seal(batch.header().clone(), batch.runs().to_vec(), &env.key).bytes().clone())
    }
}
