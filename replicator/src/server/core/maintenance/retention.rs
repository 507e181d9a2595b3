//! Trimming, by an operator's word or by the rules. Neither takes what a follower still needs, unless it is forced.

use std::mem;
use std::time::Duration;

use tidepost_queues::{Result, StoreError, StreamRow};
use tidepost_wire::{Place, Position, ServerName, StreamRef};

use crate::api::{HeldTrim, RetentionRule, Trimmed};
use crate::server::core::Core;
use crate::server::core::base::{Reply, Ticket};
use crate::server::core::peer::Peer;

/// One step looks at this many streams, or until it has read this many runs.
const STREAMS: usize = 256;
const RUNS: usize = 4096;
/// Between passes, and more for each stream, so that the rules take little of the time however many there are.
const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_FOR_EACH: Duration = Duration::from_millis(1);
const HELD_LISTED: usize = 100;

/// Passes over all streams.
#[derive(Default)]
pub(crate) struct Sweep {
    after: Option<StreamRef>,
    next_at: Duration,
    streams: u32,
    /// Whether this pass has left a stream that may be over its limit.
    is_partial: bool,
    /// The passes that left none.
    ended: u64,
    /// From the last pass, and from this one so far.
    pub(crate) held: Vec<HeldTrim>,
    holding: Vec<HeldTrim>,
}

impl Sweep {
    /// Begins a pass at once, and gives the number of those that will have ended with it.
    pub(crate) fn restart(&mut self) -> u64 {
        *self = Self { ended: self.ended, ..Self::default() };
        self.ended + 1
    }
}

impl Core {
    pub(crate) fn trim(
        &mut self,
        ticket: Ticket,
        stream: StreamRef,
        through: u64,
        force: bool,
        dry_run: bool,
    ) -> Result<()> {
        let (store, head) = (&self.store, self.head(&stream, false)?);
        let place = head.committed.mark.place;
        let through = through.min(place.version);
        let gone: u64 = head.missing.versions().map(|(after, end, _)| end.min(through).saturating_sub(after)).sum();
        let position = store.position_through(&stream, Place { version: through, index: 0, ..place })?;
        let needed_by = if through > gone { self.followers_that_need(&stream, position).collect() } else { Vec::new() };
        let trimmed = Trimmed { records: through - gone, needed_by };
        if dry_run || through == 0 || !(force || trimmed.needed_by.is_empty()) {
            self.out.reply(&self.store, ticket, Reply::Trimmed(trimmed));
        } else if self.may_write() {
            self.store.history().trim(&stream, through, position)?;
            self.out.publish_change(&self.store, &stream);
            self.reply_after_chores(ticket, Reply::Trimmed(trimmed));
        } else {
            self.out.reply(&self.store, ticket, Reply::Unknown);
        }
        Ok(())
    }

    fn followers_that_need(&self, stream: &StreamRef, position: Position) -> impl Iterator<Item = ServerName> {
        let followers = self.peers.iter().filter(|_| stream.host == *self.env.name());
        let needs = move |name, peer: &Peer| {
            // With no link, its lag counts from the first run that it lacks, which may be of another stream.
            let has_copied =
                || peer.exchange().is_none() && self.mesh.has_copied(&self.store, &self.env, name, stream, position);
            peer.queues.lag.needs(&stream.name, position) && !has_copied()
        };
        followers.filter(move |(name, peer)| needs(name, peer)).map(|(name, _)| name.clone())
    }

    pub(crate) fn sweep_due(&self) -> Option<Duration> {
        let has_work = !self.env.settings.retention.is_empty() && self.store.is_ordering();
        // What a partial pass has trimmed is erased before the next one goes on.
        (has_work && (!self.sweep.is_partial || self.store.is_synced())).then_some(self.sweep.next_at)
    }

    pub(crate) fn has_swept(&self, passes: u64) -> bool {
        self.sweep.ended >= passes || self.env.settings.retention.is_empty() || !self.store.is_ordering()
    }

    pub(crate) fn apply_rules(&mut self) -> Result<()> {
        let now = self.env.elapsed();
        if self.env.settings.retention.is_empty() || !self.store.is_ordering() || now < self.sweep.next_at {
            return Ok(());
        }
        let (rows, mut runs) = (self.store.streams_after(self.sweep.after.as_ref(), STREAMS)?, RUNS);
        if self.sweep.after.is_none() {
            self.sweep.is_partial = false;
        }
        let is_last = rows.len() < STREAMS;
        for row in rows {
            if let Some(rule) = self.env.settings.retention.iter().find(|rule| rule.matches(&row.stream)).cloned() {
                self.limit(&row, &rule, &mut runs)?;
            }
            (self.sweep.after, self.sweep.streams) = (Some(row.stream), self.sweep.streams + 1);
            if runs == 0 {
                self.sweep.is_partial = true;
                return Ok(());
            }
        }
        if is_last {
            let sweep = &mut self.sweep;
            let pause = PAUSE + PAUSE_FOR_EACH * mem::take(&mut sweep.streams);
            (sweep.after, sweep.held) = (None, mem::take(&mut sweep.holding));
            (sweep.next_at, sweep.ended) =
                if sweep.is_partial { (now, sweep.ended) } else { (now + pause, sweep.ended + 1) };
        }
        Ok(())
    }

    /// Trims whole runs. A limit on size leaves the newest, however large it is.
    fn limit(
        &mut self,
        StreamRow { stream, state, bytes }: &StreamRow,
        rule: &RetentionRule,
        runs: &mut usize,
    ) -> Result<()> {
        let (store, now, head) = (&self.store, self.env.steady(), state.mark.place);
        let is_over = |bytes: u64, time| {
            rule.max_bytes.is_some_and(|most| bytes > most) || rule.max_age.is_some_and(|most| now.since(time) > most)
        };
        let (mut place, mut bytes) = (store.missing(stream)?.floor(), *bytes);
        let oldest = (place.version < head.version).then(|| store.oldest_after(stream, place)).transpose()?.flatten();
        let Some((oldest, _)) = oldest.filter(|(_, time)| is_over(bytes, *time)) else { return Ok(()) };
        if store.is_erasing(stream)? {
            self.sweep.is_partial = true;
            return Ok(());
        }
        let (floor, mut last, mut is_damaged) = (place.version, oldest, false);
        let mut held_by = self.followers_that_need(stream, oldest).next();
        'runs: while held_by.is_none()
            && let positions @ [_, ..] = &store.history_after(stream, place, *runs)?[..]
        {
            for position in positions {
                let entry = match store.history_if_kept(*position) {
                    Ok(Some(entry)) => entry,
                    // The next pass goes on from beyond it, once its bytes no longer count.
                    Err(StoreError::Damaged(_)) if store.is_given_up(stream, *position)? => {
                        place = store.missing(stream)?.skip(place);
                        (last, self.sweep.is_partial) = (store.position_through(stream, place)?, place.version > floor);
                        break 'runs;
                    }
                    Err(StoreError::Damaged(_)) => {
                        is_damaged = true;
                        break 'runs;
                    }
                    Ok(None) => break 'runs,
                    Err(error) => return Err(error),
                };
                if !is_over(if entry.run.after.place < head { bytes } else { 0 }, entry.time) {
                    break 'runs;
                }
                held_by = self.followers_that_need(stream, *position).next();
                if held_by.is_some() {
                    break 'runs;
                }
                (place, last, bytes) =
                    (entry.run.after.place, *position, bytes.saturating_sub(entry.run.payload.length()));
                *runs -= 1;
            }
        }
        if (held_by.is_some() || is_damaged) && self.sweep.holding.len() < HELD_LISTED {
            self.sweep.holding.push(HeldTrim { stream: stream.clone(), follower: held_by });
        }
        if place.since == head.since && place.version > floor {
            self.store.history().trim(stream, place.version, last)?;
            self.out.publish_change(&self.store, stream);
        }
        Ok(())
    }
}
