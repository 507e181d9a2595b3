//! `[[retention.rules]]`.

use anyhow::Result;
use tidepost_replicator::RetentionRule;
use tidepost_wire::limits;

use super::entries::Entry;
use super::keys::{Keys, apply, check_known, names, set, value_of};
use super::values::{parsed, size, timer};
use crate::schema::pattern::StreamPattern;

pub(super) const KEY: &str = "retention.rules";

const LIMITS: Keys<RetentionRule> = &[
    ("max_age", |r, v| set(&mut r.max_age, timer(v).map(Some))),
    ("max_bytes", |r, v| set(&mut r.max_bytes, size(v, 1..=u64::MAX).map(Some))),
];

pub(super) fn is_theirs(entry: &Entry) -> bool {
    entry.path.iter().take(2).eq(KEY.split('.'))
}

/// A later list replaces an earlier one.
pub(super) fn build(entries: &[&Entry]) -> Result<Vec<RetentionRule>> {
    let mut rules = Vec::new();
    for list in entries {
        let Some(tables) = list.tables.as_ref().filter(|_| list.path.len() == 2) else {
            return Err(list.error(format!("each rule is a table of its own, under [[{KEY}]] with two brackets")));
        };
        if tables.len() > limits::PATTERNS {
            return Err(list.error(format!("there may be at most {} retention rules", limits::PATTERNS)));
        }
        rules = (1..).zip(tables).map(|(number, table)| build_rule(list, number, table)).collect::<Result<_>>()?;
    }
    Ok(rules)
}

fn build_rule(list: &Entry, number: usize, entries: &[Entry]) -> Result<RetentionRule> {
    entries.iter().try_for_each(|entry| check_known(entry, &entry.path[2..], names(LIMITS).chain(["match"])))?;
    let Some(streams) = entries.iter().find(|entry| entry.path[2..] == ["match"]) else {
        let remedy = "add a line such as match = \"logs/*\"";
        return Err(entries.first().unwrap_or(list).error(format!("retention rule {number} has no match; {remedy}")));
    };
    let (name, host) = value_of(streams, parsed::<StreamPattern>)?.into_parts();
    let mut rule = RetentionRule::new(name);
    rule.host = host;
    entries.iter().try_for_each(|entry| apply(LIMITS, &mut rule, entry, &entry.path[2..]))?;
    Ok(rule)
}
