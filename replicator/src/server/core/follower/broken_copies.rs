//! Telling a *host*, the server that orders some streams, which of this follower's copies are
//! broken.
//!
//! The follower acks the runs of a broken copy without committing them, so that the host's other
//! streams go on. It fetches them again once the copy is mended, and the host must not trim them
//! meanwhile. A copy that the host itself has found to have diverged is not listed: it has no use
//! for the host's history. This file only reads.

use tidepost_queues::{BrokenUntil, Result, Store};
use tidepost_wire::{StreamName, limits};

use super::fifo::FollowerFifo;
use crate::server::core::base::{ConnectionId, Effects, ImmediateFrame};

/// What the host has been told on one connection.
#[derive(Default)]
pub(crate) struct BrokenCopies {
    /// The FIFO's count of breaks when the last list was sent, or `None` before the first.
    reported: Option<u64>,
}

impl BrokenCopies {
    /// Sends the list if there is news. This must precede any ack of the runs that broke a copy.
    pub(crate) fn report(
        &mut self,
        store: &Store,
        out: &mut Effects,
        inbound: &FollowerFifo,
        connection: ConnectionId,
    ) -> Result<()> {
        if self.reported.replace(inbound.breaks()) != Some(inbound.breaks()) {
            out.send(connection, ImmediateFrame::BrokenCopies(list(store, inbound)?));
        }
        Ok(())
    }
}

/// As many of the broken copies of the host's streams as one frame holds.
fn list(store: &Store, inbound: &FollowerFifo) -> Result<Vec<StreamName>> {
    let mut streams = Vec::new();
    let mut after = None;
    while store.broken_count() > 0 && streams.len() < limits::PAGE_MARKS {
        let page = store.broken_after(after.as_ref(), limits::PAGE_MARKS - streams.len())?;
        let Some(last) = page.last() else { break };
        after = Some(last.stream.clone());
        let listed = page.into_iter().filter(|broken| {
            broken.stream.host == *inbound.host() && !matches!(broken.until, BrokenUntil::Agrees(_))
        });
        streams.extend(listed.map(|broken| broken.stream.name));
    }
    Ok(streams)
}
