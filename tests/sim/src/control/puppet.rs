//! A relay that has turned hostile: a test holds its key and its connection, and says what it likes.

use std::time::Duration;

use bytes::Bytes;
use tidepost_replicator::protocol::{ConnectionId, Input};
use tidepost_wire::{Announcement, BranchPosition, Frame, Gossip, Grants, Hello, Message, ServerName, Summary};

use super::Sim;
use crate::base::network::other;
use crate::base::submissions::name;

pub struct Puppet {
    victim: ServerName,
    /// The victim's end.
    connection: ConnectionId,
    offset: u64,
    gossip: u64,
}

impl Sim {
    /// Kills a server, and connects to one of its peers in its place.
    pub fn take_over(&mut self, server: &str, victim: &str) -> Puppet {
        self.kill(server);
        let (from, to, key) = (name(server), name(victim), self.key(server).public());
        // A connection that is less than this old would be taken for the same dial.
        self.run_for(Duration::from_secs(2));
        let ours = self.world.network.connect(&from, &to);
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
            reach: BranchPosition::default(),
            lanes: Vec::new(),
            partial: None,
            epoch: 0,
        };
        puppet.say(self, Frame::Hello(hello.into()));
        self.run_for(Duration::from_millis(200));
        puppet
    }
}

impl Puppet {
    fn say(&self, sim: &mut Sim, frame: Frame) {
        sim.world.input(&self.victim, Input::Received(self.connection, vec![frame]));
    }

    pub fn carry(&mut self, sim: &mut Sim, items: Vec<Bytes>) {
        let bytes = Message::Carried(items).to_bytes();
        let offset = self.offset;
        self.offset += bytes.len() as u64;
        self.say(sim, Frame::Data { offset, ends_message: true, bytes });
    }

    /// It says that each is brand new, and that it has a path to everyone.
    pub fn pass_on(&mut self, sim: &mut Sim, announcements: Vec<Announcement>) {
        let near = sim.world.servers.keys().map(|name| (name.clone(), 1)).collect();
        let announcements = announcements.into_iter().map(|announcement| (announcement, Some(0))).collect();
        self.tell(
            sim,
            Gossip { announcements, holdings: Vec::new(), summary: Some(Summary { near, ..Summary::default() }) },
        );
    }

    pub fn tell(&mut self, sim: &mut Sim, gossip: Gossip) {
        self.gossip += 1;
        self.say(sim, Frame::Gossip(self.gossip - 1, gossip.into()));
    }
}
