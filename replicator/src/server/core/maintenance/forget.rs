//! Erasing the local copy of a stream, or the branch of a forked stream that a repair has
//! discarded.
//!
//! The store records that an erasure has begun, so it goes on after a restart. [`Forgetting`]
//! erases one bounded portion in each commit, and answers the requests when nothing is left.
//!
//! The link to the stream's *host*, the server that the copy comes from, stays closed meanwhile, so
//! that no history arrives for a stream that is half erased. The link then resumes from what this
//! server has, so a stream that is still followed is copied anew.

use std::collections::BTreeMap;

use tidepost_queues::{HistoryTables, Result, Rows, Store};
use tidepost_wire::StreamRef;

use crate::server::core::base::{Effect, Effects, Env, Milestone, Reply, Ticket};
use crate::server::core::follower::FollowerFifo;
use crate::server::core::peer::{Peers, Shared};

/// An erasure that the store has begun, and any request that waits for its end.
pub(crate) struct Erasure {
    pub(crate) stream: StreamRef,
    pub(crate) ticket: Option<Ticket>,
    /// The answer to give once the erasure is on disk.
    pub(crate) reply: Reply,
}

/// Begins to erase the copy of a stream, as an operator has asked. The caller must give the result
/// to [`Forgetting::add`]. It is `None` if the stream is hosted here or the server is read-only,
/// and the request has then been answered.
pub(crate) fn forget_copy(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    ticket: Ticket,
    stream: StreamRef,
) -> Result<Option<Erasure>> {
    if stream.host == *env.name() || env.is_read_only() {
        out.reply(tables, ticket, Reply::Unknown);
        return Ok(None);
    }
    if !tables.is_forgetting(&stream)? {
        tables.begin_forgetting(&stream)?;
        tables.drop_kept_floor(&stream);
    }
    Ok(Some(Erasure { stream, ticket: Some(ticket), reply: Reply::Synced }))
}

/// The erasures that are under way.
pub(crate) struct Forgetting {
    /// Each stream that is being erased, with the replies to give when it is done.
    streams: BTreeMap<StreamRef, Vec<(Ticket, Reply)>>,
    /// Whether the last step is still on its way to the disk. The next step waits for it.
    is_step_unsynced: bool,
}

impl Forgetting {
    /// Resumes the erasures that were under way when the server last stopped.
    pub(crate) fn load(rows: &Rows) -> Result<Self> {
        let streams = rows.forgetting()?.into_iter().map(|stream| (stream, Vec::new())).collect();
        Ok(Self { streams, is_step_unsynced: false })
    }

    /// Takes on an erasure. For a copy, this closes the link to the host and discards the stream's
    /// history that has arrived and not committed.
    pub(crate) fn add(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut Peers,
        shared: &mut Shared,
        erasure: Erasure,
    ) -> Result<()> {
        let Erasure { stream, ticket, reply } = erasure;
        out.publish_change(store, &stream);
        if let Some(host) = peers.get_mut(&stream.host) {
            // The store now shows an erasure under way, so this closes the link.
            host.reload_closed(&mut store.origin(), env, out, shared)?;
            host.queues.inbound.forget(&mut store.follower(), &stream.name)?;
        } else if stream.host != *env.name() {
            // The host is a former peer, whose inbound queue is only on disk.
            let mut fifo = FollowerFifo::load(store, &stream.host)?;
            fifo.forget(&mut store.follower(), &stream.name)?;
        }
        self.streams.entry(stream).or_default().extend(ticket.map(|ticket| (ticket, reply)));
        Ok(())
    }

    /// Erases the next portion, if the last one is on disk.
    pub(crate) fn step(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut Peers,
        shared: &mut Shared,
    ) -> Result<()> {
        if self.is_step_unsynced {
            return Ok(());
        }
        let Some(next) = self.streams.first_entry() else {
            return Ok(());
        };
        let is_erased = store.history().forget_step(next.key())?;
        if is_erased {
            let (stream, replies) = next.remove_entry();
            for (ticket, reply) in replies {
                out.reply(store, ticket, reply);
            }
            // The link may open again, unless something else keeps it closed.
            if let Some(host) = peers.get_mut(&stream.host) {
                host.reload_closed(&mut store.origin(), env, out, shared)?;
            }
        }
        self.is_step_unsynced = true;
        out.after_sync(store, Effect::Reached(Milestone::Erased));
        Ok(())
    }

    /// Notes that the last step is on disk, which allows the next.
    pub(crate) fn step_synced(&mut self) {
        assert!(self.is_step_unsynced, "each step of erasing is synced once");
        self.is_step_unsynced = false;
    }
}
