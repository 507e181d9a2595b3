//! Invites: one word that lets a server become another's peer, or a machine a member of a cluster, once.

use std::fmt;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::codec::{decode, encode};
use super::hash::{Domain, Fields, Hash};
use super::key::PublicKey;
use super::name::{MemberName, ServerName};
use super::text_form::{Misread, Spelling};

const PEER_WORD: Spelling = Spelling { kind: "tpi", check_bytes: 4 };
const MEMBER_WORD: Spelling = Spelling { kind: "tpm", check_bytes: 4 };

/// Text that is not a usable invite.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InviteError {
    #[error("this is not a Tidepost invite: give the one word that `tidepost invite` printed at the other server")]
    NotAnInvite,
    #[error("this is not an invite to a cluster: give the one word that `tidepost cluster invite` printed")]
    NotForAMember,
    #[error("this invite was cut or mistyped: copy all of it again")]
    Mistyped,
    #[error("this invite has format {0}, and this release reads 1; run a newer release of tidepost here")]
    Newer(u32),
}

/// Whoever has it can join, so it is a secret until it has been used.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invite {
    pub inviter: ServerName,
    pub key: PublicKey,
    pub address: String,
    pub guest: ServerName,
    secret: [u8; 16],
}

impl Invite {
    #[doc(hidden)]
    pub fn new(inviter: ServerName, key: PublicKey, address: String, guest: ServerName, secret: [u8; 16]) -> Self {
        Self { inviter, key, address, guest, secret }
    }

    #[doc(hidden)]
    pub fn request(&self) -> JoinRequest {
        JoinRequest { guest: self.guest.clone(), secret: self.secret }
    }
}

impl fmt::Display for Invite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PEER_WORD.write(f, &encode(self))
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
        let invite = read_word::<Self>(text, &PEER_WORD)?;
        invite.filter(|invite| !invite.address.chars().any(char::is_control)).ok_or(InviteError::NotAnInvite)
    }
}

/// One word that lets a machine become a member, once. Whoever has it gets the server's keys.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberInvite {
    /// Where the coordinator listens for members.
    pub address: String,
    /// The cluster's.
    pub key: PublicKey,
    pub member: MemberName,
    pub secret: [u8; 16],
}

impl fmt::Display for MemberInvite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        MEMBER_WORD.write(f, &encode(self))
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
        let invite = read_word::<Self>(text, &MEMBER_WORD)?;
        invite.filter(|invite| !invite.address.chars().any(char::is_control)).ok_or(InviteError::NotForAMember)
    }
}

/// Gives `None` for a word of another kind. Only letters and digits count, since mail and chat add spaces, line breaks,
/// hyphens and quoting marks.
fn read_word<T: DeserializeOwned>(text: &str, spelling: &Spelling) -> Result<Option<T>, InviteError> {
    match spelling.read(&text.chars().filter(char::is_ascii_alphanumeric).collect::<String>()) {
        Ok(bytes) => Ok(decode(&bytes).ok()),
        Err(Misread::OtherKind) => Ok(None),
        Err(Misread::Newer(format)) => Err(InviteError::Newer(format)),
        Err(Misread::Mistyped) => Err(InviteError::Mistyped),
    }
}

/// What a guest says, once TLS has shown the inviter's key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinRequest {
    guest: ServerName,
    secret: [u8; 16],
}

impl JoinRequest {
    /// What the inviter keeps of it, from which the invite cannot be made again.
    pub fn id(&self) -> Hash {
        Fields::hashed_in(Domain::Invite).text(self.guest.as_str()).bytes(&self.secret).finish()
    }
}

impl fmt::Debug for JoinRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a request to join as {}", self.guest)
    }
}

/// The inviter's answer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Joining {
    Welcome,
    /// This key has used the invite before, and is still a peer.
    Again,
    Used,
    Expired,
    /// It was never made there, or the inviter has been restored since.
    Unknown,
    Refused(String),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::key::SecretKey;

    #[test]
    fn an_invite_survives_pasting_but_not_a_cut() {
        let (north, south) = ("north".parse().unwrap(), "south".parse().unwrap());
        let invite = Invite::new(north, SecretKey::from_seed([1; 32]).public(), "north:7400".into(), south, [2; 16]);
        let word = invite.to_string();
        let pasted = format!("> `{}\r\n> {} \u{a0}{}`\n", &word[..2], word[2..60].to_uppercase(), &word[60..]);
        assert_eq!(pasted.parse(), Ok(invite));
        assert!((4..word.len()).all(|end| word[..end].parse::<Invite>() == Err(InviteError::Mistyped)));
    }
}
