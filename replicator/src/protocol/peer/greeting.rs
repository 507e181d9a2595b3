//! The start of a connection: which of two is kept, our hello, and the peer's.

use std::mem;

use tidepost_queues::Result;
use tidepost_wire::{Frame, Goodbye, Hash, Hello, Partial};

use super::{Connection, End, Peer, SIMULTANEOUS, Stage};
use crate::Event;
use crate::protocol::context::Context;
use crate::protocol::effect::Effect;
use crate::protocol::exchange::Exchange;
use crate::protocol::trouble::Trouble;
use crate::protocol::{ConnectionId, Shared};

impl Peer {
    /// A new connection replaces the old one, which may be dead without our knowing.
    pub(in crate::protocol) fn connected(
        &mut self,
        cx: &mut Context,
        id: ConnectionId,
        dialled_here: bool,
    ) -> Result<()> {
        if let Some(closed) = self.closed {
            cx.part(id, Frame::Goodbye(closed.goodbye()));
            return Ok(());
        }
        let (now, dialled_by_lower) = (cx.elapsed(), dialled_here == (*cx.name() < self.queues.peer));
        if let Some(old) = &self.connection {
            let keeps_old = old.dialled_by_lower && !dialled_by_lower && now < old.began + SIMULTANEOUS;
            cx.part(if keeps_old { id } else { old.id }, Frame::Goodbye(Goodbye::Leaving));
            if keeps_old {
                return Ok(());
            }
        }
        self.take_connection(cx);
        self.dialler.connected();
        let partial = Some(&self.queues.partial).filter(|bytes| !bytes.is_empty());
        let (settings, offers) = (&self.queues.settings, self.queues.outbox.offers(cx)?);
        let hello = Hello {
            from: cx.name().clone(),
            to: self.queues.peer.clone(),
            former_keys: cx.former_keys(&self.queues.peer),
            dead_after_ms: settings.link.dead_after.as_millis() as u64,
            grants: settings.grants.clone(),
            max_delta: cx.settings.max_delta,
            follow: settings.follow.clone(),
            follows_from_now: settings.follow_from_now,
            cursor: self.queues.replica.following().cursor,
            has_carried_history: self.queues.is_meshed,
            reach: self.queues.replica.following().reach,
            partial: partial.map(|bytes| Partial { length: bytes.len() as u64, hash: Hash::of(bytes) }),
            lanes: offers.iter().map(|offer| offer.lane).collect(),
            epoch: cx.epoch,
        };
        cx.after_sync(Effect::Say(id, Frame::Hello(Box::new(hello))));
        let stage = Stage::Greeting(offers);
        self.connection = Some(Connection { id, dialled_by_lower, began: now, heard_at: now, stage });
        Ok(())
    }

    pub(super) fn greeted(&mut self, cx: &mut Context, shared: &mut Shared, hello: Box<Hello>) -> Result<(), Trouble> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let Stage::Greeting(offers) = &mut connection.stage else { return Ok(()) };
        let peer = self.queues.peer.clone();
        if hello.from != peer || hello.to != *cx.name() {
            let (from, to, name) = (hello.from, hello.to, cx.name());
            let detail = format!("{name} knows this key as {peer}, but it spoke as {from} to {to}; correct the names");
            cx.send(connection.id, Frame::Goodbye(Goodbye::Refused(detail.clone())));
            cx.refuse(Some(&peer), "wrong_name", detail.clone());
            self.end(cx, shared, End::Refused(detail));
            return Ok(());
        }
        // Only for a while, since a cluster that is made anew counts its epochs from the start.
        if (1..self.epoch).contains(&hello.epoch)
            && self.heard_at.is_some_and(|at| cx.elapsed() < at + self.queues.settings.link.dead_after)
        {
            let detail = format!("it is the coordinator of epoch {}, and epoch {} has begun", hello.epoch, self.epoch);
            return Err(Trouble::Link { reason: "old_epoch", detail });
        }
        self.epoch = hello.epoch;
        self.queues.our_former_keys = hello.former_keys.clone();
        let exchange = Exchange::new(cx, &mut self.queues, connection.id, mem::take(offers), *hello)?;
        connection.stage = Stage::Exchanging(Box::new(exchange));
        (self.trying, self.refused, self.last_error) = (false, false, None);
        cx.report(Event::LinkUp { peer });
        Ok(())
    }
}
