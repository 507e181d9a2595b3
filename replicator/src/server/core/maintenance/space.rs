//! Reacting to each measurement of the disk's free space.
//!
//! When space is short, this file removes the oldest *kept* writes. Those were accepted here and
//! already have their outcome from the stream's host, and are stored only in case that host loses
//! them. A write without an outcome is never dropped here. This file also reports when the disk
//! becomes full or has room again. The refusal of new data at the reserve is decided elsewhere, by
//! `base::space`.

use tidepost_queues::{OriginTables, Result};

use crate::api::Event;
use crate::server::core::base::{Effects, Env};
use crate::server::core::peer::Peers;

/// Remembers whether the disk is full, so that only a change is reported.
#[derive(Default)]
pub(crate) struct DiskWatch {
    is_full: bool,
}

impl DiskWatch {
    /// Whether free space was down to the reserve at the last measurement.
    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    /// Acts on the new measurement in `env`.
    pub(crate) fn measured(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        peers: &mut Peers,
    ) -> Result<()> {
        // Each measurement drops one bounded portion, so that no more goes than has to.
        if env.space(tables).is_short() && !env.is_read_only() {
            for outbox in peers.outboxes_mut() {
                outbox.drop_oldest_kept(tables)?;
            }
        }
        let is_full = env.space(tables).spare_bytes() == 0;
        if is_full != self.is_full {
            self.is_full = is_full;
            out.report(Event::DiskFull(is_full));
        }
        Ok(())
    }
}
