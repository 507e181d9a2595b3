//! One peer's link: getting a connection, greeting it, and ending it.

mod caught_up;
mod exchange;
mod flush;
mod greeting;
mod peers;
mod queues;
mod status;
mod twins;

use std::time::Duration;

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{Capabilities, Frame, Goodbye, Introduction, Position, ServerName};

use self::exchange::Exchange;
pub(crate) use self::exchange::{Arrival, Shared};
pub(crate) use self::peers::Peers;
use self::queues::Queues;
pub(crate) use self::twins::refused_as_twin;
use self::twins::{Contender, KnownTwins};
use crate::api::{Event, LinkState, PeerSettings};
use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame, PeerError, ensure};
use crate::server::core::host::Lag;
use crate::server::core::link::Dialler;
use crate::server::core::origin::OfferedLane;

/// Two connections that begin within this time are taken as simultaneous dials.
const SIMULTANEOUS: Duration = Duration::from_secs(2);
/// A write to a host that refused us asks it again, but no sooner than this after its last answer.
const ASK_AGAIN: Duration = Duration::from_millis(250);
/// The characters that are kept of a peer's own words.
const QUOTE: usize = 400;

struct Connection {
    id: ConnectionId,
    address: String,
    /// The capabilities that this server has offered on it. It is `None` under `tidepost/1`.
    offer: Option<Capabilities>,
    /// The peer's introduction, once that has come.
    introduction: Option<Introduction>,
    /// Of two simultaneous dials, both sides keep the one that the lower name made.
    dialled_by_lower: bool,
    began: Duration,
    heard_at: Duration,
    stage: Stage,
}

enum Stage {
    /// Waiting for the peer's hello, with the lanes of ours.
    Greeting(Vec<OfferedLane>),
    Exchanging(Box<Exchange>),
}

/// How a connection ends.
enum End {
    /// Nothing was wrong with what was said on it.
    Lost(String),
    Fault(String),
    Refused(String),
}

/// Why there must be no connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Closed {
    Held,
    /// The copy of one of the peer's streams is being erased.
    Forgetting,
}

impl Closed {
    fn load(store: &Store, peer: &ServerName) -> Result<Option<Self>> {
        let forgetting = store.is_forgetting_from(peer)?.then_some(Self::Forgetting);
        Ok(store.is_held(peer)?.then_some(Self::Held).or(forgetting))
    }

    fn goodbye(self) -> Goodbye {
        match self {
            Self::Held => Goodbye::Fault("its operator holds the link; `tidepost peer release` there opens it".into()),
            Self::Forgetting => Goodbye::Leaving,
        }
    }

    fn cause(self) -> &'static str {
        match self {
            Self::Held => "an operator holds it",
            Self::Forgetting => "it is closed while a copy is deleted",
        }
    }
}

pub(crate) struct Peer {
    pub(super) queues: Queues,
    dialler: Dialler,
    connection: Option<Connection>,
    /// A second connection, which waits until it is known whether it comes from a twin.
    contender: Option<Contender>,
    twins: KnownTwins,
    /// A dial was asked for, at the start or by the operator, and has had no result yet.
    trying: bool,
    /// Set when an operator asks for a link that only the peer can dial: the end of one round of its dials, counted
    /// from when this server could first take them.
    awaited_until: Option<Duration>,
    refused: bool,
    closed: Option<Closed>,
    /// When the link was last seen to be up, or else when the peer was loaded.
    up_at: Duration,
    ended_at: Duration,
    last_error: Option<String>,
    heard_at: Option<Duration>,
    /// That of the last hello that was taken.
    epoch: u64,
    /// What an earlier connection announced.
    announced: Option<Position>,
}

impl Peer {
    pub(super) fn load(
        store: &Store,
        env: &Env,
        out: &mut Effects,
        name: &ServerName,
        settings: &PeerSettings,
    ) -> Result<Self> {
        Ok(Self {
            queues: Queues::load(store, env, out, name, settings)?,
            dialler: Dialler::new(settings, env.elapsed()),
            connection: None,
            contender: None,
            twins: KnownTwins::default(),
            trying: !settings.addresses.is_empty(),
            awaited_until: None,
            refused: false,
            closed: Closed::load(store, name)?,
            up_at: env.elapsed(),
            ended_at: Duration::ZERO,
            last_error: None,
            heard_at: None,
            epoch: 0,
            announced: None,
        })
    }

    /// A hello states the settings, so new ones take a new connection.
    pub(super) fn configure(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        settings: &PeerSettings,
    ) -> Result<()> {
        if settings.key == self.queues.settings.key {
            self.leave(tables, env, out, shared, Goodbye::Leaving, "the settings changed");
        } else if env.keys.is_superseded(&self.queues.peer, &self.queues.settings.key) {
            self.leave(tables, env, out, shared, Goodbye::Leaving, "it has rotated its key");
        } else {
            self.leave(
                tables,
                env,
                out,
                shared,
                Goodbye::Refused("it now knows this server by another key".into()),
                "its key was changed",
            );
            self.queues.partial = Vec::new();
        }
        self.queues.settings = settings.clone();
        self.queues.lag = Lag::load(tables, &self.queues.peer, settings)?;
        self.dialler.configure(settings, env.elapsed());
        (self.trying, self.refused) = (!settings.addresses.is_empty(), false);
        Ok(())
    }

    /// Closes the link or lets it open again, as the store now says.
    pub(super) fn reconsider(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
    ) -> Result<()> {
        match (self.closed.take(), Closed::load(tables, &self.queues.peer)?) {
            (_, Some(closed)) => {
                self.leave(tables, env, out, shared, closed.goodbye(), closed.cause());
                shared.waiters.host_is_away(tables, out, &self.queues.peer);
                self.closed = Some(closed);
            }
            (Some(_), None) => {
                (self.refused, self.last_error) = (false, None);
                self.dialler.configure(&self.queues.settings, env.elapsed());
                self.trying = !self.queues.settings.addresses.is_empty();
            }
            (None, None) => {}
        }
        Ok(())
    }

    /// Whether nothing may pass to or from it, by any way.
    pub(super) fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub(super) fn is_held(&self) -> bool {
        self.closed == Some(Closed::Held)
    }

    pub(super) fn connection(&self) -> Option<ConnectionId> {
        self.connection.as_ref().map(|connection| connection.id)
    }

    /// Its connection, once it has said hello.
    pub(super) fn link(&self) -> Option<ConnectionId> {
        self.exchange().and(self.connection())
    }

    /// What both ends of its link have offered. It is `None` while there is no link.
    pub(super) fn capabilities(&self) -> Option<Capabilities> {
        self.exchange().and(self.connection.as_ref()).map(Connection::capabilities)
    }

    pub(super) fn exchange(&self) -> Option<&Exchange> {
        match &self.connection.as_ref()?.stage {
            Stage::Exchanging(exchange) => Some(exchange),
            Stage::Greeting(_) => None,
        }
    }

    pub(super) fn exchange_mut(&mut self) -> Option<&mut Exchange> {
        match &mut self.connection.as_mut()?.stage {
            Stage::Exchanging(exchange) => Some(exchange),
            Stage::Greeting(_) => None,
        }
    }

    /// Our dial has ended. `failure` is why it gave no connection to this peer, if it gave none.
    pub(super) fn dial_ended(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        failure: Option<String>,
    ) {
        self.dialler.dial_ended();
        if let Some(cause) = failure.filter(|_| self.connection.is_none()) {
            self.end(tables, env, out, shared, End::Lost(cause));
        }
    }

    pub(super) fn received(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        frames: Vec<Frame>,
    ) -> Result<Vec<Arrival>> {
        let mut arrivals = Vec::new();
        if let Some(connection) = &mut self.connection {
            connection.heard_at = env.elapsed();
        }
        for frame in frames {
            let result = self.frame(store, env, out, shared, frame, &mut arrivals);
            self.survive(&mut store.origin(), env, out, shared, result)?;
        }
        if self.exchange().is_some() {
            self.heard_at = Some(env.elapsed());
        }
        Ok(arrivals)
    }

    fn frame(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        frame: Frame,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<(), PeerError> {
        let (Some(connection), peer) = (&mut self.connection, &self.queues.peer) else {
            return Ok(());
        };
        ensure(connection.capabilities().contains(frame.needs()), "a frame needs a capability that the link lacks")?;
        match (frame, &mut connection.stage) {
            (Frame::Goodbye(goodbye), _) => {
                let end = match goodbye {
                    Goodbye::Leaving => End::Lost(format!("{peer} closed the connection")),
                    Goodbye::Refused(why) => End::Refused(format!("{peer} refused this server: {}", quote(&why))),
                    Goodbye::Fault(why) => End::Fault(format!("{peer} ended the connection: {}", quote(&why))),
                };
                self.end(&mut store.origin(), env, out, shared, end);
            }
            (Frame::Introduction(theirs), Stage::Greeting(_)) => connection.introduction = Some(theirs),
            (Frame::Probe(instance), _) => out.send(connection.id, ImmediateFrame::ProbeReply(instance)),
            (Frame::ProbeReply(instance), _) => self.probe_answered(instance),
            (Frame::Twins(twins), _) => {
                self.twins.told(env, connection.id, *twins, self.queues.settings.link.redial_max)
            }
            (frame, Stage::Exchanging(exchange)) => {
                exchange.frame(store, env, out, shared, &mut self.queues, frame, arrivals)?
            }
            (Frame::Hello(hello), Stage::Greeting(_)) => self.greeted(store, env, out, shared, hello)?,
            (_, Stage::Greeting(_)) => return Err(PeerError::protocol("the first frame is not a hello")),
        }
        Ok(())
    }

    /// Ends the connection after trouble on it. Only trouble with the store goes further.
    pub(super) fn survive(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        result: Result<(), PeerError>,
    ) -> Result<()> {
        match result {
            Ok(()) => {}
            Err(PeerError::Store(error)) => return Err(error),
            Err(PeerError::Link { reason, detail }) => {
                if let Some(id) = self.connection() {
                    out.send(id, ImmediateFrame::Goodbye(Goodbye::Fault(detail.clone())));
                }
                out.report_refusal(Some(&self.queues.peer), reason, detail.clone());
                self.end(tables, env, out, shared, End::Fault(detail));
            }
        }
        Ok(())
    }

    pub(super) fn disconnected(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        cause: String,
    ) {
        self.end(tables, env, out, shared, End::Lost(cause));
    }

    /// Ends the connection, if there is one, with a goodbye.
    pub(super) fn leave(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        goodbye: Goodbye,
        why: &str,
    ) {
        self.dismiss_contender(out, goodbye.clone());
        if let Some(id) = self.connection() {
            out.send(id, ImmediateFrame::Goodbye(goodbye));
            self.end(tables, env, out, shared, End::Lost(why.into()));
        }
    }

    /// Takes out the connection, and keeps what outlives it.
    fn take_connection(&mut self, tables: &mut OriginTables, out: &mut Effects) -> Option<(ConnectionId, Duration)> {
        let Connection { id, began, stage, .. } = self.connection.take()?;
        if let Stage::Exchanging(exchange) = stage {
            self.announced = exchange.announced().or(self.announced);
            exchange.end(tables, out, &mut self.queues);
        }
        Some((id, began))
    }

    fn end(&mut self, tables: &mut OriginTables, env: &Env, out: &mut Effects, shared: &mut Shared, end: End) {
        let worked = self.exchange().is_some() && matches!(end, End::Lost(_));
        let ended = self.take_connection(tables, out);
        ended.inspect(|(id, _)| out.close(*id));
        if let (Some((id, _)), End::Refused(_)) = (ended, &end) {
            self.twins.refused(id);
        }
        self.ended_at = env.elapsed();
        // A connection that had lasted is dialled again at once, even if it ended in a fault.
        match ended {
            Some((_, began))
                if began + SIMULTANEOUS <= env.elapsed() && (worked || self.heard_at > Some(began + SIMULTANEOUS)) =>
            {
                self.dialler.hurry(env.elapsed());
            }
            _ => self.dialler.wait(env.elapsed(), &env.random, worked),
        }
        if self.epoch > 0 && matches!(end, End::Lost(_)) {
            self.dialler.expect_failover(env.elapsed(), self.heard_at);
        }
        (self.trying, self.refused) = (false, matches!(end, End::Refused(_)));
        let (End::Lost(cause) | End::Fault(cause) | End::Refused(cause)) = end;
        if self.last_error.replace(cause.clone()).as_ref() != Some(&cause) {
            out.report(Event::LinkDown { peer: self.queues.peer.clone(), cause });
        }
        if !self.queues.is_near_by_relay {
            shared.waiters.host_is_away(tables, out, &self.queues.peer);
        }
    }

    pub(super) fn work(&mut self, store: &mut Store, env: &Env, out: &mut Effects, shared: &mut Shared) -> Result<()> {
        if !store.is_ordering() && self.exchange().is_some_and(Exchange::is_hosting) {
            self.leave(
                &mut store.origin(),
                env,
                out,
                shared,
                Goodbye::Leaving,
                "this server has found that it lost data",
            );
        }
        self.judge_contender(store, env, out, shared)?;
        if self.state() == LinkState::Up {
            self.up_at = env.elapsed();
        }
        self.awaited_until.take_if(|until| *until <= env.elapsed());
        let Some(connection) = &mut self.connection else {
            if self.closed.is_none() {
                self.dialler.dial_if_due(env.elapsed(), out, &self.queues.peer, &self.queues.settings);
            }
            return Ok(());
        };
        let (deadline, patience) = connection.deadline(&self.queues.settings);
        if deadline <= env.elapsed() {
            self.end(
                &mut store.origin(),
                env,
                out,
                shared,
                End::Lost(format!("{} was silent for {patience:?}", self.queues.peer)),
            );
        } else if let Stage::Exchanging(exchange) = &mut connection.stage {
            let result = exchange.work(store, env, out, &mut self.queues);
            self.survive(&mut store.origin(), env, out, shared, result)?;
        }
        Ok(())
    }

    /// When the link next needs attention, if nothing happens before.
    pub(super) fn due(&self) -> Option<Duration> {
        let own = match &self.connection {
            Some(connection) => Some(connection.deadline(&self.queues.settings).0),
            None => self.dial_at().into_iter().chain(self.awaited_until).min(),
        };
        let exchange = self.exchange().and_then(|exchange| exchange.due(&self.queues));
        [own, exchange, self.contender_due()].into_iter().flatten().min()
    }

    fn dial_at(&self) -> Option<Duration> {
        self.dialler.due(&self.queues.settings).filter(|_| self.closed.is_none())
    }

    pub(super) fn retry(&mut self, now: Duration) {
        if let Some(exchange) = self.exchange_mut() {
            exchange.hurry(now);
        } else if self.connection.is_none() {
            self.trying = !self.queues.settings.addresses.is_empty();
            self.dialler.hurry(now);
            let round_ends = self.up_at + self.queues.settings.link.redial_max;
            self.awaited_until = (!self.trying && self.heard_at.is_none() && now < round_ends).then_some(round_ends);
        }
    }

    /// If the peer refused us, dials to learn whether it still does. Tells whether an answer is awaited.
    pub(super) fn ask_again(&mut self, now: Duration) -> bool {
        if self.refused && !self.is_near() && !self.queues.settings.addresses.is_empty() {
            self.trying = true;
            self.dialler.hurry(now.max(self.ended_at + ASK_AGAIN));
        }
        self.awaits_answer()
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.refused && self.is_near()
    }
}

impl Connection {
    /// What both ends have offered, as far as that is known yet.
    fn capabilities(&self) -> Capabilities {
        let theirs = self.introduction.map(|theirs| theirs.capabilities);
        self.offer.unwrap_or_default() & theirs.unwrap_or_default()
    }

    /// When the connection is given up, and after how long a wait.
    fn deadline(&self, settings: &PeerSettings) -> (Duration, Duration) {
        let (since, patience) = match self.stage {
            Stage::Greeting(_) => (self.began, settings.link.handshake_time()),
            Stage::Exchanging(_) => (self.heard_at, settings.link.dead_after),
        };
        (since + patience, patience)
    }
}

/// A peer's words, made fit for a log line or a terminal.
fn quote(words: &str) -> String {
    words.chars().take(QUOTE).map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}
