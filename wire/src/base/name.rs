//! The validated names of servers, streams, `Apply` rules, roles and cluster members.
//!
//! Every way to make one, decoding included, goes through its `FromStr` or starts from a name that
//! is already valid. Code that holds a name therefore need not check it again. No name contains a
//! zero byte, which the store relies on when it ends the parts of a key with one. Names are shared
//! strings, so a clone is cheap.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize, de};

/// Text that is not a valid name, with the rule that it breaks.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {kind}: {rule}")]
pub struct NameError {
    /// What the text was meant to be, such as "server name".
    kind: &'static str,
    /// The first 80 characters of the text.
    text: String,
    rule: &'static str,
}

impl NameError {
    pub(crate) fn new(kind: &'static str, text: &str, rule: &'static str) -> Self {
        let text = text.chars().take(80).collect();
        Self { kind, text, rule }
    }
}

/// Gives a newtype over `Arc<str>` its conversions, all through its `FromStr`.
macro_rules! checked_text {
    ($name:ident) => {
        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::base::name::NameError;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str($crate::base::name::Parser(std::marker::PhantomData))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0, f)
            }
        }
    };
}
pub(crate) use checked_text;

/// The serde visitor that parses a name from borrowed text. Most rows hold several names, and
/// allocating a `String` for each would show in the latency of a write.
pub(crate) struct Parser<T>(pub(crate) PhantomData<T>);

impl<T: FromStr<Err = NameError>> de::Visitor<'_> for Parser<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

/// A server's DNS-like name, in lower case.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ServerName(Arc<str>);
checked_text!(ServerName);

impl FromStr for ServerName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let bad_label =
            |label: &str| label.is_empty() || label.starts_with('-') || label.ends_with('-');
        let rule = if text.is_empty() || text.len() > 253 {
            "use 1 to 253 characters"
        } else if !text.bytes().all(allowed) {
            "use only ASCII letters, digits, '-', '_' and '.'"
        } else if text.split('.').any(bad_label) {
            "no part between dots may be empty, or start or end with '-'"
        } else if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
            return Ok(Self(text.to_ascii_lowercase().into()));
        } else {
            return Ok(Self(text.into()));
        };
        Err(NameError::new("server name", text, rule))
    }
}

/// The part of a stream's name before the `@`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct StreamName(Arc<str>);
checked_text!(StreamName);

impl StreamName {
    /// The stream of this name at `host`.
    pub fn at(&self, host: &ServerName) -> StreamRef {
        StreamRef { host: host.clone(), name: self.clone() }
    }

    /// The rule for stream names that `text` breaks, if any. Patterns follow the same rules.
    pub(crate) fn broken_rule(text: &str) -> Option<&'static str> {
        if text.is_empty() || text.len() > 255 {
            Some("use 1 to 255 bytes")
        } else if text.chars().any(|c| c == '@' || c.is_control()) {
            Some("leave out '@' and control characters")
        } else if text.split('/').any(|part| matches!(part, "" | "." | "..")) {
            Some("no part between slashes may be empty, '.' or '..'")
        } else {
            None
        }
    }
}

impl FromStr for StreamName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        match Self::broken_rule(text) {
            Some(rule) => Err(NameError::new("stream name", text, rule)),
            None => Ok(Self(text.into())),
        }
    }
}

/// The name under which an embedding program supplies its rules for a stream.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ApplyName(Arc<str>);
checked_text!(ApplyName);

impl FromStr for ApplyName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let is_plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
        if !is_plain || !(1..=64).contains(&text.len()) {
            let rule = "use 1 to 64 ASCII letters, digits, '-', '_', '.' and '/'";
            return Err(NameError::new("Apply name", text, rule));
        }
        Ok(Self(text.into()))
    }
}

/// A stream's full name, `NAME@HOST`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StreamRef {
    /// The one server that orders the stream's writes.
    pub host: ServerName,
    pub name: StreamName,
}

impl StreamRef {
    /// Reads `NAME@HOST`, or `NAME` at `default_host`.
    pub fn parse(text: &str, default_host: &ServerName) -> Result<Self, NameError> {
        if text.contains('@') {
            text.parse()
        } else {
            Ok(text.parse::<StreamName>()?.at(default_host))
        }
    }
}

impl FromStr for StreamRef {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (name, host) = text
            .rsplit_once('@')
            .ok_or_else(|| NameError::new("stream", text, "write NAME@HOST"))?;
        Ok(Self { name: name.parse()?, host: host.parse()? })
    }
}

impl fmt::Display for StreamRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.host)
    }
}

/// Checks the name of a role or a member. `kind` says which, for the error.
fn parse_identifier(kind: &'static str, text: &str) -> Result<Arc<str>, NameError> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain || !(1..=253).contains(&text.len()) || text.starts_with(['-', '.']) {
        return Err(NameError::new(
            kind,
            text,
            "use 1 to 253 ASCII letters, digits, '-', '_' and '.', and start with neither '-' nor '.'",
        ));
    }
    Ok(text.into())
}

/// The name of a role: a lock for leader election, which one member holds at a time. A cluster's
/// role has the name of its server.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct RoleName(Arc<str>);
checked_text!(RoleName);

impl FromStr for RoleName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        parse_identifier("role name", text).map(Self)
    }
}

impl From<&ServerName> for RoleName {
    fn from(server: &ServerName) -> Self {
        Self(server.as_str().into())
    }
}

/// The name of a process that may hold a role: a machine of a cluster, or an application's worker.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct MemberName(Arc<str>);
checked_text!(MemberName);

impl FromStr for MemberName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        parse_identifier("member name", text).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::codec::{decode, encode};

    #[test]
    fn server_names_ignore_case_and_refuse_what_dns_would() {
        assert_eq!("North.Example".parse::<ServerName>().unwrap().as_str(), "north.example");
        for bad in ["", "a b", "a..b", "-a", "a-", "nörth", "a@b", &"a".repeat(254)] {
            assert!(bad.parse::<ServerName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn stream_names_hold_slashes_but_nothing_that_climbs_or_hides() {
        let here = "south".parse().unwrap();
        assert_eq!(StreamRef::parse("a/b ü", &here).unwrap().to_string(), "a/b ü@south");
        assert_eq!(StreamRef::parse("Notes@NORTH", &here).unwrap().to_string(), "Notes@north");
        for bad in [
            "",
            "a@b@c",
            "a//b",
            "/a",
            "a/",
            "a/../b",
            ".",
            "a\n",
            "a\u{9b}",
            "@north",
            "a@",
            &"é".repeat(128),
        ] {
            assert!(StreamRef::parse(bad, &here).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_bad_name_cannot_be_decoded_either() {
        assert!(decode::<StreamName>(&encode(&"a/../b")).is_err());
    }
}
