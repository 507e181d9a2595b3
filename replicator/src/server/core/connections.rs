//! Routing network events to the peer that each connection belongs to. The events come from the
//! *driver*, which owns the sockets. A *peer* is a server whose name and key this one is set to
//! trust.
//!
//! A connection is a peer's if it was made under that peer's present key. A peer has at most one
//! current connection, and at most one *contender*: a second connection that waits while a probe
//! tests whether the first is still alive. Events on any other connection are ignored, since the
//! core has closed it already.
//!
//! A *stranger*, whose key is no peer's, may present an invite or a lineage (a signed chain of key
//! rotations). It gets one answer, and none of its frames reaches a queue.

use tidepost_queues::Result;
use tidepost_wire::{Frame, Goodbye, JoinRequest, Joining, Malformed, PublicKey, ServerName};

use super::Core;
use crate::api::Event;
use crate::server::core::admin::{JoinResult, Trust, admit_guest};
use crate::server::core::base::{Connected, ConnectionId, Effect, Effects, Env, ImmediateFrame};
use crate::server::core::mesh::{LinkTraffic, LocalQueues};

impl Core {
    /// Gives a new connection to the peer that has its key, or closes it with the reason.
    pub(super) fn connected(&mut self, new: Connected) -> Result<()> {
        let Self { store, env, out, peers, shared, .. } = self;
        if let Some(dialled) = new.dialled.as_ref().and_then(|name| peers.get_mut(name)) {
            let is_stale = dialled.queues.settings.key != new.key;
            let failure = is_stale.then(|| "its key was changed during the dial".into());
            dialled.dial_ended(&mut store.origin(), env, out, shared, failure);
        }
        // The other end may know this server only by a former key.
        out.send(new.connection, ImmediateFrame::Lineage(env.lineage.clone()));
        if !env.has_links() {
            out.close_with(new.connection, Goodbye::Leaving);
            return Ok(());
        }
        if let Some(peer) =
            peers.present.values_mut().find(|peer| peer.queues.settings.key == new.key)
        {
            return peer.connected(&mut store.origin(), env, out, new);
        }
        let goodbye = turn_away(env, out, &self.trust, &new.key);
        out.close_with(new.connection, goodbye);
        Ok(())
    }

    pub(super) fn dial_failed(&mut self, name: &ServerName, cause: String) {
        let Self { store, env, out, peers, shared, .. } = self;
        if let Some(peer) = peers.get_mut(name) {
            peer.dial_ended(&mut store.origin(), env, out, shared, Some(cause));
        }
    }

    /// Gives frames to their connection's peer. The peer hands back any relay traffic among them,
    /// which goes to the mesh.
    pub(super) fn received(
        &mut self,
        connection: ConnectionId,
        mut frames: Vec<Frame>,
    ) -> Result<()> {
        // Lineages come first, since the other frames may be signed with the keys that they bring.
        // Learning one may end this very connection, so its owner is looked up afresh each time.
        for frame in frames.extract_if(.., |frame| matches!(frame, Frame::Lineage(_))) {
            if let Frame::Lineage(lineage) = frame
                && self.peers.present.owner_of(connection).is_some()
            {
                self.learn_lineage(lineage)?;
            }
        }
        let Self { store, env, out, peers, shared, .. } = self;
        let Some(peer) = peers.present.owner_of(connection) else {
            return Ok(());
        };
        if peer.is_contender(connection) {
            return peer.received_from_contender(store, env, out, shared, frames);
        }
        let arrivals = peer.received(store, env, out, shared, frames)?;
        if arrivals.is_empty() {
            return Ok(());
        }
        let traffic = LinkTraffic { neighbour: peer.queues.peer.clone(), connection, arrivals };
        let mut queues = LocalQueues { peers: &mut peers.present, shared };
        self.mesh.receive(store, env, out, &mut queues, traffic)
    }

    /// Ends a connection on which bytes have arrived that are not a frame.
    pub(super) fn garbled(&mut self, connection: ConnectionId, error: Malformed) -> Result<()> {
        self.close_if_contender(connection);
        let Self { store, env, out, peers, shared, .. } = self;
        match peers.on_connection(connection) {
            Some(peer) => {
                peer.end_on_error(&mut store.origin(), env, out, shared, Err(error.into()))
            }
            None => Ok(()),
        }
    }

    pub(super) fn disconnected(&mut self, connection: ConnectionId, cause: String) {
        self.close_if_contender(connection);
        let Self { store, env, out, peers, shared, .. } = self;
        if let Some(peer) = peers.on_connection(connection) {
            peer.disconnected(&mut store.origin(), env, out, shared, cause);
        }
    }

    fn close_if_contender(&mut self, connection: ConnectionId) {
        for peer in self.peers.present.values_mut() {
            peer.close_contender(&mut self.out, connection);
        }
    }

    /// Answers a stranger's first frame, once whatever that frame has changed is on disk.
    pub(super) fn answer_stranger(
        &mut self,
        connection: ConnectionId,
        key: &PublicKey,
        frame: Option<Frame>,
    ) -> Result<()> {
        let answer = match frame {
            _ if !self.env.has_links() => Frame::Goodbye(Goodbye::Leaving),
            Some(Frame::Join(request)) => Frame::Joined(self.join(&request, key)?),
            Some(Frame::Lineage(lineage)) => {
                self.learn_lineage(lineage)?;
                Frame::Goodbye(turn_away(&self.env, &mut self.out, &self.trust, key))
            }
            _ => Frame::Goodbye(turn_away(&self.env, &mut self.out, &self.trust, key)),
        };
        self.out.after_sync(&self.store, Effect::SendLast(connection, answer));
        Ok(())
    }

    /// Makes a stranger a peer if its invite is valid, and returns the answer to send to it.
    fn join(&mut self, request: &JoinRequest, key: &PublicKey) -> Result<Joining> {
        match admit_guest(&mut self.store.trust(), &self.env, &mut self.out, request, key)? {
            JoinResult::Joined(peer) => {
                self.configure()?;
                self.out.after_sync(&self.store, Effect::Report(Event::Joined { peer }));
                Ok(Joining::Welcome)
            }
            JoinResult::Unchanged(answer) => Ok(answer),
        }
    }
}

/// Reports a connection under an unknown key, and gives the goodbye that tells its operator what to
/// do. A stranger that has just proved to be a peer with a new key is only told to dial again.
fn turn_away(env: &Env, out: &mut Effects, trust: &Trust, key: &PublicKey) -> Goodbye {
    let peers = &env.settings.peers;
    if peers.values().any(|peer| peer.key == *key) {
        return Goodbye::Leaving;
    }
    let detail = format!("a connection with the key {key}, which is no peer's");
    out.report_refusal(None, "unknown_key", detail);
    let is_former_key = peers.keys().any(|name| env.keys.of(name).contains(key));
    Goodbye::Refused(if is_former_key {
        format!(
            "it knows this server by a later key than {key}; \
             run `tidepost peer set --key` there after `tidepost key rotate` here"
        )
    } else if let Some(name) = trust.claimed_by(key) {
        format!("it knows {name} only by an earlier key")
    } else {
        format!("it has no peer with the key {key}; run `tidepost peer add` there")
    })
}
