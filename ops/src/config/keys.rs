//! Looks up the settings of `tidepost.toml` by name. Each section has a table that maps a setting's
//! name to a function that parses its value and stores it.
//!
//! An entry is one setting as it was written, in the file or in a `--set` flag. The code that
//! builds a section must first call [`check_known`] on every entry, since [`apply`] skips a name
//! that is not in its table. Entries are applied in order, so a later one replaces an earlier one.

use std::path::{Path, PathBuf};

use anyhow::Result;
use toml_edit::Value;

use super::entries::Entry;
use super::values::Parsed;

/// Parses the value of one setting, and stores it in a `T`.
type Setter<T> = fn(&mut T, &Value) -> Parsed<()>;

/// A table of settings, by their dotted names.
pub(super) type Keys<T> = &'static [(&'static str, Setter<T>)];

/// Stores a value that has been parsed, or passes its error on.
pub(super) fn set<T>(field: &mut T, value: Parsed<T>) -> Parsed<()> {
    *field = value?;
    Ok(())
}

pub(super) fn names<T>(keys: Keys<T>) -> impl Iterator<Item = &'static str> + Clone {
    keys.iter().map(|(name, _)| *name)
}

/// Fails unless `path` is a `known` setting or an empty section of them. The error suggests the
/// nearest name. `path` is the part of the entry's path that lies within the table.
pub(super) fn check_known(
    entry: &Entry,
    path: &[String],
    known: impl Iterator<Item = &'static str> + Clone,
) -> Result<()> {
    let key = path.join(".");
    let is_section = |name: &str| {
        entry.value.is_none() && (key.is_empty() || name.split('.').next() == Some(&key))
    };
    if known.clone().any(|name| name == key || is_section(name)) {
        return Ok(());
    }
    // The right name in the wrong section counts as nearer than any misspelling.
    let last_part = |name: &str| name.rsplit('.').next().unwrap_or_default().to_lowercase();
    let nearest = known.min_by_key(|name| {
        (last_part(name) != last_part(&key), strsim::damerau_levenshtein(name, &key.to_lowercase()))
    });
    Err(entry.error(format!(
        "there is no setting {}; did you mean {}?",
        entry.name(),
        nearest.unwrap_or_default()
    )))
}

/// Stores the entry's value in `target`, if `path` names one of `keys`.
pub(super) fn apply<T>(
    keys: Keys<T>,
    target: &mut T,
    entry: &Entry,
    path: &[String],
) -> Result<()> {
    let key = path.join(".");
    match keys.iter().find(|(name, _)| *name == key) {
        Some((_, setter)) => value_of(entry, |value| setter(target, value)),
        None => Ok(()),
    }
}

/// Parses an entry's value. The error says where the entry was written, and names the setting.
pub(super) fn value_of<T>(entry: &Entry, parse: impl FnOnce(&Value) -> Parsed<T>) -> Result<T> {
    let value =
        entry.value.as_ref().ok_or_else(|| "it takes a value, and is not a table".to_owned());
    value.and_then(parse).map_err(|why| entry.error(format!("{}: {why}", entry.name())))
}

/// A path that the configuration `file` names. A relative one starts from that file's directory.
pub(super) fn resolve_path(file: &Path, path: &Path) -> PathBuf {
    file.parent().unwrap_or(Path::new("")).join(path)
}
