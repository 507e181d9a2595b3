//! The free-space reserve. New data stops there, so that acks, commits and deletions, which need
//! space too, can go on and the queues can drain.

use std::mem;

use tidepost_queues::Result;
use tidepost_wire::limits;

use crate::api::{Event, Refusal};
use crate::server::core::base::Context;
use crate::server::core::{Core, Mode};

/// No reserve is smaller than this.
pub const LEAST_RESERVE: u64 = 2 << 20;

impl Context {
    pub(crate) fn reserve(&self) -> u64 {
        self.settings.min_free_disk.max(LEAST_RESERVE)
    }

    /// The bytes above the reserve, once all that is on its way has been written.
    pub(crate) fn spare_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub(self.store.unwritten_bytes()).saturating_sub(self.reserve())
    }

    /// Whether this much new data may be taken. The last of it may use up to half the reserve.
    pub(crate) fn has_space_for(&self, bytes: u64) -> bool {
        self.spare_bytes() > 0 && bytes <= self.spare_bytes().saturating_add(self.reserve() / 2)
    }

    /// Whether something may be written in place of something larger. That may use the reserve.
    pub(crate) fn has_space_to_rewrite(&self, bytes: u64) -> bool {
        self.free_bytes >= self.store.unwritten_bytes() + bytes + LEAST_RESERVE / 2
    }

    /// Whether what is only kept should go, before even the largest message has to be refused.
    fn is_short_of_space(&self) -> bool {
        self.spare_bytes() < self.reserve().max(limits::MESSAGE_BYTES as u64)
    }

    pub(crate) fn disk_full(&self) -> Refusal {
        Refusal::DiskFull { free: self.free_bytes, reserve: self.reserve() }
    }
}

impl Core {
    pub(crate) fn note_free_space(&mut self, free_bytes: u64) -> Result<()> {
        self.cx.free_bytes = free_bytes;
        // Once for each measurement, so that no more goes than has to.
        if self.cx.is_short_of_space() && self.mode != Mode::Inspect {
            self.with_outboxes(|outbox, cx| outbox.drop_some(cx).map(drop))?;
        }
        if mem::replace(&mut self.was_full, self.cx.spare_bytes() == 0) != self.was_full {
            self.cx.report(Event::DiskFull(self.was_full));
        }
        Ok(())
    }
}
