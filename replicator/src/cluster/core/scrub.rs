//! A cluster member's *scrub*: it reads the member's whole store in passes, and mends a damaged
//! *payload* (the bulk bytes to which a row refers) from another member. It does no I/O, and only
//! queues actions.
//!
//! A member asks those that it has a connection with, which are the standbys at the leader (the
//! coordinator) and the coordinator at a standby. A coordinator that is asked for a payload which
//! is damaged there too finds that out, and asks the others. So a sound copy at any member reaches
//! all. A copy is taken only if it matches the payload's checksum, and that checksum must be from
//! this store's history. A member that has diverged has other payloads at the same addresses, and
//! mending by its checksums would overwrite sound ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{Extent, PayloadCursor, PayloadScan};
use tidepost_wire::{MemberFrame, decode, encode};

use super::base::{CheckJob, CheckResult, DiskState, Effects, Env};
use crate::api::ClusterEvent;
use crate::server::core::ConnectionId;

/// The first pass begins at most this long after a start.
const FIRST_PASS_AFTER: Duration = Duration::from_secs(10 * 60);
/// After each step a routine pass rests for this many times as long as the step took.
const REST: u32 = 19;
/// The longest rest after one step.
const LONGEST_REST: Duration = Duration::from_secs(60);
/// How often the payloads on which a reader has failed are looked at. It is also the pause after a
/// job has failed.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// How long after the last answer the payloads that stay damaged are read and asked for again.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// A member that does not answer within this time is taken to have no copy of anything.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// The most damaged payloads that are remembered. Each mending leads to a pass that finds more.
const MOST_DAMAGED: usize = 1024;

/// The connections to other members.
pub(super) struct Others {
    pub(super) all: Vec<ConnectionId>,
    /// Those to members whose journals have been found to agree with this one's.
    pub(super) aligned: Vec<ConnectionId>,
}

/// A payload that is damaged here.
struct Damage {
    extent: Extent,
    /// The connections on which no sound copy came.
    lacking: BTreeSet<ConnectionId>,
}

/// A pass that is under way.
struct Pass {
    began_at: Duration,
    cursor: PayloadCursor,
}

/// The request for a copy that has not been dealt with.
struct Request {
    connection: ConnectionId,
    extent: Extent,
    sent_at: Duration,
    /// The copy, from its arrival until the disk is free for it.
    copy: Option<Bytes>,
}

/// One member's scrub.
pub(super) struct Scrub {
    started_at: Duration,
    pass: Option<Pass>,
    /// When the last whole pass began and ended.
    last_pass: Option<(Duration, Duration)>,
    /// A pass must begin at or after this time, because the store was mended or replaced then.
    changed_at: Option<Duration>,
    /// When the job that is under way began.
    job_began_at: Duration,
    /// A routine pass takes no step before this time.
    rests_until: Duration,
    /// No job but one for another member begins before this time, since one has failed.
    paused_until: Duration,
    look_at: Duration,
    retry_at: Duration,
    damaged: Vec<Damage>,
    request: Option<Request>,
    /// The payload that each other member waits for.
    wanted: BTreeMap<ConnectionId, Extent>,
}

impl Scrub {
    pub(super) fn new(now: Duration) -> Self {
        Self {
            started_at: now,
            pass: None,
            last_pass: None,
            changed_at: None,
            job_began_at: now,
            rests_until: now,
            paused_until: now,
            look_at: now + LOOK_EVERY,
            retry_at: now,
            damaged: Vec::new(),
            request: None,
            wanted: BTreeMap::new(),
        }
    }

    /// The number of payloads that are known to be damaged.
    pub(super) fn damaged(&self) -> usize {
        self.damaged.len()
    }

    /// When the last whole pass began, if nothing was mended since, and none of these connections
    /// has yet to be asked for what is damaged.
    pub(super) fn checked_from(&self, others: &[ConnectionId]) -> Option<Duration> {
        let (began_at, _) = self.last_pass?;
        let is_settled = self.changed_at <= Some(began_at) && self.next_to_ask(others).is_none();
        is_settled.then_some(began_at)
    }

    fn next_to_ask(&self, others: &[ConnectionId]) -> Option<(ConnectionId, Extent)> {
        self.damaged.iter().find_map(|Damage { extent, lacking }| {
            Some((*others.iter().find(|other| !lacking.contains(other))?, *extent))
        })
    }

    /// Takes the frames that are about payloads out of those that have come.
    pub(super) fn take_frames(
        &mut self,
        now: Duration,
        connection: ConnectionId,
        frames: &mut Vec<MemberFrame>,
    ) {
        let is_ours = |frame: &mut _| {
            matches!(frame, MemberFrame::WantPayload { .. } | MemberFrame::Payload { .. })
        };
        for frame in frames.extract_if(.., is_ours) {
            match frame {
                MemberFrame::WantPayload { extent } => {
                    self.wanted.extend(decode(&extent).ok().map(|extent| (connection, extent)));
                }
                MemberFrame::Payload { extent, bytes } => {
                    if let Ok(extent) = decode(&extent) {
                        self.answered(now, connection, extent, bytes);
                    }
                }
                _ => {}
            }
        }
    }

    fn answered(&mut self, now: Duration, from: ConnectionId, extent: Extent, copy: Option<Bytes>) {
        let Some(request) = &mut self.request else { return };
        if (request.connection, request.extent) != (from, extent) {
            return;
        }
        match copy {
            Some(copy) => request.copy = Some(copy),
            None => self.found_lacking(now, from, Some(extent)),
        }
    }

    /// Ends the request, since this connection gives no copy of that payload, or of any.
    fn found_lacking(&mut self, now: Duration, connection: ConnectionId, extent: Option<Extent>) {
        for damage in &mut self.damaged {
            if extent.is_none_or(|extent| extent == damage.extent) {
                damage.lacking.insert(connection);
            }
        }
        self.request = None;
        self.retry_at = now + RETRY_AFTER;
    }

    fn note_damage(&mut self, out: &mut Effects, extents: Vec<Extent>) {
        for extent in extents {
            let is_new = self.damaged.iter().all(|damage| damage.extent != extent);
            if is_new && self.damaged.len() < MOST_DAMAGED {
                self.damaged.push(Damage { extent, lacking: BTreeSet::new() });
                out.report(ClusterEvent::Damaged(extent.to_string()));
            }
        }
    }

    pub(super) fn job_done(&mut self, now: Duration, out: &mut Effects, result: CheckResult) {
        match result {
            CheckResult::Scanned(PayloadScan { damaged, next }) => {
                self.note_damage(out, damaged);
                self.rests_until = now + ((now - self.job_began_at) * REST).min(LONGEST_REST);
                let Some(Pass { began_at, .. }) = self.pass.take() else { return };
                match next {
                    Some(cursor) => self.pass = Some(Pass { began_at, cursor }),
                    None => self.last_pass = Some((began_at, now)),
                }
            }
            CheckResult::Rechecked(damaged) => self.note_damage(out, damaged),
            CheckResult::Retried(damaged) => {
                self.damaged.retain(|damage| damaged.contains(&damage.extent));
                self.damaged.iter_mut().for_each(|damage| damage.lacking.clear());
                self.note_damage(out, damaged);
            }
            CheckResult::Fetched { to, extent, bytes, damaged } => {
                self.note_damage(out, damaged);
                out.send(to, MemberFrame::Payload { extent: encode(&extent), bytes });
            }
            CheckResult::Mended(extent) => {
                self.damaged.retain(|damage| damage.extent != extent);
                self.request = None;
                self.changed_at = Some(now);
                out.report(ClusterEvent::Mended(extent.to_string()));
            }
            CheckResult::BadCopy(from, extent) => self.found_lacking(now, from, Some(extent)),
            CheckResult::Failed(cause) => {
                self.request = None;
                self.paused_until = now + LOOK_EVERY;
                out.report(ClusterEvent::ScrubFailed(cause));
            }
        }
    }

    /// Asks one of `others` for a copy, and starts the next job. A snapshot waits for a pass that
    /// begins at or after `awaited_since`, which therefore takes no rest.
    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        out: &mut Effects,
        others: &Others,
        awaited_since: Option<Duration>,
    ) {
        let now = env.now;
        self.wanted.retain(|connection, _| others.all.contains(connection));
        if disk.applied().is_none() {
            for (to, extent) in std::mem::take(&mut self.wanted) {
                out.send(to, MemberFrame::Payload { extent: encode(&extent), bytes: None });
            }
            *self = Self { changed_at: Some(now), ..Self::new(now) };
            return;
        }
        if disk.is_checking() {
            return;
        }
        self.ask(now, out, &others.all);
        if let Some(job) = self.next_job(env, &others.aligned, awaited_since) {
            self.job_began_at = now;
            disk.start_check(out, job);
        }
    }

    fn ask(&mut self, now: Duration, out: &mut Effects, others: &[ConnectionId]) {
        if let Some(Request { connection, sent_at, copy: None, .. }) = self.request {
            if now >= sent_at + ANSWER_TIMEOUT {
                self.found_lacking(now, connection, None);
            } else if !others.contains(&connection) {
                self.request = None;
            }
        }
        if self.request.is_none()
            && now >= self.paused_until
            && let Some((connection, extent)) = self.next_to_ask(others)
        {
            out.send(connection, MemberFrame::WantPayload { extent: encode(&extent) });
            self.request = Some(Request { connection, extent, sent_at: now, copy: None });
        }
    }

    fn next_job(
        &mut self,
        env: Env<'_>,
        aligned: &[ConnectionId],
        awaited_since: Option<Duration>,
    ) -> Option<CheckJob> {
        let now = env.now;
        if let Some((to, extent)) = self.wanted.pop_first() {
            return Some(CheckJob::Fetch { to, extent, shares_history: aligned.contains(&to) });
        }
        if let Some(request) = &mut self.request
            && let Some(copy) = request.copy.take()
        {
            return Some(CheckJob::Mend(request.connection, request.extent, copy));
        }
        if now < self.paused_until {
            return None;
        }
        if !self.damaged.is_empty() && self.request.is_none() && now >= self.retry_at {
            self.retry_at = now + RETRY_AFTER;
            return Some(CheckJob::Retry(self.damaged.iter().map(|each| each.extent).collect()));
        }
        if now >= self.look_at {
            self.look_at = now + LOOK_EVERY;
            return Some(CheckJob::Recheck);
        }
        self.next_step(env, awaited_since)
    }

    fn next_step(&mut self, env: Env<'_>, awaited_since: Option<Duration>) -> Option<CheckJob> {
        let every = env.settings.scrub_every;
        let routine_at = match self.last_pass {
            Some((_, ended_at)) => ended_at.saturating_add(every),
            None => self.started_at + every.min(FIRST_PASS_AFTER),
        };
        let needed_from = awaited_since.max(self.changed_at);
        let is_needed = self.last_pass.map(|(began_at, _)| began_at) < needed_from;
        let is_urgent = is_needed && awaited_since.is_some();
        // A pass that began too early is of no use to the snapshot.
        self.pass.take_if(|pass| is_urgent && Some(pass.began_at) < needed_from);
        if self.pass.is_none() && (is_needed || env.now >= routine_at) {
            self.pass = Some(Pass { began_at: env.now, cursor: PayloadCursor::default() });
        }
        let pass = self.pass.as_ref().filter(|_| is_urgent || env.now >= self.rests_until)?;
        Some(CheckJob::Scan(pass.cursor.clone()))
    }
}
