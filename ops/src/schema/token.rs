//! A token's name and grants, and the JSON of `/v1/admin/tokens` and of `tidepost token`.
//!
//! A token is a bearer secret with which an application calls this server's API. Its grants are
//! patterns of the streams that it may use, and [`TokenGrants::allow`] is the one place that reads
//! them. The secret and its hash are handled in `config::token`. A pattern that names no host (the
//! server that orders a stream's writes) covers only the streams of `api.default_host`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidepost_wire::{ServerName, StreamRef};
use utoipa::ToSchema;

use super::pattern::StreamPattern;

/// The longest name of a token.
const NAME_BYTES: usize = 64;

/// A token's name and grants, with neither its secret nor its hash.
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

/// A new token. No other answer holds its secret.
// It has no `Debug`, so that it cannot reach a log.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct TokenAdded {
    #[schema(value_type = String)]
    pub(crate) name: TokenName,
    /// The secret. The server keeps only its hash.
    pub(crate) token: String,
}

/// The token that was removed, or would be.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct TokenRemoval {
    #[schema(value_type = String)]
    pub(crate) name: TokenName,
    pub(crate) dry_run: bool,
}

/// What a request wants to do to a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grant {
    Read,
    /// Create and append.
    Append,
    /// Create, append, close and delete. This does not include reading.
    Write,
}

/// The streams that a token may use, for each [`Grant`].
#[derive(Debug, Clone, Default)]
pub(crate) struct TokenGrants {
    pub(crate) read: Vec<StreamPattern>,
    pub(crate) append: Vec<StreamPattern>,
    pub(crate) write: Vec<StreamPattern>,
}

impl TokenGrants {
    /// Whether the token may do `grant` to `stream`.
    pub(crate) fn allow(
        &self,
        grant: Grant,
        stream: &StreamRef,
        default_host: &ServerName,
    ) -> bool {
        let covers = |patterns: &[StreamPattern]| {
            patterns.iter().any(|pattern| pattern.grants(stream, default_host))
        };
        match grant {
            Grant::Read => covers(&self.read),
            Grant::Append => covers(&self.append) || covers(&self.write),
            Grant::Write => covers(&self.write),
        }
    }

    /// The patterns that name no host, and so cover only the default host's streams.
    pub(crate) fn bare_patterns(&self) -> impl Iterator<Item = &StreamPattern> {
        [&self.read, &self.append, &self.write]
            .into_iter()
            .flatten()
            .filter(|pattern| pattern.is_bare())
    }
}

/// A token's name, which needs no escape in a URL or a log.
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
        let is_plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if is_plain && (1..=NAME_BYTES).contains(&text.len()) {
            Ok(Self(text.into()))
        } else {
            Err(format!(
                "a token's name is 1 to {NAME_BYTES} ASCII letters, digits, '-', '_' and '.'"
            ))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_to_write_includes_appending_and_nothing_else_includes_another() {
        let only = |name: &str| vec![name.parse().unwrap()];
        let grants = TokenGrants { read: only("r"), append: only("a"), write: only("w") };
        let allowed = |stream: &str| {
            let stream: StreamRef = stream.parse().unwrap();
            let all = [Grant::Read, Grant::Append, Grant::Write].into_iter();
            all.filter(|grant| grants.allow(*grant, &stream, &stream.host)).collect::<Vec<_>>()
        };
        assert_eq!(allowed("r@north"), [Grant::Read]);
        assert_eq!(allowed("a@north"), [Grant::Append]);
        assert_eq!(allowed("w@north"), [Grant::Append, Grant::Write]);
        assert_eq!(allowed("x@north"), []);
    }
}
