//! Bringing the configuration in line with access that had been revoked before a restore.
//!
//! The node gets such revocations back from its peers, and keeps to them as far as peers go. Tokens
//! are checked outside the node, so they are cut down in the configuration in force. The file is
//! changed too, so that it says what holds, and so that the operator can grant the access again.

use anyhow::{Error, Result};
use tidepost_wire::{Access, Grantee, decode};

use super::Config;
use super::edit::{remove_peer, remove_token, set_peer, set_token};
use super::token::{Token, parse_all};
use crate::base::home::Home;
use crate::schema::{PeerChange, TokenEntry};

impl Config {
    /// Gives each of these tokens only the access that it has left.
    pub(crate) fn revoke_tokens(&mut self, revoked: &[(Grantee, Option<Access>)]) {
        for (grantee, left) in revoked {
            let Grantee::Token(name) = grantee else { continue };
            let Ok(name) = name.parse() else { continue };
            match left.as_ref().map(Token::with_access) {
                Some(Ok(token)) => self.tokens.insert(name, token),
                Some(Err(_)) | None => self.tokens.remove(&name),
            };
        }
    }
}

/// Writes to the file what a peer or a token has `left`, or with `None` takes it out.
pub(crate) fn write_revoked(home: &Home, grantee: &Grantee, left: Option<&Access>) -> Result<()> {
    let token_name = |name: &str| name.parse().map_err(Error::msg);
    match (grantee, left) {
        (Grantee::Peer(name), None) => drop(remove_peer(home, name)?),
        (Grantee::Token(name), None) => drop(remove_token(home, &token_name(name)?)?),
        (Grantee::Peer(name), Some(Access { credential, read, append, write })) => {
            let change = PeerChange {
                read: Some(parse_all(read)?),
                append: Some(parse_all(append)?),
                write: Some(parse_all(write)?),
                ..PeerChange::new(name.clone(), decode(credential)?)
            };
            set_peer(home, &change)?;
        }
        (Grantee::Token(name), Some(access)) => {
            let Token { hash, grants } = Token::with_access(access)?;
            set_token(home, &TokenEntry::new(&token_name(name)?, &grants), hash)?;
        }
    }
    Ok(())
}
