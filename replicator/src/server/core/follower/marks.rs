//! Telling a *host*, the server that orders some streams, where each copy of them ends on this
//! follower.
//!
//! The host normally resumes from the follower's *cursor*, one position in all of its history. When
//! it cannot use that, it asks for *marks*: the end of each copy's committed history, with its
//! hash. It asks a page at a time, in the order of the streams' names, and then sends what each
//! copy lacks. A page leaves only after a sync, because the host will not send again what a mark
//! covers. The only write here removes the stored cursor.

use std::collections::BTreeMap;

use tidepost_queues::{FollowerTables, Result};
use tidepost_wire::{Frame, StreamMark, StreamName, limits};

use super::fifo::FollowerFifo;
use crate::server::core::base::{ConnectionId, Effect, Effects};
use crate::server::core::history::has_diverged;

/// How far the marks have been sent on one connection.
#[derive(Default)]
pub(crate) struct MarkPages {
    /// The number of the next page. A request for any other is a repeat, and is ignored.
    next_page: u64,
    /// The last stream on the pages so far.
    last_stream: Option<StreamName>,
}

impl MarkPages {
    /// Answers the host's request for `page`.
    pub(crate) fn send(
        &mut self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        inbound: &mut FollowerFifo,
        connection: ConnectionId,
        page: u64,
    ) -> Result<()> {
        if page != self.next_page {
            return Ok(());
        }
        // The host has no use for the cursor, and gives another once the copies have caught up.
        inbound.forget_cursor(tables);
        let host = inbound.host();
        let rows = tables.streams_of(host, self.last_stream.as_ref(), limits::PAGE_MARKS)?;
        let mut ends: BTreeMap<_, _> =
            rows.into_iter().map(|row| (row.stream.name, row.state.mark)).collect();
        // A stream whose first runs are about to commit is listed too, or the host would not send
        // its delete.
        for name in
            inbound.streams_with_notices().filter(|name| Some(*name) > self.last_stream.as_ref())
        {
            if !ends.contains_key(name) {
                ends.insert(name.clone(), tables.stream_state(&name.at(host))?.mark);
            }
        }
        let mut marks = Vec::new();
        for (stream, mark) in ends.into_iter().take(limits::PAGE_MARKS) {
            let has_diverged = has_diverged(tables, &stream.at(host))?;
            marks.push(StreamMark { stream, mark, has_diverged });
        }
        if let Some(last) = marks.last() {
            self.last_stream = Some(last.stream.clone());
        }
        self.next_page += 1;
        let more = marks.len() == limits::PAGE_MARKS;
        out.after_sync(tables, Effect::Send(connection, Frame::Marks { page, marks, more }));
        Ok(())
    }
}
