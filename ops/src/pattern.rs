//! Choosing streams by name and host, for a token's grants and for filters.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidepost_wire::{NameError, Pattern, ServerName, StreamRef};

/// `PATTERN@HOST`, or `PATTERN` for such streams at every host.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct StreamPattern {
    pub(crate) name: Pattern,
    pub(crate) host: Option<ServerName>,
}

impl StreamPattern {
    pub(crate) fn all() -> Self {
        Self { name: Pattern::all(), host: None }
    }

    pub(crate) fn matches(&self, stream: &StreamRef) -> bool {
        self.host.as_ref().is_none_or(|host| *host == stream.host) && self.name.matches(&stream.name)
    }
}

impl FromStr for StreamPattern {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (name, host) = text.rsplit_once('@').map_or((text, None), |(name, host)| (name, Some(host)));
        Ok(Self { name: name.parse()?, host: host.map(str::parse).transpose()? })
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
        match &self.host {
            Some(host) => write!(f, "{}@{host}", self.name),
            None => self.name.fmt(f),
        }
    }
}
