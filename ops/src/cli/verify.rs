//! `tidepost verify`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::listings::short;
use crate::base::output::{Listing, count, listed, tell};
use crate::base::progress::Progress;
use crate::base::url::escaped;
use crate::client::Client;
use crate::schema::{Damage, StreamEntry, VerifyEntry, VerifyPage};

const FOR_A_MEMBER: &str = "this is one member's copy, and another's may be whole: run `tidepost cluster handover` and \
                            verify again; if that passes, stop the damaged member and delete its data/, and otherwise go on below";
const FOR_BROKEN: &str = "for a broken stream, `tidepost repair STREAM --from PEER` takes that peer's history";

/// What a check found.
#[derive(Default)]
pub(super) struct Verdict {
    pub(super) streams: u64,
    pub(super) records: u64,
    failed_streams: u64,
    /// In queues, receipts and kept deltas.
    other_damage: u64,
    first: Option<String>,
    remedies: BTreeSet<&'static str>,
}

impl Verdict {
    /// How much failed, and what did first.
    pub(super) fn trouble(&self) -> Option<String> {
        let parts = [
            (self.failed_streams > 0).then(|| format!("{} of {}", self.failed_streams, count(self.streams, "stream"))),
            (self.other_damage > 0).then(|| format!("{} of queues or receipts", count(self.other_damage, "row"))),
        ];
        let failed = listed(&parts.into_iter().flatten().collect::<Vec<_>>());
        self.first.as_ref().map(|first| format!("{failed} failed, first {first}"))
    }

    fn add(&mut self, page: &VerifyPage) {
        self.records += page.records;
        for damage in &page.damage {
            self.first.get_or_insert_with(|| damage.to_string());
            self.other_damage += u64::from(damage.stream.is_none());
            self.remedies.insert(remedy(damage));
        }
        for entry in &page.items {
            self.streams += 1;
            self.remedies.extend(entry.broken.as_ref().map(|_| FOR_BROKEN));
            if let Some(error) = &entry.error {
                self.first.get_or_insert_with(|| format!("{}: {error}", entry.stream));
                self.failed_streams += 1;
            }
        }
    }
}

pub(super) fn remedy(damage: &Damage) -> &'static str {
    if damage.versions.is_some() {
        "for damaged history, `tidepost repair STREAM --from PEER` mends it; if no peer has it, \
         `tidepost repair STREAM --accept-loss` makes it a gap"
    } else if damage.spare {
        "no peer can mend receipts or kept deltas, and nothing waits for them: `tidepost repair --accept-loss` gives them up"
    } else {
        "`tidepost queue drop ID` gives up a damaged outbound batch or dead letter; for anything else, move the \
         directory aside and `tidepost restore` a backup, or move data/ aside and let the peers refill it"
    }
}

/// The check of `verify`, which `backup` and `restore` run too. It prints its progress and each damage, and gives streams to `show`.
pub(super) async fn check(
    client: &mut Client,
    stream: Option<String>,
    mut show: impl FnMut(&[VerifyEntry]),
) -> Result<Verdict> {
    let only = stream.map_or(String::new(), |stream| format!("stream={}&", escaped(stream)));
    let mut total = 0_u64;
    let add = |page: Vec<StreamEntry>| {
        total = page.iter().fold(total, |total, entry| total.saturating_add(entry.version.saturating_sub(entry.floor)));
        Ok(())
    };
    client.pages(&format!("/v1/admin/streams?{only}"), add).await?;

    let (mut verdict, mut progress, mut after) =
        (Verdict::default(), Progress::new("verifying", "record"), String::new());
    loop {
        let page: VerifyPage = client.get_resuming(format!("/v1/admin/verify?{only}{after}")).await?;
        verdict.add(&page);
        progress.make_room(|| {
            show(&page.items);
            page.damage.iter().for_each(|damage| tell!("damage: {damage}"));
        });
        let Some(next) = page.next else { return Ok(verdict) };
        after = format!("after={}", escaped(next));
        let at = page.at.as_ref().or(page.items.last().map(|entry| &entry.stream));
        let detail = at.map_or("at the queues and receipts".into(), |stream| format!("at {stream}"));
        progress.show(total.saturating_sub(verdict.records), &detail);
    }
}

pub(super) async fn run(client: &mut Client, stream: Option<String>, json: bool) -> Result<()> {
    let mut listing = Listing::new(["STREAM", "VERSION", "HASH", "RESULT"], json);
    let row = |entry: &VerifyEntry| {
        let result = match &entry.error {
            Some(error) => error.clone(),
            None if !entry.signed => "ok, but its host is no peer, so no signature was checked".into(),
            None if !entry.gaps.is_empty() => format!("ok, but it lacks {}", listed(&entry.gaps)),
            None => "ok".into(),
        };
        [entry.stream.clone(), entry.version.to_string(), short(&entry.hash), result]
    };
    // The verdict is the exit status, so the check goes on even if nobody reads the table.
    let mut printed = Ok(());
    let show = |page: &[VerifyEntry]| {
        if printed.is_ok() {
            printed = listing.page(page, row);
        }
    };
    let verdict = check(client, stream, show).await?;
    let finished = printed.and_then(|()| listing.finish("there are no streams"));
    if let Some(trouble) = verdict.trouble() {
        let in_a_cluster = Some(&FOR_A_MEMBER).filter(|_| client.has_met_a_cluster());
        bail!(
            "{trouble}{}",
            in_a_cluster
                .into_iter()
                .chain(&verdict.remedies)
                .flat_map(|remedy| ["\n  next: ", remedy])
                .collect::<String>()
        );
    }
    let (records, streams) = (count(verdict.records, "record"), count(verdict.streams, "stream"));
    tell!("verified {records} in {streams}: every checksum, hash and signature holds");
    finished
}
