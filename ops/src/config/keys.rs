//! Every setting, and where its value goes.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tidepost_replicator::{LinkSettings, PeerSettings, Settings};
use tidepost_wire::{ServerName, limits};
use toml_edit::Value;

use super::entries::Entry;
use super::token::Token;
use super::values::{LONGEST, Parsed, duration, flag, hash, list, number, parsed, rate, size, text, timer};
use super::{
    API_LISTEN, ApiConfig, Config, LINK_LISTEN, LogFormat, METRICS_LISTEN, cluster, parse_address, parse_socket, rules,
};
use crate::schema::{FollowFrom, TokenGrants, TokenName};

const DAY: Duration = Duration::from_secs(86_400);

pub(super) type Keys<T> = &'static [(&'static str, fn(&mut T, &Value) -> Parsed<()>)];

pub(super) fn set<T>(place: &mut T, value: Parsed<T>) -> Parsed<()> {
    value.map(|value| *place = value)
}

const SERVER: Keys<Config> = &[
    ("name", |c, v| set(&mut c.node.name, parsed(v))),
    ("former_keys", |c, v| set(&mut c.node.former_keys, list(v, parsed))),
    ("link.listen", |c, v| set(&mut c.link_listen, parsed(v))),
    ("metrics.listen", |c, v| set(&mut c.metrics_listen, parsed(v))),
    ("api.listen", |c, v| set(&mut c.api.listen, text(v).and_then(parse_socket))),
    ("api.default_host", |c, v| set(&mut c.api.default_host, parsed(v))),
    ("api.wait", |c, v| set(&mut c.api.wait, duration(v, Duration::ZERO..=DAY))),
    ("api.long_poll", |c, v| set(&mut c.api.long_poll, duration(v, Duration::from_millis(1)..=DAY))),
    ("api.auth", |c, v| set(&mut c.api.auth, flag(v))),
    ("api.behind_proxy", |c, v| set(&mut c.api.behind_proxy, flag(v))),
    ("api.cors_origins", |c, v| set(&mut c.api.cors_origins, list(v, parsed))),
    ("api.cert", |c, v| set(&mut c.api.tls.get_or_insert_default().cert, parsed(v))),
    ("api.key", |c, v| set(&mut c.api.tls.get_or_insert_default().key, parsed(v))),
    ("log.format", |c, v| set(&mut c.log_format, parsed(v))),
    ("limits.max_delta", |c, v| set(&mut c.node.max_delta, size(v, 1..=limits::DELTA_BYTES as u64))),
    ("limits.outbound_bytes", |c, v| set(&mut c.node.outbound_bytes, size(v, 1..=u64::MAX))),
    ("limits.relay_bytes", |c, v| set(&mut c.node.relay_bytes, size(v, 0..=u64::MAX))),
    ("limits.min_free_disk", |c, v| set(&mut c.node.min_free_disk, size(v, 0..=u64::MAX))),
    ("limits.streams", |c, v| set(&mut c.node.max_streams, number(v, 0..=u64::MAX))),
    ("retention.keep_recent", |c, v| set(&mut c.node.keep_recent, number(v, 0..=u64::MAX))),
    ("retention.keep_sent", |c, v| set(&mut c.node.keep_sent, duration(v, Duration::ZERO..=LONGEST))),
];

/// For all peers at the top, and for one in its own table.
const LINK: Keys<LinkSettings> = &[
    ("link.redial_max", |l, v| set(&mut l.redial_max, timer(v))),
    ("link.dead_after", |l, v| set(&mut l.dead_after, timer(v))),
    ("link.expire_after", |l, v| set(&mut l.expire_after, timer(v))),
    ("link.compress", |l, v| set(&mut l.compress, flag(v))),
    ("flow.max_in_flight", |l, v| set(&mut l.max_in_flight, number(v, 1..=1 << 20))),
    ("flow.max_in_flight_bytes", |l, v| set(&mut l.max_in_flight_bytes, size(v, 1024..=1 << 30))),
    ("flow.stall_after", |l, v| set(&mut l.stall_after, timer(v))),
    ("flow.retry_max", |l, v| set(&mut l.retry_max, duration(v, Duration::from_millis(1)..=DAY))),
];

const PEER: Keys<PeerSettings> = &[
    ("key", |p, v| set(&mut p.key, parsed(v))),
    ("address", |p, v| set(&mut p.addresses, list(v, |item| text(item).and_then(parse_address)))),
    ("via", |p, v| set(&mut p.via, list(v, parsed))),
    ("relay", |p, v| set(&mut p.relay, flag(v))),
    ("rate", |p, v| set(&mut p.link.rate, rate(v).map(Some))),
    ("read", |p, v| set(&mut p.grants.read, list(v, parsed))),
    ("append", |p, v| set(&mut p.grants.append, list(v, parsed))),
    ("write", |p, v| set(&mut p.grants.write, list(v, parsed))),
    ("follow", |p, v| set(&mut p.follow, list(v, parsed))),
    ("follow_from", |p, v| set(&mut p.follow_from_now, parsed(v).map(|from: FollowFrom| from == FollowFrom::Now))),
    ("expect_offline", |p, v| set(&mut p.expect_offline, duration(v, Duration::ZERO..=LONGEST))),
];

const TOKEN: Keys<Token> = &[
    ("hash", |t, v| set(&mut t.hash, hash(v))),
    ("read", |t, v| set(&mut t.grants.read, list(v, parsed))),
    ("append", |t, v| set(&mut t.grants.append, list(v, parsed))),
    ("write", |t, v| set(&mut t.grants.write, list(v, parsed))),
];

/// Later entries replace earlier ones.
pub(super) fn build(file: &Path, entries: &[Entry]) -> Result<Config> {
    let (of_peers, own): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.path[0] == "peers");
    let (of_tokens, own): (Vec<_>, Vec<_>) = own.into_iter().partition(|entry| entry.path[0] == "tokens");
    let (of_rules, own): (Vec<_>, Vec<_>) = own.into_iter().partition(|entry| rules::is_theirs(entry));
    let (of_cluster, own): (Vec<_>, Vec<_>) = own.into_iter().partition(|entry| entry.path[0] == cluster::SECTION);
    for entry in &own {
        check_known(entry, &entry.path, names(SERVER).chain(names(LINK)).chain([rules::KEY]))?;
    }
    let name = own.iter().rfind(|entry| entry.path == ["name"]);
    let missing = || anyhow!("{}: name is missing; add a first line such as name = \"north\"", file.display());
    let name: ServerName = value_of(name.ok_or_else(missing)?, parsed)?;
    let source = |key: &str| own.iter().rfind(|entry| entry.path == ["api", key]).map(|entry| entry.source.clone());
    let (listen_source, auth_source) = (source("listen").unwrap_or_default(), source("auth").unwrap_or_default());
    let tls_source = source("cert").or(source("key")).unwrap_or_default();
    let default = "the defaults are addresses";
    let (listen, wait) = (API_LISTEN.parse().expect(default), Duration::from_secs(5));
    let mut config = Config {
        api: ApiConfig {
            listen,
            listen_source,
            default_host: name.clone(),
            wait,
            long_poll: Duration::from_secs(20),
            auth: true,
            behind_proxy: false,
            cors_origins: Vec::new(),
            tls: None,
        },
        node: Settings::new(name),
        tokens: build_tokens(of_tokens)?,
        log_format: LogFormat::Text,
        cluster: cluster::build(file, &of_cluster)?,
        link_listen: LINK_LISTEN.parse().expect(default),
        metrics_listen: METRICS_LISTEN.parse().expect(default),
    };
    let mut link = LinkSettings::default();
    for entry in own {
        apply(SERVER, &mut config, entry, &entry.path)?;
        apply(LINK, &mut link, entry, &entry.path)?;
    }
    (config.node.link, config.node.retention) = (link, rules::build(&of_rules)?);
    if !config.api.auth && (config.api.behind_proxy || !config.api.listen.ip().is_loopback()) {
        bail!("{auth_source}: api.auth = false is for an API on loopback, with no proxy; turn it on again");
    }
    for path in config.api.tls.iter_mut().flat_map(|tls| [&mut tls.cert, &mut tls.key]) {
        if path.as_os_str().is_empty() {
            bail!("{tls_source}: TLS needs both api.cert and api.key; name a file for each, or leave both out");
        }
        *path = file.parent().unwrap_or(Path::new("")).join(&path);
    }
    for (name, entries) in by_peer(of_peers)? {
        let (peer, key_entry) = build_peer(&name, &entries, link)?;
        if name == config.node.name {
            return Err(key_entry.error(format!("{name} is this server, which cannot be its own peer")));
        }
        if let Some((other, _)) = config.node.peers.iter().find(|(_, other)| other.key == peer.key) {
            return Err(key_entry.error(format!("the peers {other} and {name} have the same key; each needs its own")));
        }
        config.node.peers.insert(name, peer);
    }
    Ok(config)
}

fn by_peer(entries: Vec<&Entry>) -> Result<BTreeMap<ServerName, Vec<&Entry>>> {
    let mut peers = BTreeMap::<ServerName, Vec<&Entry>>::new();
    for entry in entries {
        match (&entry.path[1..], &entry.value) {
            ([], None) => {}
            ([] | [_], Some(_)) => return Err(entry.error("each peer is a table of its own, such as [peers.north]")),
            ([name, rest @ ..], _) => {
                if let [parts @ .., last] = rest
                    && !parts.is_empty()
                    && names(PEER).any(|key| key == last)
                    && !["link", "flow"].contains(&parts[0].as_str())
                {
                    let whole = entry.path[1..entry.path.len() - 1].join(".");
                    return Err(entry.error(format!("a name with dots needs quotes: write [peers.{whole:?}]")));
                }
                let parsed: ServerName = name.parse().map_err(|error| entry.error(error))?;
                let earlier = peers.entry(parsed.clone()).or_default();
                if earlier.first().is_some_and(|first| first.path[1] != *name) && !entry.source.starts_with("--set") {
                    return Err(
                        entry.error(format!("the peer {parsed} is there twice, since names ignore letter case"))
                    );
                }
                earlier.push(entry);
            }
        }
    }
    Ok(peers)
}

/// Gives the entry of its key too, as the place to blame.
fn build_peer<'a>(name: &ServerName, entries: &[&'a Entry], link: LinkSettings) -> Result<(PeerSettings, &'a Entry)> {
    for entry in entries {
        check_known(entry, &entry.path[2..], names(PEER).chain(names(LINK)))?;
    }
    let Some(key) = entries.iter().rfind(|entry| entry.path[2..] == ["key"]) else {
        return Err(
            entries[0].error(format!("the peer {name} has no key; add the one that `tidepost id` prints there"))
        );
    };
    let mut peer = PeerSettings::new(value_of(key, parsed)?);
    peer.link = link;
    for entry in entries {
        apply(PEER, &mut peer, entry, &entry.path[2..])?;
        apply(LINK, &mut peer.link, entry, &entry.path[2..])?;
    }
    if let Some(via) = entries.iter().rfind(|entry| entry.path[2..] == ["via"]).filter(|_| peer.via.contains(name)) {
        return Err(via.error(format!("{name} cannot be reached via itself; name the relay that leads to it")));
    }
    Ok((peer, key))
}

fn build_tokens(entries: Vec<&Entry>) -> Result<BTreeMap<TokenName, Token>> {
    let mut tables = BTreeMap::<TokenName, Vec<&Entry>>::new();
    for entry in entries {
        match (&entry.path[1..], &entry.value) {
            ([], None) => {}
            ([] | [_], Some(_)) | ([_, _, _, ..], _) => {
                return Err(
                    entry.error("each token is a table of its own, such as [tokens.app] or [tokens.\"my.app\"]")
                );
            }
            ([name, rest @ ..], _) => {
                check_known(entry, rest, names(TOKEN))?;
                tables.entry(name.parse().map_err(|why| entry.error(why))?).or_default().push(entry);
            }
        }
    }
    let mut tokens = BTreeMap::<TokenName, Token>::new();
    for (name, entries) in tables {
        let Some(entry) = entries.iter().rfind(|entry| entry.path[2..] == ["hash"]) else {
            return Err(
                entries[0].error(format!("the token {name} has no hash; make tokens with `tidepost token add`"))
            );
        };
        let mut token = Token { hash: value_of(entry, hash)?, grants: TokenGrants::default() };
        entries.iter().try_for_each(|entry| apply(TOKEN, &mut token, entry, &entry.path[2..]))?;
        if let Some((other, _)) = tokens.iter().find(|(_, other)| other.hash == token.hash) {
            return Err(
                entry.error(format!("the tokens {other} and {name} have the same hash; each needs its own secret"))
            );
        }
        tokens.insert(name, token);
    }
    Ok(tokens)
}

pub(super) fn names<T>(keys: Keys<T>) -> impl Iterator<Item = &'static str> + Clone {
    keys.iter().map(|(name, _)| *name)
}

pub(super) fn check_known(
    entry: &Entry,
    path: &[String],
    known: impl Iterator<Item = &'static str> + Clone,
) -> Result<()> {
    let key = path.join(".");
    let is_section = |name: &str| entry.value.is_none() && (key.is_empty() || name.split('.').next() == Some(&key));
    if known.clone().any(|name| name == key || is_section(name)) {
        return Ok(());
    }
    // A setting in the wrong section is nearer than any misspelling.
    let last = |name: &str| name.rsplit('.').next().unwrap_or_default().to_lowercase();
    let nearest =
        known.min_by_key(|name| (last(name) != last(&key), strsim::damerau_levenshtein(name, &key.to_lowercase())));
    Err(entry.error(format!("there is no setting {}; did you mean {}?", entry.name(), nearest.unwrap_or_default())))
}

pub(super) fn apply<T>(keys: Keys<T>, target: &mut T, entry: &Entry, path: &[String]) -> Result<()> {
    let key = path.join(".");
    keys.iter().filter(|(name, _)| *name == key).try_for_each(|(_, set)| value_of(entry, |value| set(target, value)))
}

pub(super) fn value_of<T>(entry: &Entry, parse: impl FnOnce(&Value) -> Parsed<T>) -> Result<T> {
    let value = entry.value.as_ref().ok_or_else(|| "it takes a value, and is not a table".to_owned());
    value.and_then(parse).map_err(|why| entry.error(format!("{}: {why}", entry.name())))
}
