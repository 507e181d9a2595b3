//! The pieces from which the text of a finding, a problem shown in a server's status, is built:
//! short lists of names, and the clauses of its advice.
//!
//! Each remedy that the replicator proposes becomes one [`Clause`], and [`sentence`] joins them in
//! their order. So the advice says nothing that no remedy backs. These are pure functions.

use tidepost_replicator::findings::MAX_NAMED;

use crate::base::wording::listed;

/// The words for one remedy, and how they join the words for the remedy before it.
pub(super) struct Clause {
    /// What stands before `text`, unless the clause is the first of its sentence.
    joiner: &'static str,
    text: String,
}

/// A clause that follows `joiner`.
pub(super) fn after(joiner: &'static str, text: impl Into<String>) -> Clause {
    Clause { joiner, text: text.into() }
}

/// A clause that stands by itself, after a semicolon.
pub(super) fn step(text: impl Into<String>) -> Clause {
    after("; ", text)
}

/// A clause that is an alternative to the one before it.
pub(super) fn or(text: impl Into<String>) -> Clause {
    after(", or ", text)
}

/// A clause that continues the one before it.
pub(super) fn and(text: impl Into<String>) -> Clause {
    after(", and ", text)
}

/// Joins clauses into one piece of advice.
pub(super) fn sentence(clauses: impl Iterator<Item = Clause>) -> String {
    let mut sentence = String::new();
    for clause in clauses {
        if !sentence.is_empty() {
            sentence.push_str(clause.joiner);
        }
        sentence.push_str(&clause.text);
    }
    sentence
}

/// Lists the first [`MAX_NAMED`] items and counts the rest, as in "a, b, c, d, e and 3 more".
pub(super) fn first_few(items: &[impl ToString]) -> String {
    let mut words: Vec<_> = items.iter().take(MAX_NAMED).map(ToString::to_string).collect();
    if items.len() > MAX_NAMED {
        words.push(format!("{} more", items.len() - MAX_NAMED));
    }
    listed(&words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_clause_loses_its_joiner() {
        let clauses = [or("start it"), or("drain it"), step("look again"), and("wait")];
        assert_eq!(sentence(clauses.into_iter()), "start it, or drain it; look again, and wait");
    }

    #[test]
    fn a_long_list_is_cut_short_and_the_rest_is_counted() {
        assert_eq!(first_few(&[1, 2, 3, 4, 5]), "1, 2, 3, 4 and 5");
        assert_eq!(first_few(&[1, 2, 3, 4, 5, 6, 7]), "1, 2, 3, 4, 5 and 2 more");
    }
}
