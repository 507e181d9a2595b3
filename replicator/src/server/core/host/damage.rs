//! An entry whose bytes are damaged. Its deltas are rejected, so the FIFO never sticks, and an origin elsewhere keeps
//! its own sound copies as dead letters. After a loss they may have a past, and that counts as it does for any other.

use tidepost_queues::{BatchReceipt, DeadCause, HostEntry, HostTables, Result, Span, StoreError};
use tidepost_wire::{Hash, Outcome, Outcomes, Rejection, RunOutcomes};

use super::applied::{Applied, refusal_on_entry};
use super::replay_filter::{PriorOutcome, ReplayFilter};
use crate::api::Event;
use crate::server::core::base::{Effect, Effects, Env};

impl Applied {
    pub(super) fn of_damaged(
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        number: u64,
        entry: HostEntry,
        known: Option<Outcomes>,
        error: &StoreError,
    ) -> Result<Self> {
        let detail = format!("the inbound batch that ends with {}: {error}", entry.last);
        out.report_refusal(Some(&entry.origin).filter(|origin| *origin != env.name()), "unreadable", detail);
        let spans = match &known {
            Some(known) => spans_of(known),
            None => match tables.batch_receipt(entry.last)? {
                Some(BatchReceipt::Waiting { spans, .. }) => spans,
                _ => return Err(error.clone()),
            },
        };
        let outcomes = Outcomes {
            lane: entry.last.lane,
            first: spans.first().map_or(entry.last.number, |span| span.first),
            time: entry.time,
            lamport: entry.lamport,
            digest: known.as_ref().map_or_else(|| Hash::of(&[]), |known| known.digest),
            runs: Vec::new(),
        };
        let mut applied = Self { number, entry, known, parts: None, runs: Vec::new(), outcomes, records: 0 };
        for (n, span) in spans.into_iter().enumerate() {
            let run = applied.reject_run(tables, env, out, n, span)?;
            applied.outcomes.runs.push(run);
        }
        Ok(applied)
    }

    fn reject_run(
        &self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        n: usize,
        span: Span,
    ) -> Result<RunOutcomes> {
        let (entry, stream) = (&self.entry, span.stream.at(env.name()));
        let had = self.known.as_ref().map(|known| (&known.runs[n], span.first));
        // The stamp that its origin had seen cannot be read, so it may have been any.
        let mut replay_filter = ReplayFilter::new(tables, &stream, (self.number, entry, 0), had)?;
        // An entry from before a loss may have had its outcomes, and an origin that has those takes no others.
        let may_have_heard = tables.is_old_entry(self.number) && !entry.came_in_recovery && entry.origin != stream.host;
        let mut outcomes = Vec::new();
        for number in span.first..=span.last {
            if span.is_dropped(number) {
                outcomes.push(Outcome::Rejected(Rejection::Dropped));
                continue;
            }
            let (id, refusal) = (entry.last.lane.delta(number), refusal_on_entry(entry, number));
            let past = match replay_filter.of(tables, id)? {
                PriorOutcome::None if may_have_heard && refusal.is_none() => PriorOutcome::Lost,
                past => past,
            };
            let rejected = refusal.unwrap_or(Outcome::Rejected(Rejection::Damaged));
            let outcome = past.objection(false, || Ok(Some(rejected.clone())))?.unwrap_or(rejected);
            if let Some(reason) = past.unheard(None, Some(&outcome)) {
                let cause = DeadCause::Rejected(reason.clone());
                tables.dead().add_damaged_letter(id, stream.clone(), entry.payload, cause, entry.arrived)?;
                out.after_sync(tables, Effect::Report(Event::DeadLetter { id, stream: stream.clone(), reason }));
            }
            outcomes.push(outcome);
        }
        let index = replay_filter.came_back_at.unwrap_or(tables.stream_state(&stream)?.mark.place.index);
        Ok(RunOutcomes { stream: span.stream, index, outcomes })
    }
}

/// A staged batch has no receipt that lists its deltas. Its outcomes do, the dropped ones too.
fn spans_of(known: &Outcomes) -> Vec<Span> {
    let mut next = known.first;
    let span = |run: &RunOutcomes| {
        let first = next;
        next += run.outcomes.len() as u64;
        Span { stream: run.stream.clone(), first, last: next - 1, dropped: Vec::new() }
    };
    known.runs.iter().map(span).collect()
}
