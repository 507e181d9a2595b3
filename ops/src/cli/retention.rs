//! `tidepost retire` and `tidepost trim`, which both act on this server's history only.
//!
//! Retiring moves old history from the database to files called the archive, where readers still
//! find it. It also applies the retention rules, which remove history beyond a configured age or
//! size. Trimming removes a stream's oldest records for good, so it asks first on a terminal.

use anyhow::Result;
use clap::Args;
use tidepost_replicator::Mode;

use super::common::flags::{Discarding, parse_stream};
use super::common::prompt::confirm;
use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::base::wording::{count, listed};
use crate::client::Client;
use crate::schema::{Retired, Trimmed};

/// The arguments of `tidepost trim`.
#[derive(Debug, Args)]
pub(super) struct TrimArgs {
    #[arg(value_parser = parse_stream)]
    stream: String,
    /// The first version that stays. The records that stay keep their versions
    #[arg(long, value_name = "VERSION")]
    before: u64,
    /// Also trim records that a follower has yet to copy, which leaves a gap at that follower
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    discarding: Discarding,
}

pub(super) async fn retire(client: &mut Client, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let retired: Retired = client.post("/v1/admin/retire").await?;
    if json {
        return output::json(&retired);
    }
    tell!(
        "retired {} and {} to the archive, which leaves {}",
        count(retired.records, "record"),
        count(retired.receipts, "receipt row"),
        count(retired.recent_records, "recent record")
    );
    Ok(())
}

pub(super) async fn trim(client: &mut Client, args: TrimArgs, json: bool) -> Result<()> {
    let TrimArgs { stream, before, force, discarding } = args;
    let stream = escaped(stream);
    let path = |dry_run| {
        format!("/v1/admin/trim?stream={stream}&before={before}&force={force}&dry_run={dry_run}")
    };
    if discarding.asks() {
        let dry_run = true;
        let foreseen: Trimmed = client.post(path(dry_run)).await?;
        confirm(client, &format!("trim {}?", describe_trim(&foreseen, before))).await?;
    }
    if !discarding.dry_run {
        client.open_for(Mode::Offline).await?;
    }
    let trimmed: Trimmed = client.post(path(discarding.dry_run)).await?;
    if json {
        output::json(&trimmed)?;
    } else if discarding.dry_run {
        output::line(format_args!("would trim {}", describe_trim(&trimmed, before)))?;
    } else {
        tell!("trimmed {}", describe_trim(&trimmed, before));
    }
    Ok(())
}

fn describe_trim(trim: &Trimmed, before: u64) -> String {
    let records = count(trim.records, "record");
    let gap = if trim.needed_by.is_empty() {
        String::new()
    } else {
        format!(", which leaves a gap at {}", listed(&trim.needed_by))
    };
    format!("{records} of {} below version {before}, on this server only{gap}", trim.stream)
}
