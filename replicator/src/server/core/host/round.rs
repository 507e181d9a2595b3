//! Step 7: the writes that commit a round of applied entries, in the transaction that has dequeued them.

use tidepost_queues::{BatchReceipt, HostTables, Result};
use tidepost_wire::{CommitProof, Outcome, Rejection, SealedOutcomes, Statement, encode};

use super::applied::Applied;
use crate::api::{Event, Step};
use crate::server::core::base::{Changed, Effect, Effects, Env};
use crate::server::core::history::{Source, commit_run};
use crate::server::core::origin::{Settlement, Waiters};

/// One signature covers every notice and outcome of the round. None leaves before the commit.
pub(super) fn sign_and_record(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    waiters: &mut Waiters,
    round: Vec<Applied>,
) -> Result<()> {
    let host = env.name().clone();
    let encoded: Vec<_> = round.iter().map(|applied| encode(&applied.outcomes)).collect();
    let mut statements = Vec::new();
    for (applied, encoded) in round.iter().zip(&encoded) {
        statements.push(Statement::outcomes(&applied.entry.origin, encoded));
        statements.extend(applied.runs.iter().map(|(.., notice)| *notice));
    }
    let mut words = CommitProof::seal(&host, &env.key, &statements).into_iter();
    let mut word = || words.next().expect("there is a word for each statement");
    let records = round.iter().map(|applied| applied.records).sum();
    let mut changed = Vec::new();
    for (Applied { entry, known, parts, runs, outcomes, .. }, encoded) in round.into_iter().zip(encoded) {
        let sealed = SealedOutcomes { encoded, word: word() };
        let duplicates = outcomes.iter().filter(|(.., outcome)| outcome.is_duplicate()).count();
        if duplicates > 0 {
            out.report(Event::Duplicates { from: entry.origin.clone(), deltas: duplicates as u64 });
        }
        for (.., outcome) in outcomes.iter() {
            if let Outcome::Rejected(rejection @ Rejection::TooManyStreams { .. }) = outcome {
                let (peer, detail) = (Some(entry.origin.clone()), format!("a delta: {rejection}"));
                out.report(Event::Refused { peer, reason: "too_many_streams", detail });
            }
        }
        if entry.origin == host || known.is_some() {
            tables.receipts().collected(entry.last, 1);
        }
        if known.is_some() {
            tables.receipts().set_batch_receipt(entry.last, BatchReceipt::Settled(sealed));
        } else if entry.origin == host {
            let (last, accepted_at, payload) = (entry.last, &|_| entry.arrived, &entry.payload);
            let hashes = runs.iter().map(|(run, ..)| ((&run.stream.name, run.after.place.index), run.after.hash));
            let hashes = hashes.collect();
            let settlement =
                Settlement { host: &host, last, accepted_at, payload, outcomes: &outcomes, sealed, hashes };
            settlement.record(&mut tables.origin(), env, out, waiters, |_| false)?;
        } else {
            tables.receipts().settle_batch(&host, entry.last, Some(sealed))?;
        }
        parts.map(|parts| tables.divide_payload(&entry.payload, &parts)).transpose()?;
        for (run, state, _) in runs {
            let stream = run.stream.clone();
            commit_run(&mut tables.history(), env, out, run, word(), Source::Applied)?;
            changed.push(Changed { stream, newest: Some((tables.position(), state)) });
        }
    }
    out.report(Event::Step(Step::Applied));
    out.publish_commit(tables, changed);
    out.after_sync(tables, Effect::Report(Event::Step(Step::HostCommitted)));
    out.after_sync(tables, Effect::Report(Event::Committed { host, records }));
    Ok(())
}
