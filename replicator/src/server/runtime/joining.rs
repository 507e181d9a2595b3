//! The node's calls that change who trusts whom: inviting a server to become a *peer* (a server
//! whose key this one accepts), joining by an invite, replacing a lost server, and rotating this
//! server's key.
//!
//! The methods pass their requests to the protocol's state machine, which keeps invites and keys on
//! disk. `join` needs no node: it dials the inviter itself, and sends the invite's secret only to
//! the key in the invite, or to one that a chain of signed rotations (a *lineage*) leads to from
//! that key.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use tidepost_queues::StoreError;
use tidepost_wire::{
    Access, Frame, Grantee, Grants, Invite, JOIN_PROTOCOL, Joining, PublicKey, SecretKey,
    ServerName,
};

use super::Node;
use super::engine::OpenData;
use crate::api::{Error, PeerKeys, Settings};
use crate::server::core::{Input, Reply};
use crate::transport::{STRANGER_BYTES, Tls, printable, read_frame, within, write_frame};

/// The time limit for the connection to an inviter, and then for its answer.
const TIMEOUT: Duration = Duration::from_secs(10);

impl Node {
    /// The settings that the node runs with: those that were given, with the servers that have
    /// joined by invite and the keys that peers have rotated to. Once the given settings name a
    /// server that has joined, their entry counts.
    pub async fn settings(&self) -> Result<Settings, Error> {
        self.read_synced(|core| Ok(core.settings().clone())).await
    }

    /// The peers and tokens that the given settings grant too much, as [`Event::Revoked`] has
    /// reported. Each comes with the access that is in force, if any is.
    ///
    /// [`Event::Revoked`]: crate::Event::Revoked
    #[doc(hidden)]
    pub async fn revoked(&self) -> Result<Vec<(Grantee, Option<Access>)>, Error> {
        self.read_synced(|core| core.revoked()).await
    }

    /// Makes an invite with which the server named `guest` can become a peer with these grants,
    /// once and within `valid_for`. `address` is where the guest can dial this server.
    pub async fn invite(
        &self,
        guest: ServerName,
        address: String,
        grants: Grants,
        valid_for: Duration,
    ) -> Result<Invite, Error> {
        let replaces = false;
        self.open_invite(guest, address, grants, valid_for, replaces).await
    }

    /// Makes an invite with which a new server can take the place of the peer named `lost`, once
    /// and within `valid_for`. From then on that peer's former keys are refused, whatever the
    /// settings say. `address` may be empty.
    pub async fn invite_replacement(
        &self,
        lost: ServerName,
        address: String,
        valid_for: Duration,
    ) -> Result<Invite, Error> {
        let replaces = true;
        self.open_invite(lost, address, Grants::default(), valid_for, replaces).await
    }

    async fn open_invite(
        &self,
        guest: ServerName,
        address: String,
        grants: Grants,
        valid_for: Duration,
        replaces: bool,
    ) -> Result<Invite, Error> {
        self.check_writable().await?;
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| StoreError::io("get random bytes", error))?;
        let identity = |data: &OpenData| {
            let name = &data.core.settings().name;
            Ok((name.clone(), data.core.keys().of(name)[0]))
        };
        let (name, key) = self.read_unsynced(identity).await?;
        let mut invite = Invite::new(name, key, address, guest.clone(), secret);
        match self
            .request(|ticket| Input::Invite {
                ticket,
                id: invite.request().id(),
                guest,
                grants,
                valid_for,
                replaces,
            })
            .await?
        {
            Reply::Synced => Ok(invite),
            Reply::Replacing(replacement) => {
                invite.replacement = Some(*replacement);
                Ok(invite)
            }
            Reply::Declined(why) => Err(Error::Declined(why)),
            _ => Err(Error::Stopped),
        }
    }

    /// Makes this server the replacement that `invite` asks for. It takes the former keys in the
    /// invite as its own, and orders nothing until it has compared with its peers and with the
    /// servers that the invite names. Call this before [`join`], and store the key that
    /// [`SecretKey::replacing`] gives. Any other invite, or the same one again, changes nothing.
    pub async fn accept_replacement(&self, invite: &Invite) -> Result<(), Error> {
        let Some(replacement) = invite.replacement.clone() else { return Ok(()) };
        self.check_writable().await?;
        let id = invite.request().id();
        let inviter = invite.inviter.clone();
        self.apply(Input::Replace { id, inviter, replacement: replacement.into() }).await
    }

    /// The keys of each peer, as they are on disk. A program that stores them outside the data
    /// directory, and gives them back in [`PeerSettings`](crate::PeerSettings), goes on refusing
    /// the retired ones after a loss of that directory.
    pub async fn peer_keys(&self) -> Result<BTreeMap<ServerName, PeerKeys>, Error> {
        self.read_synced(|core| core.peer_keys()).await
    }

    /// The keys that this server has had before its present one, newest first. After a lost key,
    /// [`SecretKey::replacing`] makes the key file name them, so that they outlive the data.
    pub async fn former_keys(&self) -> Result<Vec<PublicKey>, Error> {
        self.read_synced(|core| Ok(core.keys().of(&core.settings().name)[1..].to_vec())).await
    }

    /// Removes a peer that has joined by invite and that the given settings do not name. Its invite
    /// stays used.
    pub async fn dismiss(&self, name: ServerName) -> Result<(), Error> {
        self.check_writable().await?;
        self.apply(Input::Dismiss(name)).await
    }

    /// Switches to a key that the present one has been [rotated](SecretKey::rotated) to. It waits
    /// for no peer. Store the key first, because every later start needs it.
    pub async fn rotate_key(&self, key: SecretKey) -> Result<(), Error> {
        self.apply_lasting(Input::Rekey(key.into())).await
    }
}

/// Presents an invite as the holder of `key`, and returns the inviter's answer and its present key.
///
/// The caller must then make the inviter a peer in return. The invite's secret is sent only to the
/// key in the invite, or to one that this key has been rotated to.
pub async fn join(key: &SecretKey, invite: &Invite) -> io::Result<(Joining, PublicKey)> {
    let tls = Tls::for_peers(key).map_err(io::Error::other)?;
    let (mut stream, theirs) = within(TIMEOUT, tls.dial(&invite.address, &[JOIN_PROTOCOL])).await?;
    let exchange = async {
        match read_frame(&mut stream, STRANGER_BYTES).await? {
            Frame::Lineage(lineage)
                if lineage.key_history(&invite.inviter, invite.key).present == theirs => {}
            _ => {
                return Err(io::Error::other(
                    "the server there holds another key than the invite's; ask for a new invite, with the right address",
                ));
            }
        }
        write_frame(&mut stream, &Frame::Join(invite.request())).await?;
        match read_frame(&mut stream, STRANGER_BYTES).await? {
            Frame::Joined(Joining::Refused(why)) => Ok(Joining::Refused(printable(&why))),
            Frame::Joined(answer) => Ok(answer),
            _ => Err(io::Error::other(
                "the server there is stopping, or its disk is full; try again once it runs",
            )),
        }
    };
    Ok((within(TIMEOUT, exchange).await?, theirs))
}
