//! A batch in the FIFO whose bytes are damaged. Its deltas are rejected, so the FIFO never sticks, and an origin
//! elsewhere keeps its own sound copies as dead letters.

use tidepost_queues::{BatchReceipt, DeadCause, HostEntry, Result, StoreError};
use tidepost_wire::{Hash, Outcome, Outcomes, Rejection, RunOutcomes};

use super::applied::Applied;
use crate::Event;
use crate::protocol::context::Context;

/// `known` is what a staged batch once had. Its origin will hear nothing new, so its letters are made here.
fn outcomes(cx: &mut Context, entry: &HostEntry, known: Option<&Outcomes>, error: &StoreError) -> Result<Outcomes> {
    let (lane, host) = (entry.last.lane, cx.name().clone());
    let detail = format!("the inbound batch that ends with {}: {error}", entry.last);
    cx.report(Event::Refused {
        peer: Some(entry.origin.clone()).filter(|origin| *origin != host),
        reason: "unreadable",
        detail,
    });
    if let Some(known) = known {
        for (number, run, _) in known.iter().filter(|(.., outcome)| matches!(outcome, Outcome::Committed(_))) {
            let cause = DeadCause::Rejected(Rejection::Damaged);
            cx.store.add_damaged_letter(lane.delta(number), run.stream.at(&host), entry.payload, cause, entry.time)?;
        }
        return Ok(known.clone());
    }
    let Some(BatchReceipt::Waiting { spans, .. }) = cx.store.batch_receipt(entry.last)? else {
        return Err(error.clone());
    };
    let (first, mut runs) = (spans.first().map_or(entry.last.number, |span| span.first), Vec::new());
    for span in spans {
        let rejection = |number| if span.is_dropped(number) { Rejection::Dropped } else { Rejection::Damaged };
        let outcomes = (span.first..=span.last).map(rejection).map(Outcome::Rejected).collect();
        let index = cx.store.stream_state(&span.stream.at(&host))?.mark.place.index;
        runs.push(RunOutcomes { stream: span.stream, index, outcomes });
    }
    Ok(Outcomes { lane, first, time: entry.time, lamport: entry.lamport, digest: Hash::of(&[]), runs })
}

impl Applied {
    pub(super) fn of_damaged(
        cx: &mut Context,
        number: u64,
        entry: HostEntry,
        known: Option<Outcomes>,
        error: &StoreError,
    ) -> Result<Self> {
        let outcomes = outcomes(cx, &entry, known.as_ref(), error)?;
        Ok(Self { number, entry, known, parts: None, runs: Vec::new(), outcomes, records: 0 })
    }
}
