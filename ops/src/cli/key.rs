//! `tidepost id` and `tidepost key rotate`, which show and replace the key that identifies a
//! server.
//!
//! A normal rotation is made by the server, which signs the new key with the old one, so that peers
//! accept it by themselves. If a stopped server's key is lost, this command writes a new one that
//! nothing vouches for, and each peer's operator has to enter it.

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use tidepost_replicator::Mode;
use tidepost_wire::SecretKey;

use crate::base::home::Home;
use crate::base::output::{self, tell};
use crate::base::random::random_bytes;
use crate::client::Client;
use crate::config::Config;
use crate::schema::{Rotated, StatusBody};

/// The subcommands of `tidepost key`.
#[derive(Debug, Subcommand)]
pub(super) enum KeyCommand {
    /// Change to a new key, which peers learn by themselves. This also replaces a key that is lost
    Rotate,
}

/// Prints the public key, for `tidepost id`.
pub(super) fn print_id(home: &Home, json: bool) -> Result<()> {
    let key = home.key()?.public();
    if json {
        output::json(&serde_json::json!({ "key": key.to_string() }))
    } else {
        output::line(key)
    }
}

pub(super) async fn run(client: &mut Client, command: KeyCommand, json: bool) -> Result<()> {
    match command {
        KeyCommand::Rotate => rotate(client, json).await,
    }
}

/// Has the server rotate its key, or replaces the key here if the server is stopped and
/// `server.key` is missing or unusable.
async fn rotate(client: &mut Client, json: bool) -> Result<()> {
    client.check_exists()?;
    client.open_for(Mode::Offline).await?;
    let replaced = match client.home() {
        // A running server still has its key in memory, so there the key is not lost.
        Some(home) if !client.seems_running() && home.key().is_err() => replace_lost_key(home)?,
        _ => None,
    };
    let rotated = match replaced {
        Some(replaced) => {
            // This request is made only to open the data, which then records the new key. A backup
            // needs that record.
            let opened = client.get::<StatusBody>("/v1/admin/status").await;
            opened.context("the new key is in server.key, and `tidepost id` prints it")?;
            replaced
        }
        None => client.post("/v1/admin/key/rotate").await?,
    };
    if rotated.former_key.is_some() {
        tell!("rotated the key; peers learn the new one by themselves, also those that are away");
    }
    tell!("take a new backup now: an older one holds a key that peers will no longer accept");
    if json { output::json(&rotated) } else { output::line(&rotated.key) }
}

/// Writes a new key in place of a lost one. `None` means that another command has just done so.
fn replace_lost_key(home: &Home) -> Result<Option<Rotated>> {
    let config = Config::load(home, &[])?;
    let _config_lock = home.lock_config()?;
    ensure!(
        config.cluster.is_none(),
        "the cluster still has the key; start this member, and it writes server.key again"
    );
    if home.key().is_ok() {
        return Ok(None);
    }
    let busy = || format!("another tidepost command has {} open; wait for it", home.dir.display());
    let _data_lock = home.try_lock()?.with_context(busy)?;
    // A server that has lost its key has run before. If its data is gone too, it must recover.
    if !home.data().exists() {
        home.note_data_made()?;
    }
    let key = SecretKey::from_seed(random_bytes()?);
    match home.replace_key(&key)? {
        Some(aside) => tell!("server.key held no usable key, and is kept as {}", aside.display()),
        None => tell!("server.key was missing"),
    }
    let key = key.public().to_string();
    tell!(
        "made a new key, which peers refuse until each has run `tidepost peer set {} --key {key}`",
        config.node.name
    );
    Ok(Some(Rotated { key, former_key: None }))
}
