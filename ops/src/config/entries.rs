//! A TOML file, or a `--set`, as a flat list of settings that each know where they were written.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use tidepost_wire::ServerName;
use toml_edit::{Document, Item, Key, TableLike, Value};

use crate::schema::TokenName;

/// What text picks up when it is copied from a page or a chat, and is hard to see.
const PASTED: [(&[char], &str); 3] = [
    (&['“', '”', '‘', '’'], "; use straight quotes, not curly ones"),
    (&['\u{a0}'], "; the line holds a no-break space, so type its spaces again"),
    (&['`'], "; leave out the ``` lines"),
];

#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub(super) path: Vec<String>,
    /// `None` for a table with nothing in it.
    pub(super) value: Option<Value>,
    /// If the value is a list of tables, the settings of each.
    pub(super) tables: Option<Vec<Vec<Entry>>>,
    /// Such as `tidepost.toml, line 7`.
    pub(super) source: String,
}

impl Entry {
    pub(super) fn error(&self, what: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}: {what}", self.source)
    }

    /// Its key, with any control characters escaped.
    pub(super) fn name(&self) -> String {
        self.path.join(".").escape_debug().to_string()
    }
}

pub(super) fn of_file(path: &Path, text: &str) -> Result<Vec<Entry>> {
    let source = |span: Option<std::ops::Range<usize>>| {
        let before = &text.as_bytes()[..span.map_or(0, |span| span.start.min(text.len()))];
        format!("{}, line {}", path.display(), before.iter().filter(|byte| **byte == b'\n').count() + 1)
    };
    let document = Document::parse(text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = text[before.rfind('\n').map_or(0, |at| at + 1)..].lines().next().unwrap_or_default();
        let hint = PASTED.iter().find(|(marks, _)| line.contains(*marks)).map_or("", |(_, hint)| hint);
        anyhow!("{}: this is not valid TOML: {}{hint}", source(error.span()), error.message())
    })?;
    let mut entries = Vec::new();
    flatten(document.as_table(), &[], &|key| source(key.and_then(Key::span)), &mut entries);
    Ok(entries)
}

type Source<'a> = &'a dyn Fn(Option<&Key>) -> String;

fn flatten(table: &dyn TableLike, above: &[String], source: Source<'_>, entries: &mut Vec<Entry>) {
    for (key, item) in table.iter() {
        add(item, table.key(key), [above, &[key.to_owned()]].concat(), source, entries);
    }
}

fn add(item: &Item, key: Option<&Key>, path: Vec<String>, source: Source<'_>, entries: &mut Vec<Entry>) {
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

/// `KEY=VALUE` from the command line. VALUE is read as TOML, or else as a string.
#[derive(Debug, Clone)]
pub(crate) struct Override(Entry);

impl Override {
    /// Whether it gives this setting of this peer.
    pub(crate) fn sets_peer(&self, name: &ServerName, key: &str) -> bool {
        self.entries().iter().any(|entry| match &entry.path[..] {
            [peers, peer, setting] => peers == "peers" && peer.eq_ignore_ascii_case(name.as_str()) && setting == key,
            _ => false,
        })
    }

    /// Whether it gives any setting of this token.
    pub(crate) fn sets_token(&self, name: &TokenName) -> bool {
        self.entries().iter().any(|entry| entry.path.iter().take(2).eq(["tokens", name.as_str()]))
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        let (mut entries, item) = (Vec::new(), self.0.value.clone().map_or(Item::None, Item::Value));
        add(&item, None, self.0.path.clone(), &|_| self.0.source.clone(), &mut entries);
        entries
    }
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SHAPE: &str = "write KEY=VALUE, such as api.wait=10s";
        let (key, value) = text.split_once('=').ok_or(SHAPE)?;
        let path = Key::parse(key).map_err(|_| SHAPE)?.iter().map(|part| part.get().to_owned()).collect();
        let value = value.trim().parse().unwrap_or_else(|_| Value::from(value.trim()));
        Ok(Self(Entry {
            path,
            value: Some(value),
            tables: None,
            source: format!("--set {}", key.trim().escape_debug()),
        }))
    }
}
