//! `tidepost queue drop` and `requeue`.

use std::ops::ControlFlow;

use anyhow::{Result, bail};
use axum::http::Method;
use serde::Serialize;
use tidepost_replicator::Mode;

use super::query;
use crate::base::output::{self, count, tell};
use crate::base::url::escaped;
use crate::cli::args::{Chosen, Discarding};
use crate::cli::stream::confirm;
use crate::client::{Call, Client, parsed};
use crate::http::admin::queue::MOST_IDS;
use crate::schema::{AmendedEntry, Ids, Page, QueueState, StatusBody};

/// Of the deltas that were taken, and of those that were left, the JSON lists this many and the text names this many.
const LISTED: usize = 1000;
const NAMED: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Drop,
    Requeue { force: bool },
}

#[derive(Default, Serialize)]
struct Report {
    dry_run: bool,
    dead_letters: u64,
    unsent: u64,
    left: u64,
    /// Whether it ended at the last one that was left, and did not try the rest.
    stopped: bool,
    first_taken: Vec<AmendedEntry>,
    first_left: Vec<AmendedEntry>,
    /// The first few reasons, each with the first delta that was left for it, and their number.
    #[serde(skip)]
    reasons: Vec<(String, String, u64)>,
}

impl Report {
    fn add(&mut self, page: Vec<AmendedEntry>) -> ControlFlow<()> {
        for entry in page {
            if let Some(reason) = &entry.reason {
                match self.reasons.iter().position(|(known, ..)| known == reason) {
                    Some(at) => self.reasons[at].2 += 1,
                    None if self.reasons.len() < NAMED || entry.stops => {
                        self.reasons.push((reason.clone(), entry.id.clone(), 1))
                    }
                    None => {}
                }
            }
            let (sum, listed) = match entry.from {
                Some(QueueState::Dead) => (&mut self.dead_letters, &mut self.first_taken),
                Some(_) => (&mut self.unsent, &mut self.first_taken),
                None => (&mut self.left, &mut self.first_left),
            };
            (*sum, self.stopped) = (*sum + 1, entry.stops);
            if listed.len() < LISTED || entry.stops {
                listed.push(entry);
            }
        }
        if self.stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn taken(&self) -> String {
        let (letters, unsent) = (count(self.dead_letters, "dead letter"), count(self.unsent, "unsent delta"));
        match (self.dead_letters, self.unsent) {
            (0, 0) => "nothing".into(),
            (_, 0) => letters,
            (0, _) => unsent,
            _ => format!("{letters} and {unsent}"),
        }
    }

    fn what_was_left(&self) -> String {
        let line = |(reason, id, deltas): &(String, String, u64)| match deltas - 1 {
            0 => format!("\n  {id}: {reason}"),
            more => format!("\n  {id} and {more} more: {reason}"),
        };
        let rest = if self.stopped { ", and those after the last were not tried" } else { "" };
        let were = if self.left == 1 { "was" } else { "were" };
        let named: String = self.reasons.iter().map(line).collect();
        format!("{} {were} left alone{rest}:{named}", count(self.left, "delta"))
    }
}

pub(super) async fn run(
    client: &mut Client,
    verb: Verb,
    chosen: Chosen,
    discarding: Discarding,
    json: bool,
) -> Result<()> {
    let mut bounds = String::new();
    if discarding.asks() {
        // What is written, or dies, while the question stands is not what it asked about.
        let status: StatusBody = client.get("/v1/admin/status").await?;
        bounds = format!("dead_until={}&as_of={}&", status.dead_letters_made, escaped(status.time.unwrap_or_default()));
        let report = pass(client, verb, (&chosen, &bounds), true).await?;
        if report.dead_letters + report.unsent > 0 {
            confirm(client, &format!("drop {} for good?", report.taken())).await?;
        }
    }
    if !discarding.dry_run {
        client.open_for(Mode::Offline).await?;
    }
    let report = pass(client, verb, (&chosen, &bounds), discarding.dry_run).await?;
    let taken = report.taken();
    match verb {
        _ if json => output::json(&report)?,
        Verb::Drop if report.dry_run => output::line(format_args!("would drop {taken}"))?,
        Verb::Requeue { .. } if report.dry_run => output::line(format_args!("would requeue {taken}"))?,
        Verb::Drop => tell!("dropped {taken}"),
        Verb::Requeue { .. } => {
            for AmendedEntry { id, new_id, .. } in report.first_taken.iter().take(NAMED) {
                output::line(format_args!("{id} is now {}", new_id.as_deref().unwrap_or_default()))?;
            }
            let next = if report.dead_letters > 0 {
                "; `tidepost queue drain` waits for them, and shows any that are dead again"
            } else {
                ""
            };
            tell!("requeued {taken}{next}");
        }
    }
    match report.left {
        0 => {}
        // It was asked for all that can be dropped.
        _ if verb == Verb::Drop && chosen.all && !report.stopped => tell!("{}", report.what_was_left()),
        _ => bail!(report.what_was_left()),
    }
    Ok(())
}

async fn pass(client: &mut Client, verb: Verb, (chosen, bounds): (&Chosen, &str), dry_run: bool) -> Result<Report> {
    let path = match verb {
        Verb::Drop => format!("/v1/admin/queue/drop?dry_run={dry_run}&"),
        Verb::Requeue { force } => format!("/v1/admin/queue/requeue?dry_run={dry_run}&force={force}&"),
    };
    let mut report = Report { dry_run, ..Report::default() };
    let all = async {
        if chosen.all {
            let path = format!("{path}all=true&{bounds}{}", query(&chosen.filter));
            return client.pages_until(Method::POST, &path, |page| Ok(report.add(page))).await;
        }
        for ids in chosen.ids.chunks(MOST_IDS) {
            let ids = Ids { ids: ids.iter().map(ToString::to_string).collect() };
            let response = client.send(Call::new(Method::POST, &path).json(&ids)?).await?;
            if report.add(parsed::<Page<_>>(&response)?.items).is_break() {
                break;
            }
        }
        Ok(())
    };
    match all.await {
        Err(error) if !dry_run && report.dead_letters + report.unsent > 0 => {
            Err(error.context(format!("it was cut short after {}, and can be run again", report.taken())))
        }
        result => result.map(|()| report),
    }
}
