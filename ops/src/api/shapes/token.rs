//! Tokens, as they are asked for and listed.

use serde::{Deserialize, Serialize};

use crate::token::{TokenGrants, TokenName, TokenPattern};

/// A token with neither its secret nor its hash.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenEntry {
    pub(crate) name: TokenName,
    #[serde(default)]
    pub(crate) read: Vec<TokenPattern>,
    #[serde(default)]
    pub(crate) append: Vec<TokenPattern>,
    #[serde(default)]
    pub(crate) write: Vec<TokenPattern>,
}

impl TokenEntry {
    pub(crate) fn new(name: &TokenName, grants: &TokenGrants) -> Self {
        let TokenGrants { read, append, write } = grants.clone();
        Self { name: name.clone(), read, append, write }
    }
}

/// The only answer that holds a secret. It has no `Debug`, so that it cannot reach a log.
#[derive(Serialize, Deserialize)]
pub(crate) struct TokenAdded {
    pub(crate) name: TokenName,
    pub(crate) token: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TokenRemoval {
    pub(crate) name: TokenName,
    pub(crate) dry_run: bool,
}
