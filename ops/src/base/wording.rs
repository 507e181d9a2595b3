//! Writes counts, lists, durations and sizes as they stand in a sentence, so that the commands, the
//! API's errors and the log all word them alike. Nothing here prints.

use std::time::Duration;

use bytesize::ByteSize;

/// Writes a number with its noun: "1 delta", "2 deltas".
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins items as in a sentence: "east", "east and west", "east, south and west".
pub(crate) fn listed(items: &[impl ToString]) -> String {
    let words: Vec<_> = items.iter().map(ToString::to_string).collect();
    match &words[..] {
        [others @ .., _, last] => format!("{} and {last}", words[..=others.len()].join(", ")),
        _ => words.concat(),
    }
}

/// Writes a duration in its two largest units, such as `3d 4h`.
pub(crate) fn age(time: Duration) -> String {
    match time.as_secs() {
        s @ 0..60 => format!("{s}s"),
        s @ 60..3600 => format!("{}m {}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h {}m", s / 3600, s % 3600 / 60),
        s => format!("{}d {}h", s / 86400, s % 86400 / 3600),
    }
}

/// Writes a number of bytes in a binary unit, such as `1.5 MiB`.
pub(crate) fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_commas_and_one_and() {
        let names = ["east", "south", "west"];
        let lists = [0, 1, 2, 3].map(|length| listed(&names[..length]));
        assert_eq!(lists, ["", "east", "east and south", "east, south and west"]);
    }
}
