//! Writes the configuration file: the first one for `tidepost init`, and later the changes of peers
//! and tokens that the API is asked for.
//!
//! An operator also edits the file by hand, so each change keeps its comments and line endings. A
//! change is made under a lock, is parsed before it is saved, and replaces the file atomically. A
//! running server uses the change only once the caller has reloaded it.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use tidepost_replicator::PeerKeys;
use tidepost_wire::ServerName;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value, value};

use super::{Config, Listen, comments};
use crate::base::home::{Home, Lock};
use crate::schema::{PeerChange, PeerEntry, TokenEntry, TokenName};

/// The configuration of a new server. If `auth` is false, its streams need no token.
pub(crate) fn template(
    name: &ServerName,
    link: Listen,
    api: SocketAddr,
    metrics: Listen,
    auth: bool,
) -> String {
    let auth = if auth {
        ""
    } else {
        "# Streams are open to every program on this machine.\nauth = false\n"
    };
    format!(
        "# A Tidepost server. SIGHUP reloads this file, apart from the name and the listen \
         addresses.\n\
         name = \"{name}\"\n\n\
         [link]\n# Where peers dial in, or \"none\" to only dial out.\nlisten = \"{link}\"\n\n\
         [api]\n# Where applications and commands connect.\nlisten = \"{api}\"\n{auth}\n\
         [metrics]\n# The status page, /metrics, /healthz and /readyz.\nlisten = \"{metrics}\"\n"
    )
}

/// Adds a peer to the file, and tells whether it was new. Adding one again with the same settings
/// is no error.
pub(crate) fn add_peer(home: &Home, change: &PeerChange) -> Result<bool> {
    let name = &change.name;
    let edit = Edit::begin(home)?;
    let present = edit.peer_before(name)?;
    let document = edit.with_new_peer(change)?;
    let added = edit.peer_in(&document.to_string(), name).context("the peer was not added")?;
    if present.is_none() {
        edit.save(&document)?;
        return Ok(true);
    }
    if present != added {
        bail!(
            "{name} is a peer already, with other settings; change them with `tidepost peer set`"
        );
    }
    Ok(false)
}

/// Adds a peer that has joined by invite, unless the file has one of that name already.
pub(crate) fn adopt_peer(home: &Home, change: &PeerChange) -> Result<()> {
    let edit = Edit::begin(home)?;
    if edit.peer_before(&change.name)?.is_some() {
        return Ok(());
    }
    edit.save(&edit.with_new_peer(change)?)
}

/// Fails as adding this peer would, and changes nothing. The file is rewritten as it is, which
/// shows that it can be written.
pub(crate) fn rehearse_peer(home: &Home, change: &PeerChange) -> Result<()> {
    let edit = Edit::begin(home)?;
    edit.peer_in(&edit.with_new_peer(change)?.to_string(), &change.name)?;
    edit.undo()
}

/// Replaces the settings that `change` names, and tells whether that made a difference.
pub(crate) fn set_peer(home: &Home, change: &PeerChange) -> Result<bool> {
    change_peer(&Edit::begin(home)?, change)
}

/// Writes a peer's present key if the file has one from before the peer was replaced, and tells
/// whether it did.
pub(crate) fn replace_peer_key(home: &Home, name: &ServerName, keys: &PeerKeys) -> Result<bool> {
    let edit = Edit::begin(home)?;
    let written = edit.parse(&edit.before)?.node.peers.remove(name);
    if !written.is_some_and(|peer| keys.replaced.contains(&peer.key)) {
        return Ok(false);
    }
    change_peer(&edit, &PeerChange::new(name.clone(), keys.present))
}

fn change_peer(edit: &Edit, change: &PeerChange) -> Result<bool> {
    let name = &change.name;
    let home = &edit.home;
    let present = edit.peer_before(name)?;
    let mut document = edit.document()?;
    let peers = document.get_mut("peers").and_then(Item::as_table_like_mut);
    let table =
        peers.and_then(|peers| peers.get_mut(&spelling_of(peers, name)?)?.as_table_like_mut());
    let missing = || {
        format!(
            "{name} is not a peer in {}; add it with `tidepost peer add`",
            home.config.display()
        )
    };
    write_settings(home, table.with_context(missing)?, change)?;
    let changed = edit.peer_in(&document.to_string(), name).context("the peer was not changed")?;
    if changed == present {
        return Ok(false);
    }
    edit.save(&document)?;
    Ok(true)
}

/// Writes the settings that `change` names into a peer's table.
fn write_settings(home: &Home, table: &mut dyn TableLike, change: &PeerChange) -> Result<()> {
    let own_key = home.key()?.public();
    if change.key.as_ref().and_then(|key| key.parse().ok()) == Some(own_key) {
        bail!(
            "that is this server's own key; give the one that `tidepost id` prints at {}",
            change.name
        );
    }
    for (key, new) in change.settings() {
        write_value(table, key, new);
    }
    Ok(())
}

/// The peer's name in the letter case that the file has it in, if it is there.
fn spelling_of(peers: &dyn TableLike, name: &ServerName) -> Option<String> {
    peers.iter().map(|(key, _)| key.to_owned()).find(|key| key.eq_ignore_ascii_case(name.as_str()))
}

/// Takes a peer out of the file, if it is there. Comments above its table move to the end.
pub(crate) fn remove_peer(home: &Home, name: &ServerName) -> Result<Edit> {
    let edit = Edit::begin(home)?;
    // A file with a mistake is refused, even if the mistake is in the table that would go.
    edit.parse(&edit.before)?;
    let mut document = edit.document()?;
    let peers = document.get_mut("peers").and_then(Item::as_table_like_mut);
    let removed = peers.and_then(|peers| peers.remove(&spelling_of(peers, name)?));
    if let Some(removed) = removed {
        keep_comments(&mut document, &removed);
        edit.save(&document)?;
    }
    Ok(edit)
}

/// Adds a token to the file, with the `hash` of its secret.
pub(crate) fn add_token(home: &Home, token: &TokenEntry, hash: blake3::Hash) -> Result<Edit> {
    let name = &token.name;
    let edit = Edit::begin(home)?;
    if edit.parse(&edit.before)?.tokens.contains_key(name) {
        bail!(
            "the token {name} exists already; give another name, or run \
             `tidepost token remove {name}` first"
        );
    }
    let mut document = edit.document()?;
    let mut table = Table::new();
    write_token(&mut table, token, hash);
    section(&mut document, "tokens")?.insert(name.as_str(), Item::Table(table));
    edit.save(&document).context("the token was not added")?;
    Ok(edit)
}

/// Replaces the hash and the grants of a token, if the file has it.
pub(super) fn set_token(home: &Home, token: &TokenEntry, hash: blake3::Hash) -> Result<()> {
    let edit = Edit::begin(home)?;
    let mut document = edit.document()?;
    let table = section(&mut document, "tokens")?.get_mut(token.name.as_str());
    let Some(table) = table.and_then(Item::as_table_like_mut) else { return Ok(()) };
    write_token(table, token, hash);
    edit.save(&document)
}

fn write_token(table: &mut dyn TableLike, token: &TokenEntry, hash: blake3::Hash) {
    write_value(table, "hash", hash.to_string().into());
    for (key, patterns) in
        [("read", &token.read), ("append", &token.append), ("write", &token.write)]
    {
        write_value(table, key, patterns.iter().map(ToString::to_string).collect());
    }
}

/// Sets one value, and keeps the comments on any that it replaces.
fn write_value(table: &mut dyn TableLike, key: &str, new: Value) {
    if let Some(old) = table.get_mut(key).and_then(Item::as_value_mut) {
        comments::replace(old, new);
    } else {
        table.insert(key, Item::Value(new));
    }
}

/// Takes a token out of the file, if it is there. Comments above its table move to the end.
pub(crate) fn remove_token(home: &Home, name: &TokenName) -> Result<Edit> {
    let edit = Edit::begin(home)?;
    let mut document = edit.document()?;
    if let Some(removed) = section(&mut document, "tokens")?.remove(name.as_str()) {
        keep_comments(&mut document, &removed);
        edit.save(&document)?;
    }
    Ok(edit)
}

/// The table of tables with this name. If it is missing, it is made with no heading of its own.
fn section<'a>(document: &'a mut DocumentMut, name: &str) -> Result<&'a mut dyn TableLike> {
    let section = document.entry(name).or_insert_with(|| {
        let mut section = Table::new();
        section.set_implicit(true);
        Item::Table(section)
    });
    section.as_table_like_mut().with_context(|| format!("{name} is not a table"))
}

/// Moves the comments that stood above a `removed` table to the end of the file.
fn keep_comments(document: &mut DocumentMut, removed: &Item) {
    let above = removed.as_table().and_then(|table| table.decor().prefix()?.as_str());
    let comments = above.filter(|text| text.contains('#')).unwrap_or_default();
    let trailing = document.trailing().as_str().unwrap_or_default();
    document.set_trailing(format!("{comments}{trailing}"));
}

/// An edit of the file that can still be undone. No other command edits it until this is dropped.
pub(crate) struct Edit {
    _lock: Lock,
    home: Home,
    /// The text of the file when the edit began.
    before: String,
}

impl Edit {
    fn begin(home: &Home) -> Result<Self> {
        let lock = home.lock_config()?;
        Ok(Self { _lock: lock, before: home.read_config()?, home: home.clone() })
    }

    /// The file as it was when the edit began, in a form that can be changed.
    fn document(&self) -> Result<DocumentMut> {
        Ok(self.before.parse()?)
    }

    fn parse(&self, text: &str) -> Result<Config> {
        Config::parse(&self.home.config, text, &[])
    }

    /// The peer as `text` has it. This fails if `text` is no valid configuration.
    fn peer_in(&self, text: &str, name: &ServerName) -> Result<Option<PeerEntry>> {
        Ok(self.parse(text)?.node.peers.get(name).map(|peer| PeerEntry::new(name, peer)))
    }

    fn peer_before(&self, name: &ServerName) -> Result<Option<PeerEntry>> {
        self.peer_in(&self.before, name)
    }

    /// The file with a new table for the peer, in place of any that it has. It is not saved.
    fn with_new_peer(&self, change: &PeerChange) -> Result<DocumentMut> {
        let mut document = self.document()?;
        let mut table = Table::new();
        // The defaults are written out, so that whoever edits the file sees what there is to set.
        table["key"] = value("");
        for list in ["address", "read", "append", "write"] {
            table[list] = value(Array::new());
        }
        table["follow"] = value(Array::from_iter(["*"]));
        write_settings(&self.home, &mut table, change)?;
        let peers = section(&mut document, "peers")?;
        let key = spelling_of(peers, &change.name).unwrap_or(change.name.to_string());
        peers.insert(&key, Item::Table(table));
        Ok(document)
    }

    /// Writes `document` to the file, if it is a valid configuration.
    fn save(&self, document: &DocumentMut) -> Result<()> {
        let edited = with_line_endings_of(&self.before, document);
        self.parse(&edited)?;
        self.home.write_config(&edited)
    }

    /// Puts the file back as it was when the edit began.
    pub(crate) fn undo(self) -> Result<()> {
        self.home.write_config(&self.before)
    }
}

/// The text of `document`, with the line endings of the text that it was made from.
pub(super) fn with_line_endings_of(before: &str, document: &DocumentMut) -> String {
    let edited = document.to_string();
    if before.contains("\r\n") {
        edited.replace("\r\n", "\n").replace('\n', "\r\n")
    } else {
        edited
    }
}
