//! Invites: single-use codes with which a server becomes another's peer, or a machine joins a
//! cluster.
//!
//! An operator copies the code from the inviter to the guest. It holds the inviter's address and
//! public key, so the guest can authenticate the inviter, and a secret that authenticates the
//! guest. This module has the codes, and a guest server's request and its answer. The replicator
//! crate enforces single use and expiry. No `Debug` output shows a secret.

use std::fmt;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::codec::{at_most, decode, encode};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::key::PublicKey;
use crate::base::limits;
use crate::base::name::{MemberName, ServerName};
use crate::base::text_form::{TextError, TextForm};
use crate::data::grant::{Grants, Pattern};

/// The text form of an invite to become a peer.
const PEER_TEXT: TextForm = TextForm { kind: "tpi", format: 1, check_bytes: 4 };
/// The text form of an invite to replace a peer. Only these have format 2, so that a server of
/// 0.1.0 can use all others.
const REPLACEMENT_TEXT: TextForm = TextForm { format: 2, ..PEER_TEXT };
/// The text form of an invite to join a cluster.
const MEMBER_TEXT: TextForm = TextForm { kind: "tpm", format: 1, check_bytes: 4 };

/// Text that is not a usable invite.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InviteError {
    #[error(
        "this is not a Tidepost invite: give the one word that `tidepost invite` printed at the other server"
    )]
    NotAnInvite,
    #[error(
        "this is not an invite to a cluster: give the one word that `tidepost cluster invite` printed"
    )]
    NotForAMember,
    #[error("this invite was cut or mistyped: copy all of it again")]
    Mistyped,
    #[error(
        "this invite has format {0}, which this release cannot read; run a newer release of \
         tidepost here"
    )]
    Newer(u32),
}

/// An invite for one server to become a peer of another. Whoever has it can join, so it is a secret
/// until it has been used.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invite {
    pub inviter: ServerName,
    /// The inviter's public key.
    pub key: PublicKey,
    /// Where the inviter listens for links. It may be empty in an invite to replace a server.
    pub address: String,
    /// The name under which the invited server joins.
    pub guest: ServerName,
    secret: [u8; 16],
    /// Present if the guest is to take the place of the inviter's peer of that name.
    // The fields above are format 1, and in format 2 this follows them.
    #[serde(skip)]
    pub replacement: Option<Replacement>,
}

/// What an inviter knows of a peer that has been lost, for the server that takes its place. None of
/// it is proved: to join is to take the inviter's word for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replacement {
    /// The keys that the lost server has had, newest first.
    #[serde(deserialize_with = "at_most::<{ limits::FORMER_KEYS }, _, _>")]
    pub former_keys: Vec<PublicKey>,
    /// The servers, apart from the inviter, that are known to have used the lost server's streams.
    #[serde(deserialize_with = "at_most::<{ limits::INVITE_SERVERS }, _, _>")]
    pub others: Vec<ServerName>,
    /// The lost server's settings for the inviter.
    pub terms: Terms,
}

/// The part of a server's settings for a peer that it states to that peer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// What the peer may do with the server's streams.
    pub grants: Grants,
    /// Which of the peer's streams the server copies.
    #[serde(deserialize_with = "at_most::<{ limits::PATTERNS }, _, _>")]
    pub follow: Vec<Pattern>,
    /// Whether those copies go without old records.
    pub follows_from_now: bool,
}

impl Invite {
    #[doc(hidden)]
    pub fn new(
        inviter: ServerName,
        key: PublicKey,
        address: String,
        guest: ServerName,
        secret: [u8; 16],
    ) -> Self {
        Self { inviter, key, address, guest, secret, replacement: None }
    }

    /// What the guest sends to present this invite.
    #[doc(hidden)]
    pub fn request(&self) -> JoinRequest {
        JoinRequest { guest: self.guest.clone(), secret: self.secret }
    }
}

impl fmt::Display for Invite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.replacement {
            None => PEER_TEXT.write(f, &encode(self)),
            Some(replacement) => REPLACEMENT_TEXT.write(f, &encode(&(self, replacement))),
        }
    }
}

impl fmt::Debug for Invite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an invite from {} for {}", self.inviter, self.guest)
    }
}

impl FromStr for Invite {
    type Err = InviteError;

    fn from_str(text: &str) -> Result<Self, InviteError> {
        let invite = match read_code::<(Self, Replacement)>(text, &REPLACEMENT_TEXT)? {
            Some((invite, replacement)) => Some(Self { replacement: Some(replacement), ..invite }),
            None => read_code::<Self>(text, &PEER_TEXT).or_else(|error| match error {
                // The text has format 2, and its content is no invite.
                InviteError::Newer(_) => Ok(None),
                other => Err(other),
            })?,
        };
        invite
            .filter(|invite| !invite.address.chars().any(char::is_control))
            .ok_or(InviteError::NotAnInvite)
    }
}

/// An invite for one machine to become a member of a cluster. Whoever uses it is given the server's
/// keys.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberInvite {
    /// Where the coordinator listens for members.
    pub address: String,
    /// The public half of the key that the cluster's members share.
    pub key: PublicKey,
    /// The name under which the machine joins.
    pub member: MemberName,
    pub secret: [u8; 16],
}

impl fmt::Display for MemberInvite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        MEMBER_TEXT.write(f, &encode(self))
    }
}

impl fmt::Debug for MemberInvite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an invite for the member {}", self.member)
    }
}

impl FromStr for MemberInvite {
    type Err = InviteError;

    fn from_str(text: &str) -> Result<Self, InviteError> {
        let invite = read_code::<Self>(text, &MEMBER_TEXT)?;
        invite
            .filter(|invite| !invite.address.chars().any(char::is_control))
            .ok_or(InviteError::NotForAMember)
    }
}

/// Decodes an invite, or returns `None` for text of another kind. Only letters and digits count,
/// since mail and chat add spaces, line breaks, hyphens and quotation marks.
fn read_code<T: DeserializeOwned>(text: &str, form: &TextForm) -> Result<Option<T>, InviteError> {
    match form.read(&text.chars().filter(char::is_ascii_alphanumeric).collect::<String>()) {
        Ok(bytes) => Ok(decode(&bytes).ok()),
        Err(TextError::OtherKind) => Ok(None),
        Err(TextError::Newer(format)) => Err(InviteError::Newer(format)),
        Err(TextError::Mistyped) => Err(InviteError::Mistyped),
    }
}

/// What a guest sends to present its invite, once TLS has shown the inviter's key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinRequest {
    guest: ServerName,
    secret: [u8; 16],
}

impl JoinRequest {
    /// The hash by which the inviter stores the invite. The secret cannot be recovered from it.
    pub fn id(&self) -> Hash {
        Fields::hashed_in(Domain::Invite).text(self.guest.as_str()).bytes(&self.secret).finish()
    }
}

impl fmt::Debug for JoinRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a request to join as {}", self.guest)
    }
}

/// The inviter's answer to a server that presents an invite.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Joining {
    /// The guest is now a peer.
    Welcome,
    /// The guest's key has used the invite before, and is still a peer.
    Again,
    /// The invite has already been used.
    Used,
    /// The invite's time has run out.
    Expired,
    /// The inviter never made the invite, or has been restored since.
    Unknown,
    /// The guest cannot become a peer, for this reason.
    Refused(String),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::key::SecretKey;

    #[test]
    fn an_invite_survives_pasting_but_not_a_cut() {
        let north = "north".parse().unwrap();
        let south = "south".parse().unwrap();
        let invite = Invite::new(
            north,
            SecretKey::from_seed([1; 32]).public(),
            "north:7400".into(),
            south,
            [2; 16],
        );
        let code = invite.to_string();
        let pasted = format!(
            "> `{}\r\n> {} \u{a0}{}`\n",
            &code[..2],
            code[2..60].to_uppercase(),
            &code[60..]
        );
        assert_eq!(pasted.parse(), Ok(invite));
        assert!(
            (4..code.len()).all(|end| code[..end].parse::<Invite>() == Err(InviteError::Mistyped))
        );
    }
}
