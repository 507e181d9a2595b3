//! Writing the configuration for an operator, who may also edit it by hand.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use tidepost_wire::ServerName;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, value};

use super::{Config, Listen, comments};
use crate::base::home::{Home, Lock};
use crate::schema::{PeerChange, PeerEntry, TokenEntry, TokenName};

/// The file that `init` writes.
pub(crate) fn template(name: &ServerName, link: Listen, api: SocketAddr, metrics: Listen, auth: bool) -> String {
    let auth = if auth { "" } else { "# Streams are open to every program on this machine.\nauth = false\n" };
    format!(
        "# A Tidepost server. SIGHUP reloads this file, apart from the name and the listen addresses.\n\
         name = \"{name}\"\n\n\
         [link]\n# Where peers dial in, or \"none\" to only dial out.\nlisten = \"{link}\"\n\n\
         [api]\n# Where applications and commands connect.\nlisten = \"{api}\"\n{auth}\n\
         [metrics]\n# The status page, /metrics, /healthz and /readyz.\nlisten = \"{metrics}\"\n"
    )
}

/// Adds a peer to the file, and tells whether it was new.
pub(crate) fn add_peer(home: &Home, change: &PeerChange) -> Result<bool> {
    let (edit, name) = (Edit::begin(home)?, &change.name);
    let (present, document) = (edit.peer(&edit.before, name)?, with_peer(home, &edit, change)?);
    match (present, edit.peer(&document.to_string(), name).context("the peer was not added")?) {
        (None, _) => edit.save(&document).map(|()| true),
        (present, added) if present == added => Ok(false),
        _ => bail!("{name} is a peer already, with other settings; change them with `tidepost peer set`"),
    }
}

/// Adds a peer to the file, unless somebody has written one of that name there.
pub(crate) fn adopt_peer(home: &Home, change: &PeerChange) -> Result<()> {
    let edit = Edit::begin(home)?;
    match edit.peer(&edit.before, &change.name)? {
        Some(_) => Ok(()),
        None => edit.save(&with_peer(home, &edit, change)?),
    }
}

/// Fails as writing this peer to the file would, and changes nothing.
pub(crate) fn rehearse_peer(home: &Home, change: &PeerChange) -> Result<()> {
    let edit = Edit::begin(home)?;
    edit.peer(&with_peer(home, &edit, change)?.to_string(), &change.name)?;
    edit.undo()
}

/// The file with a new table for the peer, in place of any that it has.
fn with_peer(home: &Home, edit: &Edit, change: &PeerChange) -> Result<DocumentMut> {
    let (mut document, mut table) = (edit.before.parse::<DocumentMut>()?, Table::new());
    table["key"] = value("");
    // Written out, so that whoever edits the file sees what there is to set.
    ["address", "read", "append", "write"].into_iter().for_each(|list| table[list] = value(Array::new()));
    table["follow"] = value(Array::from_iter(["*"]));
    write_settings(home, &mut table, change)?;
    let peers = section(&mut document, "peers")?;
    peers.insert(&key_of(peers, &change.name).unwrap_or(change.name.to_string()), Item::Table(table));
    Ok(document)
}

/// Replaces the settings that `change` names, and tells whether that made a difference.
pub(crate) fn set_peer(home: &Home, change: &PeerChange) -> Result<bool> {
    let (edit, name) = (Edit::begin(home)?, &change.name);
    let (present, mut document) = (edit.peer(&edit.before, name)?, edit.before.parse::<DocumentMut>()?);
    let peers = document.get_mut("peers").and_then(Item::as_table_like_mut);
    let table = peers.and_then(|peers| peers.get_mut(&key_of(peers, name)?)?.as_table_like_mut());
    let missing = || format!("{name} is not a peer in {}; add it with `tidepost peer add`", edit.home.config.display());
    write_settings(home, table.with_context(missing)?, change)?;
    let is_other = edit.peer(&document.to_string(), name).context("the peer was not changed")? != present;
    is_other.then(|| edit.save(&document)).transpose().map(|_| is_other)
}

fn write_settings(home: &Home, table: &mut dyn TableLike, change: &PeerChange) -> Result<()> {
    if change.key.as_ref().and_then(|key| key.parse().ok()) == Some(home.key()?.public()) {
        bail!("that is this server's own key; give the one that `tidepost id` prints at {}", change.name);
    }
    for (key, new) in change.settings() {
        match table.get_mut(key).and_then(Item::as_value_mut) {
            Some(old) => comments::replace(old, new),
            None => drop(table.insert(key, Item::Value(new))),
        }
    }
    Ok(())
}

/// The peer's name as the file spells it.
fn key_of(peers: &dyn TableLike, name: &ServerName) -> Option<String> {
    peers.iter().map(|(key, _)| key.to_owned()).find(|key| key.eq_ignore_ascii_case(name.as_str()))
}

/// Takes a peer out of the file, if it is there. Comments above its table move to the end.
pub(crate) fn remove_peer(home: &Home, name: &ServerName) -> Result<Edit> {
    let edit = Edit::begin(home)?;
    edit.peer(&edit.before, name)?;
    let mut document: DocumentMut = edit.before.parse()?;
    let peers = document.get_mut("peers").and_then(Item::as_table_like_mut);
    let removed = peers.and_then(|peers| peers.remove(&key_of(peers, name)?));
    if let Some(removed) = removed {
        keep_comments(&mut document, &removed);
        edit.save(&document)?;
    }
    Ok(edit)
}

/// Adds a token to the file, which never holds its secret.
pub(crate) fn add_token(home: &Home, token: &TokenEntry, hash: blake3::Hash) -> Result<Edit> {
    let (edit, name) = (Edit::begin(home)?, &token.name);
    if Config::parse(&edit.home.config, &edit.before, &[])?.tokens.contains_key(name) {
        bail!("the token {name} exists already; give another name, or run `tidepost token remove {name}` first");
    }
    let (mut document, mut table) = (edit.before.parse::<DocumentMut>()?, Table::new());
    table["hash"] = value(hash.to_string());
    for (key, patterns) in [("read", &token.read), ("append", &token.append), ("write", &token.write)] {
        table[key] = value(Array::from_iter(patterns.iter().map(ToString::to_string)));
    }
    section(&mut document, "tokens")?.insert(name.as_str(), Item::Table(table));
    edit.save(&document).context("the token was not added")?;
    Ok(edit)
}

/// Takes a token out of the file, if it is there. Comments above its table move to the end.
pub(crate) fn remove_token(home: &Home, name: &TokenName) -> Result<Edit> {
    let edit = Edit::begin(home)?;
    let mut document: DocumentMut = edit.before.parse()?;
    if let Some(removed) = section(&mut document, "tokens")?.remove(name.as_str()) {
        keep_comments(&mut document, &removed);
        edit.save(&document)?;
    }
    Ok(edit)
}

/// The table of tables with this name, which is made with no heading of its own if it is missing.
fn section<'a>(document: &'a mut DocumentMut, name: &str) -> Result<&'a mut dyn TableLike> {
    let section = document.entry(name).or_insert_with(|| {
        let mut section = Table::new();
        section.set_implicit(true);
        Item::Table(section)
    });
    section.as_table_like_mut().with_context(|| format!("{name} is not a table"))
}

fn keep_comments(document: &mut DocumentMut, removed: &Item) {
    let above = removed.as_table().and_then(|table| table.decor().prefix()?.as_str()).filter(|text| text.contains('#'));
    document.set_trailing([above, document.trailing().as_str()].into_iter().flatten().collect::<String>());
}

/// An edit that can still be undone. No other command edits the file until it is dropped.
pub(crate) struct Edit {
    _lock: Lock,
    home: Home,
    before: String,
}

impl Edit {
    fn begin(home: &Home) -> Result<Self> {
        Ok(Self { _lock: home.lock_config()?, before: home.read_config()?, home: home.clone() })
    }

    /// Checks `text`, and gives the peer as it stands there.
    fn peer(&self, text: &str, name: &ServerName) -> Result<Option<PeerEntry>> {
        Ok(Config::parse(&self.home.config, text, &[])?.node.peers.get(name).map(|peer| PeerEntry::new(name, peer)))
    }

    /// Writes `document` with the line endings that the file had, if it is valid.
    fn save(&self, document: &DocumentMut) -> Result<()> {
        let edited = text_like(&self.before, document);
        Config::parse(&self.home.config, &edited, &[])?;
        self.home.write_config(&edited)
    }

    pub(crate) fn undo(self) -> Result<()> {
        self.home.write_config(&self.before)
    }
}

/// The text of `document`, with the line endings of the text that it was made from.
pub(super) fn text_like(before: &str, document: &DocumentMut) -> String {
    let edited = document.to_string();
    if before.contains("\r\n") { edited.replace("\r\n", "\n").replace('\n', "\r\n") } else { edited }
}
