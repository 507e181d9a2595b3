//! Two running copies of one directory, which have one name and one key.
//!
//! A second connection from a peer usually means that the first is dead, so it must be able to replace the first. But
//! twins would then throw each other off for ever. So a connection from another instance waits as a *contender* while
//! the linked instance is probed. An answer proves that both run, and the contender is refused.
//!
//! The refused copy takes no writes, since its commits would be a second history. It has only a peer's word for that,
//! so the word is kept in memory alone, lapses unless the peer repeats it, and yields to a link with any peer.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::{Result, Store};
use tidepost_wire::{Capabilities, Frame, Goodbye, Hello, Instance, Introduction, ServerName, Twin, Twins};

use super::exchange::Shared;
use super::{Connection, Peer, quote};
use crate::api::{LinkState, Refusal, TwinCopy, TwinStatus};
use crate::server::core::base::{Connected, ConnectionId, Effects, Env, ImmediateFrame};

/// A probed link is taken for dead once it has been silent for this long, and for two ack delays more.
const PROBE_TIME: Duration = Duration::from_secs(2);
/// A twin is reported until it has missed its next dial by this much.
const DIAL_MARGIN: Duration = Duration::from_secs(5);
/// The longest that a twin is reported without being seen again, whatever a peer says.
const LONGEST_REPORT: Duration = Duration::from_secs(3600);

/// A new connection that has been sent our introduction, and no hello yet.
pub(super) struct Contender {
    new: Connected,
    began: Duration,
    introduction: Option<Introduction>,
    hello: Option<Box<Hello>>,
    probe: Probe,
}

/// The question to the linked instance of whether it still runs.
#[derive(Clone, Copy)]
enum Probe {
    Unsent,
    SentAt(Duration),
    Answered,
}

enum Verdict {
    Wait,
    SendProbe {
        link: ConnectionId,
        instance: Instance,
    },
    /// The contender has not introduced itself in time.
    Drop,
    Adopt,
    Refuse(Twins),
}

struct Sighting {
    twins: Twins,
    until: Duration,
}

impl Sighting {
    fn new(env: &Env, twins: Twins) -> Self {
        Self { until: env.elapsed() + Duration::from_millis(twins.valid_for_ms).min(LONGEST_REPORT), twins }
    }
}

/// The twins that have been seen lately on one peer's link.
#[derive(Default)]
pub(super) struct KnownTwins {
    /// Two copies of the peer, which this server has found.
    of_peer: Option<Sighting>,
    /// This server and a copy of it, which the peer has found.
    of_this_server: Option<Sighting>,
    /// The connection on which the peer told of that.
    told_on: Option<ConnectionId>,
}

/// A peer's word that this server is the refused one of two twins.
pub(crate) struct RefusedAsTwin {
    /// The answer to a write.
    pub(crate) refusal: Refusal,
    /// When the word lapses, unless the peer repeats it.
    pub(crate) until: Duration,
}

impl KnownTwins {
    /// The peer says that this server has a twin. `redial_max` is this server's longest wait between dials.
    pub(super) fn told(&mut self, env: &Env, connection: ConnectionId, mut twins: Twins, redial_max: Duration) {
        if twins.refused.instance == env.instance {
            twins.valid_for_ms = twins.valid_for_ms.min(redial_max.saturating_add(DIAL_MARGIN).as_millis() as u64);
        }
        for twin in [&mut twins.linked, &mut twins.refused] {
            twin.address = quote(&twin.address);
        }
        self.of_this_server = Some(Sighting::new(env, twins));
        self.told_on = Some(connection);
    }

    /// The peer has refused this connection. Unless it named a twin there, it has another cause now.
    pub(super) fn refused(&mut self, connection: ConnectionId) {
        if self.told_on != Some(connection) {
            self.of_this_server = None;
        }
    }

    /// A link is up between these two instances. If one of them had been refused, its twin has lost the link.
    pub(super) fn linked(&mut self, ours: Instance, theirs: Option<Instance>) {
        self.of_this_server.take_if(|seen| seen.twins.refused.instance == ours);
        self.of_peer.take_if(|seen| Some(seen.twins.refused.instance) == theirs);
    }
}

/// A peer's report on which this server takes no writes at all, if there is one.
pub(crate) fn refused_as_twin(peers: &BTreeMap<ServerName, Peer>, env: &Env) -> Option<RefusedAsTwin> {
    // An operator overrules a peer by holding its link.
    let words = peers.values().filter(|peer| !peer.is_held()).filter_map(|peer| peer.word_of_twin(env));
    let word = words.max_by_key(|word| word.until).filter(|word| env.elapsed() < word.until)?;
    let has_link = peers.values().any(|peer| peer.exchange().is_some());
    (!has_link).then_some(word)
}

impl Peer {
    /// The peer's last word that this server is the refused twin, which may have lapsed.
    fn word_of_twin(&self, env: &Env) -> Option<RefusedAsTwin> {
        let seen = self.twins.of_this_server.as_ref().filter(|seen| seen.twins.refused.instance == env.instance)?;
        let refusal = Refusal::Twin { peer: self.queues.peer.clone(), address: seen.twins.linked.address.clone() };
        Some(RefusedAsTwin { refusal, until: seen.until })
    }

    /// The answer to a write for this peer, if it refuses the link.
    pub(crate) fn refusal_of_link(&self, env: &Env) -> Option<Refusal> {
        if self.state() != LinkState::Refused {
            return None;
        }
        Some(self.word_of_twin(env).map_or_else(|| Refusal::Unwelcome(self.queues.peer.clone()), |word| word.refusal))
    }

    /// Whether a new connection has to wait as a contender before it may replace the link.
    pub(super) fn may_be_twin(&self, new: &Connected) -> bool {
        let on_link = self.capabilities().unwrap_or_default();
        (on_link & new.offer.unwrap_or_default()).contains(Capabilities::TWINS)
    }

    pub(super) fn hold_as_contender(&mut self, env: &Env, new: Connected) {
        debug_assert!(self.contender.is_none(), "the last contender was dismissed");
        self.contender =
            Some(Contender { new, began: env.elapsed(), introduction: None, hello: None, probe: Probe::Unsent });
    }

    pub(crate) fn is_contender(&self, connection: ConnectionId) -> bool {
        self.contender.as_ref().is_some_and(|contender| contender.new.connection == connection)
    }

    /// The connection has ended or sent garbage. Nothing happens unless it is the contender.
    pub(crate) fn close_contender(&mut self, out: &mut Effects, connection: ConnectionId) {
        if self.is_contender(connection) {
            self.contender = None;
            out.close(connection);
        }
    }

    pub(super) fn dismiss_contender(&mut self, out: &mut Effects, goodbye: Goodbye) {
        if let Some(contender) = self.contender.take() {
            out.close_with(contender.new.connection, goodbye);
        }
    }

    pub(crate) fn received_from_contender(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        frames: Vec<Frame>,
    ) -> Result<()> {
        for frame in frames {
            let Some(contender) = &mut self.contender else { break };
            match frame {
                Frame::Introduction(introduction) => contender.introduction = Some(introduction),
                Frame::Hello(hello) => contender.hello = Some(hello),
                // An end that has had no hello sends nothing else but a goodbye.
                _ => self.dismiss_contender(out, Goodbye::Leaving),
            }
        }
        self.judge_contender(store, env, out, shared)
    }

    pub(super) fn probe_answered(&mut self, instance: u64) {
        if let Some(contender) = &mut self.contender
            && contender.introduction.is_some_and(|theirs| theirs.instance.id == instance)
        {
            contender.probe = Probe::Answered;
        }
    }

    /// When the wait for the contender's introduction, or for the answer to the probe, is over.
    pub(super) fn contender_due(&self) -> Option<Duration> {
        let contender = self.contender.as_ref()?;
        Some(match (&self.connection, self.exchange(), contender.probe) {
            (Some(link), Some(exchange), Probe::SentAt(sent_at)) => {
                let ack_delay = exchange.sender().ack_delay().unwrap_or_default();
                sent_at.max(link.heard_at) + PROBE_TIME + 2 * ack_delay
            }
            (Some(_), _, Probe::Unsent) => contender.began + self.queues.settings.link.handshake_time(),
            _ => Duration::ZERO,
        })
    }

    pub(super) fn judge_contender(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
    ) -> Result<()> {
        let Some(verdict) = self.contender.as_ref().map(|contender| self.verdict(env, contender)) else {
            return Ok(());
        };
        match verdict {
            Verdict::Wait => {}
            Verdict::SendProbe { link, instance } => {
                out.send(link, ImmediateFrame::Probe(instance.id));
                if let Some(contender) = &mut self.contender {
                    contender.probe = Probe::SentAt(env.elapsed());
                }
            }
            Verdict::Drop => self.dismiss_contender(out, Goodbye::Leaving),
            Verdict::Adopt => self.adopt_contender(store, env, out, shared)?,
            Verdict::Refuse(twins) => self.refuse_twin(env, out, twins),
        }
        Ok(())
    }

    fn verdict(&self, env: &Env, contender: &Contender) -> Verdict {
        let Some(link @ Connection { introduction: Some(linked), .. }) = &self.connection else {
            return Verdict::Adopt;
        };
        let is_overdue = self.contender_due().is_some_and(|due| due <= env.elapsed());
        let Some(theirs) = contender.introduction else {
            return if is_overdue { Verdict::Drop } else { Verdict::Wait };
        };
        // Two coordinators of one cluster are told apart by their epochs, when the hello comes.
        let is_rival = theirs.instance != linked.instance && theirs.epoch == linked.epoch;
        if !is_rival || !theirs.capabilities.contains(Capabilities::TWINS) {
            return Verdict::Adopt;
        }
        // A twin that is known already must not take the link just because the other is slow to answer once.
        let is_known = self.twins.of_peer.as_ref().is_some_and(|seen| {
            seen.twins.refused.instance == theirs.instance && seen.twins.linked.instance == linked.instance
        });
        match contender.probe {
            Probe::Unsent if !is_known => Verdict::SendProbe { link: link.id, instance: theirs.instance },
            Probe::SentAt(_) if is_overdue => Verdict::Adopt,
            Probe::SentAt(_) => Verdict::Wait,
            Probe::Unsent | Probe::Answered => Verdict::Refuse(Twins {
                linked: Twin { instance: linked.instance, address: link.address.clone() },
                refused: Twin { instance: theirs.instance, address: contender.new.address.clone() },
                valid_for_ms: theirs.redial_max_ms.saturating_add(DIAL_MARGIN.as_millis() as u64),
            }),
        }
    }

    fn adopt_contender(&mut self, store: &mut Store, env: &Env, out: &mut Effects, shared: &mut Shared) -> Result<()> {
        let Some(Contender { new, introduction, hello, .. }) = self.contender.take() else { return Ok(()) };
        self.adopt(&mut store.origin(), env, out, new)?;
        let frames = introduction.map(Frame::Introduction).into_iter().chain(hello.map(Frame::Hello));
        let arrivals = self.received(store, env, out, shared, frames.collect())?;
        assert!(arrivals.is_empty(), "an introduction and a hello bring nothing for the mesh");
        Ok(())
    }

    /// Tells both copies, and turns the contender away.
    fn refuse_twin(&mut self, env: &Env, out: &mut Effects, twins: Twins) {
        let contender = self.contender.as_ref().map(|contender| contender.new.connection);
        for connection in self.connection().into_iter().chain(contender) {
            out.send(connection, ImmediateFrame::Twins(Box::new(twins.clone())));
        }
        let (peer, linked, refused) = (&self.queues.peer, &twins.linked.address, &twins.refused.address);
        let detail = format!("a connection from a twin of {peer} at {refused}; the copy at {linked} keeps the link");
        out.report_refusal(Some(peer), "twin", detail);
        let why = format!("a twin, which is another running copy of {peer}, has the link from {linked}");
        self.dismiss_contender(out, Goodbye::Refused(why));
        self.twins.of_peer = Some(Sighting::new(env, twins));
    }

    /// The twins of the peer and of this server that still seem to run.
    pub(crate) fn twin_statuses(&self, env: &Env) -> Vec<TwinStatus> {
        let copy = |twin: &Twin| TwinCopy {
            address: twin.address.clone(),
            started_at: twin.instance.started_at,
            is_this_one: twin.instance == env.instance,
        };
        let mut statuses = Vec::new();
        for (server, seen) in [(&self.queues.peer, &self.twins.of_peer), (env.name(), &self.twins.of_this_server)] {
            if let Some(Sighting { twins, .. }) = seen.as_ref().filter(|seen| env.elapsed() < seen.until) {
                let (linked, refused) = (copy(&twins.linked), copy(&twins.refused));
                statuses.push(TwinStatus { server: server.clone(), linked, refused });
            }
        }
        statuses
    }
}
