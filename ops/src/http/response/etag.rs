//! The entity tag of an answer to `GET /v1/stream`, written as `"START:OFFSET"` with an optional
//! suffix. `START` is the version (a record's number in its stream) after which the answer begins,
//! and `OFFSET` is the read position at its end. The suffix is `:c` if the answer says that the
//! stream is closed, `:more` if it stops short of the stream's end, and otherwise absent.
//!
//! A stream only grows, so the range of records identifies the body, and no hash of it is needed. A
//! stream that is deleted and created again reuses versions, but not tags, because `OFFSET` also
//! names the incarnation (one lifetime of the stream's name). A client sends the tag back in
//! `If-None-Match` to spare a read, or in `If-Match` to write only if the stream still ends where
//! that read did.

use std::fmt;

use axum::http::{HeaderMap, header};

use crate::schema::offset::Offset;

/// Identifies one answer. A cache keeps the headers that a 304 leaves out, so the tag also covers
/// `Stream-Up-To-Date` and `Stream-Closed`.
pub(crate) struct Etag {
    /// The version after which the answer begins.
    pub(crate) start: u64,
    /// The offset at which the answer ends.
    pub(crate) next: Offset,
    pub(crate) is_up_to_date: bool,
    pub(crate) is_closed: bool,
}

impl Etag {
    /// Whether the request says that its client already has the answer with this tag.
    pub(crate) fn is_in_if_none_match(&self, headers: &HeaderMap) -> bool {
        let values = headers.get_all(header::IF_NONE_MATCH).iter();
        let mut listed =
            values.flat_map(|value| value.to_str().unwrap_or("").split(',')).map(str::trim);
        listed.any(|listed| listed == "*" || listed.trim_start_matches("W/") == self.to_string())
    }

    /// The offset at which the answer with this tag ended. A bare offset in quotes is accepted too.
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

#[cfg(test)]
mod tests {
    use tidepost_wire::Incarnation;

    use super::*;

    #[test]
    fn a_tag_gives_back_its_offset_and_matches_only_an_answer_with_the_same_ending() {
        let next = Offset { incarnation: Incarnation(7), version: 3, history: Some(9) };
        let tags = [(false, false), (true, false), (true, true)]
            .map(|(is_up_to_date, is_closed)| Etag { start: 1, next, is_up_to_date, is_closed });
        for (sent, tag) in tags.iter().enumerate() {
            assert_eq!(Etag::offset_in(&tag.to_string()), Some(next));
            let value = format!("\"other\", W/{tag}").parse().unwrap();
            let headers = HeaderMap::from_iter([(header::IF_NONE_MATCH, value)]);
            for (current, tag) in tags.iter().enumerate() {
                assert_eq!(tag.is_in_if_none_match(&headers), current == sent);
            }
        }
    }
}
