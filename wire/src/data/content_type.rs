//! A stream's content type, and what it implies about the stream's records.
//!
//! The type is fixed when a stream is created, and the server that orders the stream rejects an
//! append whose type does not agree with it. It also decides how a request body divides into
//! records. A value is always printable ASCII, even when decoded from a peer, so it is safe to put
//! in an HTTP header.

use std::str::FromStr;
use std::sync::Arc;

use serde::Serialize;

use crate::base::name::{NameError, checked_text};

/// A media type, with any parameters, as it may stand in a `Content-Type` header.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct ContentType(Arc<str>);
checked_text!(ContentType);

impl ContentType {
    /// `application/json`.
    pub fn json() -> Self {
        Self("application/json".into())
    }

    /// `application/octet-stream`.
    pub fn binary() -> Self {
        Self("application/octet-stream".into())
    }

    /// Whether this is `application/json`, with any parameters. A `+json` suffix does not count.
    pub fn is_json(&self) -> bool {
        self.essence().eq_ignore_ascii_case("application/json")
    }

    /// Whether this is any `text/` type.
    pub fn is_text(&self) -> bool {
        self.0.get(..5).is_some_and(|kind| kind.eq_ignore_ascii_case("text/"))
    }

    /// Whether the two types are the same apart from letter case and parameters.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.essence().eq_ignore_ascii_case(other.essence())
    }

    /// Whether each record of a stream of this type is a line: text, or JSON Lines under any of its
    /// names, each also with `x-` before it or as a suffix after `+`.
    #[doc(hidden)]
    pub fn has_line_records(&self) -> bool {
        const JSON_LINES: [&str; 5] = ["ndjson", "jsonl", "jsonlines", "json-lines", "ldjson"];
        let mut subtype = self.essence().rsplit(['/', '+']).next().unwrap_or_default();
        while let Some(("x-" | "X-", rest)) = subtype.split_at_checked(2) {
            subtype = rest;
        }
        self.is_text() || JSON_LINES.iter().any(|name| subtype.eq_ignore_ascii_case(name))
    }

    /// The `type/subtype` part, without parameters.
    fn essence(&self) -> &str {
        self.0.split(';').next().unwrap_or_default().trim_end()
    }
}

impl FromStr for ContentType {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let parsed = Self(text.trim().into());
        let is_token = |part: &str| {
            !part.is_empty()
                && part
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"!#$&^_.+-".contains(&byte))
        };
        let shaped = parsed
            .essence()
            .split_once('/')
            .is_some_and(|(kind, subtype)| is_token(kind) && is_token(subtype));
        if shaped
            && parsed.0.len() <= 255
            && parsed.0.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        {
            Ok(parsed)
        } else {
            Err(NameError::new(
                "content type",
                text,
                "write one like application/json or text/plain",
            ))
        }
    }
}
