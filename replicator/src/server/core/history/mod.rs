//! Adding runs to a stream's history, whichever way they came.

mod broken;
mod fold;
mod gap;
mod signed;

pub(crate) use self::broken::{broken, mark_broken, stand_by_own_branch, unbreak};
pub(crate) use self::fold::{Refolding, fold_run, is_spent, refold};
pub(crate) use self::gap::skip_to;
pub(crate) use self::signed::{SignedRun, signed};
