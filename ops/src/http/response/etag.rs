//! The entity tag of a read's answer.

use std::fmt;

use axum::http::{HeaderMap, header};

use crate::schema::offset::Offset;

/// A cache keeps the headers that a 304 leaves out, so the tag stands for those too.
pub(crate) struct Etag {
    /// The version after which the answer begins.
    pub(crate) start: u64,
    pub(crate) next: Offset,
    pub(crate) is_up_to_date: bool,
    pub(crate) is_closed: bool,
}

impl Etag {
    /// Whether the client has the answer that this stands for.
    pub(crate) fn is_in_if_none_match(&self, headers: &HeaderMap) -> bool {
        let values = headers.get_all(header::IF_NONE_MATCH).iter();
        let mut held = values.flat_map(|value| value.to_str().unwrap_or("").split(',')).map(str::trim);
        held.any(|held| held == "*" || held.trim_start_matches("W/") == self.to_string())
    }

    /// The offset at which the answer with this tag ended. An offset in quotes is a tag for itself.
    pub(crate) fn offset_in(tag: &str) -> Option<Offset> {
        match tag.trim_start_matches("W/").trim_matches('"').split(':').collect::<Vec<_>>()[..] {
            [next] | [_, next] | [_, next, "c" | "more"] => Offset::parse(next),
            _ => None,
        }
    }
}

impl fmt::Display for Etag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = match (self.is_closed, self.is_up_to_date) {
            (true, _) => ":c",
            (false, true) => "",
            (false, false) => ":more",
        };
        write!(f, "\"{}:{}{end}\"", self.start, self.next)
    }
}
