//! Which streams hold lines of text.

use tidepost_wire::ContentType;

/// The subtypes under which JSON Lines goes, each also with `x-` before it or as a suffix after `+`.
const JSON_LINES: [&str; 5] = ["ndjson", "jsonl", "jsonlines", "json-lines", "ldjson"];

/// Whether each record of such a stream is a line: text, or JSON Lines under any of its names.
pub(crate) fn has_line_records(content_type: &ContentType) -> bool {
    let text = content_type.to_string().to_ascii_lowercase();
    let essence = text.split(';').next().unwrap_or_default().trim_end();
    let subtype = essence.rsplit(['/', '+']).next().unwrap_or_default();
    content_type.is_text() || JSON_LINES.contains(&subtype.trim_start_matches("x-"))
}
