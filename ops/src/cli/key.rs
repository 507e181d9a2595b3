//! `tidepost key rotate`.

use anyhow::{Context, Result, ensure};
use tidepost_replicator::Mode;
use tidepost_wire::SecretKey;

use crate::base::home::Home;
use crate::base::output::{self, tell};
use crate::base::random::random_bytes;
use crate::client::Client;
use crate::config::Config;
use crate::schema::{Rotated, StatusBody};

pub(super) async fn rotate(client: &mut Client, json: bool) -> Result<()> {
    client.check_exists()?;
    client.open_for(Mode::Offline).await?;
    // A running server still has its key in memory, so there it is not lost.
    let bereft = client.home().filter(|home| !client.finds_it_running() && home.key().is_err());
    let rotated = match bereft.map(replace_lost).transpose()?.flatten() {
        Some(rotated) => {
            // The data takes note of a key when it is opened with it, and a backup needs that.
            let opened = client.get::<StatusBody>("/v1/admin/status").await;
            opened.context("the new key is in server.key, and `tidepost id` prints it")?;
            rotated
        }
        None => client.post("/v1/admin/key/rotate").await?,
    };
    if rotated.former_key.is_some() {
        tell!("rotated the key; peers learn the new one by themselves, also those that are away");
    }
    tell!("take a new backup now: an older one holds a key that peers will no longer accept");
    if json { output::json(&rotated) } else { output::line(&rotated.key) }
}

/// Makes a key that no former one vouches for, unless another command has just done so.
fn replace_lost(home: &Home) -> Result<Option<Rotated>> {
    let (config, _edits) = (Config::load(home, &[])?, home.lock_config()?);
    ensure!(
        config.cluster.is_none(),
        "the cluster still has the key; start this member, and it writes server.key again"
    );
    let name = config.node.name;
    if home.key().is_ok() {
        return Ok(None);
    }
    let busy = || format!("another tidepost command has {} open; wait for it", home.dir.display());
    let (_data, key) = (home.try_lock()?.with_context(busy)?, SecretKey::from_seed(random_bytes()?));
    match home.replace_key(&key)? {
        Some(aside) => tell!("server.key held no usable key, and is kept as {}", aside.display()),
        None => tell!("server.key was missing"),
    }
    let key = key.public().to_string();
    tell!("made a new key, which peers refuse until each has run `tidepost peer set {name} --key {key}`");
    Ok(Some(Rotated { key, former_key: None }))
}
