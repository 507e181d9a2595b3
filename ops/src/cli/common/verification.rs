//! Has a server check every checksum, hash and signature of what it stores, page by page, and sums
//! up what it finds. `tidepost verify` is this check, and `backup` and `restore` run it too. It
//! changes nothing. The advice for each kind of damage is here as well, since `repair` gives it
//! too.
//!
//! *Damage* is stored data that fails a check. A *broken* stream is one of which two servers hold
//! conflicting histories. Both count as failures in the result, and neither is an error of the
//! check itself.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::base::output::tell;
use crate::base::progress::Progress;
use crate::base::url::escaped;
use crate::base::wording::{count, listed};
use crate::client::Client;
use crate::schema::{Damage, StreamEntry, VerifyEntry, VerifyPage};

/// The advice for a broken stream, which has two histories or a writer whose key is wrong here.
const BROKEN_STREAM_ADVICE: &str = "for a broken stream, `tidepost repair STREAM --from PEER` \
    takes that peer's history; if the reason is a server's key, run `tidepost peer set NAME --key \
    KEY` instead";

/// What a check has found.
#[derive(Default)]
pub(crate) struct Verification {
    /// The streams that were checked, whether they passed or not.
    pub(crate) streams: u64,
    /// The records that were checked.
    pub(crate) records: u64,
    failed_streams: u64,
    /// The damaged rows that are no stream's history: queued writes, the receipts that record their
    /// outcomes, and the copies of writes that are kept in case their host loses them.
    other_damage: u64,
    /// The first failure, in words. `None` means that everything has passed.
    first_failure: Option<String>,
    /// The advice for each kind of failure that was found.
    pub(crate) advice: BTreeSet<&'static str>,
}

impl Verification {
    /// Says how much failed and what failed first, unless everything has passed.
    pub(crate) fn failure(&self) -> Option<String> {
        let first = self.first_failure.as_ref()?;
        let mut failed = Vec::new();
        if self.failed_streams > 0 {
            failed.push(format!("{} of {}", self.failed_streams, count(self.streams, "stream")));
        }
        if self.other_damage > 0 {
            failed.push(format!("{} of queues or receipts", count(self.other_damage, "row")));
        }
        Some(format!("{} failed, first {first}", listed(&failed)))
    }

    fn add(&mut self, page: &VerifyPage) {
        self.records += page.records;
        for damage in &page.damage {
            self.first_failure.get_or_insert_with(|| damage.to_string());
            self.other_damage += u64::from(damage.stream.is_none());
            self.advice.insert(advice_for(damage));
        }
        for entry in &page.items {
            self.streams += 1;
            if entry.broken.is_some() {
                self.advice.insert(BROKEN_STREAM_ADVICE);
            }
            if let Some(error) = &entry.error {
                self.first_failure.get_or_insert_with(|| format!("{}: {error}", entry.stream));
                self.failed_streams += 1;
            }
        }
    }
}

/// Says how to get rid of this kind of damage.
pub(crate) fn advice_for(damage: &Damage) -> &'static str {
    if damage.versions.is_some() {
        "for damaged history, `tidepost repair STREAM --from PEER` mends it; if no peer has it, \
         `tidepost repair STREAM --accept-loss` makes it a gap"
    } else if damage.spare {
        "no peer can mend receipts or kept deltas, and nothing waits for them: \
         `tidepost repair --accept-loss` gives them up"
    } else {
        "`tidepost queue drop ID` gives up a damaged outbound batch or dead letter; for anything \
         else, move the directory aside and `tidepost restore` a backup, or move data/ aside and \
         let the peers refill it"
    }
}

/// Formats pieces of advice as the lines that follow an error.
pub(crate) fn next_steps<'a>(advice: impl IntoIterator<Item = &'a str>) -> String {
    advice.into_iter().flat_map(|step| ["\n  next: ", step]).collect()
}

/// Checks one stream, or with `None` all that is stored. The progress and each piece of damage go
/// to standard error. `show` is given the streams as their checks end.
pub(crate) async fn verify(
    client: &mut Client,
    stream: Option<String>,
    mut show: impl FnMut(&[VerifyEntry]),
) -> Result<Verification> {
    let filter = stream.map_or(String::new(), |stream| format!("stream={}&", escaped(stream)));
    let total = count_records(client, &filter).await?;
    let mut verification = Verification::default();
    let mut progress = Progress::new("verifying", "record");
    let mut after = String::new();
    loop {
        let page: VerifyPage =
            client.get_resuming(format!("/v1/admin/verify?{filter}{after}")).await?;
        verification.add(&page);
        progress.make_room(|| {
            show(&page.items);
            for damage in &page.damage {
                tell!("damage: {damage}");
            }
        });
        let Some(next) = page.next else { return Ok(verification) };
        after = format!("after={}", escaped(next));
        let at = page.at.as_ref().or(page.items.last().map(|entry| &entry.stream));
        let detail =
            at.map_or("at the queues and receipts".into(), |stream| format!("at {stream}"));
        progress.show(total.saturating_sub(verification.records), &detail);
    }
}

/// How many records the check will go through, for the progress line.
async fn count_records(client: &mut Client, filter: &str) -> Result<u64> {
    let mut total = 0_u64;
    let add = |page: Vec<StreamEntry>| {
        for entry in page {
            total = total.saturating_add(entry.version.saturating_sub(entry.floor));
        }
        Ok(())
    };
    client.pages(&format!("/v1/admin/streams?{filter}"), add).await?;
    Ok(total)
}
