//! `tidepost verify`, which has the server check every checksum, hash and signature of what it
//! stores, and prints a row for each stream. It changes nothing. If anything is damaged, or a
//! stream is *broken* because it has two conflicting histories, the command fails and says how to
//! repair it.

use anyhow::{Result, bail};
use clap::Args;

use super::common::cells::short_hash;
use super::common::flags::parse_stream;
use super::common::verification::{next_steps, verify};
use crate::base::listing::Listing;
use crate::base::output::tell;
use crate::base::wording::{count, listed};
use crate::client::Client;
use crate::schema::VerifyEntry;

/// The advice that comes first in a cluster, where another machine may have a sound copy of the
/// same data.
const CLUSTER_ADVICE: &str = "this is one member's copy, and another's may be whole: run \
                              `tidepost cluster handover` and verify again; if that passes, stop \
                              the damaged member and delete its data/, and otherwise go on below";

/// The arguments of `tidepost verify`.
#[derive(Debug, Args)]
pub(super) struct VerifyArgs {
    /// Check only this stream
    #[arg(value_parser = parse_stream)]
    stream: Option<String>,
}

pub(super) async fn run(client: &mut Client, args: VerifyArgs, json: bool) -> Result<()> {
    let mut listing = Listing::new(["STREAM", "VERSION", "HASH", "RESULT"], json);
    let row = |entry: &VerifyEntry| {
        [
            entry.stream.clone(),
            entry.version.to_string(),
            short_hash(&entry.hash),
            result_cell(entry),
        ]
    };
    // The exit status is the result, so the check goes on even if nobody reads the table.
    let mut printed = Ok(());
    let show = |page: &[VerifyEntry]| {
        if printed.is_ok() {
            printed = listing.page(page, row);
        }
    };
    let verification = verify(client, args.stream, show).await?;
    if printed.is_ok() {
        printed = listing.finish("there are no streams");
    }
    if let Some(failure) = verification.failure() {
        let first = client.has_met_a_cluster().then_some(CLUSTER_ADVICE);
        bail!("{failure}{}", next_steps(first.into_iter().chain(verification.advice)));
    }
    let records = count(verification.records, "record");
    let streams = count(verification.streams, "stream");
    tell!("verified {records} in {streams}: every checksum, hash and signature holds");
    printed
}

fn result_cell(entry: &VerifyEntry) -> String {
    match &entry.error {
        Some(error) => error.clone(),
        None if !entry.signed => "ok, but its host is no peer, so no signature was checked".into(),
        None if !entry.gaps.is_empty() => format!("ok, but it lacks {}", listed(&entry.gaps)),
        None => "ok".into(),
    }
}
