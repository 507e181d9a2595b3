//! Access control between servers: patterns of stream names, and what a peer may do with the
//! streams that they match.
//!
//! A host, the server that orders a stream's writes, keeps one [`Grants`] for each peer. It
//! consults them before it accepts a write or sends history. Whatever no pattern allows is denied.
//! Matching never backtracks, so a pattern from a peer cannot make it slow.

use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::delta::Delta;
use crate::base::codec::at_most;
use crate::base::limits;
use crate::base::name::{NameError, StreamName, checked_text};

/// A stream name in which `*` matches anything, `/` included.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Pattern(Arc<str>);
checked_text!(Pattern);

impl Pattern {
    /// The pattern that matches every stream.
    pub fn all() -> Self {
        Self("*".into())
    }

    pub fn matches(&self, name: &StreamName) -> bool {
        glob_matches(&self.0, name.as_str())
    }

    pub fn any_matches(patterns: &[Self], name: &StreamName) -> bool {
        patterns.iter().any(|pattern| pattern.matches(name))
    }
}

/// Whether `text` matches `pattern`, in which each `*` stands for any characters.
pub(super) fn glob_matches(pattern: &str, text: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(prefix).and_then(|left| left.strip_suffix(suffix));
    let Some(mut left) = inner else { return false };
    // The earliest match of each part leaves the most room for the parts after it.
    for part in middle.split('*') {
        let Some((_, after)) = left.split_once(part) else { return false };
        left = after;
    }
    true
}

impl FromStr for Pattern {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        match StreamName::broken_rule(text) {
            Some(rule) => Err(NameError::new("stream pattern", text, rule)),
            None => Ok(Self(text.into())),
        }
    }
}

/// What a peer may do with the streams hosted here. The default is nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grants {
    /// The streams of which the peer may keep a copy.
    #[serde(deserialize_with = "at_most::<{ limits::PATTERNS }, _, _>")]
    pub read: Vec<Pattern>,
    /// The streams that the peer may create and append to.
    #[serde(deserialize_with = "at_most::<{ limits::PATTERNS }, _, _>")]
    pub append: Vec<Pattern>,
    /// The streams that the peer may create, append to, close and delete.
    #[serde(deserialize_with = "at_most::<{ limits::PATTERNS }, _, _>")]
    pub write: Vec<Pattern>,
}

impl Grants {
    pub fn may_read(&self, stream: &StreamName) -> bool {
        Pattern::any_matches(&self.read, stream)
    }

    /// Whether the peer may send this delta to `stream`.
    pub fn may_submit(&self, stream: &StreamName, delta: &Delta) -> bool {
        Pattern::any_matches(&self.write, stream)
            || (!delta.change().ends_stream() && Pattern::any_matches(&self.append, stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_anything_and_the_rest_matches_itself() {
        let cases = [
            ("*", "a/b", true),
            ("a", "a", true),
            ("a", "ab", false),
            ("a/*", "a/b/c", true),
            ("a/*", "a", false),
            ("*.log", "x/y.log", true),
            ("a*a", "a", false),
            ("a*b*c", "a-c-b-c", true),
            ("a*b*c*d", "a-c-b-d", false),
            ("**", "é", true),
        ];
        for (pattern, name, expected) in cases {
            let matched = pattern.parse::<Pattern>().unwrap().matches(&name.parse().unwrap());
            assert_eq!(matched, expected, "{pattern} on {name}");
        }
    }
}
