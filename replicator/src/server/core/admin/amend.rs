//! Carrying out an operator's request to drop or requeue a list of queued writes (*deltas*).
//!
//! This file finds each delta, decides whether the request applies to the queue that it is in, and
//! bounds the work. It removes dead letters itself, and `drop` and `requeue` do the rest. Only
//! *dead letters* (accepted deltas that did not commit) can be requeued. Only dead letters and
//! deltas that were never sent can be dropped.
//!
//! One request is one transaction, so a crash leaves each delta in exactly one queue. The reply
//! covers a prefix of the list, and the caller asks again for the remainder.

use tidepost_queues::{Result, Store};
use tidepost_wire::DeltaId;

use super::drop::BatchDrop;
use super::locate::{Location, locate_delta};
use super::requeue::Requeue;
use crate::api::{Amended, Amendment, Obstacle, Queue, Refusal};
use crate::server::core::base::{Effects, Env, Reply, Ticket};
use crate::server::core::writes::WritePath;

/// The work after which a request is answered, in bytes read or rewritten.
const BUDGET: u64 = 8 << 20;
/// What each delta counts against the budget, besides its bytes.
const DELTA_COST: u64 = 1024;

/// A request to drop or requeue deltas.
pub(crate) struct AmendRequest {
    pub(crate) ticket: Ticket,
    pub(crate) amendment: Amendment,
    pub(crate) ids: Vec<DeltaId>,
    /// Whether only to report what would be done.
    pub(crate) dry_run: bool,
}

/// Amends the first of the request's deltas, as many as the budget allows, and answers for those.
pub(crate) fn amend_deltas(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    path: &mut WritePath<'_>,
    request: AmendRequest,
) -> Result<()> {
    let AmendRequest { ticket, amendment, ids, dry_run } = request;
    let mut results: Vec<Amended> = Vec::new();
    let mut cost = 0;
    while let rest @ [id, ..] = &ids[results.len()..]
        && cost + results.len() as u64 * DELTA_COST < BUDGET
        && !results.last().is_some_and(Amended::stops_the_rest)
    {
        let location = locate_delta(store, path.peers, *id)?;
        if !dry_run && !env.may_write() {
            results.push(Amended::Left(Obstacle::Refused(Refusal::NotWriting)));
            continue;
        }
        match (location, amendment) {
            (None, _) => results.push(Amended::Left(Obstacle::NotQueued)),
            (Some(Location::Dead(letter)), Amendment::Drop) => {
                if !dry_run {
                    store.dead().remove_dead_letter(&letter)?;
                }
                results.push(Amended::Dropped(Queue::Dead));
            }
            (Some(Location::Dead(letter)), Amendment::Requeue { force }) => {
                cost += letter.tally().bytes;
                results.push(Requeue { letter, force, dry_run }.run(store, env, out, path)?);
            }
            (Some(_), Amendment::Requeue { .. }) => results.push(Amended::Left(Obstacle::NotDead)),
            (Some(Location::Sent(stream, sent)), Amendment::Drop) => {
                // The deltas of one batch are dropped together, so that it is signed again once.
                let in_batch = rest.iter().take_while(|id| sent.contains(**id)).count();
                let request =
                    BatchDrop { host: &stream.host, sent: &sent, ids: &rest[..in_batch], dry_run };
                let dropped =
                    request.run(&mut store.origin(), env, out, path.peers, path.waiters)?;
                cost += dropped.cost;
                results.extend(dropped.results);
            }
            (Some(_), Amendment::Drop) => results.push(Amended::Left(Obstacle::Inbound)),
        }
    }
    store.dead().find_oldest_dead_letters()?;
    out.reply(store, ticket, Reply::Amended(results));
    Ok(())
}
