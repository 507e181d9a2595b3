//! `tidepost queue drop` and `requeue`. A delta is one write, and a dead letter is a delta that did
//! not commit and is kept for an operator. `drop` discards dead letters and deltas that were never
//! sent, and `requeue` submits dead letters again.
//!
//! The server decides for each delta whether it is *taken* (dropped or requeued) or *left* alone,
//! and answers a page at a time. This file sums those answers up. The work is not atomic: a command
//! that is cut short says how far it got, and can be run again. A `drop --all` that asks for
//! confirmation takes no delta that appeared after it asked.

use std::ops::ControlFlow;

use anyhow::{Result, bail};
use axum::http::Method;
use clap::Args;
use serde::Serialize;
use tidepost_replicator::Mode;
use tidepost_wire::DeltaId;

use super::filter::Filter;
use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::base::wording::count;
use crate::cli::common::flags::Discarding;
use crate::cli::common::prompt::confirm;
use crate::client::{Call, Client};
use crate::http::admin::queue::MOST_IDS;
use crate::schema::{AmendedEntry, Ids, Page, QueueState, StatusBody};

/// The most deltas that the JSON report lists as taken, and again as left.
const MAX_LISTED: usize = 1000;
/// The most requeued deltas, and the most reasons for leaving one, that the text report names.
const MAX_NAMED: usize = 10;

/// The arguments of `tidepost queue drop`.
#[derive(Debug, Args)]
pub(crate) struct DropArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    discarding: Discarding,
}

/// The arguments of `tidepost queue requeue`.
#[derive(Debug, Args)]
pub(crate) struct RequeueArgs {
    #[command(flatten)]
    selection: Selection,
    /// Also requeue deltas that close or delete a stream or may commit twice, and requeue those
    /// whose condition can no longer be met without that condition
    #[arg(long)]
    force: bool,
    /// Say what would happen, and do nothing
    #[arg(long)]
    dry_run: bool,
}

/// The deltas to act on: either those with the given ids, or all that pass the filter.
#[derive(Debug, Args)]
struct Selection {
    /// The ids of the deltas, as `tidepost queue list` gives them
    #[arg(value_name = "ID", required_unless_present = "all")]
    #[arg(conflicts_with_all = ["all", "peer", "stream", "dead", "state", "older_than"])]
    ids: Vec<DeltaId>,
    /// Every delta that passes the filters and for which this can be done
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: Filter,
}

/// What a drop or a requeue did, or would do. This is the `--json` report.
#[derive(Default, Serialize)]
struct Report {
    dry_run: bool,
    /// The dead letters that were dropped or requeued.
    dead_letters: u64,
    /// The outbound deltas that were dropped.
    unsent: u64,
    /// The deltas that were left alone.
    left: u64,
    /// Whether the work ended at the last delta that was left, and did not try the rest.
    stopped: bool,
    first_taken: Vec<AmendedEntry>,
    first_left: Vec<AmendedEntry>,
    /// The first few different reasons for leaving a delta alone.
    #[serde(skip)]
    reasons: Vec<Reason>,
}

/// One reason for which deltas were left alone.
struct Reason {
    text: String,
    /// The id of the first delta that was left for this reason.
    first_id: String,
    /// How many further deltas were left for this reason.
    more: u64,
}

pub(super) async fn drop_deltas(client: &mut Client, args: DropArgs, json: bool) -> Result<()> {
    let DropArgs { selection, discarding } = args;
    let path = |dry_run| format!("/v1/admin/queue/drop?dry_run={dry_run}&");
    let mut bounds = String::new();
    if discarding.asks() {
        // These bounds keep out the deltas that are written, or become dead letters, while the user
        // is being asked.
        let status: StatusBody = client.get("/v1/admin/status").await?;
        bounds = format!(
            "dead_until={}&as_of={}&",
            status.dead_letters_made,
            escaped(status.time.unwrap_or_default())
        );
        let dry_run = true;
        let foreseen = amend(client, &path(dry_run), &selection, &bounds, dry_run).await?;
        if foreseen.has_taken_any() {
            confirm(client, &format!("drop {} for good?", foreseen.describe_taken())).await?;
        }
    }
    let dry_run = discarding.dry_run;
    if !dry_run {
        client.open_for(Mode::Offline).await?;
    }
    let report = amend(client, &path(dry_run), &selection, &bounds, dry_run).await?;
    if json {
        output::json(&report)?;
    } else if dry_run {
        output::line(format_args!("would drop {}", report.describe_taken()))?;
    } else {
        tell!("dropped {}", report.describe_taken());
    }
    if report.left > 0 && selection.all && !report.stopped {
        // `--all` asks only for all that can be dropped, so leaving the rest is no failure.
        tell!("{}", report.describe_left());
    } else if report.left > 0 {
        bail!(report.describe_left());
    }
    Ok(())
}

pub(super) async fn requeue(client: &mut Client, args: RequeueArgs, json: bool) -> Result<()> {
    let RequeueArgs { selection, force, dry_run } = args;
    if !dry_run {
        client.open_for(Mode::Offline).await?;
    }
    let path = format!("/v1/admin/queue/requeue?dry_run={dry_run}&force={force}&");
    let report = amend(client, &path, &selection, "", dry_run).await?;
    if json {
        output::json(&report)?;
    } else if dry_run {
        output::line(format_args!("would requeue {}", report.describe_taken()))?;
    } else {
        for AmendedEntry { id, new_id, .. } in report.first_taken.iter().take(MAX_NAMED) {
            output::line(format_args!("{id} is now {}", new_id.as_deref().unwrap_or_default()))?;
        }
        let next = if report.dead_letters > 0 {
            "; `tidepost queue drain` waits for them, and shows any that are dead again"
        } else {
            ""
        };
        tell!("requeued {}{next}", report.describe_taken());
    }
    if report.left > 0 {
        bail!(report.describe_left());
    }
    Ok(())
}

/// Sends the whole selection to `path`, and sums up the answers. `bounds` are further parameters
/// that narrow `--all`. Both end in `&`.
async fn amend(
    client: &mut Client,
    path: &str,
    selection: &Selection,
    bounds: &str,
    dry_run: bool,
) -> Result<Report> {
    let mut report = Report { dry_run, ..Report::default() };
    let result = if selection.all {
        let path = format!("{path}all=true&{bounds}{}", selection.filter.query());
        client.pages_until(Method::POST, &path, |page| Ok(report.add_page(page))).await
    } else {
        amend_by_id(client, path, &selection.ids, &mut report).await
    };
    match result {
        Ok(()) => Ok(report),
        Err(error) if !dry_run && report.has_taken_any() => Err(error.context(format!(
            "it was cut short after {}, and can be run again",
            report.describe_taken()
        ))),
        Err(error) => Err(error),
    }
}

async fn amend_by_id(
    client: &mut Client,
    path: &str,
    ids: &[DeltaId],
    report: &mut Report,
) -> Result<()> {
    for chunk in ids.chunks(MOST_IDS) {
        let body = Ids { ids: chunk.iter().map(ToString::to_string).collect() };
        let page: Page<AmendedEntry> =
            client.request(Call::new(Method::POST, path).json(&body)?).await?;
        if report.add_page(page.items).is_break() {
            break;
        }
    }
    Ok(())
}

impl Report {
    /// Adds the server's answers for some deltas, and breaks if the rest must not be tried.
    fn add_page(&mut self, page: Vec<AmendedEntry>) -> ControlFlow<()> {
        for entry in page {
            self.add_reason(&entry);
            // `from` is the queue that the delta was taken from, or `None` if it was left.
            match entry.from {
                Some(QueueState::Dead) => self.dead_letters += 1,
                Some(_) => self.unsent += 1,
                None => self.left += 1,
            }
            self.stopped = entry.stops;
            let listed =
                if entry.from.is_some() { &mut self.first_taken } else { &mut self.first_left };
            // The delta that stopped the work is always reported.
            if listed.len() < MAX_LISTED || entry.stops {
                listed.push(entry);
            }
        }
        if self.stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn add_reason(&mut self, entry: &AmendedEntry) {
        let Some(text) = &entry.reason else { return };
        if let Some(known) = self.reasons.iter_mut().find(|known| known.text == *text) {
            known.more += 1;
        } else if self.reasons.len() < MAX_NAMED || entry.stops {
            self.reasons.push(Reason { text: text.clone(), first_id: entry.id.clone(), more: 0 });
        }
    }

    fn has_taken_any(&self) -> bool {
        self.dead_letters + self.unsent > 0
    }

    fn describe_taken(&self) -> String {
        let letters = count(self.dead_letters, "dead letter");
        let unsent = count(self.unsent, "unsent delta");
        match (self.dead_letters, self.unsent) {
            (0, 0) => "nothing".into(),
            (_, 0) => letters,
            (0, _) => unsent,
            _ => format!("{letters} and {unsent}"),
        }
    }

    fn describe_left(&self) -> String {
        let line = |Reason { text, first_id, more }: &Reason| match more {
            0 => format!("\n  {first_id}: {text}"),
            more => format!("\n  {first_id} and {more} more: {text}"),
        };
        let reasons: String = self.reasons.iter().map(line).collect();
        let were = if self.left == 1 { "was" } else { "were" };
        let rest = if self.stopped { ", and those after the last were not tried" } else { "" };
        format!("{} {were} left alone{rest}:{reasons}", count(self.left, "delta"))
    }
}
