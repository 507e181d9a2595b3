//! The tokens with which applications use the API: making a secret, hashing it, and building the
//! tokens from the configuration's `[tokens.NAME]` tables.
//!
//! The configuration holds only a token's hash and its grants, the patterns of the streams that it
//! may use, and never its secret. No two tokens have the same hash, so a secret identifies its
//! token.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::Result;
use data_encoding::HEXLOWER;
use tidepost_wire::{Access, NameError, ServerName};

use super::entries::Entry;
use super::keys::{Keys, apply, check_known, names, set, value_of};
use super::values::{self, list, parsed};
use crate::base::random::random_bytes;
use crate::schema::pattern::StreamPattern;
use crate::schema::{TokenGrants, TokenName};

/// The start of every secret, by which one can be recognised, and told from its hash.
const SECRET_PREFIX: &str = "tpt_";

/// The settings in a token's table.
const TOKEN: Keys<Token> = &[
    ("hash", |t, v| set(&mut t.hash, values::hash(v))),
    ("read", |t, v| set(&mut t.grants.read, list(v, parsed))),
    ("append", |t, v| set(&mut t.grants.append, list(v, parsed))),
    ("write", |t, v| set(&mut t.grants.write, list(v, parsed))),
];

/// All that the server keeps of a token.
#[derive(Debug, Clone)]
pub(crate) struct Token {
    /// The [`hash`] of its secret.
    pub(crate) hash: blake3::Hash,
    pub(crate) grants: TokenGrants,
}

impl Token {
    /// The token as the node records it, with a host in every pattern.
    pub(super) fn access(&self, default_host: &ServerName) -> Access {
        let texts = |patterns: &[StreamPattern]| {
            patterns.iter().map(|pattern| pattern.with_host(default_host).to_string()).collect()
        };
        let TokenGrants { read, append, write } = &self.grants;
        Access {
            credential: self.hash.as_bytes().to_vec().into(),
            read: texts(read),
            append: texts(append),
            write: texts(write),
        }
    }

    /// The token that has this access.
    pub(super) fn with_access(access: &Access) -> Result<Self> {
        let Access { credential, read, append, write } = access;
        let grants = TokenGrants {
            read: parse_all(read)?,
            append: parse_all(append)?,
            write: parse_all(write)?,
        };
        Ok(Self { hash: blake3::Hash::from_slice(credential)?, grants })
    }
}

/// Parses each of the patterns of an [`Access`].
pub(super) fn parse_all<T: FromStr<Err = NameError>>(
    texts: &[String],
) -> Result<Vec<T>, NameError> {
    texts.iter().map(|text| text.parse()).collect()
}

/// Hashes a secret. A secret has 256 random bits, so a slow hash would add nothing. The resulting
/// `blake3::Hash` values compare in constant time.
pub(crate) fn hash(secret: &str) -> blake3::Hash {
    blake3::hash(secret.as_bytes())
}

pub(crate) fn new_secret() -> Result<String> {
    Ok(format!("{SECRET_PREFIX}{}", HEXLOWER.encode(&random_bytes::<32>()?)))
}

/// Builds all tokens. The path of each entry is `tokens`, the token's name, and then the setting.
pub(super) fn build(entries: &[&Entry]) -> Result<BTreeMap<TokenName, Token>> {
    let mut tokens = BTreeMap::<TokenName, Token>::new();
    for (name, entries) in group_by_token(entries)? {
        let Some(hash_entry) = entries.iter().rfind(|entry| entry.path[2..] == ["hash"]) else {
            let why =
                format!("the token {name} has no hash; make tokens with `tidepost token add`");
            return Err(entries[0].error(why));
        };
        let mut token =
            Token { hash: value_of(hash_entry, values::hash)?, grants: TokenGrants::default() };
        for entry in &entries {
            apply(TOKEN, &mut token, entry, &entry.path[2..])?;
        }
        if let Some((other, _)) = tokens.iter().find(|(_, other)| other.hash == token.hash) {
            let why = format!(
                "the tokens {other} and {name} have the same hash; each needs its own secret"
            );
            return Err(hash_entry.error(why));
        }
        tokens.insert(name, token);
    }
    Ok(tokens)
}

/// Sorts the entries by token, and checks their names. No list in the result is empty.
fn group_by_token<'a>(entries: &[&'a Entry]) -> Result<BTreeMap<TokenName, Vec<&'a Entry>>> {
    let mut tables = BTreeMap::<TokenName, Vec<&Entry>>::new();
    for entry in entries {
        if entry.path.len() > 3 || (entry.path.len() < 3 && entry.value.is_some()) {
            return Err(entry.error(
                "each token is a table of its own, such as [tokens.app] or [tokens.\"my.app\"]",
            ));
        }
        // An empty `[tokens]` names no token.
        let [_, name, setting @ ..] = &entry.path[..] else { continue };
        check_known(entry, setting, names(TOKEN))?;
        tables.entry(name.parse().map_err(|why| entry.error(why))?).or_default().push(entry);
    }
    Ok(tables)
}
