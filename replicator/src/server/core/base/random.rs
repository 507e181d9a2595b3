//! Seeded random numbers, for timer jitter and for ids that need not be secret.
//!
//! The server's runtime or the simulator gives the seed, so a simulated run replays exactly.
//! Randomness is an input, like the time, so drawing a number needs only a shared reference.

use std::cell::RefCell;
use std::ops::Range;

use tidepost_wire::Era;

/// One server's stream of random numbers.
pub(crate) struct Random(RefCell<fastrand::Rng>);

impl Random {
    pub(crate) fn with_seed(seed: u64) -> Self {
        Self(RefCell::new(fastrand::Rng::with_seed(seed)))
    }

    /// A number from 0 up to, and not including, 1.
    pub(crate) fn fraction(&self) -> f64 {
        self.0.borrow_mut().f64()
    }

    pub(crate) fn within(&self, range: Range<u64>) -> u64 {
        self.0.borrow_mut().u64(range)
    }

    /// A new era for this server, which labels its life since its last loss of data. It is never 0,
    /// which is the era of a server that has had no loss.
    pub(crate) fn era(&self) -> Era {
        Era(self.0.borrow_mut().u64(1..))
    }
}
