//! What a workload of the `scale` benchmark is given, and the measurements that it returns.

use std::path::Path;

/// One run of a workload.
#[derive(Clone, Copy)]
pub(super) struct Round<'a> {
    pub(super) program: &'a Path,
    /// The number of records, peers, streams or relays.
    pub(super) size: usize,
    /// Whether the run only has to show that the benchmark works.
    pub(super) is_tiny: bool,
}

/// What a figure must be at the full size.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// The figure is only reported.
    Free,
    /// The figure is less than this value.
    Under(f64),
    /// The figure is exactly 0.
    Zero,
    /// The figure is at least this multiple of the figure at the small size.
    AtLeastTimes(f64),
    /// The figure is at most this multiple of the figure at the small size.
    AtMostTimes(f64),
}

/// One measurement of one round.
pub(super) struct Figure {
    pub(super) name: &'static str,
    pub(super) target: Target,
    pub(super) value: f64,
}

impl Figure {
    pub(super) fn new(name: &'static str, target: Target, value: f64) -> Self {
        Self { name, target, value }
    }
}
