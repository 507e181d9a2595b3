//! Invites: each lets one server become a peer, once, until it expires.

use std::time::Duration;

use tidepost_queues::{OpenInvite, Result};
use tidepost_wire::{Grants, Hash, JoinRequest, Joining, PublicKey, ServerName};

use crate::api::Event;
use crate::server::core::Core;
use crate::server::core::base::{Effect, Reply, Ticket};

/// Invites that are neither used nor expired.
const OPEN: usize = 4096;

impl Core {
    pub(crate) fn invite(
        &mut self,
        ticket: Ticket,
        (id, guest, grants): (Hash, ServerName, Grants),
        valid_for: Duration,
    ) -> Result<()> {
        let may_write = self.may_write();
        let (now, era, mut invites) = (self.env.steady(), self.store.era(), self.store.open_invites()?);
        // Those that have expired stay while there is room, so that a guest who comes late is told so.
        if may_write && invites.len() >= OPEN {
            let spent = invites.extract_if(.., |invite| invite.expires_at <= now || invite.era != era);
            spent.for_each(|invite| self.store.trust().remove_invite(&invite.id));
        }
        let reply = if !may_write {
            Reply::Unknown
        } else if guest == *self.env.name() {
            Reply::Declined(format!("{guest} is this server; give the name of the one that is to join"))
        } else if self.env.settings.peers.contains_key(&guest) {
            Reply::Declined(format!(
                "{guest} is a peer already; change it with `tidepost peer set`, or remove it first"
            ))
        } else if invites.len() >= OPEN {
            Reply::Declined(format!(
                "{OPEN} invites are open, which is the limit; wait for some to be used or to expire"
            ))
        } else {
            self.store.trust().add_invite(&OpenInvite { id, guest, grants, expires_at: now.after(valid_for), era });
            Reply::Synced
        };
        self.out.reply(&self.store, ticket, reply);
        Ok(())
    }

    /// The answer must wait for the sync.
    pub(crate) fn admit_guest(&mut self, request: &JoinRequest, key: &PublicKey) -> Result<Joining> {
        let id = request.id();
        let holder = self
            .env
            .settings
            .peers
            .keys()
            .chain([self.env.name()])
            .find(|name| self.env.present_key(name) == Some(key));
        let answer = match (self.store.user_of_invite(&id)?, self.store.open_invite(&id)?) {
            (Some((name, user)), _) if user == *key && holder == Some(&name) => Joining::Again,
            (Some(_), _) => Joining::Used,
            (None, Some(invite)) if invite.era == self.store.era() => match holder {
                _ if invite.expires_at <= self.env.steady() => Joining::Expired,
                Some(name) => Joining::Refused(format!("it knows this key as {name} already")),
                None if self.env.settings.peers.contains_key(&invite.guest) => {
                    Joining::Refused(format!("it has a peer named {} already, with another key", invite.guest))
                }
                None => {
                    let peer = invite.guest.clone();
                    // Or one of the others would let it back in once it has been removed.
                    let others = self.store.open_invites()?.into_iter().filter(|other| other.guest == peer);
                    others.for_each(|other| self.store.trust().remove_invite(&other.id));
                    self.store.trust().use_invite(invite, *key);
                    self.configure()?;
                    self.out.after_sync(&self.store, Effect::Report(Event::Joined { peer }));
                    return Ok(Joining::Welcome);
                }
            },
            (None, _) => Joining::Unknown,
        };
        let why = match &answer {
            Joining::Again | Joining::Used => "has been used",
            Joining::Expired => "has expired",
            Joining::Refused(_) => "is for a name or a key that is taken",
            Joining::Welcome | Joining::Unknown => "is not known here",
        };
        self.out.report_refusal(None, "invite", format!("a guest with the key {key}, whose invite {why}"));
        Ok(answer)
    }

    pub(crate) fn dismiss(&mut self, name: &ServerName) -> Result<()> {
        self.store.trust().remove_guest(name);
        self.configure()
    }
}
