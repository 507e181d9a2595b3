//! A pattern that chooses streams by their name and their host, such as `orders/*@north`. A
//! stream's host is the server that orders its writes.
//!
//! It has two uses, which differ only for a pattern that names no host. As a token's grant (a
//! permission), such a pattern covers only the default host, `api.default_host`, so that a grant is
//! never wider than it looks. As a filter of the feed (all streams' records, merged) or of a queue
//! listing, it covers every host.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidepost_wire::{NameError, Pattern, ServerName, StreamRef};

/// `PATTERN@HOST`, `PATTERN@*` for such streams at every host, or a bare `PATTERN`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct StreamPattern {
    name: Pattern,
    hosts: Hosts,
}

/// The part of a pattern after its `@`.
#[derive(Debug, Clone, PartialEq)]
enum Hosts {
    /// The pattern has no `@`. A grant then means the default host, and a filter means all hosts.
    Unstated,
    All,
    One(ServerName),
}

impl StreamPattern {
    /// The filter that lets every stream through.
    pub(crate) fn all() -> Self {
        Self { name: Pattern::all(), hosts: Hosts::Unstated }
    }

    /// Whether the pattern has no `@`.
    pub(crate) fn is_bare(&self) -> bool {
        self.hosts == Hosts::Unstated
    }

    /// The pattern as a token's grant, with its host stated.
    pub(crate) fn with_host(&self, default_host: &ServerName) -> Self {
        let hosts =
            if self.is_bare() { Hosts::One(default_host.clone()) } else { self.hosts.clone() };
        Self { name: self.name.clone(), hosts }
    }

    /// Splits a filter into the pattern for the name, and the host if it names exactly one.
    pub(crate) fn into_parts(self) -> (Pattern, Option<ServerName>) {
        match self.hosts {
            Hosts::One(host) => (self.name, Some(host)),
            Hosts::Unstated | Hosts::All => (self.name, None),
        }
    }

    /// Whether the pattern, as a filter, lets `stream` through.
    pub(crate) fn matches(&self, stream: &StreamRef) -> bool {
        // With the stream's own host as the default, a pattern that names no host covers it.
        self.grants(stream, &stream.host)
    }

    /// Whether the pattern, as a token's grant, covers `stream`.
    pub(crate) fn grants(&self, stream: &StreamRef, default_host: &ServerName) -> bool {
        let covers_host = match &self.hosts {
            Hosts::Unstated => stream.host == *default_host,
            Hosts::All => true,
            Hosts::One(host) => stream.host == *host,
        };
        covers_host && self.name.matches(&stream.name)
    }
}

impl FromStr for StreamPattern {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (name, hosts) = match text.rsplit_once('@') {
            None => (text, Hosts::Unstated),
            Some((name, "*")) => (name, Hosts::All),
            Some((name, host)) => (name, Hosts::One(host.parse()?)),
        };
        Ok(Self { name: name.parse()?, hosts })
    }
}

impl TryFrom<String> for StreamPattern {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl From<StreamPattern> for String {
    fn from(pattern: StreamPattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for StreamPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Unstated => self.name.fmt(f),
            Hosts::All => write!(f, "{}@*", self.name),
            Hosts::One(host) => write!(f, "{}@{host}", self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_pattern_filters_every_host_but_grants_only_the_default_host() {
        let north: ServerName = "north".parse().unwrap();
        let at_south: StreamRef = "notes@south".parse().unwrap();
        for (text, matches, grants) in [
            ("notes", true, false),
            ("notes@*", true, true),
            ("notes@south", true, true),
            ("notes@north", false, false),
            ("other@*", false, false),
        ] {
            let pattern: StreamPattern = text.parse().unwrap();
            assert_eq!(pattern.matches(&at_south), matches, "{text}");
            assert_eq!(pattern.grants(&at_south, &north), grants, "{text}");
            assert_eq!(pattern.to_string(), text);
        }
    }
}
