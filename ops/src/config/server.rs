//! Builds a whole [`Config`] from entries, each of which is one setting as the file or a `--set`
//! flag gave it. Nothing here reads a file.
//!
//! The settings of the server itself are listed here, with their limits and defaults. The entries
//! for peers, tokens, retention rules and the cluster go to the builders in the files beside this
//! one. Only the first mistake is reported.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tidepost_replicator::{LinkSettings, Settings};
use tidepost_wire::{ServerName, limits};

use super::entries::Entry;
use super::keys::{Keys, apply, check_known, names, resolve_path, set, value_of};
use super::peers::LINK;
use super::values::{
    DAY, LONGEST, LogFormat, duration, flag, list, number, parse_socket, parsed, size, text,
};
use super::{
    API_LISTEN, ApiConfig, Config, LINK_LISTEN, METRICS_LISTEN, cluster, peers, rules, token,
};

/// The settings of the server as a whole, as opposed to those of a peer, a token or a rule.
const SERVER: Keys<Config> = &[
    ("name", |c, v| set(&mut c.node.name, parsed(v))),
    ("former_keys", |c, v| set(&mut c.node.former_keys, list(v, parsed))),
    ("link.listen", |c, v| set(&mut c.link_listen, parsed(v))),
    ("metrics.listen", |c, v| set(&mut c.metrics_listen, parsed(v))),
    ("api.listen", |c, v| set(&mut c.api.listen, text(v).and_then(parse_socket))),
    ("api.default_host", |c, v| set(&mut c.api.default_host, parsed(v))),
    ("api.wait", |c, v| set(&mut c.api.wait, duration(v, Duration::ZERO..=DAY))),
    ("api.long_poll", |c, v| {
        set(&mut c.api.long_poll, duration(v, Duration::from_millis(1)..=DAY))
    }),
    ("api.auth", |c, v| set(&mut c.api.auth, flag(v))),
    ("api.behind_proxy", |c, v| set(&mut c.api.behind_proxy, flag(v))),
    ("api.cors_origins", |c, v| set(&mut c.api.cors_origins, list(v, parsed))),
    ("api.cert", |c, v| set(&mut c.api.tls.get_or_insert_default().cert, parsed(v))),
    ("api.key", |c, v| set(&mut c.api.tls.get_or_insert_default().key, parsed(v))),
    ("log.format", |c, v| set(&mut c.log_format, parsed(v))),
    ("limits.max_delta", |c, v| {
        set(&mut c.node.max_delta, size(v, 1..=limits::DELTA_BYTES as u64))
    }),
    ("limits.outbound_bytes", |c, v| set(&mut c.node.outbound_bytes, size(v, 1..=u64::MAX))),
    ("limits.relay_bytes", |c, v| set(&mut c.node.relay_bytes, size(v, 0..=u64::MAX))),
    ("limits.untrimmed_bytes", |c, v| set(&mut c.node.untrimmed_bytes, size(v, 1..=u64::MAX))),
    ("limits.min_free_disk", |c, v| set(&mut c.node.min_free_disk, size(v, 0..=u64::MAX))),
    ("limits.streams", |c, v| set(&mut c.node.max_streams, number(v, 0..=u64::MAX))),
    ("storage.scrub_every", |c, v| {
        set(&mut c.node.scrub_every, duration(v, Duration::from_secs(1)..=LONGEST))
    }),
    ("retention.keep_recent", |c, v| set(&mut c.node.keep_recent, number(v, 0..=u64::MAX))),
    ("retention.keep_sent", |c, v| {
        set(&mut c.node.keep_sent, duration(v, Duration::ZERO..=LONGEST))
    }),
];

/// The entries, sorted by the builder that takes them. Each list keeps their order.
#[derive(Default)]
struct Sections<'a> {
    server: Vec<&'a Entry>,
    peers: Vec<&'a Entry>,
    tokens: Vec<&'a Entry>,
    rules: Vec<&'a Entry>,
    cluster: Vec<&'a Entry>,
}

impl<'a> Sections<'a> {
    fn of(entries: &'a [Entry]) -> Self {
        let mut sections = Self::default();
        for entry in entries {
            match entry.path[0].as_str() {
                "peers" => sections.peers.push(entry),
                "tokens" => sections.tokens.push(entry),
                cluster::SECTION => sections.cluster.push(entry),
                _ if rules::is_about_rules(entry) => sections.rules.push(entry),
                _ => sections.server.push(entry),
            }
        }
        sections
    }

    /// Where `api.KEY` was last set, unless it has its default.
    fn api_source(&self, key: &str) -> Option<String> {
        self.server
            .iter()
            .rfind(|entry| entry.path == ["api", key])
            .map(|entry| entry.source.clone())
    }
}

/// Builds the configuration in `file`. A later entry replaces an earlier one for the same setting.
pub(super) fn build(file: &Path, entries: &[Entry]) -> Result<Config> {
    const VALID: &str = "the defaults are addresses";
    let sections = Sections::of(entries);
    for entry in &sections.server {
        check_known(entry, &entry.path, names(SERVER).chain(names(LINK)).chain([rules::KEY]))?;
    }
    let name = sections.server.iter().rfind(|entry| entry.path == ["name"]);
    let missing = || {
        anyhow!("{}: name is missing; add a first line such as name = \"north\"", file.display())
    };
    let name: ServerName = value_of(name.ok_or_else(missing)?, parsed)?;
    let mut config = Config {
        api: ApiConfig {
            listen: API_LISTEN.parse().expect(VALID),
            listen_source: sections.api_source("listen").unwrap_or_default(),
            default_host: name.clone(),
            wait: Duration::from_secs(5),
            long_poll: Duration::from_secs(20),
            auth: true,
            behind_proxy: false,
            cors_origins: Vec::new(),
            tls: None,
        },
        node: Settings::new(name),
        tokens: token::build(&sections.tokens)?,
        log_format: LogFormat::Text,
        cluster: cluster::build(file, &sections.cluster)?,
        link_listen: LINK_LISTEN.parse().expect(VALID),
        metrics_listen: METRICS_LISTEN.parse().expect(VALID),
    };
    let mut link = LinkSettings::default();
    for entry in &sections.server {
        apply(SERVER, &mut config, entry, &entry.path)?;
        apply(LINK, &mut link, entry, &entry.path)?;
    }
    config.node.link = link;
    config.node.retention = rules::build(&sections.rules)?;
    finish_api(&mut config.api, file, &sections)?;
    config.node.peers = peers::build(&sections.peers, &config.node.name, link)?;
    for (name, token) in &config.tokens {
        config.node.tokens.insert(name.to_string(), token.access(&config.api.default_host));
    }
    Ok(config)
}

/// Checks the API's settings against each other, and resolves the paths of its TLS files.
fn finish_api(api: &mut ApiConfig, file: &Path, sections: &Sections) -> Result<()> {
    if !api.auth && (api.behind_proxy || !api.listen.ip().is_loopback()) {
        let source = sections.api_source("auth").unwrap_or_default();
        bail!(
            "{source}: api.auth = false is for an API on loopback, with no proxy; turn it on again"
        );
    }
    let Some(tls) = &mut api.tls else { return Ok(()) };
    if tls.cert.as_os_str().is_empty() || tls.key.as_os_str().is_empty() {
        let source = sections.api_source("cert").or(sections.api_source("key")).unwrap_or_default();
        bail!(
            "{source}: TLS needs both api.cert and api.key; name a file for each, or leave both out"
        );
    }
    tls.cert = resolve_path(file, &tls.cert);
    tls.key = resolve_path(file, &tls.key);
    Ok(())
}
