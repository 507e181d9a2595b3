//! Signs of life that travel through relays.
//!
//! A relay says how old a beat is, and could lie. So each beat has its author's monotonic clock, and one that comes
//! later by that clock than the earliest did is that much older, whatever is said. No wall clocks are compared.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::MeshTables;
use tidepost_wire::{Body, Heartbeat, Serial, ServerName};

use super::stock::MeshState;
use crate::server::core::base::Env;

/// There are this many beats in the shortest time after which someone takes this server for expired.
const BEATS: u32 = 4;
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
/// Two clocks may drift apart by one part in this many.
const DRIFT: i128 = 1000;
/// If the wall clock moves this far against the monotonic one, the latter may have stood still, as during a suspend.
const LEAP_MS: u128 = 2000;

struct Heard {
    run: Serial,
    /// The least that our clock has been ahead of its clock, and when a beat last came.
    lead_ms: i128,
    at: Duration,
    /// How old the newest was then, if that is known.
    age: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Heartbeats {
    heard: BTreeMap<ServerName, Heard>,
    /// Our own run, with the lead of the wall clock when it began.
    run: Option<(Serial, i128)>,
    next_at: Duration,
}

impl Heartbeats {
    /// A beat has risen.
    pub(super) fn heard(&mut self, env: &Env, author: &ServerName, beat: &Heartbeat, age_ms: Option<u64>) {
        let (now, before) = (env.elapsed(), self.age(env, author));
        let lead_ms = now.as_millis() as i128 - i128::from(beat.clock_ms);
        let least = match self.heard.get(author).filter(|heard| heard.run == beat.run) {
            Some(heard) => lead_ms.min(heard.lead_ms + (now - heard.at).as_millis() as i128 / DRIFT),
            None => {
                // It has started, and knows of nobody's life.
                self.next_at = self.next_at.min(now);
                lead_ms
            }
        };
        let age = age_ms.map(|said| Duration::from_millis(said.max((lead_ms - least).try_into().unwrap_or(u64::MAX))));
        let age = age.into_iter().chain(before).min();
        self.heard.insert(author.clone(), Heard { run: beat.run, lead_ms: least, at: now, age });
    }

    /// The newest has come by another way, which may know its age better. After a restart that proves nothing.
    pub(super) fn heard_again(&mut self, env: &Env, author: &ServerName, beat: &Heartbeat, age_ms: Option<u64>) {
        if self.heard.get(author).is_some_and(|heard| heard.run == beat.run && heard.age.is_none()) {
            self.heard(env, author, beat, age_ms);
        }
    }

    /// The time since the server is last known to have run.
    pub(super) fn age(&self, env: &Env, server: &ServerName) -> Option<Duration> {
        let heard = self.heard.get(server)?;
        Some(heard.age?.saturating_add(env.elapsed() - heard.at))
    }
}

impl MeshState {
    pub(super) fn beat_due(&self) -> Option<Duration> {
        (!self.pairs.is_empty()).then_some(self.beats.next_at)
    }

    pub(super) fn beat_if_due(&mut self, tables: &mut MeshTables, env: &Env) {
        let (now, me) = (env.elapsed(), env.name().clone());
        if self.beat_due().is_none_or(|due| due > now) {
            return;
        }
        let lead_ms = i128::from(env.now.wall.0) - now.as_millis() as i128;
        let run = self.beats.run.filter(|(_, then)| then.abs_diff(lead_ms) < LEAP_MS);
        let (run, _) = *self.beats.run.insert(run.unwrap_or_else(|| (tables.next_serial(env.now.wall), lead_ms)));
        let beat = Heartbeat { run, clock_ms: now.as_millis() as u64 };
        self.board.post_again(Body::Heartbeat(beat));
        self.beats.heard(env, &me, &beat, Some(0));
        let ours = env
            .settings
            .peers
            .iter()
            .filter(|(name, _)| self.pairs.has_member(name))
            .map(|(_, peer)| peer.link.expire_after);
        let theirs = self
            .ends
            .keys()
            .filter_map(|end| self.board.terms(end, &me))
            .map(|terms| Duration::from_millis(terms.expire_after_ms));
        let shortest = ours.chain(theirs).min().unwrap_or(env.settings.link.expire_after);
        self.beats.next_at = now.saturating_add((shortest / BEATS).max(SHORTEST_WAIT));
    }

    /// Someone may want beats more often now.
    pub(super) fn beat_soon(&mut self) {
        self.beats.next_at = Duration::ZERO;
    }
}
