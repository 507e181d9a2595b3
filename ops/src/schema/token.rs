//! Tokens, as they are asked for and listed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::pattern::StreamPattern;
use crate::config::token::{TokenGrants, TokenName};

/// A token with neither its secret nor its hash.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenEntry {
    #[schema(value_type = String)]
    pub(crate) name: TokenName,
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub(crate) read: Vec<StreamPattern>,
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub(crate) append: Vec<StreamPattern>,
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub(crate) write: Vec<StreamPattern>,
}

impl TokenEntry {
    pub(crate) fn new(name: &TokenName, grants: &TokenGrants) -> Self {
        let TokenGrants { read, append, write } = grants.clone();
        Self { name: name.clone(), read, append, write }
    }
}

/// The only answer that holds a secret.
// It has no `Debug`, so that it cannot reach a log.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct TokenAdded {
    #[schema(value_type = String)]
    pub(crate) name: TokenName,
    pub(crate) token: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct TokenRemoval {
    #[schema(value_type = String)]
    pub(crate) name: TokenName,
    pub(crate) dry_run: bool,
}
