//! `tidepost retire` and `trim`.

use anyhow::Result;
use tidepost_replicator::Mode;

use super::args::Trim;
use super::stream::confirm;
use crate::base::output::{self, count, listed, tell};
use crate::base::url::escaped;
use crate::client::Client;
use crate::schema::{Retired, Trimmed};

pub(super) async fn retire(client: &mut Client, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let retired: Retired = client.post("/v1/admin/retire").await?;
    if json {
        return output::json(&retired);
    }
    let (records, receipts) = (count(retired.records, "record"), count(retired.receipts, "receipt row"));
    tell!(
        "retired {records} and {receipts} to the archive, which leaves {}",
        count(retired.recent_records, "recent record")
    );
    Ok(())
}

pub(super) async fn trim(
    client: &mut Client,
    Trim { stream, before, force, discarding }: Trim,
    json: bool,
) -> Result<()> {
    let path =
        |dry_run| format!("/v1/admin/trim?stream={}&before={before}&force={force}&dry_run={dry_run}", escaped(&stream));
    let what = |Trimmed { stream, records, needed_by, .. }: &Trimmed| {
        let gap =
            if needed_by.is_empty() { String::new() } else { format!(", which leaves a gap at {}", listed(needed_by)) };
        format!("{} of {stream} below version {before}, on this server only{gap}", count(*records, "record"))
    };
    if discarding.asks() {
        let foreseen: Trimmed = client.post(path(true)).await?;
        confirm(client, &format!("trim {}?", what(&foreseen))).await?;
    }
    if !discarding.dry_run {
        client.open_for(Mode::Offline).await?;
    }
    let trimmed: Trimmed = client.post(path(discarding.dry_run)).await?;
    match discarding.dry_run {
        _ if json => output::json(&trimmed)?,
        true => output::line(format_args!("would trim {}", what(&trimmed)))?,
        false => tell!("trimmed {}", what(&trimmed)),
    }
    Ok(())
}
