//! Keeping old idempotency keys small, and removing those that are older than a rule's `key_age`.
//!
//! [`KeyUpkeep`] makes passes of bounded steps over the streams hosted here, and has the store
//! *sweep* the keys of those that a retention rule matches. The keys of other streams are swept
//! only when an operator asks: they are small beside the records, and an unswept key is quicker to
//! look up.

use std::time::Duration;

use tidepost_queues::{HostTables, KeyPolicy, KeySalt, KeySweep, Packing, Result, Store};
use tidepost_wire::{Hash, Position, StreamName};

use crate::server::core::base::Env;

/// The most streams that one step looks at.
const STREAMS_PER_STEP: usize = 256;
/// The shortest pause between two passes.
const PAUSE: Duration = Duration::from_secs(1);
/// The extra pause for each stream, so that passes take little time however many streams there are.
const PAUSE_PER_STREAM: Duration = Duration::from_millis(1);
/// A server that has committed no history for this long has time to pack keys eagerly.
const IDLE_AFTER: Duration = Duration::from_secs(10);

/// The job that sweeps keys. Its state is only in memory.
#[derive(Default)]
pub(super) struct KeyUpkeep {
    /// The salt for the streams whose keys are first packed before the next start.
    salt: KeySalt,
    pass: Option<Pass>,
    /// The start of the next pass, on the monotonic clock.
    next_at: Duration,
    /// The end of the list of all committed history when the last pass began.
    position: Position,
    /// When `position` last changed, on the monotonic clock.
    moved_at: Duration,
}

/// One pass over the streams that this server hosts.
struct Pass {
    packing: Packing,
    /// The last stream that has been looked at.
    after: Option<StreamName>,
    streams_seen: u32,
    /// The sweep of the stream `after`, while that is under way.
    sweep: Option<KeySweep>,
}

impl KeyUpkeep {
    /// `seed` must be secret.
    pub(super) fn new(seed: &[u8; 32]) -> Self {
        // No server's name has a zero byte, so no lane id is derived from the same input.
        let salt = KeySalt(Hash::of(&[&seed[..], b"\0key salt"].concat()).prefix());
        Self { salt, ..Self::default() }
    }

    /// Begins a pass that packs all the keys of every stream, in the place of any other.
    pub(super) fn request(&mut self) {
        self.pass = Some(Pass::new(Packing::Complete));
    }

    pub(super) fn is_in_a_pass(&self) -> bool {
        self.pass.is_some()
    }

    /// When [`KeyUpkeep::step`] next has something to do.
    pub(super) fn due(&self, env: &Env) -> Option<Duration> {
        if self.is_in_a_pass() {
            return Some(Duration::ZERO);
        }
        (!env.settings.retention.is_empty()).then_some(self.next_at)
    }

    /// Takes one step of a pass, if one is under way or due.
    pub(super) fn step(&mut self, tables: &mut HostTables, env: &Env) -> Result<()> {
        if self.due(env).is_none_or(|due| due > env.elapsed()) {
            return Ok(());
        }
        let mut pass = self.pass.take().unwrap_or_else(|| self.begin_pass(tables, env.elapsed()));
        // Batches that a recovery applies again must meet the keys as those are now.
        let may_sweep = tables.is_past_recovery();
        let has_more = may_sweep && pass.step(tables, env, self.salt)?;
        self.next_at = env.elapsed() + PAUSE + PAUSE_PER_STREAM * pass.streams_seen;
        self.pass = has_more.then_some(pass);
        Ok(())
    }

    fn begin_pass(&mut self, store: &Store, now: Duration) -> Pass {
        if self.position != store.position() {
            self.position = store.position();
            self.moved_at = now;
        }
        let is_idle = now >= self.moved_at + IDLE_AFTER;
        Pass::new(if is_idle { Packing::Eager } else { Packing::Thrifty })
    }
}

impl Pass {
    fn new(packing: Packing) -> Self {
        Self { packing, after: None, streams_seen: 0, sweep: None }
    }

    /// Takes a step, and returns whether the pass needs another.
    fn step(&mut self, tables: &mut HostTables, env: &Env, salt: KeySalt) -> Result<bool> {
        if let Some(sweep) = &mut self.sweep {
            if !tables.sweep_keys(sweep)? {
                self.sweep = None;
            }
            return Ok(true);
        }
        let rows = tables.streams_of(env.name(), self.after.as_ref(), STREAMS_PER_STEP)?;
        for row in &rows {
            self.after = Some(row.stream.name.clone());
            self.streams_seen += 1;
            let rule = env.settings.rule_for(&row.stream);
            if rule.is_none() && self.packing != Packing::Complete {
                continue;
            }
            let key_age = rule.and_then(|rule| rule.key_age);
            let policy = KeyPolicy { packing: self.packing, key_age, now: env.steady(), salt };
            self.sweep = tables.begin_key_sweep(&row.stream, &row.state, policy)?;
            if self.sweep.is_some() {
                return Ok(true);
            }
        }
        Ok(rows.len() == STREAMS_PER_STEP)
    }
}
