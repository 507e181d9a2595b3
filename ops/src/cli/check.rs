//! `tidepost config check`, which makes every check that `serve` makes before it takes traffic, and
//! warns of settings that are valid but probably not meant. It changes nothing, and works whether
//! or not the server runs. A configuration file with no server beside it is checked alone.

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use tidepost_queues::LocalDisk;

use super::common::status::fetch_status;
use crate::base::home::Home;
use crate::base::output::{self, tell};
use crate::base::wording::count;
use crate::client::{Client, Target};
use crate::cluster;
use crate::config::{Config, Override};
use crate::findings::unused_relay_warnings;
use crate::http::listener::tls::Certificate;

/// The subcommands of `tidepost config`.
#[derive(Debug, Subcommand)]
pub(super) enum ConfigCommand {
    /// Check the configuration, the key and the token as `serve` would, and change nothing
    Check {
        /// Override a setting, as for `serve`
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<Override>,
    },
}

pub(super) async fn run(home: &Home, command: ConfigCommand, json: bool) -> Result<()> {
    let ConfigCommand::Check { set: overrides } = command;
    home.check_exists()?;
    let config = Config::load(home, &overrides)?;
    config.check_listeners()?;
    if let Some(cluster) = &config.cluster {
        cluster.identity.check_roles()?;
    }
    // A configuration that `--config` names outside the directory is checked alone, unless the
    // directory has a key and so holds a server.
    if home.key_file().exists() || home.config.starts_with(&home.dir) {
        check_files(home, &config)?;
    }
    // Opening the data of an earlier release would migrate it, and a check must change nothing.
    if home.data().exists() && !LocalDisk::needs_migration(&home.data())? {
        check_name_is_unchanged(home, &config).await?;
    }

    let warnings = warnings(home, &config);
    let name = &config.node.name;
    let peers = config.node.peers.len() as u64;
    if json {
        return output::json(&serde_json::json!({
            "valid": true, "name": name, "peers": peers, "warnings": warnings,
        }));
    }
    for warning in &warnings {
        tell!("warning: {warning}");
    }
    let path = home.config.display();
    output::line(format_args!("{path} is valid: the server {name}, with {}", count(peers, "peer")))
}

/// Checks the files that `serve` reads besides the configuration.
fn check_files(home: &Home, config: &Config) -> Result<()> {
    let key = home.key()?.public();
    home.token()?;
    if let Some(files) = &config.api.tls {
        Certificate::load(files)?;
    }
    if config.cluster.is_some() {
        cluster::options(home, config, None)?;
    }
    if let Some((name, _)) = config.node.peers.iter().find(|(_, peer)| peer.key == key) {
        bail!(
            "{}: the peer {name} has this server's own key; give it the one that `tidepost id` \
             prints there",
            home.config.display()
        );
    }
    Ok(())
}

/// Fails if the data, or the server that runs on it, has another name than the configuration.
async fn check_name_is_unchanged(home: &Home, config: &Config) -> Result<()> {
    let mut client = Client::new(Target::Dir(home.clone()))?;
    let status = fetch_status(&mut client).await;
    client.release().await?;
    let name = status?.name;
    let path = home.config.display();
    ensure!(
        name == config.node.name,
        "{path}: a server's name cannot change; set it back to {name}"
    );
    Ok(())
}

/// Describes the settings that are valid but probably not meant.
fn warnings(home: &Home, config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, peer) in &config.node.peers {
        if config.link_listen.0.is_none() && peer.addresses.is_empty() && peer.via.is_empty() {
            warnings.push(format!(
                "{name} has no address and link.listen is none, so there can be no link to it, \
                 only bundles"
            ));
        }
    }
    warnings.extend(unused_relay_warnings(&config.node, None));
    warnings.extend(key_age_warnings(config));
    // A token's pattern with no `@HOST` covers only the default host's streams. A server with no
    // peers has no other host's streams, so it needs no warning.
    if !config.node.peers.is_empty() {
        warnings.extend(bare_pattern_warnings(config));
    }
    if config.cluster.is_some() && cluster::files::is_config_edited(home) {
        let warning = "settings that all members share were changed in this file; they count only \
                       once it is reloaded on the running coordinator, and anywhere else they are \
                       set aside";
        warnings.push(warning.into());
    }
    warnings
}

/// Warns of each retention rule whose `key_age` does nothing, since only a stream's host has keys.
fn key_age_warnings(config: &Config) -> impl Iterator<Item = String> {
    (1..).zip(&config.node.retention).filter_map(|(number, rule)| {
        let host = rule.host.as_ref().filter(|host| **host != config.node.name)?;
        rule.key_age.map(|_| {
            format!(
                "key_age does nothing in retention rule {number}, since only {host} has the \
                 idempotency keys of its streams; set it there"
            )
        })
    })
}

/// Warns of each token that has a pattern with no `@HOST`, whose meaning has narrowed since 0.1.
fn bare_pattern_warnings(config: &Config) -> impl Iterator<Item = String> {
    let host = &config.api.default_host;
    config.tokens.iter().filter_map(move |(name, token)| {
        let bare = token.grants.bare_patterns().next()?;
        Some(format!(
            "the token {name} has the pattern {bare}, which covers only {host}'s streams, and in \
             release 0.1 covered every host's; write {bare}@* for every host again, or \
             {bare}@{host} if only that one is meant"
        ))
    })
}
