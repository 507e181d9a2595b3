//! Removes what may differ between the output that a page of the manual shows and the output of a
//! real run, such as keys and ages. All else must be the same, to the letter.

use regex_lite::{Captures, Regex};

/// Patterns, and what takes their place, in this order.
const VARYING: &[(&str, &str)] = &[
    // Columns are as wide as what is in them.
    (" +", " "),
    (r"\d{4}-\d\d-\d\dT[\d:.]+Z", "TIME"),
    (r"\b(\d+m )?\d+s\b|\b\d+m\b", "AGE"),
    // What is on disk depends on how far the cleaning has come.
    (r"(?m)^[\d.]+ \w+ on disk: .*", "SIZE on disk"),
    // The size of a stream depends on how its records were batched.
    (r"(RANDOM\d+) [\d.]+ \w*B\b", "$1 SIZE"),
    (r"[\d.]+ \w+ free", "SIZE free"),
    (r"for (\w+) \([\d.]+ \w*B\)", "for $1 (SIZE)"),
    (r"\d+ (-|[\d.]+ ms) live", "RATE DELAY live"),
    // The progress of a command that takes seconds.
    (r"(?m)^\w+ing: \d+ \w+ left.*\n", ""),
    // A server that runs may have drained before the command asks.
    (r"drained \d+ deltas? in AGE", "drained"),
    // A link that is down becomes an error with time, has the cause of its last try, and may be
    // amid the next.
    (r"(?:warning|error)(: the link to \w+ has been down for AGE): .*;", "LEVEL$1: CAUSE;"),
    (r" \(the next try is in AGE\)", ""),
];

/// The output of one page, or of one run of it.
#[derive(Default)]
pub(super) struct Transcript {
    /// The keys, lane ids and hashes seen so far. Each is replaced by its index here, so words that
    /// are alike on the page must be alike in a run.
    random_words: Vec<String>,
}

impl Transcript {
    /// The next output, without what varies.
    pub(super) fn steady(&mut self, output: &str) -> String {
        let number = |word: &Captures<'_>| {
            let place =
                self.random_words.iter().position(|known| *known == word[0]).unwrap_or_else(|| {
                    self.random_words.push(word[0].into());
                    self.random_words.len() - 1
                });
            format!("RANDOM{place}")
        };
        let output = Regex::new(r"\btp1\w+|\b[0-9a-f]{16}\b")
            .unwrap()
            .replace_all(output, number)
            .into_owned();
        VARYING.iter().fold(output, |text, (pattern, with)| {
            Regex::new(pattern).unwrap().replace_all(&text, *with).into()
        })
    }
}
