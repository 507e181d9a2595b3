//! Paths between servers, and the connections over them. As on TLS, what arrives is in order and
//! unaltered. Unlike TLS, an old frame may also arrive again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tidepost_replicator::protocol::ConnectionId;
use tidepost_wire::{Capabilities, Frame, ServerName};

/// Frames that a direction remembers, to repeat one of them.
const REMEMBERED: usize = 8;

/// The way between two servers, the same in both directions.
#[derive(Debug, Clone, Copy)]
pub struct Path {
    /// One way.
    pub delay: Duration,
    pub jitter: Duration,
    pub bytes_per_s: u64,
    /// The chance that a frame is followed by a repeat of a recent one.
    pub repeats: f64,
    pub state: PathState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathState {
    Open,
    /// Dials fail at once.
    Refusing,
    /// Everything is discarded, and nobody is told.
    Swallowing,
}

impl Default for Path {
    fn default() -> Self {
        let (delay, jitter) = (Duration::from_millis(5), Duration::from_millis(2));
        Self { delay, jitter, bytes_per_s: 100_000_000, repeats: 0.0, state: PathState::Open }
    }
}

/// One end of a connection, and what it sends. The two ends of one are numbered 2n and 2n + 1.
pub(crate) struct End {
    pub(crate) server: ServerName,
    pub(crate) peer: ServerName,
    /// False once it has closed or its server has died.
    pub(crate) open: bool,
    /// What both ends offer, or `None` if they exchange no introductions.
    pub(crate) capabilities: Option<Capabilities>,
    /// Nothing arrives after bytes that were lost.
    severed: bool,
    line_free_at: Duration,
    last_arrival: Duration,
    recent: VecDeque<Vec<u8>>,
}

impl End {
    pub(crate) fn may_carry(&self, frame: &Frame) -> bool {
        match self.capabilities {
            Some(capabilities) => capabilities.contains(frame.needs()),
            None => frame.needs().is_empty() && !matches!(frame, Frame::Introduction(_)),
        }
    }
}

pub(crate) fn other(end: ConnectionId) -> ConnectionId {
    ConnectionId(end.0 ^ 1)
}

#[derive(Default)]
pub(crate) struct Network {
    paths: BTreeMap<[ServerName; 2], Path>,
    ends: Vec<End>,
}

impl Network {
    pub(crate) fn path(&mut self, a: &ServerName, b: &ServerName) -> &mut Path {
        self.paths.entry([a.min(b).clone(), a.max(b).clone()]).or_default()
    }

    /// How long a byte that `server` sent now would wait behind earlier ones, on its busiest connection.
    pub(crate) fn queueing(&self, server: &ServerName, now: Duration) -> Duration {
        let ends = self.ends.iter().filter(|end| end.open && end.server == *server);
        ends.map(|end| end.line_free_at.saturating_sub(now)).max().unwrap_or_default()
    }

    pub(crate) fn mend(&mut self) {
        self.paths.values_mut().for_each(|path| path.state = PathState::Open);
    }

    /// Gives the dialler's end.
    pub(crate) fn connect(&mut self, dialler: &ServerName, listener: &ServerName) -> ConnectionId {
        for (server, peer) in [(dialler, listener), (listener, dialler)] {
            let (server, peer, zero, recent) = (server.clone(), peer.clone(), Duration::ZERO, VecDeque::new());
            self.ends.push(End {
                server,
                peer,
                open: true,
                capabilities: None,
                severed: false,
                line_free_at: zero,
                last_arrival: zero,
                recent,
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

    /// When `length` bytes that leave `from` now have all arrived, if they do.
    pub(crate) fn arrival(
        &mut self,
        from: ConnectionId,
        length: usize,
        now: Duration,
        rng: &mut fastrand::Rng,
    ) -> Option<Duration> {
        let (server, peer) = (self.end(from).server.clone(), self.end(from).peer.clone());
        let (path, end) = (*self.path(&server, &peer), self.end(from));
        end.severed |= path.state == PathState::Swallowing;
        end.line_free_at = end.line_free_at.max(now) + Duration::from_secs_f64(length as f64 / path.bytes_per_s as f64);
        end.last_arrival = end.last_arrival.max(end.line_free_at + path.delay + path.jitter.mul_f64(rng.f64()));
        (!end.severed).then_some(end.last_arrival)
    }

    /// Remembers a frame, and sometimes gives a recent one to send again.
    pub(crate) fn repeat(&mut self, from: ConnectionId, frame: &[u8], rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
        let (server, peer) = (self.end(from).server.clone(), self.end(from).peer.clone());
        let (chance, recent) = (self.path(&server, &peer).repeats, &mut self.end(from).recent);
        if chance == 0.0 {
            return None;
        }
        recent.truncate(REMEMBERED - 1);
        recent.push_front(frame.to_vec());
        (rng.f64() < chance).then(|| recent[rng.usize(..recent.len())].clone())
    }
}
