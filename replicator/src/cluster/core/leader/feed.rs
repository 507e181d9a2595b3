//! The coordinator's link to one member: realigning it, and then keeping it fed.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_wire::{DiskId, Entries, EpochIndex, LogId, MemberDisk, MemberFrame, MemberName, RosterEntry, Tenure};

use super::ledger::Ledger;
use crate::cluster::core::context::Context;
use crate::cluster::core::io::{Action, EndReason};
use crate::cluster::core::work::{JournalJob, SnapshotRead};
use crate::server::core::ConnectionId;

/// What may be on its way to one member.
const WINDOW_BYTES: u64 = 32 << 20;
const WINDOW_BATCHES: usize = 1024;
const WINDOW_PARTS: u64 = 8;
/// A member whose connection has ended gets this long to come back, before writes stop waiting for it.
const GRACE: Duration = Duration::from_millis(300);
/// One that answers and syncs nothing gets this long.
const STALL: Duration = Duration::from_secs(10);

enum Stage {
    /// Waiting to hear what it holds.
    Greeting,
    /// It runs an older release. It is sent only beats, so that it knows the coordinator, and it counts as away.
    Outdated,
    Snapshot {
        sent: u64,
        stored: u64,
        is_reading: bool,
    },
    /// With the last number and the bytes of each batch that it has not acked.
    Entries {
        sent: u64,
        unacked: VecDeque<(u64, u64)>,
        is_reading: bool,
    },
}

enum Line {
    Down { dial_at: Duration },
    Dialling,
    Up { connection: ConnectionId, stage: Stage, beat_at: Duration },
}

pub(super) struct Feed {
    pub(super) name: MemberName,
    pub(super) entry: RosterEntry,
    line: Line,
    /// The disk that last showed what it holds in this tenure, and how far that has synced our journal.
    pub(super) synced: Option<(DiskId, u64)>,
    /// The entries after this are kept for it.
    pub(super) needs_after: u64,
    /// When writes stop waiting for it, unless it is heard or syncs something before.
    silent_at: Duration,
    stalled_at: Duration,
    pub(super) heard_at: Option<Duration>,
    /// When the last beat that it has echoed was sent. It had promised no newer tenure by then.
    pub(super) loyal_at: Option<Duration>,
    pub(super) last_error: Option<String>,
    /// It is in sync, and holds what may have been cleared and is not here. This is how the coordinator is to end.
    pub(super) has_better_claim: Option<EndReason>,
}

impl Feed {
    pub(super) fn new(cx: &Context, name: MemberName, entry: RosterEntry) -> Self {
        Self {
            name,
            entry,
            line: Line::Down { dial_at: cx.now },
            synced: None,
            needs_after: 0,
            silent_at: cx.now + cx.patience(),
            stalled_at: Duration::MAX,
            heard_at: None,
            loyal_at: None,
            last_error: None,
            has_better_claim: None,
        }
    }

    pub(super) fn connection(&self) -> Option<ConnectionId> {
        if let Line::Up { connection, .. } = self.line { Some(connection) } else { None }
    }

    fn stage(&mut self) -> Option<&mut Stage> {
        if let Line::Up { stage, .. } = &mut self.line { Some(stage) } else { None }
    }

    pub(super) fn is_rebuilding(&self) -> bool {
        matches!(self.line, Line::Up { stage: Stage::Snapshot { .. }, .. })
    }

    pub(super) fn is_outdated(&self) -> bool {
        matches!(self.line, Line::Up { stage: Stage::Outdated, .. })
    }

    /// Whether writes should stop waiting for this disk of the member's.
    pub(super) fn has_failed(&self, cx: &Context, disk: DiskId) -> bool {
        cx.now >= self.silent_at.min(self.stalled_at)
            || self.is_rebuilding()
            || self.is_outdated()
            || self.synced.is_some_and(|(own, _)| own != disk)
    }

    /// Its disk and how far that has synced, if it is taking entries.
    pub(super) fn progress(&self, cx: &Context) -> Option<(DiskId, u64)> {
        let is_fed = matches!(self.line, Line::Up { stage: Stage::Entries { .. }, .. });
        self.synced.filter(|(disk, _)| is_fed && !self.has_failed(cx, *disk))
    }

    /// Gives false if no dial is under way.
    pub(super) fn connected(
        &mut self,
        cx: &mut Context,
        connection: ConnectionId,
        tenure: Tenure,
        is_outdated: bool,
    ) -> bool {
        let is_wanted = matches!(self.line, Line::Dialling);
        if is_wanted {
            let (from, to, seat) = (cx.me().clone(), self.name.clone(), self.entry.seat);
            cx.send(connection, MemberFrame::Lead { from, tenure, to, seat });
            let stage = if is_outdated { Stage::Outdated } else { Stage::Greeting };
            (self.line, self.heard_at) = (Line::Up { connection, stage, beat_at: cx.now }, Some(cx.now));
            if is_outdated {
                self.last_error = Some("it runs an older release, and is sent nothing; upgrade tidepost there".into());
            }
        }
        is_wanted
    }

    pub(super) fn dial_failed(&mut self, cx: &mut Context, cause: String) {
        if matches!(self.line, Line::Dialling) {
            self.lose(cx, cause);
        }
    }

    pub(super) fn lose(&mut self, cx: &mut Context, cause: String) {
        self.connection().into_iter().for_each(|connection| cx.act(Action::Close(connection)));
        (self.line, self.last_error) = (Line::Down { dial_at: cx.now + cx.pulse() }, Some(cause));
        self.silent_at = self.silent_at.min(cx.now + GRACE);
    }

    pub(super) fn received(&mut self, cx: &mut Context, ledger: &Ledger, frames: Vec<MemberFrame>) {
        let connection = self.connection();
        for frame in frames {
            match frame {
                _ if self.connection() != connection => return,
                MemberFrame::Follow(holdings) if matches!(self.stage(), Some(Stage::Greeting)) => {
                    self.realign(cx, ledger, holdings)
                }
                MemberFrame::Follow(_) if self.is_outdated() => {}
                MemberFrame::Ack { synced, parts, clock_us } => self.acked(cx, synced, parts, clock_us),
                MemberFrame::Outranked(newer) => {
                    return cx.finish(EndReason::Deposed(format!("{} follows epoch {}", self.name, newer.epoch)));
                }
                MemberFrame::Refused(why) => return self.lose(cx, why),
                _ => return self.lose(cx, "it said something out of turn".into()),
            }
        }
    }

    fn realign(&mut self, cx: &mut Context, ledger: &Ledger, MemberDisk { disk, outline, cleared }: MemberDisk) {
        let (ours, Some(connection)) = (ledger.outline(cx), self.connection()) else { return };
        let common = cleared.and(ours.common(&outline));
        let has_diverged = cleared.is_some_and(|cleared| match common {
            Some(common) => common.number < cleared.number,
            // What lies before our journal cannot be compared. It is another history only after a forced recovery.
            None => {
                let forced_at = cx.charter().map_or(0, |charter| charter.forced_at);
                cleared.number >= ours.base().number || cleared.tenure.epoch <= forced_at
            }
        });
        let is_in_sync = cx.charter().is_some_and(|charter| charter.in_sync.get(&self.name) == Some(&disk));
        let next = |outline: &EpochIndex| Some(outline.stamp(common?.number + 1)?.tenure);
        // Of two branches only the older can have been cleared, and two members agree on which that is.
        let is_ahead = next(&outline).zip(next(&ours)).is_some_and(|(theirs, ours)| theirs < ours);
        let has_more = has_diverged && cleared.is_some_and(|cleared| cleared.number >= ours.base().number);
        if is_in_sync && (has_more || (is_ahead && cx.may_lack_its_end() && cx.cleared < ledger.first)) {
            self.has_better_claim =
                Some(if has_more { EndReason::RolledBack(self.name.clone()) } else { EndReason::Resigned });
            self.silent_at = cx.now + cx.patience();
            return;
        }
        let stage = match common.filter(|common| !has_diverged && ours.holds(*common) && outline.holds(*common)) {
            Some(LogId { number, .. }) => {
                (self.synced, self.needs_after) = (Some((disk, number)), number);
                Stage::Entries { sent: number, unacked: VecDeque::new(), is_reading: false }
            }
            None => {
                (self.synced, self.needs_after) = (None, cx.applied_number());
                cx.send(connection, MemberFrame::Rebuild { has_diverged });
                Stage::Snapshot { sent: 0, stored: 0, is_reading: false }
            }
        };
        self.line = Line::Up { connection, stage, beat_at: cx.now };
        (self.silent_at, self.stalled_at, self.last_error) = (cx.now + cx.patience(), Duration::MAX, None);
    }

    fn acked(&mut self, cx: &Context, number: u64, parts: u64, clock_us: Option<u64>) {
        self.heard_at = Some(cx.now);
        self.loyal_at = self.loyal_at.max(clock_us.map(Duration::from_micros));
        match &mut self.line {
            Line::Up { stage: Stage::Snapshot { stored, .. }, .. } => *stored = parts,
            Line::Up { stage: Stage::Entries { sent, unacked, .. }, .. } => {
                self.silent_at = cx.now + cx.patience();
                if let Some((_, synced)) =
                    self.synced.as_mut().filter(|(_, synced)| (synced + 1..=*sent).contains(&number))
                {
                    (*synced, self.needs_after) = (number, number);
                    unacked.retain(|(last, _)| *last > number);
                    self.stalled_at = if unacked.is_empty() { Duration::MAX } else { cx.now + STALL };
                }
            }
            _ => {}
        }
    }

    pub(super) fn read(&mut self, cx: &mut Context, entries: Entries) {
        if let Some(Stage::Entries { is_reading, .. }) = self.stage() {
            *is_reading = false;
            self.send(cx, entries);
        }
    }

    pub(super) fn part(&mut self, cx: &mut Context, part: SnapshotRead) {
        let Line::Up { connection, stage, .. } = &mut self.line else { return };
        let Stage::Snapshot { sent, is_reading, .. } = stage else { return };
        match part {
            SnapshotRead::Chunk(bytes) => {
                (*sent, *is_reading) = (*sent + 1, false);
                cx.send(*connection, MemberFrame::Chunk(bytes));
            }
            SnapshotRead::End(stamp) => {
                *stage = Stage::Greeting;
                cx.send(*connection, MemberFrame::Rebuilt(stamp));
            }
            SnapshotRead::Unreadable(why) => self.lose(cx, format!("its snapshot could not be read here: {why}")),
        }
    }

    fn send(&mut self, cx: &mut Context, entries: Entries) {
        if let Line::Up { connection, stage: Stage::Entries { sent, unacked, .. }, .. } = &mut self.line {
            *sent = entries.last().number;
            unacked.push_back((*sent, entries.bytes()));
            self.stalled_at = self.stalled_at.min(cx.now + STALL);
            cx.send(*connection, MemberFrame::Entries(entries));
        }
    }

    pub(super) fn work(&mut self, cx: &mut Context, ledger: &Ledger, spare: u64) {
        let is_dead = self.heard_at.is_some_and(|at| cx.now >= at + 2 * cx.patience());
        match &mut self.line {
            Line::Down { dial_at } if *dial_at <= cx.now => {
                self.line = Line::Dialling;
                cx.act(Action::Dial(self.name.clone(), self.entry.address.clone()));
            }
            Line::Up { .. } if is_dead => self.lose(cx, format!("it was silent for {:?}", 2 * cx.patience())),
            Line::Up { connection, beat_at, stage } => {
                let connection = *connection;
                let is_fed = matches!(stage, Stage::Entries { .. });
                let is_beat_due = *beat_at <= cx.now;
                if is_beat_due {
                    *beat_at = cx.now + cx.pulse();
                }
                if self.fill_window(cx, ledger) || is_beat_due {
                    let cleared = self.synced.filter(|_| is_fed).map_or(0, |(_, synced)| synced.min(cx.cleared));
                    cx.send(connection, MemberFrame::Heartbeat { clock_us: cx.now.as_micros() as u64, cleared, spare });
                }
            }
            _ => {}
        }
    }

    /// Tells whether it sent any entries.
    fn fill_window(&mut self, cx: &mut Context, ledger: &Ledger) -> bool {
        let mut has_sent = false;
        while let Line::Up { connection, stage, .. } = &mut self.line {
            match stage {
                Stage::Snapshot { sent, stored, is_reading } if !*is_reading && *sent < *stored + WINDOW_PARTS => {
                    *is_reading = true;
                    cx.act(Action::ReadSnapshot(*connection));
                }
                Stage::Entries { sent, unacked, is_reading }
                    if !*is_reading
                        && *sent < ledger.head()
                        && unacked.len() < WINDOW_BATCHES
                        && unacked.iter().map(|(_, bytes)| bytes).sum::<u64>() < WINDOW_BYTES =>
                {
                    if let Some(entries) = ledger.after(*sent) {
                        has_sent = true;
                        self.send(cx, entries);
                    } else if cx.journal_job.is_some() {
                        break;
                    } else if *sent < cx.journal.outline.base().number {
                        self.lose(cx, "it fell further behind than cluster.journal_bytes".into());
                    } else {
                        *is_reading = true;
                        cx.start_journal(JournalJob::Read { connection: *connection, after: *sent });
                    }
                }
                _ => break,
            }
        }
        has_sent
    }

    pub(super) fn due(&self, cx: &Context) -> Option<Duration> {
        let line = match self.line {
            Line::Down { dial_at: at } | Line::Up { beat_at: at, .. } => Some(at),
            Line::Dialling => None,
        };
        line.into_iter().chain(Some(self.silent_at).filter(|at| *at > cx.now)).min()
    }
}
