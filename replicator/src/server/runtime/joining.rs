//! Changing who trusts whom: invites, joining by one, and a new key of our own.

use std::io;
use std::time::Duration;

use tidepost_queues::StoreError;
use tidepost_wire::{Frame, Grants, Invite, JOIN_PROTOCOL, Joining, PublicKey, SecretKey, ServerName};

use super::{Error, Node};
use crate::Settings;
use crate::server::core::{Input, Reply};
use crate::transport::{STRANGER_BYTES, Tls, hear, quoted, say, within};

/// For the connection, and then for the answer.
const PATIENCE: Duration = Duration::from_secs(10);

impl Node {
    /// The settings that are in force: those that were given, with the servers that have joined and the keys that
    /// peers have rotated to. A server that has joined is taken from the given settings once they name it.
    pub async fn settings(&self) -> Result<Settings, Error> {
        self.inspect(|core| Ok(core.settings().clone())).await
    }

    /// Lets the server named `guest` become a peer with these grants, once. `address` is where it can dial this one.
    pub async fn invite(
        &self,
        guest: ServerName,
        address: String,
        grants: Grants,
        valid_for: Duration,
    ) -> Result<Invite, Error> {
        self.check_writable().await?;
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| StoreError::io("get random bytes", error))?;
        let own = |opened: &super::engine::Opened| {
            let name = &opened.core.settings().name;
            Ok((name.clone(), opened.core.keys().of(name)[0]))
        };
        let (name, key) = self.glance(own).await?;
        let invite = Invite::new(name, key, address, guest.clone(), secret);
        match self.ask(|ticket| Input::Invite { ticket, id: invite.request().id(), guest, grants, valid_for }).await? {
            Reply::Synced => Ok(invite),
            Reply::Declined(why) => Err(Error::Declined(why)),
            _ => Err(Error::Stopped),
        }
    }

    /// Removes a server that has joined and that the given settings do not name. Its invite stays used.
    pub async fn dismiss(&self, name: ServerName) -> Result<(), Error> {
        self.check_writable().await?;
        self.tell(Input::Dismiss(name)).await
    }

    /// Goes on with a key that the present one has been [rotated](SecretKey::rotated) to, and waits for no peer.
    /// Store the key first: from now on every start needs it.
    pub async fn rotate_key(&self, key: SecretKey) -> Result<(), Error> {
        match self.tell(Input::Rekey(key.into())).await {
            // The next opening uses it.
            Err(Error::Unavailable { .. } | Error::Interrupted(_)) => Ok(()),
            result => result,
        }
    }
}

/// Presents an invite as the holder of `key`, and gives the answer and the inviter's present key. Making the inviter
/// a peer in return is the caller's part. The invite's secret goes only to its key, or to one that this has rotated to.
pub async fn join(key: &SecretKey, invite: &Invite) -> io::Result<(Joining, PublicKey)> {
    let tls = Tls::for_peers(key).map_err(io::Error::other)?;
    let (mut stream, theirs) = within(PATIENCE, tls.dial(&invite.address, &[JOIN_PROTOCOL])).await?;
    let talk = async {
        match hear(&mut stream, STRANGER_BYTES).await? {
            Frame::Lineage(lineage) if lineage.descent(&invite.inviter, invite.key).present == theirs => {}
            _ => {
                return Err(io::Error::other(
                    "the server there holds another key than the invite's; ask for a new invite, with the right address",
                ));
            }
        }
        say(&mut stream, &Frame::Join(invite.request())).await?;
        match hear(&mut stream, STRANGER_BYTES).await? {
            Frame::Joined(Joining::Refused(why)) => Ok(Joining::Refused(quoted(&why))),
            Frame::Joined(answer) => Ok(answer),
            _ => Err(io::Error::other("the server there is stopping, or its disk is full; try again once it runs")),
        }
    };
    Ok((within(PATIENCE, talk).await?, theirs))
}
