//! Builds the retention rules from the `[[retention.rules]]` tables. A rule limits the age or the
//! size of the history that this server keeps of the streams that it matches, and the age of their
//! idempotency keys.
//!
//! A stream is limited by the first rule that matches it, so the rules keep their order. A list
//! from `--set` replaces the file's as a whole. This file only parses the rules, and removes no
//! history.

use anyhow::Result;
use tidepost_replicator::RetentionRule;
use tidepost_wire::limits;

use super::entries::Entry;
use super::keys::{Keys, apply, check_known, names, set, value_of};
use super::values::{parsed, size, timer};
use crate::schema::pattern::StreamPattern;

/// The name of the setting that holds the list of rules.
pub(super) const KEY: &str = "retention.rules";

/// The settings in a rule's table, besides `match`.
const LIMITS: Keys<RetentionRule> = &[
    ("max_age", |r, v| set(&mut r.max_age, timer(v).map(Some))),
    ("max_bytes", |r, v| set(&mut r.max_bytes, size(v, 1..=u64::MAX).map(Some))),
    ("key_age", |r, v| set(&mut r.key_age, timer(v).map(Some))),
];

/// Whether the entry, one setting as it was written, is the list of rules, or lies below its name.
pub(super) fn is_about_rules(entry: &Entry) -> bool {
    entry.path.iter().take(2).eq(KEY.split('.'))
}

/// Builds the rules of the last list among `entries`. The earlier lists are only checked.
pub(super) fn build(entries: &[&Entry]) -> Result<Vec<RetentionRule>> {
    let mut rules = Vec::new();
    for list in entries {
        let Some(tables) = list.tables.as_ref().filter(|_| list.path.len() == 2) else {
            return Err(list.error(format!(
                "each rule is a table of its own, under [[{KEY}]] with two brackets"
            )));
        };
        if tables.len() > limits::PATTERNS {
            return Err(
                list.error(format!("there may be at most {} retention rules", limits::PATTERNS))
            );
        }
        rules = (1..)
            .zip(tables)
            .map(|(number, table)| build_rule(list, number, table))
            .collect::<Result<_>>()?;
    }
    Ok(rules)
}

/// Builds the rule at position `number` in `list`, counted from 1, from the entries of its table.
fn build_rule(list: &Entry, number: usize, entries: &[Entry]) -> Result<RetentionRule> {
    for entry in entries {
        check_known(entry, &entry.path[2..], names(LIMITS).chain(["match"]))?;
    }
    let Some(streams) = entries.iter().find(|entry| entry.path[2..] == ["match"]) else {
        let remedy = "add a line such as match = \"logs/*\"";
        return Err(entries
            .first()
            .unwrap_or(list)
            .error(format!("retention rule {number} has no match; {remedy}")));
    };
    let (name, host) = value_of(streams, parsed::<StreamPattern>)?.into_parts();
    let mut rule = RetentionRule::new(name);
    rule.host = host;
    for entry in entries {
        apply(LIMITS, &mut rule, entry, &entry.path[2..])?;
    }
    Ok(rule)
}
