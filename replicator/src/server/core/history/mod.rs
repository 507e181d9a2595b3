//! Adding runs to a stream's committed history, whichever way they came.
//!
//! A run is consecutive deltas (writes) that one server submitted to one stream. The stream's host,
//! the server that orders it, signs a commit notice for each run. Hosts, followers, relays and
//! recovery all use this folder, so each rule is written once.
//!
//! - `signed` checks a run's commit notice and its author's signature.
//! - `classify` finds whether a run is next, a repeat, beyond a gap or a fork.
//! - `commit` adds a run to the history.
//! - `apply_state` replays an embedding program's state machine on received runs.
//! - `broken` stops a stream whose history has forked, and lets it go on again.
//!
//! A run from another server must be verified and classified before it is committed, and the caller
//! does those steps in that order. The folder writes only the store's open transaction, and sends
//! nothing to a peer. Of the server's core, it imports only `base`.

mod apply_state;
mod broken;
mod classify;
mod commit;
mod signed;
#[cfg(test)]
pub(crate) mod testing;

pub(crate) use self::apply_state::{StateReplay, is_apply_budget_spent, replay_state};
pub(crate) use self::broken::{broken, has_diverged, keep_own_branch, mark_broken, unbreak};
pub(crate) use self::classify::{Arriving, Fit, Identity, classify};
pub(crate) use self::commit::{Gap, Received, Source, commit_run, move_head};
pub(crate) use self::signed::{SignedRun, verify_runs};
