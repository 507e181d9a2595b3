//! Builders for the writes that tests submit, and parsers for the names in them. A stream is
//! written `name@host`, where the host is the server that orders it. All of these panic on a
//! malformed name.

use tidepost_replicator::Submission;
use tidepost_wire::{Change, ContentType, Pattern, Records, ServerName};

/// Parses the name of a server or a machine.
pub(crate) fn name(text: &str) -> ServerName {
    text.parse().unwrap()
}

/// Parses patterns of stream names, as grants and `follow` take them.
pub fn patterns(texts: &[&str]) -> Vec<Pattern> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// Seeded text that compresses only a little.
pub fn noise(seed: u64, length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| rng.alphanumeric()).take(length).collect()
}

/// An append of random bytes, and some from their middle. They are stored as they are, and so many
/// that no block of a file holds both those and another payload.
pub fn incompressible(stream: &str) -> (Submission, Vec<u8>) {
    let mut bytes = vec![0; 40_000];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let middle = bytes[20_000..][..16].to_vec();
    let content_type = "application/octet-stream".parse().unwrap();
    let change = Change::Append { content_type, create: true, close: false };
    (
        Submission::new(stream.parse().unwrap(), change, Records::whole(bytes.into()).unwrap()),
        middle,
    )
}

/// An append of one JSON string, which creates the stream if it is missing.
pub fn append(stream: &str, text: &str) -> Submission {
    let records = Records::json(serde_json::to_vec(text).unwrap().into()).unwrap();
    let change = Change::Append { content_type: ContentType::json(), create: true, close: false };
    Submission::new(stream.parse().unwrap(), change, records)
}

/// An append of one JSON string to a stream that must exist.
pub fn append_only(stream: &str, text: &str) -> Submission {
    let mut submission = append(stream, text);
    submission.change =
        Change::Append { content_type: ContentType::json(), create: false, close: false };
    submission
}

/// A change with no records.
pub fn change(stream: &str, change: Change) -> Submission {
    Submission::new(stream.parse().unwrap(), change, Records::none())
}
