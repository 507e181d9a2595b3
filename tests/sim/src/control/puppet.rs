//! A hostile peer inside the simulation. A test kills a server, takes its key and its place on a
//! connection, and then sends the victim whatever frames it likes. Those frames go straight into
//! the victim's state machine, and pass neither the simulated network nor the checker of
//! guarantees. The victim's own frames and disk are still checked, so whatever the puppet sends
//! must not make it break a guarantee.

use std::time::Duration;

use bytes::Bytes;
use tidepost_replicator::protocol::{ConnectionId, Input};
use tidepost_wire::{
    Announcement, BranchPosition, Frame, Gossip, GossipSummary, Grants, Hello, Message, ServerName,
};

use super::Sim;
use crate::base::network::other;
use crate::base::submissions::name;

/// A connection to one server, on which a test plays a peer.
pub struct Puppet {
    victim: ServerName,
    /// The victim's end of the connection.
    connection: ConnectionId,
    /// The bytes of messages sent so far.
    offset: u64,
    /// The number of gossip frames sent so far.
    gossip: u64,
}

impl Sim {
    /// Kills a server, and connects to one of its peers in its place.
    pub fn take_over(&mut self, server: &str, victim: &str) -> Puppet {
        self.kill(server);
        let from = name(server);
        let to = name(victim);
        let key = self.key(server).public();
        // A connection that is less than this old would be taken for the same dial.
        self.run_for(Duration::from_secs(2));
        let ours = self.world.network.connect(&from, &to);
        // No server runs at the puppet's end, so what the victim sends there is not delivered.
        self.world.network.end(ours).open = false;
        let puppet = Puppet { victim: to.clone(), connection: other(ours), offset: 0, gossip: 0 };
        self.world.connected(puppet.connection, key, None);
        let hello = Hello {
            from,
            to,
            former_keys: Vec::new(),
            dead_after_ms: 30_000,
            grants: Grants::default(),
            max_delta: 0,
            follow: Vec::new(),
            follows_from_now: false,
            cursor: None,
            has_carried_history: false,
            host_committed: BranchPosition::default(),
            lanes: Vec::new(),
            partial: None,
            epoch: 0,
        };
        puppet.send(self, Frame::Hello(hello.into()));
        self.run_for(Duration::from_millis(200));
        puppet
    }
}

impl Puppet {
    fn send(&self, sim: &mut Sim, frame: Frame) {
        sim.world.input(&self.victim, Input::Received(self.connection, vec![frame]));
    }

    /// Sends these encoded items (signed writes, outcomes or history) as one message, as a server
    /// that relays for others would.
    pub fn carry(&mut self, sim: &mut Sim, items: Vec<Bytes>) {
        let bytes = Message::Carried(items).to_bytes();
        let offset = self.offset;
        self.offset += bytes.len() as u64;
        self.send(sim, Frame::Data { offset, ends_message: true, bytes });
    }

    /// Gossips these announcements (servers' signed statements about themselves), with the claims
    /// that each is brand new and that the puppet is one hop from every server.
    pub fn pass_on(&mut self, sim: &mut Sim, announcements: Vec<Announcement>) {
        let hops = sim.world.servers.keys().map(|name| (name.clone(), 1)).collect();
        let announcements =
            announcements.into_iter().map(|announcement| (announcement, Some(0))).collect();
        self.tell(
            sim,
            Gossip {
                announcements,
                holdings: Vec::new(),
                summary: Some(GossipSummary { hops, ..GossipSummary::default() }),
            },
        );
    }

    /// Sends one frame of gossip.
    pub fn tell(&mut self, sim: &mut Sim, gossip: Gossip) {
        self.gossip += 1;
        self.send(sim, Frame::Gossip(self.gossip - 1, gossip.into()));
    }
}
