//! Findings about what is stored: a recovery, broken streams, gaps, held trims and kept evidence.

use std::collections::BTreeMap;

use tidepost_replicator::{LinkState, Loss, Recovering};
use tidepost_wire::{ServerName, StreamRef};

use super::Findings;
use crate::base::output::listed;
use crate::schema::Level;

/// The broken streams, the awaited peers and the directories of evidence that are named.
const NAMED: usize = 5;

/// Why a server recovers.
pub(crate) fn cause_of(loss: Loss) -> &'static str {
    match loss {
        Loss::Restored => "it was restored from a backup",
        Loss::Missing => "its data/ was missing",
        Loss::RolledBack => "a damaged log lost its newest commits",
        Loss::Forced => "its cluster was recovered by force, from a member that may have been behind",
        _ => "a peer holds something of its own that it has lost",
    }
}

fn some_of(items: &[impl ToString]) -> String {
    let more = (items.len() > NAMED).then(|| format!("{} more", items.len() - NAMED));
    listed(&items.iter().take(NAMED).map(ToString::to_string).chain(more).collect::<Vec<_>>())
}

// A peer may have chosen a stream's name, so it stays out of commands that may be pasted into a shell.
impl Findings<'_> {
    pub(super) fn of_recovery(&mut self, is_running: bool) {
        let Some(Recovering { cause, awaited, .. }) = &self.status.recovering else { return };
        let because = cause.map_or(String::new(), |cause| format!(", because {}", cause_of(cause)));
        let (level, waits, next) = match &awaited[..] {
            [] => (
                Level::Warning,
                "it has committed again what origins had kept".into(),
                "it ends by itself while the server runs and is not paused",
            ),
            awaited => (
                Level::Error,
                format!("it has compared with {}", some_of(awaited)),
                match is_running {
                    true => {
                        "bring up those links, and it ends by itself; if a peer will not come, `tidepost restore --finish` goes on without what only that one holds"
                    }
                    false => {
                        "start it, and it ends once those links are up; `tidepost restore --finish` goes on without what only those peers hold"
                    }
                },
            ),
        };
        let what = format!(
            "the server is recovering{because}: writes to the streams hosted here are only queued until {waits}"
        );
        self.add(level, None, what, next);
        for peer in self.status.peers.iter().filter(|peer| awaited.contains(&peer.name)).take(NAMED) {
            let (name, settings) = (&peer.name, self.settings.peers.get(&peer.name));
            let (how, next) = if !peer.via.is_empty() {
                (
                    "through its relay",
                    "its answers hold history, so if this stays, give the relays --read for all that it copies, or exchange bundles with it",
                )
            } else if peer.is_bundled {
                (
                    "by bundle",
                    "that takes three round trips or more, one for each question; go on until this note has gone",
                )
            } else if settings.is_some_and(|its| its.relay && its.addresses.is_empty()) {
                (
                    "only over a link",
                    "if it is a far relay that has never had one, it holds nothing to take back, so run `tidepost restore --finish` once it alone is awaited",
                )
            } else {
                continue;
            };
            self.mention(Level::Note, Some(name), format!("the recovery compares with {name} {how}"), next);
        }
    }

    pub(super) fn of_history(&mut self, evidence: &[String]) {
        let status = self.status;
        status.broken.iter().take(NAMED).for_each(|stream| self.of_broken(stream));
        if let more @ 1.. = status.broken_count.saturating_sub(NAMED as u64) {
            self.mention(
                Level::Error,
                None,
                format!("{more} more streams are broken"),
                "`tidepost streams` lists them",
            );
        }
        if !status.streams_with_gaps.is_empty() {
            self.mention(
                Level::Warning,
                None,
                format!("records that were trimmed or lost before they came here leave a gap in {}", some_of(&status.streams_with_gaps)),
                "`tidepost streams --json` gives the versions; a gap cannot be filled, and a trim past it here ends this finding",
            );
        }
        let mut held = BTreeMap::<Option<&ServerName>, Vec<&StreamRef>>::new();
        status.held_trims.iter().for_each(|trim| held.entry(trim.follower.as_ref()).or_default().push(&trim.stream));
        for (follower, streams) in held {
            let Some(follower) = follower else {
                let what = format!(
                    "a retention rule cannot trim {}, because the oldest records are damaged",
                    some_of(&streams)
                );
                self.mention(Level::Warning, None, what, "run `tidepost verify`, and `tidepost repair` what it names");
                continue;
            };
            self.mention(
                Level::Warning,
                Some(follower),
                format!("a retention rule cannot trim {}, because {follower} has yet to take those records", some_of(&streams)),
                format!("let {follower} catch up; `tidepost trim STREAM --before VERSION --force` trims now, and leaves a gap there"),
            );
        }
        if !evidence.is_empty() {
            self.mention(
                Level::Warning,
                None,
                format!(
                    "a start found a damaged log and went on without part of it; the files are kept in {}",
                    some_of(evidence)
                ),
                "check the disk, and run `tidepost verify`; delete those copies once nothing is missed",
            );
        }
    }

    fn of_broken(&mut self, stream: &StreamRef) {
        let (host, name) = (&stream.host, &self.status.name);
        let next = match host == name {
            true => "`tidepost verify` says why; `tidepost repair STREAM --from PEER` takes that follower's history and keeps \
                     what differs here as dead letters, and `tidepost repair STREAM --accept-loss` goes on with the history here"
                .into(),
            false if self.status.peers.iter().any(|peer| peer.name == *host && peer.link != LinkState::Up && (peer.is_bundled || !peer.via.is_empty())) => format!(
                "`tidepost verify` says why; a repair needs a direct link to {host}; without one, save what `tidepost read STREAM` \
                 gives, and `tidepost forget STREAM` then copies the host's history in its place"
            ),
            false => format!(
                "`tidepost verify` says why; to keep this copy's history, run `tidepost repair STREAM --from {name}` at {host} \
                 first; `tidepost repair STREAM --from {host}` here takes the host's, and keeps what differs as dead letters"
            ),
        };
        self.add(Level::Error, Some(host), format!("{stream} is broken, and takes nothing more here"), next);
    }
}
