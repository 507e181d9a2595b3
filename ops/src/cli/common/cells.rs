//! Formats the values that appear in the tables of several commands: lists and hashes.

/// How many characters of a hash a table shows.
const SHORT_HASH_CHARS: usize = 16;

/// The start of a hash, which is enough to compare two copies by eye.
pub(crate) fn short_hash(hash: &str) -> String {
    hash.chars().take(SHORT_HASH_CHARS).collect()
}

/// The items with commas between them, or `-` if there are none.
pub(crate) fn list_cell(items: &[impl ToString]) -> String {
    if items.is_empty() {
        return "-".into();
    }
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
