//! An operator's trim, which removes a stream's oldest records from this server alone. Other
//! servers keep their copies.
//!
//! Unless it is forced, a trim removes nothing if a follower has yet to copy any of the records.
//! The records are hidden at once, and the reply waits until [`Upkeep`] has erased them.

use tidepost_queues::{Result, Store};
use tidepost_wire::{Place, StreamRef, TrimmedPart};

use super::heads::committed_head;
use crate::api::Trimmed;
use crate::server::core::base::{Effects, Env, Reply, Ticket};
use crate::server::core::maintenance::{FollowerProgress, Upkeep};
use crate::server::core::revocations::{encrypt_page, record_trim};

/// A request to trim one stream.
pub(crate) struct TrimRequest {
    pub(crate) ticket: Ticket,
    pub(crate) stream: StreamRef,
    /// The last version to remove. It may lie beyond the stream's end.
    pub(crate) through: u64,
    /// Whether to remove the records even if a follower still needs them.
    pub(crate) force: bool,
    /// Whether only to report what would be removed.
    pub(crate) dry_run: bool,
}

pub(crate) fn trim_on_request(
    store: &mut Store,
    env: &mut Env,
    out: &mut Effects,
    followers: FollowerProgress<'_>,
    upkeep: &mut Upkeep,
    request: TrimRequest,
) -> Result<()> {
    let TrimRequest { ticket, stream, through, force, dry_run } = request;
    let head = committed_head(store, env, followers.peers, &stream)?;
    let end = head.committed.mark.place;
    let through = through.min(end.version);
    let already_missing: u64 = head
        .missing
        .versions()
        .map(|range| range.through.min(through).saturating_sub(range.after))
        .sum();
    let records = through - already_missing;
    let position = store.position_through(&stream, Place { version: through, index: 0, ..end })?;
    let needed_by = if records > 0 {
        followers.lacking(store, env, &stream, position).collect()
    } else {
        Vec::new()
    };

    let is_blocked = !needed_by.is_empty() && !force;
    let reply = Reply::Trimmed(Trimmed { records, needed_by });
    if dry_run || through == 0 || is_blocked {
        out.reply(store, ticket, reply);
    } else if env.may_write() {
        if records > 0 {
            record_trim(&mut store.recovery(), env, &stream, through, position)?;
            encrypt_page(store, env, TrimmedPart::page_of(&stream))?;
        }
        store.history().trim(&stream, through, position)?;
        out.publish_change(store, &stream);
        upkeep.reply_after_chores(ticket, reply);
    } else {
        out.reply(store, ticket, Reply::Unknown);
    }
    Ok(())
}
