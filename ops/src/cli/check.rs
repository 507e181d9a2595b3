//! `tidepost config check`.

use anyhow::{Result, bail, ensure};

use super::status::fetch_promptly;
use crate::base::home::Home;
use crate::base::output::{self, count, tell};
use crate::client::{Client, Target};
use crate::config::{Config, Override};
use crate::findings::unused_relay_warnings;
use crate::http::listener::tls::Certificate;

const EDITED: &str = "settings that all members share were changed in this file; they count only once it is reloaded on the \
                      running coordinator, and anywhere else they are set aside";

/// Checks all that `serve` would before it takes traffic. A file with no server beside it is checked alone.
pub(super) async fn run(home: &Home, overrides: &[Override], json: bool) -> Result<()> {
    home.check_exists()?;
    let (config, path) = (Config::load(home, overrides)?, home.config.display());
    config.check_listeners()?;
    config.cluster.iter().try_for_each(|cluster| cluster.place.check_roles())?;
    let peers = &config.node.peers;
    if home.key_file().exists() || home.config.starts_with(&home.dir) {
        let key = home.key()?.public();
        home.token()?;
        config.api.tls.as_ref().map(Certificate::load).transpose()?;
        config.cluster.as_ref().map(|_| crate::cluster::options(home, &config, None)).transpose()?;
        if let Some((name, _)) = peers.iter().find(|(_, peer)| peer.key == key) {
            bail!("{path}: the peer {name} has this server's own key; give it the one that `tidepost id` prints there");
        }
    }
    if home.data().exists() {
        let mut client = Client::new(Target::Dir(home.clone()))?;
        let name = fetch_promptly(&mut client).await.map(|status| status.name);
        let name = client.rest().await.and(name)?;
        ensure!(name == config.node.name, "{path}: a server's name cannot change; set it back to {name}");
    }
    let edited = config.cluster.is_some() && crate::cluster::files::is_edited(home);
    let is_shut = config.link_listen.0.is_none();
    let unreachable = peers.iter().filter(|(_, peer)| is_shut && peer.addresses.is_empty() && peer.via.is_empty());
    let warnings: Vec<_> = unreachable
        .map(|(name, _)| {
            format!("{name} has no address and link.listen is none, so there can be no link to it, only bundles")
        })
        .chain(unused_relay_warnings(&config.node, None))
        .chain(narrowed_tokens(&config))
        .chain(edited.then(|| EDITED.into()))
        .collect();
    if json {
        let name = &config.node.name;
        return output::json(
            &serde_json::json!({ "valid": true, "name": name, "peers": peers.len(), "warnings": warnings }),
        );
    }
    warnings.iter().for_each(|warning| tell!("warning: {warning}"));
    output::line(format_args!(
        "{path} is valid: the server {}, with {}",
        config.node.name,
        count(peers.len() as u64, "peer")
    ))
}

/// Release 0.1 took a token's bare pattern to mean every host. A server with no peers has only the one.
fn narrowed_tokens(config: &Config) -> impl Iterator<Item = String> {
    let host = &config.api.default_host;
    config.tokens.iter().filter(|_| !config.node.peers.is_empty()).filter_map(move |(name, token)| {
        let bare = token.grants.bare_patterns().next()?;
        Some(format!(
            "the token {name} has the pattern {bare}, which covers only {host}'s streams, and in release 0.1 covered every \
             host's; write {bare}@* for every host again, or {bare}@{host} if only that one is meant"
        ))
    })
}
