//! What went into a bundle, and what came of one. The counts are of deltas.

use tidepost_wire::ServerName;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exported {
    /// On their way to a host, with an outcome on its way back, and in committed history.
    pub deltas: u64,
    pub outcomes: u64,
    pub history: u64,
    /// Of the file.
    pub bytes: u64,
    /// Whether its limit has left something out.
    pub is_partial: bool,
    /// Whether something was left out because it is damaged, with what follows it in its queue or stream.
    pub met_damage: bool,
}

impl Exported {
    pub(crate) fn add(&mut self, more: &Self) {
        self.deltas += more.deltas;
        self.outcomes += more.outcomes;
        self.history += more.history;
        self.met_damage |= more.met_damage;
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// Once that is proved.
    pub from: Option<ServerName>,
    /// New here: for streams hosted here, with an outcome, and for the copies here.
    pub deltas: u64,
    pub outcomes: u64,
    pub history: u64,
    /// Kept for other servers.
    pub carried: u64,
    /// Kept until what lies before them has come, or this server can take them.
    pub waiting: u64,
    /// Here already, or no longer needed.
    pub known: u64,
    /// Sent before their host lost data. They come again once their sender has heard of that.
    pub stale: u64,
    /// There was no room for them, so they need another import.
    pub left: u64,
    /// They failed a check. An item that cannot be read counts as one.
    pub refused: u64,
    /// Why the last of those failed.
    pub reason: Option<String>,
    /// Whether it answered a question of a comparison, as during a recovery. The next bundle asks the next.
    pub has_answer: bool,
    /// Whether it is no newer than one that was imported before.
    pub is_old: bool,
}

impl Imported {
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
