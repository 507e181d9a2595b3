//! Starting a connection to a peer: choosing between it and an older one, and the handshake.
//!
//! The `Core` calls this once TLS has proved the peer's key. Each end sends an *introduction*,
//! which names its process (only under the protocol `tidepost/2`), and then a *hello*, which states
//! its settings and where to resume. The peer's hello starts an [`Exchange`], which carries the
//! traffic. Ours leaves only after a sync, because it speaks of what is on disk.
//!
//! A new connection replaces the old one, which may be dead without our knowing. The exceptions are
//! a simultaneous dial, and a connection that may come from a twin (a second running copy of the
//! peer). That one waits as a [`Contender`], whose verdict is carried out here.

use std::mem;
use std::time::Duration;

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{
    Capabilities, Frame, Goodbye, Hash, Hello, Introduction, PartialMessage, Terms, Twins,
};

use super::connection::{Connection, Stage, is_preferred_direction};
use super::contender::{Contender, Incumbent, TwinVerdict};
use super::exchange::Exchange;
use super::queues::Queues;
use super::shared::Shared;
use super::{Ending, Peer};
use crate::api::Event;
use crate::server::core::base::{
    Connected, ConnectionId, Effect, Effects, Env, ImmediateFrame, PeerError, ensure,
};
use crate::server::core::origin::{OfferedLane, Waiters};

/// The handshake.
impl Peer {
    /// Takes a new connection with this peer's key: adopts it, makes it wait, or closes it.
    pub(crate) fn connected(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        new: Connected,
    ) -> Result<()> {
        if let Some(closed) = self.closed {
            out.close_with(new.connection, closed.goodbye());
            return Ok(());
        }
        let is_preferred = is_preferred_direction(env.name(), &self.queues.peer, &new);
        if self
            .connection
            .as_ref()
            .is_some_and(|old| old.wins_over_new(env.elapsed(), is_preferred))
        {
            out.close_with(new.connection, Goodbye::Leaving);
            return Ok(());
        }
        if let Some(capabilities) = new.offer {
            let redial_max_ms = self.queues.settings.link.redial_max.as_millis() as u64;
            let introduction = Introduction {
                capabilities,
                instance: env.instance,
                epoch: env.epoch,
                redial_max_ms,
            };
            out.send(new.connection, ImmediateFrame::Introduction(introduction));
        }
        self.dismiss_contender(out, Goodbye::Leaving);
        let on_both = self.capabilities().unwrap_or_default() & new.offer.unwrap_or_default();
        if on_both.contains(Capabilities::TWINS) {
            self.contender = Some(Contender::new(env.elapsed(), new));
            return Ok(());
        }
        self.adopt(tables, env, out, new)
    }

    /// Makes `new` the peer's connection, in place of any other, and says hello on it.
    fn adopt(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        new: Connected,
    ) -> Result<()> {
        assert!(self.closed.is_none(), "a closed link adopts no connection");
        assert!(self.contender.is_none(), "a contender does not outlast a change of connection");
        if let Some(old) = self.connection() {
            out.close_with(old, Goodbye::Leaving);
        }
        self.drop_connection(tables, out);
        self.dial.connected();
        let offers = self.queues.outbox.offers(tables)?;
        let hello = our_hello(env, &self.queues, &offers);
        out.after_sync(tables, Effect::Send(new.connection, Frame::Hello(Box::new(hello))));
        let is_preferred = is_preferred_direction(env.name(), &self.queues.peer, &new);
        self.connection = Some(Connection::new(env.elapsed(), new, is_preferred, offers));
        Ok(())
    }

    /// Checks the peer's hello, and starts the exchange.
    pub(super) fn accept_hello(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
        hello: Hello,
    ) -> Result<(), PeerError> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let Stage::Handshake(offers) = &mut connection.stage else { return Ok(()) };
        let is_introduced = connection.offer.is_some() == connection.introduction.is_some();
        ensure(
            is_introduced,
            "an introduction must come before the hello under tidepost/2, and only then",
        )?;

        let name = env.name();
        let peer = self.queues.peer.clone();
        if hello.from != peer || hello.to != *name {
            let Hello { from, to, .. } = hello;
            let detail = format!(
                "{name} knows this key as {peer}, but it spoke as {from} to {to}; correct the names"
            );
            out.send(connection.id, ImmediateFrame::Goodbye(Goodbye::Refused(detail.clone())));
            out.report_refusal(Some(&peer), "wrong_name", detail.clone());
            self.end(&mut store.origin(), env, out, waiters, Ending::Refused(detail));
            return Ok(());
        }

        // A cluster's former coordinator is refused only while the newer one has been heard lately,
        // because a cluster that is made anew counts its epochs from the start.
        let epoch = self.last.epoch;
        let dead_after = self.queues.settings.link.dead_after;
        if (1..epoch).contains(&hello.epoch)
            && self.last.heard_at.is_some_and(|at| env.elapsed() < at + dead_after)
        {
            let detail = format!(
                "it is the coordinator of epoch {}, and epoch {epoch} has begun",
                hello.epoch
            );
            return Err(PeerError::Link { reason: "old_epoch", detail });
        }

        self.last.epoch = hello.epoch;
        self.queues.our_former_keys = hello.former_keys.clone();
        let terms = Terms {
            grants: hello.grants.clone(),
            follow: hello.follow.clone(),
            follows_from_now: hello.follows_from_now,
        };
        store.trust().note_terms(&peer, &terms)?;
        let offers = mem::take(offers);
        self.queues.knows_erasing = connection.capabilities().contains(Capabilities::ERASE);
        let mut exchange =
            Exchange::new(store, env, out, &mut self.queues, connection.id, offers, hello)?;
        if connection.capabilities().contains(Capabilities::ROOM) {
            exchange.report_fullness();
        }
        if connection.capabilities().contains(Capabilities::AGES) {
            exchange.exchange_ages();
        }
        if connection.capabilities().contains(Capabilities::DEPOSITS) {
            exchange.exchange_deposits();
        }
        connection.stage = Stage::Established(Box::new(exchange));
        self.twins.linked(env.instance, connection.introduction.map(|theirs| theirs.instance));
        self.dial.linked();
        self.last.error = None;
        out.report(Event::LinkUp { peer });
        Ok(())
    }
}

/// The second connection, while it waits for its verdict.
impl Peer {
    pub(crate) fn is_contender(&self, connection: ConnectionId) -> bool {
        self.contender.as_ref().is_some_and(|contender| contender.id() == connection)
    }

    /// Closes a connection that has broken or sent garbage, if it is the contender.
    pub(crate) fn close_contender(&mut self, out: &mut Effects, connection: ConnectionId) {
        if self.is_contender(connection) {
            self.contender = None;
            out.close(connection);
        }
    }

    pub(super) fn dismiss_contender(&mut self, out: &mut Effects, goodbye: Goodbye) {
        if let Some(contender) = self.contender.take() {
            out.close_with(contender.id(), goodbye);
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
                // Before our hello, the only other frame that a correct peer sends is a goodbye.
                _ => self.dismiss_contender(out, Goodbye::Leaving),
            }
        }
        self.judge_contender(store, env, out, shared)
    }

    /// When the contender must next be judged, if there is one.
    pub(super) fn contender_due(&self) -> Option<Duration> {
        Some(self.contender.as_ref()?.due(self.incumbent().as_ref()))
    }

    fn incumbent(&self) -> Option<Incumbent<'_>> {
        let connection = self.connection.as_ref()?;
        Some(Incumbent {
            id: connection.id,
            address: &connection.address,
            introduction: connection.introduction,
            heard_at: connection.heard_at,
            ack_delay: connection
                .exchange()
                .map(|exchange| exchange.sender().ack_delay().unwrap_or_default()),
            handshake_time: self.queues.settings.link.handshake_time(),
        })
    }

    /// Gets the verdict on the contender, if there is one, and carries it out.
    pub(super) fn judge_contender(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
    ) -> Result<()> {
        let Some(contender) = &self.contender else { return Ok(()) };
        match contender.verdict(env.elapsed(), self.incumbent().as_ref(), &self.twins) {
            TwinVerdict::Wait => {}
            TwinVerdict::SendProbe { link, instance } => {
                out.send(link, ImmediateFrame::Probe(instance.id));
                if let Some(contender) = &mut self.contender {
                    contender.probe_sent(env.elapsed());
                }
            }
            TwinVerdict::Drop => self.dismiss_contender(out, Goodbye::Leaving),
            TwinVerdict::Adopt => self.adopt_contender(store, env, out, shared)?,
            TwinVerdict::Refuse(twins) => self.refuse_twin(env.elapsed(), out, twins),
        }
        Ok(())
    }

    /// Makes the contender the peer's connection, and handles the frames that it has sent so far.
    fn adopt_contender(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
    ) -> Result<()> {
        let Some(Contender { new, introduction, hello, .. }) = self.contender.take() else {
            return Ok(());
        };
        self.adopt(&mut store.origin(), env, out, new)?;
        let frames =
            introduction.map(Frame::Introduction).into_iter().chain(hello.map(Frame::Hello));
        let arrivals = self.received(store, env, out, shared, frames.collect())?;
        assert!(arrivals.is_empty(), "an introduction and a hello bring nothing for the mesh");
        Ok(())
    }

    /// Tells both copies of the peer about each other, and closes the contender.
    fn refuse_twin(&mut self, now: Duration, out: &mut Effects, twins: Twins) {
        let contender = self.contender.as_ref().map(Contender::id);
        for connection in self.connection().into_iter().chain(contender) {
            out.send(connection, ImmediateFrame::Twins(Box::new(twins.clone())));
        }
        let peer = &self.queues.peer;
        let linked = &twins.linked.address;
        let refused = &twins.refused.address;
        let detail = format!(
            "a connection from a twin of {peer} at {refused}; the copy at {linked} keeps the link"
        );
        out.report_refusal(Some(peer), "twin", detail);
        let why =
            format!("a twin, which is another running copy of {peer}, has the link from {linked}");
        self.dismiss_contender(out, Goodbye::Refused(why));
        self.twins.found(now, twins);
    }
}

/// This server's hello. `offers` are the lanes, or sequences of writes, that it has for the peer.
fn our_hello(env: &Env, queues: &Queues, offers: &[OfferedLane]) -> Hello {
    let settings = &queues.settings;
    let following = queues.inbound.following();
    let received = &queues.partial_message;
    let partial = (!received.is_empty())
        .then(|| PartialMessage { length: received.len() as u64, hash: Hash::of(received) });
    Hello {
        from: env.name().clone(),
        to: queues.peer.clone(),
        former_keys: env.former_keys(&queues.peer),
        dead_after_ms: settings.link.dead_after.as_millis() as u64,
        grants: settings.grants.clone(),
        max_delta: env.settings.max_delta,
        follow: settings.follow.clone(),
        follows_from_now: settings.follow_from_now,
        cursor: following.cursor,
        has_carried_history: queues.is_meshed,
        host_committed: following.host_committed,
        partial,
        lanes: offers.iter().map(|offer| offer.lane).collect(),
        epoch: env.epoch,
    }
}
