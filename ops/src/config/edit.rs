//! Writing the configuration for an operator, who may also edit it by hand.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tidepost_wire::ServerName;
use toml_edit::{Array, DocumentMut, Item, Table, value};

use super::{Config, Listen};
use crate::api::shapes::PeerEntry;
use crate::home::{Home, Lock, write_file};
use crate::text;

/// The file that `init` writes.
pub(crate) fn template(name: &ServerName, link: Listen, api: SocketAddr, metrics: Listen, auth: bool) -> String {
    let auth = if auth { "" } else { "# Streams are open to every program on this machine.\nauth = false\n" };
    format!(
        "# A Tidepost server. SIGHUP reloads this file, apart from the name and the listen addresses.\n\
         name = \"{name}\"\n\n\
         [link]\n# Where peers dial in, or \"none\" to only dial out.\nlisten = \"{link}\"\n\n\
         [api]\n# Where applications and commands connect.\nlisten = \"{api}\"\n{auth}\n\
         [metrics]\n# /metrics, /healthz and /readyz.\nlisten = \"{metrics}\"\n"
    )
}

/// Adds a peer to the file, and tells whether it was new.
pub(crate) fn add_peer(home: &Home, peer: &PeerEntry) -> Result<bool> {
    let _lock = home.lock_config()?;
    let (path, name) = (&home.config, &peer.name);
    let text = text::read_file(path)?;
    match Config::parse(path, &text, &[])?.node.peers.get(name) {
        Some(present) if PeerEntry::new(name, present) == *peer => return Ok(false),
        Some(_) => bail!("{name} is a peer already, with other settings; edit [peers.{name}] in {}", path.display()),
        None if peer.key == home.key()?.public().to_string() => {
            bail!("that is this server's own key; give the one that `tidepost id` prints at {name}")
        }
        None => {}
    }
    let mut table = Table::new();
    table["key"] = value(&peer.key);
    table["address"] = value(Array::from_iter(&peer.address));
    for (key, patterns) in
        [("read", &peer.read), ("append", &peer.append), ("write", &peer.write), ("follow", &peer.follow)]
    {
        table[key] = value(Array::from_iter(patterns.iter().map(|pattern| pattern.as_str())));
    }
    let mut document: DocumentMut = text.parse()?;
    let peers = document.entry("peers").or_insert_with(|| {
        let mut peers = Table::new();
        peers.set_implicit(true);
        Item::Table(peers)
    });
    peers.as_table_like_mut().context("peers is not a table")?.insert(name.as_str(), Item::Table(table));
    save(path, &text, &document).context("the peer was not added").map(|()| true)
}

/// Takes a peer out of the file, if it is there. Comments above its table move to the end.
pub(crate) fn remove_peer(home: &Home, name: &ServerName) -> Result<Edit> {
    let edit = Edit { _lock: home.lock_config()?, before: text::read_file(&home.config)?, path: home.config.clone() };
    Config::parse(&edit.path, &edit.before, &[])?;
    let mut document: DocumentMut = edit.before.parse()?;
    let removed = document.get_mut("peers").and_then(Item::as_table_like_mut).and_then(|peers| {
        let key = peers.iter().map(|(key, _)| key.to_owned()).find(|key| key.eq_ignore_ascii_case(name.as_str()))?;
        peers.remove(&key)
    });
    if let Some(removed) = removed {
        let above =
            removed.as_table().and_then(|table| table.decor().prefix()?.as_str()).filter(|text| text.contains('#'));
        document.set_trailing([above, document.trailing().as_str()].into_iter().flatten().collect::<String>());
        save(&edit.path, &edit.before, &document)?;
    }
    Ok(edit)
}

/// An edit that can still be undone. No other command edits the file until it is dropped.
pub(crate) struct Edit {
    _lock: Lock,
    path: PathBuf,
    before: String,
}

impl Edit {
    pub(crate) fn undo(self) -> Result<()> {
        write_file(&self.path, &self.before, 0o644)
    }
}

/// Writes `document` with the line endings of `before`, if it is valid.
fn save(path: &Path, before: &str, document: &DocumentMut) -> Result<()> {
    let mut edited = document.to_string();
    if before.contains("\r\n") {
        edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Config::parse(path, &edited, &[])?;
    write_file(path, &edited, 0o644)
}
