//! Losing a whole site, with its key, and putting a new server in its place by an invite, as
//! `tidepost invite --replace` and `tidepost join` do. The simulator's checker is told of the loss.

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_wire::{Frame, Grants, Invite, SecretKey};

use super::{PATIENCE, Sim};
use crate::base::network::other;
use crate::base::submissions::name;

impl Sim {
    /// Stops a server, and leaves only its settings. Its next start has a new key and an empty
    /// disk, on which nothing says that it has run before.
    pub fn lose_site(&mut self, server: &str) {
        self.wipe(server);
        self.world.server(&name(server)).disk = Default::default();
        let seed = std::array::from_fn(|_| self.world.rng.u8(..));
        self.set_key(server, SecretKey::from_seed(seed));
    }

    /// Loses a site and replaces it with its old settings, by an invite from one peer. All its
    /// peers get the new key at one moment. Returns `false`, with nothing lost, unless they all run
    /// and know its present key, since what an unknown key has signed looks like a forgery.
    pub fn replace_site(&mut self, server: &str) -> bool {
        let peers = self.world.server(&name(server)).settings.peers.keys();
        let peers: Vec<_> = peers.map(ToString::to_string).collect();
        let old_key = self.key(server).public();
        let knows_key = |peer: &String| {
            self.is_running(peer) && self.core(peer).keys().of(&name(server)).contains(&old_key)
        };
        let inviter = peers.first().filter(|_| peers.iter().all(knows_key));
        let Some(invite) = inviter.and_then(|peer| self.invite_replacement(peer, server)) else {
            return false;
        };
        self.lose_site(server);
        while !self.accept_replacement(&invite) {}
        let key = self.key(server).public();
        for peer in &peers {
            self.configure_peer(peer, server, |settings| settings.key = key);
        }
        if self.is_running(invite.inviter.as_str()) {
            self.present(&invite);
        }
        true
    }

    /// Makes an invite to replace the peer `lost`. Returns `None` if the inviter declines, or ends
    /// before it answers.
    pub fn invite_replacement(&mut self, inviter: &str, lost: &str) -> Option<Invite> {
        let secret = std::array::from_fn(|_| self.world.rng.u8(..));
        let key = self.key(inviter).public();
        let mut invite = Invite::new(name(inviter), key, inviter.into(), name(lost), secret);
        let ticket = self.ticket();
        let request = Input::Invite {
            ticket,
            id: invite.request().id(),
            guest: name(lost),
            grants: Grants::default(),
            valid_for: 24 * PATIENCE,
            replaces: true,
        };
        let Reply::Replacing(replacement) = self.ask(inviter, ticket, request)? else {
            return None;
        };
        invite.replacement = Some(*replacement);
        Some(invite)
    }

    /// Starts the invite's guest and makes it the replacement, as `join --no-dial` does. Returns
    /// whether that has reached its disk.
    pub fn accept_replacement(&mut self, invite: &Invite) -> bool {
        let guest = invite.guest.as_str();
        let replacement = invite.replacement.clone().expect("the invite is one to replace");
        let key = self.key(guest).replacing(&invite.guest, &replacement.former_keys);
        self.start(guest);
        let id = invite.request().id();
        let inviter = invite.inviter.clone();
        self.input(guest, Input::Replace { id, inviter, replacement: replacement.into() });
        let ticket = self.ticket();
        let is_synced = self.ask(guest, ticket, Input::Barrier(ticket)).is_some();
        self.set_key(guest, key.clone());
        self.input(guest, Input::Rekey(key.into()));
        is_synced
    }

    /// Presents the invite to its inviter under the guest's key, and tells whether the inviter now
    /// knows the guest by that key.
    pub fn present(&mut self, invite: &Invite) -> bool {
        let inviter = invite.inviter.as_str();
        let key = self.key(invite.guest.as_str()).public();
        let connection = other(self.world.network.connect(&invite.guest, &invite.inviter));
        let frame = Some(Frame::Join(invite.request()));
        self.input(inviter, Input::Stranger { connection, key: key.into(), frame });
        let ticket = self.ticket();
        self.ask(inviter, ticket, Input::Barrier(ticket)).is_some()
            && self.is_running(inviter)
            && self.peer_status(inviter, invite.guest.as_str()).key == key
    }
}
