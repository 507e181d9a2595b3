//! One peer: the queues that this server keeps for it, and the life of the link to it.
//!
//! A *peer* is another server that this one replicates with, and its *link* is the one connection
//! between the two. The server's state machine, the *core*, has a [`Peer`] for each, and passes it
//! that peer's connections, frames and timers. This file routes frames and ends connections. Once
//! both ends have sent a *hello*, which states their settings, an [`Exchange`] handles the traffic.
//!
//! | Files | Job |
//! |---|---|
//! | `peers`, `queues`, `shared` | Hold all peers, each one's queues, and the queues they share |
//! | `present`, `readers` | Let the peers with nothing to do sleep, and wake them |
//! | `dial_state`, `closed` | Decide when to dial, and when there must be no connection |
//! | `connection`, `handshake` | Start a connection, and choose between two |
//! | `contender`, `twins` | Detect and remember a second running copy of a server |
//! | `exchange`, `hosting`, `scheduler`, `ack_timer` | Carry the traffic of a connection |
//! | `flush`, `caught_up` | Learn how far the peer's writes and reads have all arrived |
//! | `room` | Tells the peer what there is no room for, and lets deletes reach a full disk |
//! | `status`, `quote` | Answer queries about the link, and make a peer's text safe to show |
//!
//! A peer has at most one connection, and none while its link is closed. A peer's protocol error
//! ends only its connection, and only an error of the store is passed up to the core. A valid frame
//! can do more: `Twins` can stop this server's writes, and `Diverged` marks a stream as broken. The
//! folder does no I/O, and imports `base`, `link`, `origin`, `host`, `follower` and `recovery`.

mod ack_timer;
mod caught_up;
mod closed;
mod connection;
mod contender;
mod dial_state;
mod exchange;
mod flush;
mod handshake;
mod hosting;
mod peers;
mod present;
mod queues;
mod quote;
mod readers;
mod room;
mod scheduler;
mod shared;
mod status;
mod twins;

use std::time::Duration;

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{Capabilities, Frame, Goodbye, Position, ServerName};

use self::closed::Closed;
use self::connection::{Connection, Stage};
use self::contender::Contender;
use self::dial_state::{DialState, LinkFailure};
pub(crate) use self::exchange::{Arrival, Exchange};
pub(crate) use self::peers::Peers;
pub(crate) use self::present::{PresentPeers, Rest};
use self::queues::Queues;
use self::quote::quote;
pub(crate) use self::readers::Readers;
pub(crate) use self::room::frees_space;
pub(crate) use self::shared::Shared;
pub(crate) use self::status::refused_as_twin;
use self::twins::KnownTwins;
use crate::api::{Event, LinkState, PeerSettings};
use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame, PeerError, ensure};
use crate::server::core::host::Lag;
use crate::server::core::link::Faults;
use crate::server::core::origin::Waiters;

/// This server's state for one peer. All times are on the monotonic clock.
pub(crate) struct Peer {
    pub(crate) queues: Queues,
    dial: DialState,
    faults: Faults,
    connection: Option<Connection>,
    /// A second connection, which waits until it is known whether it comes from a twin: another
    /// running copy of the peer.
    contender: Option<Contender>,
    twins: KnownTwins,
    /// Why there must be no connection, if there must be none.
    closed: Option<Closed>,
    last: LastContact,
}

/// What is remembered of a peer's connections after they end. None of it survives a restart.
struct LastContact {
    /// When the link was last seen to be up, or else when the peer was loaded.
    up_at: Duration,
    /// When frames last came on a connection that had finished its handshake.
    heard_at: Option<Duration>,
    /// The cluster epoch in the last hello that was accepted, or 0 if the peer is no cluster.
    epoch: u64,
    /// The position of the peer's newest history for this server, as an ended connection gave it.
    announced: Option<Position>,
    /// Why the last connection or dial failed. A handshake that succeeds clears it.
    error: Option<String>,
}

/// How a connection or a dial ends, with the cause to show to the operator.
enum Ending {
    /// The network failed or one end left, and neither end found fault with the other.
    Lost(String),
    /// One end could not accept what the other sent.
    Fault(String),
    /// One end does not accept who the other is.
    Refused(String),
}

impl Ending {
    fn from_goodbye(peer: &ServerName, goodbye: Goodbye) -> Self {
        match goodbye {
            Goodbye::Leaving => Self::Lost(format!("{peer} closed the connection")),
            Goodbye::Refused(why) => {
                Self::Refused(format!("{peer} refused this server: {}", quote(&why)))
            }
            Goodbye::Fault(why) => {
                Self::Fault(format!("{peer} ended the connection: {}", quote(&why)))
            }
        }
    }
}

/// Loading a peer, and following its settings.
impl Peer {
    /// Reads the peer's queues from the store. If it has an address, its first dial is due at once.
    pub(crate) fn load(
        store: &Store,
        env: &Env,
        out: &mut Effects,
        name: &ServerName,
        settings: &PeerSettings,
    ) -> Result<Self> {
        let now = env.elapsed();
        Ok(Self {
            queues: Queues::load(store, env, out, name, settings)?,
            dial: DialState::new(settings, now),
            faults: Faults::default(),
            connection: None,
            contender: None,
            twins: KnownTwins::default(),
            closed: Closed::load(store, name)?,
            last: LastContact {
                up_at: now,
                heard_at: None,
                epoch: 0,
                announced: None,
                error: None,
            },
        })
    }

    /// Applies new settings. That ends the connection, because its hello stated the old ones.
    pub(crate) fn configure(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        settings: &PeerSettings,
    ) -> Result<()> {
        let old_key = &self.queues.settings.key;
        if settings.key == *old_key {
            self.leave(tables, env, out, shared, Goodbye::Leaving, "the settings changed");
        } else if env.keys.is_superseded(&self.queues.peer, old_key) {
            self.leave(tables, env, out, shared, Goodbye::Leaving, "it has rotated its key");
        } else {
            let goodbye = Goodbye::Refused("it now knows this server by another key".into());
            self.leave(tables, env, out, shared, goodbye, "its key was changed");
            // The holder of an unrelated key must not finish a message that the old holder began.
            self.queues.partial_message = Vec::new();
        }
        self.queues.settings = settings.clone();
        self.queues.lag = Lag::load(tables, &self.queues.peer, settings)?;
        self.dial.restart(settings, env.elapsed());
        self.faults.clear();
        Ok(())
    }

    /// Closes the link or lets it open again, as the store now says.
    pub(crate) fn reload_closed(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
    ) -> Result<()> {
        let was_closed = self.closed.take().is_some();
        if let Some(closed) = Closed::load(tables, &self.queues.peer)? {
            self.leave(tables, env, out, shared, closed.goodbye(), closed.cause());
            shared.waiters.host_is_away(tables, out, &self.queues.peer);
            assert!(
                self.connection.is_none() && self.contender.is_none(),
                "a closed link has no connection"
            );
            self.closed = Some(closed);
        } else if was_closed {
            self.last.error = None;
            self.dial.restart(&self.queues.settings, env.elapsed());
        }
        Ok(())
    }
}

/// The present connection, and the frames that come on it.
impl Peer {
    /// The id of the present connection, even if its handshake has not finished.
    pub(crate) fn connection(&self) -> Option<ConnectionId> {
        self.connection.as_ref().map(|connection| connection.id)
    }

    /// The id of the present connection, once the peer has said hello on it.
    pub(crate) fn link(&self) -> Option<ConnectionId> {
        self.exchange().and(self.connection())
    }

    /// The capabilities that both ends have offered, once the peer has said hello.
    pub(crate) fn capabilities(&self) -> Option<Capabilities> {
        self.exchange().and(self.connection.as_ref()).map(Connection::capabilities)
    }

    pub(crate) fn exchange(&self) -> Option<&Exchange> {
        self.connection.as_ref()?.exchange()
    }

    pub(crate) fn exchange_mut(&mut self) -> Option<&mut Exchange> {
        self.connection.as_mut()?.exchange_mut()
    }

    /// Handles frames from the present connection, and returns any relay traffic among them, which
    /// is for the `mesh` folder. If one frame ends the connection, the frames after it are ignored.
    pub(crate) fn received(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        frames: Vec<Frame>,
    ) -> Result<Vec<Arrival>> {
        if let Some(connection) = &mut self.connection {
            connection.heard_at = env.elapsed();
        }
        let mut arrivals = Vec::new();
        for frame in frames {
            match self.handle_frame(store, env, out, shared, frame) {
                Ok(arrival) => arrivals.extend(arrival),
                Err(error) => {
                    self.end_on_error(&mut store.origin(), env, out, shared, Err(error))?
                }
            }
        }
        if let Some(connection) = self.connection.as_ref().filter(|it| it.exchange().is_some()) {
            self.last.heard_at = Some(env.elapsed());
            self.faults.note_working(env.elapsed(), connection.began);
        }
        Ok(arrivals)
    }

    /// Handles a frame that is about the connection itself, and passes any other to the exchange.
    fn handle_frame(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        frame: Frame,
    ) -> Result<Option<Arrival>, PeerError> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        ensure(
            connection.capabilities().contains(frame.needs()),
            "a frame needs a capability that the link lacks",
        )?;
        match (frame, &mut connection.stage) {
            (Frame::Goodbye(goodbye), _) => {
                let ending = Ending::from_goodbye(&self.queues.peer, goodbye);
                self.end(&mut store.origin(), env, out, &mut shared.waiters, ending);
            }
            (Frame::Introduction(theirs), Stage::Handshake(_)) => {
                connection.introduction = Some(theirs)
            }
            (Frame::Probe(instance), _) => {
                out.send(connection.id, ImmediateFrame::ProbeReply(instance))
            }
            (Frame::ProbeReply(instance), _) => {
                if let Some(contender) = &mut self.contender {
                    contender.probe_answered(instance);
                }
            }
            (Frame::Twins(twins), _) => {
                let redial_max = self.queues.settings.link.redial_max;
                self.twins.reported_by_peer(
                    env.elapsed(),
                    env.instance,
                    connection.id,
                    *twins,
                    redial_max,
                );
            }
            (frame, Stage::Established(exchange)) => {
                return exchange.frame(store, env, out, shared, &mut self.queues, frame);
            }
            (Frame::Hello(hello), Stage::Handshake(_)) => {
                self.accept_hello(store, env, out, &mut shared.waiters, *hello)?
            }
            (_, Stage::Handshake(_)) => {
                return Err(PeerError::protocol("the first frame is not a hello"));
            }
        }
        Ok(None)
    }
}

/// Ending a connection.
impl Peer {
    /// Takes the result of this server's dial. `failure` is why it gave no connection to the peer.
    /// A failure does not matter if the peer has dialled in meanwhile.
    pub(crate) fn dial_ended(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        failure: Option<String>,
    ) {
        self.dial.dial_ended();
        if let Some(cause) = failure
            && self.connection.is_none()
        {
            self.end(tables, env, out, &mut shared.waiters, Ending::Lost(cause));
        }
    }

    /// Ends the connection if the error is the link's. Only an error of the store is returned.
    pub(crate) fn end_on_error(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        result: Result<(), PeerError>,
    ) -> Result<()> {
        let Err(error) = result else { return Ok(()) };
        let (reason, detail) = match error {
            PeerError::Store(error) => return Err(error),
            PeerError::Link { reason, detail } => (reason, detail),
        };
        if let Some(id) = self.connection() {
            out.send(id, ImmediateFrame::Goodbye(Goodbye::Fault(detail.clone())));
        }
        out.report_refusal(Some(&self.queues.peer), reason, detail.clone());
        self.end(tables, env, out, &mut shared.waiters, Ending::Fault(detail));
        Ok(())
    }

    /// Takes the report that the present connection has broken.
    pub(crate) fn disconnected(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        cause: String,
    ) {
        self.end(tables, env, out, &mut shared.waiters, Ending::Lost(cause));
    }

    /// Ends the connection and any contender. `goodbye` is for the peer, and `cause` for the log
    /// here. The link is dialled again as usual, unless it is closed.
    pub(crate) fn leave(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        goodbye: Goodbye,
        cause: &str,
    ) {
        self.dismiss_contender(out, goodbye.clone());
        if let Some(id) = self.connection() {
            out.send(id, ImmediateFrame::Goodbye(goodbye));
            self.end(tables, env, out, &mut shared.waiters, Ending::Lost(cause.into()));
        }
    }

    /// Forgets the connection, if there is one, and keeps what the next will resume from.
    fn drop_connection(&mut self, tables: &mut OriginTables, out: &mut Effects) {
        if let Some(Connection { stage: Stage::Established(exchange), .. }) = self.connection.take()
        {
            self.last.announced = exchange.announced().or(self.last.announced);
            exchange.end(tables, out, &mut self.queues);
        }
    }

    /// Closes the connection if there is one, schedules the next dial, and reports the cause.
    fn end(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
        ending: Ending,
    ) {
        let is_lost = matches!(ending, Ending::Lost(_));
        let began = self.connection.as_ref().map(|connection| connection.began);
        let mut paused_until = None;
        if let (Ending::Fault(cause), Some(began)) = (&ending, began) {
            self.faults.record(env.elapsed(), began, cause);
            paused_until = self.faults.paused_until();
        }
        let failure = LinkFailure {
            began,
            paused_until,
            heard_at: self.last.heard_at,
            had_worked: is_lost && self.exchange().is_some(),
            is_refusal: matches!(ending, Ending::Refused(_)),
            may_be_failover: is_lost && self.last.epoch > 0,
        };
        if let Some(id) = self.connection() {
            self.drop_connection(tables, out);
            out.close(id);
            if failure.is_refusal {
                self.twins.connection_refused(id);
            }
        }
        self.dial.failed(env.elapsed(), &env.random, failure);

        // A cause that repeats at every dial is reported once.
        let (Ending::Lost(cause) | Ending::Fault(cause) | Ending::Refused(cause)) = ending;
        if self.last.error.as_ref() != Some(&cause) {
            self.last.error = Some(cause.clone());
            out.report(Event::LinkDown { peer: self.queues.peer.clone(), cause });
        }
        // Writes that wait for this peer's outcomes are answered now, unless a relay may bring
        // those.
        if !self.queues.is_near_by_relay {
            waiters.host_is_away(tables, out, &self.queues.peer);
        }
    }
}

/// Timers, and requests to try sooner.
impl Peer {
    /// Does what is due: dials, gives up a silent connection, or lets the exchange send.
    pub(crate) fn work(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
    ) -> Result<()> {
        let now = env.elapsed();
        // A server that has lost data must compare its data with the peer's before it takes more of
        // the peer's writes, and that needs a new connection.
        if !store.is_ordering() && self.exchange().is_some_and(Exchange::is_hosting) {
            let cause = "this server has found that it lost data";
            self.leave(&mut store.origin(), env, out, shared, Goodbye::Leaving, cause);
        }
        self.judge_contender(store, env, out, shared)?;
        if self.state() == LinkState::Up {
            self.last.up_at = now;
        }
        self.dial.expire_inbound_wait(now);
        let Some(connection) = &mut self.connection else {
            if self.closed.is_none() {
                self.dial.dial_if_due(now, out, &self.queues.peer, &self.queues.settings);
            }
            return Ok(());
        };
        if connection.deadline(&self.queues.settings) <= now {
            let timeout = connection.timeout(&self.queues.settings);
            let cause = format!("{} was silent for {timeout:?}", self.queues.peer);
            self.end(&mut store.origin(), env, out, &mut shared.waiters, Ending::Lost(cause));
        } else if let Some(exchange) = connection.exchange_mut()
            && let Err(error) = exchange.work(store, env, out, &mut self.queues)
        {
            self.end_on_error(&mut store.origin(), env, out, shared, Err(error))?;
        }
        Ok(())
    }

    /// When [`Self::work`] next has something to do, if no input comes before.
    pub(crate) fn due(&self) -> Option<Duration> {
        let own = match &self.connection {
            Some(connection) => Some(connection.deadline(&self.queues.settings)),
            None => self.next_dial().into_iter().chain(self.dial.inbound_wait_ends()).min(),
        };
        let exchange = self.exchange().and_then(|exchange| exchange.due(&self.queues));
        [own, exchange, self.contender_due()].into_iter().flatten().min()
    }

    /// Whether the peer has work that goes on with this server's own commits, and not with a frame
    /// or a timer.
    pub(crate) fn is_busy(&self, store: &Store) -> bool {
        let Queues { peer, inbound, lag, .. } = &self.queues;
        inbound.has_noticed()
            || lag.goal(store).is_none()
            || store.host_fifo_share(peer) > 0
            || self.exchange().is_some_and(Exchange::has_history_to_send)
    }

    fn next_dial(&self) -> Option<Duration> {
        self.dial.due(&self.queues.settings).filter(|_| self.closed.is_none())
    }

    /// Ends the present backoff: resends at once on a link that is up, or else dials at once.
    pub(crate) fn retry(&mut self, now: Duration) {
        if let Some(exchange) = self.exchange_mut() {
            exchange.hurry(now);
        } else if self.connection.is_none() {
            let unheard_since = self.last.heard_at.is_none().then_some(self.last.up_at);
            self.dial.retry(now, &self.queues.settings, unheard_since);
        }
    }

    /// If the peer has refused this server, dials to learn whether it still does. Returns whether
    /// that answer is awaited, so that a write can wait for it rather than be refused on old news.
    pub(crate) fn ask_again(&mut self, now: Duration) -> bool {
        if !self.is_near() {
            self.dial.recheck_refusal(now, &self.queues.settings);
        }
        self.awaits_answer()
    }
}
