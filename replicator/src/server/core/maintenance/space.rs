//! The free-space reserve. New data stops there, so that acks, commits and deletions, which need
//! space too, can go on and the queues can drain.

use std::mem;

use tidepost_queues::Result;

use crate::api::Event;
use crate::server::core::peer::outboxes;
use crate::server::core::{Core, Mode};

impl Core {
    pub(crate) fn note_free_space(&mut self, free_bytes: u64) -> Result<()> {
        self.env.free_bytes = free_bytes;
        // Once for each measurement, so that no more goes than has to.
        if self.env.space(&self.store).is_short() && self.mode != Mode::Inspect {
            for outbox in outboxes(&mut self.peers, &mut self.former) {
                outbox.drop_oldest_kept(&mut self.store.origin())?;
            }
        }
        if mem::replace(&mut self.was_full, self.env.space(&self.store).spare_bytes() == 0) != self.was_full {
            self.out.report(Event::DiskFull(self.was_full));
        }
        Ok(())
    }
}
