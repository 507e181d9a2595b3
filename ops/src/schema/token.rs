//! Tokens, as they are asked for and listed.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidepost_wire::{ServerName, StreamRef};
use utoipa::ToSchema;

use super::pattern::StreamPattern;

const NAME_BYTES: usize = 64;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grant {
    Read,
    /// Create and append.
    Append,
    /// Those, and close and delete.
    Write,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct TokenGrants {
    pub(crate) read: Vec<StreamPattern>,
    pub(crate) append: Vec<StreamPattern>,
    pub(crate) write: Vec<StreamPattern>,
}

impl TokenGrants {
    pub(crate) fn allow(&self, grant: Grant, stream: &StreamRef, default_host: &ServerName) -> bool {
        let covers = |patterns: &[StreamPattern]| patterns.iter().any(|pattern| pattern.grants(stream, default_host));
        match grant {
            Grant::Read => covers(&self.read),
            Grant::Append => covers(&self.append) || covers(&self.write),
            Grant::Write => covers(&self.write),
        }
    }

    /// The patterns that name no host, and so cover only the default host's streams.
    pub(crate) fn bare_patterns(&self) -> impl Iterator<Item = &StreamPattern> {
        [&self.read, &self.append, &self.write].into_iter().flatten().filter(|pattern| pattern.is_bare())
    }
}

/// It needs no escape in a URL or a log.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TokenName(String);

impl TokenName {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for TokenName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        match is_plain && (1..=NAME_BYTES).contains(&text.len()) {
            true => Ok(Self(text.into())),
            false => Err(format!("a token's name is 1 to {NAME_BYTES} ASCII letters, digits, '-', '_' and '.'")),
        }
    }
}

impl TryFrom<String> for TokenName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for TokenName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
