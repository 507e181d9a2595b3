//! The start of a connection: which of two is kept, the introductions, our hello, and the peer's.

use std::mem;

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{Frame, Goodbye, Hash, Hello, Introduction, PartialMessage};

use super::exchange::{Exchange, Shared};
use super::{Connection, End, Peer, SIMULTANEOUS, Stage};
use crate::api::Event;
use crate::server::core::base::{Connected, Effect, Effects, Env, ImmediateFrame, PeerError, ensure};

impl Peer {
    /// A new connection replaces the old one, which may be dead without our knowing, unless it comes from a twin.
    pub(crate) fn connected(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        new: Connected,
    ) -> Result<()> {
        let id = new.connection;
        if let Some(closed) = self.closed {
            out.close_with(id, closed.goodbye());
            return Ok(());
        }
        if let Some(old) = &self.connection
            && old.dialled_by_lower
            && !self.is_dialled_by_lower(env, &new)
            && env.elapsed() < old.began + SIMULTANEOUS
        {
            out.close_with(id, Goodbye::Leaving);
            return Ok(());
        }
        if let Some(capabilities) = new.offer {
            let redial_max_ms = self.queues.settings.link.redial_max.as_millis() as u64;
            let introduction = Introduction { capabilities, instance: env.instance, epoch: env.epoch, redial_max_ms };
            out.send(id, ImmediateFrame::Introduction(introduction));
        }
        self.dismiss_contender(out, Goodbye::Leaving);
        if self.may_be_twin(&new) {
            self.hold_as_contender(env, new);
            return Ok(());
        }
        self.adopt(tables, env, out, new)
    }

    fn is_dialled_by_lower(&self, env: &Env, new: &Connected) -> bool {
        new.dialled.is_some() == (*env.name() < self.queues.peer)
    }

    /// Makes `new` the peer's connection, in the place of any other, and says hello on it.
    pub(super) fn adopt(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        new: Connected,
    ) -> Result<()> {
        let (id, now, dialled_by_lower) = (new.connection, env.elapsed(), self.is_dialled_by_lower(env, &new));
        if let Some(old) = self.connection() {
            out.close_with(old, Goodbye::Leaving);
        }
        self.take_connection(tables, out);
        self.dialler.connected();
        let partial = Some(&self.queues.partial).filter(|bytes| !bytes.is_empty());
        let (settings, offers) = (&self.queues.settings, self.queues.outbox.offers(tables)?);
        let hello = Hello {
            from: env.name().clone(),
            to: self.queues.peer.clone(),
            former_keys: env.former_keys(&self.queues.peer),
            dead_after_ms: settings.link.dead_after.as_millis() as u64,
            grants: settings.grants.clone(),
            max_delta: env.settings.max_delta,
            follow: settings.follow.clone(),
            follows_from_now: settings.follow_from_now,
            cursor: self.queues.inbound.following().cursor,
            has_carried_history: self.queues.is_meshed,
            host_committed: self.queues.inbound.following().host_committed,
            partial: partial.map(|bytes| PartialMessage { length: bytes.len() as u64, hash: Hash::of(bytes) }),
            lanes: offers.iter().map(|offer| offer.lane).collect(),
            epoch: env.epoch,
        };
        out.after_sync(tables, Effect::Send(id, Frame::Hello(Box::new(hello))));
        self.connection = Some(Connection {
            id,
            address: new.address,
            offer: new.offer,
            introduction: None,
            dialled_by_lower,
            began: now,
            heard_at: now,
            stage: Stage::Greeting(offers),
        });
        Ok(())
    }

    pub(super) fn greeted(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        hello: Box<Hello>,
    ) -> Result<(), PeerError> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let Stage::Greeting(offers) = &mut connection.stage else { return Ok(()) };
        let is_introduced = connection.offer.is_some() == connection.introduction.is_some();
        ensure(is_introduced, "an introduction must come before the hello under tidepost/2, and only then")?;
        let peer = self.queues.peer.clone();
        if hello.from != peer || hello.to != *env.name() {
            let (from, to, name) = (hello.from, hello.to, env.name());
            let detail = format!("{name} knows this key as {peer}, but it spoke as {from} to {to}; correct the names");
            out.send(connection.id, ImmediateFrame::Goodbye(Goodbye::Refused(detail.clone())));
            out.report_refusal(Some(&peer), "wrong_name", detail.clone());
            self.end(&mut store.origin(), env, out, shared, End::Refused(detail));
            return Ok(());
        }
        // Only for a while, since a cluster that is made anew counts its epochs from the start.
        if (1..self.epoch).contains(&hello.epoch)
            && self.heard_at.is_some_and(|at| env.elapsed() < at + self.queues.settings.link.dead_after)
        {
            let detail = format!("it is the coordinator of epoch {}, and epoch {} has begun", hello.epoch, self.epoch);
            return Err(PeerError::Link { reason: "old_epoch", detail });
        }
        self.epoch = hello.epoch;
        self.queues.our_former_keys = hello.former_keys.clone();
        let exchange = Exchange::new(store, env, out, &mut self.queues, connection.id, mem::take(offers), *hello)?;
        connection.stage = Stage::Exchanging(Box::new(exchange));
        self.twins.linked(env.instance, connection.introduction.map(|theirs| theirs.instance));
        (self.trying, self.refused, self.last_error) = (false, false, None);
        out.report(Event::LinkUp { peer });
        Ok(())
    }
}
