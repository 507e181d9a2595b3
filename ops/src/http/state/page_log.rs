//! Keeps the disk use of a log of *pages* level. A page is one record with the whole state of a
//! role (a named lock), so only the newest matters, and a heartbeat appends one every few seconds.
//!
//! There are two kinds of such log: the stream of a role under `/v1/roles`, and the role log of a
//! cluster whose *witness* this server is. A witness is only sent ordinary conditional appends, by
//! a token that may not trim, so it recognises the log by its records. It trims no record that is
//! not a page. A trim is local, so a server that copies such a log trims its copy in the same way.

use std::time::Duration;

use tidepost_replicator::{Enough, Error, Head, Node, Submission};
use tidepost_wire::{Change, Condition, Records, RolePage, ServerName, StreamRef};

/// The number of pages that a trim keeps, and the number of pages from one trim to the next.
const KEPT_PAGES: u64 = 256;
/// Pages older than this many are trimmed even if a follower (a server that copies the stream) has
/// yet to copy them.
const MOST_PAGES: u64 = 100_000;
/// The most that a witness reads for one trim, to see that it removes only pages.
const CHECKED: Enough = Enough { records: 16 * KEPT_PAGES, bytes: 8 << 20 };
/// The beginnings of the names of the copies that are looked into for pages.
const LOG_PREFIXES: [&str; 2] = ["roles/", "clusters/"];
/// The pause before each search for copies of logs.
pub(super) const SEARCH_PAUSE: Duration = Duration::from_secs(300);
/// The extra pause for each stream, so that searches take little time however many there are.
const PAUSE_PER_STREAM: Duration = Duration::from_millis(10);

/// Whether a submission appends one page, on the condition that its log has not moved on.
pub(crate) fn appends_page(submission: &Submission) -> bool {
    let is_at_tail = |condition: &Condition| matches!(condition, Condition::AtTail { .. });
    matches!(&submission.change, Change::Append { content_type, .. } if content_type.is_json())
        && submission.conditions.iter().any(is_at_tail)
        && is_page(&submission.records)
}

fn is_page(records: &Records) -> bool {
    let page = || serde_json::from_slice::<RolePage>(records.split().ok()?.pop()?).ok();
    records.count() == 1 && page().is_some_and(|page| !page.records.is_empty())
}

/// Trims a role's stream in the background, if that is due now that it ends at `version`. A trim
/// that fails is made up for by the next.
pub(super) fn trim_role_stream(node: &Node, stream: &StreamRef, version: u64) {
    if version.is_multiple_of(KEPT_PAGES) {
        let node = node.clone();
        let stream = stream.clone();
        tokio::spawn(async move { trim(&node, stream, version, version).await });
    }
}

/// Does the same for a cluster's role log, as far as its oldest records are pages.
pub(crate) fn trim_witnessed_log(node: &Node, stream: &StreamRef, version: u64) {
    if version.is_multiple_of(KEPT_PAGES) {
        let node = node.clone();
        let stream = stream.clone();
        tokio::spawn(async move {
            let pages_through = leading_pages(&node, stream.clone()).await?;
            trim(&node, stream, version, pages_through).await
        });
    }
}

/// Trims the copies that the server `here` has of other servers' logs. Returns the pause before the
/// next search for them.
pub(crate) async fn trim_copies(node: &Node, here: &ServerName) -> Result<Duration, Error> {
    let mut pause = SEARCH_PAUSE;
    let mut after = None;
    loop {
        let heads = node.streams(after).await?;
        let Some(last) = heads.last() else { return Ok(pause) };
        after = Some(last.stream.clone());
        pause += PAUSE_PER_STREAM * heads.len() as u32;
        for head in heads {
            let name = head.stream.name.as_str();
            if head.stream.host != *here && LOG_PREFIXES.iter().any(|start| name.starts_with(start))
            {
                // A damaged copy is reported elsewhere, and must not keep the others from a trim.
                let _ = trim_copy(node, &head).await;
            }
        }
    }
}

async fn trim_copy(node: &Node, head: &Head) -> Result<(), Error> {
    let version = head.committed.mark.place.version;
    let mut floor = head.floor();
    while floor + 2 * KEPT_PAGES <= version {
        let pages_through = leading_pages(node, head.stream.clone()).await?;
        if pages_through <= floor {
            break;
        }
        trim(node, head.stream.clone(), version, pages_through).await?;
        floor = pages_through;
    }
    Ok(())
}

/// The version through which the stream is known to hold nothing but pages.
async fn leading_pages(node: &Node, stream: StreamRef) -> Result<u64, Error> {
    let with_tentative = false;
    let head = node.head(stream, with_tentative).await?;
    let deltas = node.read(&head, head.floor(), CHECKED).await?;
    let last_page = deltas.iter().take_while(|delta| is_page(&delta.records)).last();
    Ok(last_page.map_or(0, |delta| delta.last_version()))
}

/// Trims the old pages of a stream that ends at `version`, no further than `pages_through`.
async fn trim(
    node: &Node,
    stream: StreamRef,
    version: u64,
    pages_through: u64,
) -> Result<(), Error> {
    let dry_run = false;
    let trim = |kept, force| {
        let through = version.saturating_sub(kept).min(pages_through);
        node.trim(stream.clone(), through + 1, force, dry_run)
    };
    // The first trim is not forced, so it removes nothing if a follower still needs those pages.
    // The second is forced, so that an absent follower cannot fill the disk.
    if !trim(KEPT_PAGES, false).await?.needed_by.is_empty() {
        trim(MOST_PAGES, true).await?;
    }
    Ok(())
}
