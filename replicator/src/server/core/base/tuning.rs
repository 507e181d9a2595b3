//! The core's shortcuts, which change when work is done and never what comes of it.
//!
//! A real server always has the defaults. The simulator also runs with others, because it would
//! otherwise seldom reach the paths that a real server takes only under load or with many peers.

/// When the core takes its shortcuts.
#[derive(Debug, Clone, Copy)]
pub struct Tuning {
    /// Whether a write that finds the host's inbound queue empty is committed in the transaction
    /// that queues it.
    pub commits_on_arrival: bool,
    /// From this many peers on, a turn works only on those that have something to do.
    pub peers_for_sleeping: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { commits_on_arrival: true, peers_for_sleeping: 16 }
    }
}
