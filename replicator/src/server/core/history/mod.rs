//! Taking runs into a stream's history, whichever way they came.
//!
//! A run is some consecutive deltas of one origin for one stream. The host, the follower, the mesh
//! and recovery all use this folder, so each rule here is written once: `signed` checks a run's
//! commit notice, `classify` compares the run with the local history, and `commit` adds it.
//! `apply_state` keeps an `Apply`'s state in step with received runs, and `broken` stops a stream
//! that has forked. The folder writes the history tables, and sends nothing to a peer.

mod apply_state;
mod broken;
mod classify;
mod commit;
mod signed;
#[cfg(test)]
pub(crate) mod testing;

pub(crate) use self::apply_state::{Refolding, is_apply_budget_spent, refold};
pub(crate) use self::broken::{broken, has_diverged, mark_broken, stand_by_own_branch, unbreak};
pub(crate) use self::classify::{Arriving, Fit, Identity, classify};
pub(crate) use self::commit::{Gap, Received, Source, commit_run, move_head};
pub(crate) use self::signed::{SignedRun, signed};
