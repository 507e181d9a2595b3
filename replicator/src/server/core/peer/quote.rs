//! Making text that a peer has sent safe to show.
//!
//! A peer chooses the reason in its goodbye and the addresses in its report of twins (two running
//! copies of one server). Both reach the log and the operator's terminal, so they must be short and
//! hold no control characters.

/// The most characters that are kept of a peer's text.
const MOST_CHARACTERS: usize = 400;

/// Shortens a peer's text, and replaces its control characters.
pub(super) fn quote(text: &str) -> String {
    let printable = |c: char| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c };
    text.chars().take(MOST_CHARACTERS).map(printable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_replaced_and_long_text_is_cut() {
        assert_eq!(quote("a\nb\x1b[2J"), "a\u{fffd}b\u{fffd}[2J");
        assert_eq!(quote(&"é".repeat(1000)), "é".repeat(MOST_CHARACTERS));
    }
}
