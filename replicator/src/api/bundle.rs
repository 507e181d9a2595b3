//! The reports on a bundle, which is a file that carries replication traffic between two servers
//! that have no network connection.
//!
//! The protocol fills them in as it writes or reads each part, and the runtime hands them to the
//! caller. Every count is of deltas, which are atomic writes to a stream. A delta travels from its
//! *origin*, where it was submitted, to the stream's *host*, which orders it. The host's decision,
//! the *outcome*, travels back, and the committed delta travels on to the *followers*, which keep
//! copies. These types are plain data.

use tidepost_wire::ServerName;

/// What has gone into a bundle.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exported {
    /// The deltas on their way to their host.
    pub deltas: u64,
    /// The deltas whose outcome is on its way back to their origin.
    pub outcomes: u64,
    /// The committed deltas on their way to a follower.
    pub history: u64,
    /// The size of the file.
    pub bytes: u64,
    /// Whether the size limit has left something out.
    pub is_partial: bool,
    /// Whether something was left out because it is damaged, together with what follows it in its
    /// queue or stream.
    pub met_damage: bool,
}

impl Exported {
    /// Adds the counts and the damage of `more`. The size and `is_partial` are the caller's to set.
    pub(crate) fn add(&mut self, more: &Self) {
        self.deltas += more.deltas;
        self.outcomes += more.outcomes;
        self.history += more.history;
        self.met_damage |= more.met_damage;
    }
}

/// What has come of importing a bundle.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// The server that made the bundle, once its signature has been checked.
    pub from: Option<ServerName>,
    /// The new deltas for streams that are hosted here.
    pub deltas: u64,
    /// The deltas that were submitted here and have now got their outcome.
    pub outcomes: u64,
    /// The new deltas for the copies of other servers' streams.
    pub history: u64,
    /// The deltas that are kept to be passed on to other servers.
    pub carried: u64,
    /// The deltas that are kept until those before them have come, or until this server can take
    /// them.
    pub waiting: u64,
    /// The deltas that were here already, or are no longer needed.
    pub known: u64,
    /// The deltas that were sent before their host lost data. They come again once their sender has
    /// learned of that.
    pub stale: u64,
    /// The deltas for which there was no room. They need another import.
    pub left: u64,
    /// The deltas that failed a check. An item that cannot be read counts as one.
    pub refused: u64,
    /// Why the last refused item failed its check.
    pub reason: Option<String>,
    /// Whether the bundle answered a question that this server had asked in order to compare its
    /// streams with the sender's, as it does after losing data. The next export asks the next
    /// question.
    pub has_answer: bool,
    /// Whether the bundle is no newer than one that was imported before.
    pub is_old: bool,
}

impl Imported {
    /// Adds the report of a later part or bundle to this one.
    pub fn add(&mut self, more: &Self) {
        self.from = self.from.take().or_else(|| more.from.clone());
        self.deltas += more.deltas;
        self.outcomes += more.outcomes;
        self.history += more.history;
        self.carried += more.carried;
        self.waiting += more.waiting;
        self.known += more.known;
        self.stale += more.stale;
        self.left += more.left;
        self.refused += more.refused;
        self.reason = more.reason.clone().or(self.reason.take());
        self.has_answer |= more.has_answer;
        self.is_old |= more.is_old;
    }
}
