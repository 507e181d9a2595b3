//! Folding old *lanes*, so that restarts do not add rows for ever. A lane is the numbered deltas
//! (writes) from one start of a server, its *origin*, to one *host*.
//!
//! [`LaneUpkeep`] makes passes of bounded steps. As an origin, this server folds the receipts and
//! lanes of the deltas that it no longer keeps. As a host, it lets each origin have
//! [`UNFOLDED_LANES`] lanes with rows of their own, and beyond that folds all whose deltas have
//! their outcomes. It need not wait until the origin has those, since it can sign them again. It
//! also deletes what a recovery has noted of a lane, once that is of no more use.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::{LaneFolding, ReceiptTables, Result, Store};
use tidepost_wire::{LaneId, ServerName};

use crate::server::core::base::Env;

/// The most lanes of one origin that a host leaves unfolded, unless they wait for outcomes.
const UNFOLDED_LANES: usize = 64;
/// The most lanes that one step looks at.
const LANES_SEEN: usize = 256;
/// The most lanes that one step folds.
const LANES_FOLDED: usize = 16;
/// The pause between two passes.
const PAUSE: Duration = Duration::from_secs(60);
/// The pause between two passes that look at what recoveries have noted.
const RECOVERED_PAUSE: Duration = Duration::from_secs(600);

/// The job that folds lanes. Its state is only in memory.
#[derive(Default)]
pub(super) struct LaneUpkeep {
    pass: Option<Pass>,
    /// The earliest start of the next pass, on the monotonic clock.
    next_at: Duration,
    /// The earliest start of a pass that looks at what recoveries have noted.
    recovered_at: Duration,
    /// Whether nothing has been written since the last pass began, so that none is needed.
    is_clean: bool,
}

/// One pass over the sent logs, and then over the lanes that this server hosts.
#[derive(Default)]
struct Pass {
    /// Whether an operator has asked for the pass. It then folds every lane that it can without
    /// losing a signature that an origin waits for.
    is_requested: bool,
    /// The hosts whose sent logs are still to be looked at.
    sent_logs: Vec<ServerName>,
    /// The lane from which the records of recovered runs are still to be looked at.
    recovered_from: Option<LaneId>,
    /// The last hosted lane that has been looked at.
    after: Option<LaneId>,
    /// The number of lanes that each origin has been seen to have.
    counts: BTreeMap<ServerName, usize>,
    /// The origins that have too many lanes.
    crowded: BTreeSet<ServerName>,
    /// Whether an origin became crowded after some of its lanes had been passed over.
    must_repeat: bool,
}

impl LaneUpkeep {
    /// Begins a pass for an operator, in the place of any other.
    pub(super) fn request(&mut self, store: &Store) -> Result<()> {
        let recovered_from = Some(LaneId(0));
        self.pass = Some(Pass { is_requested: true, recovered_from, ..Pass::new(store)? });
        Ok(())
    }

    pub(super) fn is_in_a_pass(&self) -> bool {
        self.pass.is_some()
    }

    /// When [`LaneUpkeep::step`] next has something to do.
    pub(super) fn due(&self) -> Option<Duration> {
        if self.is_in_a_pass() {
            return Some(Duration::ZERO);
        }
        (!self.is_clean).then_some(self.next_at)
    }

    /// Takes one step of a pass, if one is under way or due.
    pub(super) fn step(&mut self, store: &mut Store, env: &Env) -> Result<()> {
        self.is_clean &= store.is_synced();
        if self.due().is_none_or(|due| due > env.elapsed()) {
            return Ok(());
        }
        let mut pass = match self.pass.take() {
            Some(pass) => pass,
            None => {
                self.is_clean = true;
                let mut pass = Pass::new(store)?;
                if store.has_recovered() && self.recovered_at <= env.elapsed() {
                    self.recovered_at = env.elapsed() + RECOVERED_PAUSE;
                    pass.recovered_from = Some(LaneId(0));
                }
                pass
            }
        };
        if pass.step(store, env)? {
            self.pass = Some(pass);
        }
        self.next_at = env.elapsed() + PAUSE;
        Ok(())
    }
}

impl Pass {
    fn new(store: &Store) -> Result<Self> {
        let outboxes = store.outboxes()?.into_iter();
        let has_dropped = outboxes.filter(|(_, cursors)| cursors.floor.deltas > 0);
        Ok(Self { sent_logs: has_dropped.map(|(host, _)| host).collect(), ..Self::default() })
    }

    /// Takes a step, and returns whether the pass needs another.
    fn step(&mut self, store: &mut Store, env: &Env) -> Result<bool> {
        for _ in 0..LANES_SEEN {
            let Some(host) = self.sent_logs.last() else { break };
            if store.origin().fold_below_floor(host)? {
                return Ok(true);
            }
            self.sent_logs.pop();
        }
        if !self.sent_logs.is_empty() {
            return Ok(true);
        }
        // A batch that a recovery has got back has no receipt yet to show that it waits.
        if !store.is_past_recovery() {
            return Ok(false);
        }
        if let Some(from) = self.recovered_from {
            self.recovered_from = store.recovery().clear_spent_runs(from)?;
            return Ok(true);
        }
        if self.fold_hosted(&mut store.receipts(), env)? {
            return Ok(true);
        }
        self.after = None;
        self.counts.clear();
        Ok(std::mem::take(&mut self.must_repeat))
    }

    /// Goes on through the lanes that this server hosts. Returns whether there may be more.
    fn fold_hosted(&mut self, tables: &mut ReceiptTables, env: &Env) -> Result<bool> {
        let lanes = tables.unfolded_lanes(self.after, LANES_SEEN)?;
        let mut tried = 0;
        for (id, lane) in &lanes {
            if lane.host == *env.name() {
                // Release 0.1.0 retired a host's receipts with their signatures.
                if tables.fold_signed_range(id.delta(u64::MAX))? {
                    return Ok(true);
                }
                let is_due = self.crowded.contains(&lane.origin)
                    || (self.is_requested && !tables.has_recent_receipts(*id)?);
                if is_due {
                    if tried == LANES_FOLDED || tables.fold_lane(*id)? == LaneFolding::Partly {
                        return Ok(true);
                    }
                    tried += 1;
                } else {
                    self.count(&lane.origin);
                }
            }
            self.after = Some(*id);
        }
        Ok(lanes.len() == LANES_SEEN)
    }

    /// Counts a lane that stays unfolded.
    fn count(&mut self, origin: &ServerName) {
        let count = self.counts.entry(origin.clone()).or_default();
        *count += 1;
        if *count > UNFOLDED_LANES {
            self.must_repeat |= self.crowded.insert(origin.clone());
        }
    }
}
