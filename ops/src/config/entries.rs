//! Flattens the configuration file, and each `--set` flag, into a list of entries.
//!
//! An entry is one setting with its full path, its value and the line or flag that gave it. So the
//! code that builds the configuration from them need not care how TOML spelled a table, and every
//! error can point to its source. No name or value is checked here.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use tidepost_wire::ServerName;
use toml_edit::{Document, Item, Key, TableLike, Value};

use crate::schema::TokenName;

/// Characters that text picks up when it is copied from a page or a chat, and that are hard to see.
/// Each comes with the hint that is added to a syntax error on a line that has it.
const PASTE_HINTS: [(&[char], &str); 3] = [
    (&['“', '”', '‘', '’'], "; use straight quotes, not curly ones"),
    (&['\u{a0}'], "; the line holds a no-break space, so type its spaces again"),
    (&['`'], "; leave out the ``` lines"),
];

/// One setting as it was written.
#[derive(Debug, Clone)]
pub(super) struct Entry {
    /// The parts of the setting's dotted name. There is at least one.
    pub(super) path: Vec<String>,
    /// `None` for a table with nothing in it.
    pub(super) value: Option<Value>,
    /// If the value is a list of tables, the entries of each table.
    pub(super) tables: Option<Vec<Vec<Entry>>>,
    /// Where it was written, such as `tidepost.toml, line 7` or `--set api.wait`.
    pub(super) source: String,
}

impl Entry {
    /// An error that begins with where the entry was written.
    pub(super) fn error(&self, what: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}: {what}", self.source)
    }

    /// The dotted name, with any control characters escaped.
    pub(super) fn name(&self) -> String {
        self.path.join(".").escape_debug().to_string()
    }
}

/// The entries of the file at `path`, which holds `text`, in the order of its tables.
pub(super) fn of_file(path: &Path, text: &str) -> Result<Vec<Entry>> {
    let source = |span: Option<std::ops::Range<usize>>| {
        let before = &text.as_bytes()[..span.map_or(0, |span| span.start.min(text.len()))];
        let line = before.iter().filter(|byte| **byte == b'\n').count() + 1;
        format!("{}, line {line}", path.display())
    };
    let document = Document::parse(text).map_err(|error| {
        let hint = paste_hint(text, error.span().map_or(0, |span| span.start));
        anyhow!("{}: this is not valid TOML: {}{hint}", source(error.span()), error.message())
    })?;
    let mut entries = Vec::new();
    flatten(document.as_table(), &[], &|key| source(key.and_then(Key::span)), &mut entries);
    Ok(entries)
}

/// The hint for a syntax error at the byte `offset`, or nothing if its line does not look pasted.
fn paste_hint(text: &str, offset: usize) -> &'static str {
    let line_start = text.get(..offset).unwrap_or_default().rfind('\n').map_or(0, |at| at + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    PASTE_HINTS
        .iter()
        .find(|(characters, _)| line.contains(*characters))
        .map_or("", |(_, hint)| hint)
}

/// Says where a key was written.
type Source<'a> = &'a dyn Fn(Option<&Key>) -> String;

/// Adds the entries of a table whose own path is `above`.
fn flatten(table: &dyn TableLike, above: &[String], source: Source<'_>, entries: &mut Vec<Entry>) {
    for (key, item) in table.iter() {
        add(item, table.key(key), [above, &[key.to_owned()]].concat(), source, entries);
    }
}

/// Adds the entry for one item, or the entries within it if it is a table that is not empty.
fn add(
    item: &Item,
    key: Option<&Key>,
    path: Vec<String>,
    source: Source<'_>,
    entries: &mut Vec<Entry>,
) {
    let value = match item.as_table_like() {
        Some(inner) if !inner.is_empty() => return flatten(inner, &path, source, entries),
        Some(_) => None,
        None => Item::into_value(item.clone()).ok(),
    };
    let entries_of = |table: &dyn TableLike| {
        let mut entries = Vec::new();
        flatten(table, &path, source, &mut entries);
        entries
    };
    let tables = match item {
        Item::ArrayOfTables(tables) => Some(tables.iter().map(|table| entries_of(table)).collect()),
        Item::Value(Value::Array(items)) => {
            items.iter().map(|item| Some(entries_of(item.as_inline_table()?))).collect()
        }
        _ => None,
    };
    entries.push(Entry { path, value, tables, source: source(key) });
}

/// A `--set KEY=VALUE`, which replaces what the file says. VALUE is read as TOML, or else as a
/// string.
#[derive(Debug, Clone)]
pub(crate) struct Override(Entry);

impl Override {
    /// Whether this flag gives the setting `key` of the peer `name`.
    pub(crate) fn sets_peer(&self, name: &ServerName, key: &str) -> bool {
        self.entries().iter().any(|entry| match &entry.path[..] {
            [peers, peer, setting] => {
                peers == "peers" && peer.eq_ignore_ascii_case(name.as_str()) && setting == key
            }
            _ => false,
        })
    }

    /// Whether this flag gives any setting of the token `name`.
    pub(crate) fn sets_token(&self, name: &TokenName) -> bool {
        self.entries().iter().any(|entry| entry.path.iter().take(2).eq(["tokens", name.as_str()]))
    }

    /// The entries that this flag gives, of which an inline table has several.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let item = self.0.value.clone().map_or(Item::None, Item::Value);
        let mut entries = Vec::new();
        add(&item, None, self.0.path.clone(), &|_| self.0.source.clone(), &mut entries);
        entries
    }
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SHAPE: &str = "write KEY=VALUE, such as api.wait=10s";
        let (key, value) = text.split_once('=').ok_or(SHAPE)?;
        let path =
            Key::parse(key).map_err(|_| SHAPE)?.iter().map(|part| part.get().to_owned()).collect();
        let value = value.trim().parse().unwrap_or_else(|_| Value::from(value.trim()));
        Ok(Self(Entry {
            path,
            value: Some(value),
            tables: None,
            source: format!("--set {}", key.trim().escape_debug()),
        }))
    }
}
