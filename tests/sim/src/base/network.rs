//! The simulated network: a path between each two machines, and the connections over it.
//!
//! This file only computes when bytes arrive, and the event loop delivers them. As on TLS, what
//! arrives is in order and unaltered, and nothing arrives after a loss. Unlike on TLS, an old frame
//! may also arrive again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tidepost_replicator::protocol::ConnectionId;
use tidepost_wire::{Capabilities, Frame, ServerName};

/// The recent frames that each direction keeps, to repeat one of them.
const REMEMBERED: usize = 8;

/// The way between two servers, the same in both directions.
#[derive(Debug, Clone, Copy)]
pub struct Path {
    /// The least one-way delay.
    pub delay: Duration,
    /// The most that is added to the delay, at random.
    pub jitter: Duration,
    pub bytes_per_s: u64,
    /// The chance that a frame is followed by a repeat of a recent one.
    pub repeats: f64,
    pub state: PathState,
}

/// Whether a path carries traffic.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathState {
    Open,
    /// Dials fail at once. Connections that are open go on working.
    Refusing,
    /// Everything is discarded, and nobody is told.
    Swallowing,
}

impl Default for Path {
    fn default() -> Self {
        let delay = Duration::from_millis(5);
        let jitter = Duration::from_millis(2);
        Self { delay, jitter, bytes_per_s: 100_000_000, repeats: 0.0, state: PathState::Open }
    }
}

/// One end of a connection, and the state of what it sends. The two ends of a connection have the
/// ids 2n and 2n + 1.
pub(crate) struct End {
    pub(crate) server: ServerName,
    pub(crate) peer: ServerName,
    /// False once this end has closed or its server has died.
    pub(crate) open: bool,
    /// The protocol extensions that both ends offer, or `None` if an end speaks only `tidepost/1`
    /// and so sends no `Introduction` frame.
    pub(crate) capabilities: Option<Capabilities>,
    /// Whether bytes from this end were lost, after which no more arrive.
    severed: bool,
    /// When the bytes sent so far will all have left.
    line_free_at: Duration,
    /// When the latest bytes arrive. Later bytes never arrive sooner.
    last_arrival: Duration,
    /// The latest frames, newest first. They are kept only while the path repeats frames.
    recent: VecDeque<Vec<u8>>,
}

impl End {
    /// Whether the capabilities that the two ends agreed on allow this frame.
    pub(crate) fn may_carry(&self, frame: &Frame) -> bool {
        match self.capabilities {
            Some(capabilities) => capabilities.contains(frame.needs()),
            None => frame.needs().is_empty() && !matches!(frame, Frame::Introduction(_)),
        }
    }
}

/// The opposite end of a connection.
pub(crate) fn other(end: ConnectionId) -> ConnectionId {
    ConnectionId(end.0 ^ 1)
}

/// Every path and every connection of a simulation.
#[derive(Default)]
pub(crate) struct Network {
    /// The paths by their two machines, in sorted order.
    paths: BTreeMap<[ServerName; 2], Path>,
    /// Every end that has ever existed, indexed by its id.
    ends: Vec<End>,
}

impl Network {
    /// The path between two machines, which is made with the defaults at its first use.
    pub(crate) fn path(&mut self, a: &ServerName, b: &ServerName) -> &mut Path {
        self.paths.entry([a.min(b).clone(), a.max(b).clone()]).or_default()
    }

    /// How long a byte that `server` sent now would wait behind earlier ones, on its busiest
    /// connection.
    pub(crate) fn queueing(&self, server: &ServerName, now: Duration) -> Duration {
        let ends = self.ends.iter().filter(|end| end.open && end.server == *server);
        ends.map(|end| end.line_free_at.saturating_sub(now)).max().unwrap_or_default()
    }

    /// Opens every path. A connection that has lost bytes stays severed.
    pub(crate) fn mend(&mut self) {
        for path in self.paths.values_mut() {
            path.state = PathState::Open;
        }
    }

    /// Opens a connection, and returns the dialler's end.
    pub(crate) fn connect(&mut self, dialler: &ServerName, listener: &ServerName) -> ConnectionId {
        for (server, peer) in [(dialler, listener), (listener, dialler)] {
            self.ends.push(End {
                server: server.clone(),
                peer: peer.clone(),
                open: true,
                capabilities: None,
                severed: false,
                line_free_at: Duration::ZERO,
                last_arrival: Duration::ZERO,
                recent: VecDeque::new(),
            });
        }
        ConnectionId(self.ends.len() as u64 - 2)
    }

    pub(crate) fn end(&mut self, id: ConnectionId) -> &mut End {
        &mut self.ends[id.0 as usize]
    }

    pub(crate) fn open_ends(&self, server: &ServerName) -> Vec<ConnectionId> {
        let ends = (0..).map(ConnectionId).zip(&self.ends);
        ends.filter(|(_, end)| end.open && end.server == *server).map(|(id, _)| id).collect()
    }

    /// Takes up the line from an end with `length` bytes, and returns when the last arrives, or
    /// `None` if they are lost. The caller must schedule their delivery.
    pub(crate) fn arrival(
        &mut self,
        from: ConnectionId,
        length: usize,
        now: Duration,
        rng: &mut fastrand::Rng,
    ) -> Option<Duration> {
        let server = self.end(from).server.clone();
        let peer = self.end(from).peer.clone();
        let path = *self.path(&server, &peer);
        let end = self.end(from);
        end.severed |= path.state == PathState::Swallowing;
        end.line_free_at = end.line_free_at.max(now)
            + Duration::from_secs_f64(length as f64 / path.bytes_per_s as f64);
        end.last_arrival =
            end.last_arrival.max(end.line_free_at + path.delay + path.jitter.mul_f64(rng.f64()));
        (!end.severed).then_some(end.last_arrival)
    }

    /// Remembers a frame, and sometimes gives a recent one to send again.
    pub(crate) fn repeat(
        &mut self,
        from: ConnectionId,
        frame: &[u8],
        rng: &mut fastrand::Rng,
    ) -> Option<Vec<u8>> {
        let server = self.end(from).server.clone();
        let peer = self.end(from).peer.clone();
        let chance = self.path(&server, &peer).repeats;
        let recent = &mut self.end(from).recent;
        if chance == 0.0 {
            return None;
        }
        recent.truncate(REMEMBERED - 1);
        recent.push_front(frame.to_vec());
        if rng.f64() < chance { Some(recent[rng.usize(..recent.len())].clone()) } else { None }
    }
}
