//! An invite: one word that lets one server become another's peer, once.

use std::fmt;
use std::str::FromStr;

use data_encoding::BASE32_NOPAD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::hash::{Domain, Fields};
use crate::{Hash, PublicKey, ServerName, decode, encode};

const WORD_PREFIX: &str = "tpi1";
const CHECK_BYTES: usize = 4;

/// Text that is not a usable invite.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InviteError {
    #[error("this is not a Tidepost invite: give the one word that `tidepost invite` printed at the other server")]
    NotAnInvite,
    #[error("this is not an invite to a cluster: give the one word that `tidepost cluster invite` printed")]
    NotForAMember,
    #[error("this invite was cut or mistyped: copy all of it again")]
    Mistyped,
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
    pub fn new(inviter: ServerName, key: PublicKey, address: String, guest: ServerName, secret: [u8; 16]) -> Self {
        Self { inviter, key, address, guest, secret }
    }

    pub fn request(&self) -> JoinRequest {
        JoinRequest { guest: self.guest.clone(), secret: self.secret }
    }
}

impl fmt::Display for Invite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_word(f, WORD_PREFIX, self)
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
        let invite = read_word::<Self>(text, WORD_PREFIX)?;
        invite.filter(|invite| !invite.address.chars().any(char::is_control)).ok_or(InviteError::NotAnInvite)
    }
}

pub(crate) fn write_word(f: &mut fmt::Formatter<'_>, prefix: &str, value: &impl Serialize) -> fmt::Result {
    let bytes = encode(value);
    let checked = [&bytes[..], &Hash::of(&bytes).start::<CHECK_BYTES>()].concat();
    write!(f, "{prefix}{}", BASE32_NOPAD.encode(&checked).to_ascii_lowercase())
}

/// Gives `None` for a word of another kind. Only letters and digits count, since mail and chat add spaces, line breaks,
/// hyphens and quoting marks.
pub(crate) fn read_word<T: DeserializeOwned>(text: &str, prefix: &str) -> Result<Option<T>, InviteError> {
    let word = text.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_lowercase();
    let Some(digits) = word.strip_prefix(prefix) else { return Ok(None) };
    let bytes = BASE32_NOPAD.decode(digits.to_uppercase().as_bytes()).map_err(|_| InviteError::Mistyped)?;
    match bytes.split_last_chunk::<CHECK_BYTES>() {
        Some((body, check)) if *check == Hash::of(body).start() => Ok(decode(body).ok()),
        _ => Err(InviteError::Mistyped),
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
    use crate::SecretKey;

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
