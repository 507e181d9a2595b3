//! Choosing streams by name and host, for a token's grants and for filters.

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

#[derive(Debug, Clone, PartialEq)]
enum Hosts {
    /// In a grant this means the default host, as it does in a stream's name. In a filter it means all.
    Unstated,
    All,
    One(ServerName),
}

impl StreamPattern {
    pub(crate) fn all() -> Self {
        Self { name: Pattern::all(), hosts: Hosts::Unstated }
    }

    pub(crate) fn is_bare(&self) -> bool {
        self.hosts == Hosts::Unstated
    }

    /// As a filter: the pattern for the name, and the host if it is only for one.
    pub(crate) fn into_parts(self) -> (Pattern, Option<ServerName>) {
        match self.hosts {
            Hosts::One(host) => (self.name, Some(host)),
            Hosts::Unstated | Hosts::All => (self.name, None),
        }
    }

    /// As a filter.
    pub(crate) fn matches(&self, stream: &StreamRef) -> bool {
        self.grants(stream, &stream.host)
    }

    /// As a token's grant.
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
