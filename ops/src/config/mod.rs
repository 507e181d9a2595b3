//! `tidepost.toml`: reading it strictly, and editing it without losing its comments.

mod cluster;
mod comments;
mod edit;
mod entries;
mod keys;
mod origin;
mod rules;
mod shared;
pub(crate) mod token;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tidepost_replicator::Settings;
use tidepost_wire::ServerName;

pub(crate) use self::cluster::{ClusterConfig, MemberIdentity, parse_lease};
pub(crate) use self::edit::{
    Edit, add_peer, add_token, adopt_peer, rehearse_peer, remove_peer, remove_token, set_peer, template,
};
pub(crate) use self::entries::Override;
pub(crate) use self::origin::Origin;
pub(crate) use self::shared::{
    ClusterSetting, RolesHint, fingerprint, for_sharing, roles_hint, with_cleartext, with_cluster, with_own,
    without_cluster,
};
use self::token::Token;
pub(crate) use self::values::{
    Listen, LogFormat, duration_text, parse_address, parse_duration, parse_size, parse_socket, parse_url,
};
use crate::base::home::Home;
use crate::schema::TokenName;

/// A server's whole configuration.
#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) node: Settings,
    pub(crate) link_listen: Listen,
    pub(crate) metrics_listen: Listen,
    pub(crate) api: ApiConfig,
    pub(crate) tokens: BTreeMap<TokenName, Token>,
    pub(crate) log_format: LogFormat,
    pub(crate) cluster: Option<ClusterConfig>,
}

#[derive(Debug, Clone)]
pub(crate) struct ApiConfig {
    pub(crate) listen: SocketAddr,
    /// Where that was written.
    listen_source: String,
    pub(crate) default_host: ServerName,
    pub(crate) wait: Duration,
    pub(crate) long_poll: Duration,
    pub(crate) auth: bool,
    pub(crate) behind_proxy: bool,
    pub(crate) cors_origins: Vec<Origin>,
    pub(crate) tls: Option<TlsFiles>,
}

/// `api.cert` and `api.key`.
#[derive(Debug, Clone, Default)]
pub(crate) struct TlsFiles {
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
}

pub(crate) const LINK_LISTEN: &str = "0.0.0.0:7400";
pub(crate) const API_LISTEN: &str = "127.0.0.1:7401";
pub(crate) const METRICS_LISTEN: &str = "127.0.0.1:7402";

impl Config {
    pub(crate) fn load(home: &Home, overrides: &[Override]) -> Result<Self> {
        Self::parse(&home.config, &home.read_config()?, overrides)
    }

    /// `path` is for the messages, and for the files that the text names.
    pub(crate) fn parse(path: &Path, text: &str, overrides: &[Override]) -> Result<Self> {
        let mut entries = entries::of_file(path, text)?;
        entries.extend(overrides.iter().flat_map(Override::entries));
        keys::build(path, &entries)
    }

    /// This as it can be put in force after `old`, with no restart.
    pub(crate) fn after(self, old: &Self) -> Result<Self> {
        let mut new = self;
        ensure!(new.node.name == old.node.name, "a server's name cannot change; set it back to {}", old.node.name);
        ensure!(
            new.cluster.is_some() == old.cluster.is_some(),
            "a running server can neither enter nor leave a cluster; put [cluster] back as it was"
        );
        let fixed = |config: &Config| (config.link_listen, config.metrics_listen, config.api.listen);
        let switches_tls = new.api.tls.is_some() != old.api.tls.is_some();
        let awaits_restart = switches_tls || fixed(&new) != fixed(old);
        if switches_tls {
            new.api.tls = old.api.tls.clone();
        }
        (new.link_listen, new.metrics_listen, new.api.listen) = fixed(old);
        let api = &new.api;
        // Only a command can have opened a server whose API would be bare off loopback, and it opens no API.
        let stays_guarded = api.tls.is_some() || api.behind_proxy || !old.api.behind_proxy;
        ensure!(
            api.listen.ip().is_loopback() || (api.auth && stays_guarded),
            "the API listens off loopback until the next start, so api.auth and api.behind_proxy must stay on"
        );
        if awaits_restart {
            tracing::warn!("the listen addresses and whether the API has TLS stay as they are until the next start");
        }
        if let Some((new, old)) =
            new.cluster.as_mut().zip(old.cluster.as_ref()).filter(|(new, old)| new.identity != old.identity)
        {
            tracing::warn!("this member's name, its addresses and its role log stay as they are until the next start");
            new.identity = old.identity.clone();
        }
        Ok(new)
    }

    pub(crate) fn check_ports(&self) -> Result<()> {
        let all = [
            ("link", self.link_listen.0),
            ("api", Some(self.api.listen)),
            ("metrics", self.metrics_listen.0),
            ("cluster", self.cluster.as_ref().map(|cluster| cluster.identity.listen)),
        ];
        let fixed: Vec<_> = all
            .iter()
            .filter_map(|(name, address)| Some((name, address.filter(|address| address.port() != 0)?)))
            .collect();
        for (n, (first, a)) in fixed.iter().enumerate() {
            let overlaps = |b: &SocketAddr| {
                a.ip() == b.ip() || (a.is_ipv4() == b.is_ipv4() && [a, b].iter().any(|one| one.ip().is_unspecified()))
            };
            if let Some((second, _)) = fixed[n + 1..].iter().find(|(_, b)| a.port() == b.port() && overlaps(b)) {
                bail!("{first}.listen and {second}.listen both use port {}; give each its own", a.port());
            }
        }
        Ok(())
    }

    /// Whether the listeners may be opened where they are set to listen.
    pub(crate) fn check_listeners(&self) -> Result<()> {
        self.check_ports()?;
        let ApiConfig { listen, listen_source, behind_proxy, tls, .. } = &self.api;
        if !listen.ip().is_loopback() && !behind_proxy && tls.is_none() {
            bail!(
                "{listen_source}: api.listen is {listen}, which is off loopback, so tokens would cross the network in the clear; \
                 listen on 127.0.0.1, set api.cert and api.key, or put a TLS proxy in front and set api.behind_proxy = true"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::SecretKey;

    use super::*;

    fn parse(text: &str, overrides: &[&str]) -> Result<Config, String> {
        let text = text.replace("KEY", &format!("\"{}\"", SecretKey::from_seed([1; 32]).public()));
        let overrides: Vec<_> = overrides.iter().map(|text| text.parse().unwrap()).collect();
        Config::parse("t.toml".as_ref(), &text, &overrides).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn values_read_as_people_write_them_and_a_peer_overrides_the_links_defaults() {
        let text = "name = 'South'\n[peers.NORTH]\nkey = KEY\nread = '*'\nlink.dead_after = '1H 30m'\n\
                    [link]\ndead_after = '5s'\nredial_max = '2 days'\n[limits]\nmax_delta = '1 mib'";
        let config = parse(text, &["api.wait=250ms", "limits.outbound_bytes=1000"]).unwrap();
        let north = &config.node.peers[&"north".parse().unwrap()];
        assert_eq!((north.link.dead_after.as_secs(), north.link.redial_max.as_secs()), (5400, 172_800));
        assert_eq!((config.node.max_delta, config.node.outbound_bytes), (1 << 20, 1000));
        assert_eq!((config.api.default_host.as_str(), config.api.wait.as_millis()), ("south", 250));
        assert_eq!(north.grants.read.len(), 1);
    }

    #[test]
    fn retention_rules_keep_their_order_and_a_later_list_replaces_them() {
        let text = "name = 'a'\n[retention]\nkeep_recent = 5\n[[retention.rules]]\nmatch = 'audit/*@B'\n\
                    [[retention.rules]]\nmatch = '*'\nmax_age = '30d'\nmax_bytes = '1 KiB'";
        let rules = |overrides| {
            let rules = parse(text, overrides).unwrap().node.retention.into_iter();
            let days = |age: Duration| age.as_secs() / 86_400;
            rules
                .map(|rule| (rule.host.map(|host| host.to_string()), rule.max_age.map(days), rule.max_bytes))
                .collect::<Vec<_>>()
        };
        assert_eq!(parse(text, &[]).unwrap().node.keep_recent, 5);
        assert_eq!(rules(&[]), [(Some("b".into()), None, None), (None, Some(30), Some(1024))]);
        assert_eq!(rules(&["retention.rules=[{match='*', max_bytes=7}]"]), [(None, None, Some(7))]);
        assert_eq!(rules(&["retention.rules=[]"]), []);
    }

    #[test]
    fn a_rate_is_in_bytes_or_in_bits() {
        for (text, bytes) in
            [("'1 MiB'", 1 << 20), ("'500 kB/s'", 500_000), ("'2 Mbit/s'", 250_000), ("'64kbps'", 8000), ("1000", 1000)]
        {
            let config = parse(&format!("name = 'a'\n[peers.b]\nkey = KEY\nrate = {text}"), &[]).unwrap();
            assert_eq!(config.node.peers.values().next().unwrap().link.rate, Some(bytes), "{text}");
        }
    }

    #[test]
    fn each_mistake_is_named_with_its_line_and_the_way_out() {
        let cases = [
            (
                "name = 'a'\n\n[link]\ndead_afer = '1s'",
                "line 4: there is no setting link.dead_afer; did you mean link.dead_after?",
            ),
            ("name = 'a'\n[lnik]", "line 2: there is no setting lnik"),
            ("name = 'a'\n[api]\nwait = 5", "line 3: api.wait: write a time"),
            ("name = 'a'\nlimits.max_delta = '17 MiB'", "line 2: limits.max_delta: the most allowed is 16"),
            ("name = 'a'\nflow.retry_max = '25h'", "the most allowed is 24h"),
            ("name = 'a'\n[peers.b]\nread = ['*']", "line 3: the peer b has no key"),
            (
                "name = 'a'\n[peers.b]\nkey = KEY\nadress = ['x:1']",
                "line 4: there is no setting peers.b.adress; did you mean address?",
            ),
            ("name = 'a'\n[peers.b]\nkey = KEY\naddress = ['b.example']", "write HOST:PORT"),
            ("name = 'a'\n[peers.b.example]\nkey = KEY", "[peers.\"b.example\"]"),
            ("name = 'a'\n[peers.b]\nkey = KEY\n[peers.c]\nkey = KEY", "line 5: the peers b and c have the same key"),
            ("name = 'a'\n[peers.b]\nkey = KEY\n[peers.B]\nkey = KEY", "line 5: the peer b is there twice"),
            ("name = 'a'\n[peers.a]\nkey = KEY", "cannot be its own peer"),
            ("name = 'a'\n[peers.b]\nkey = KEY\nvia = ['c', 'B']", "line 4: b cannot be reached via itself"),
            ("name = 'a'\n[peers.b]\nkey = KEY\nrelay = 'yes'", "line 4: peers.b.relay: write true or false"),
            ("name = 'a'\nname = 'b'", "line 2"),
            ("name =\u{a0}'a'", "no-break space"),
            ("```toml\nname = 'a'\n```", "``` lines"),
            ("name = 'a'\n[api]\nauth = false\nbehind_proxy = true", "line 3: api.auth = false is for"),
            ("name = 'a'\napi.cert = 'a.pem'", "line 2: TLS needs both api.cert and api.key"),
            ("name = 'a'\nlog.format = 'yaml'", "line 2: log.format: write"),
            (
                "name = 'a'\n[peers.b]\nkey = KEY\nfollow_from = 'end'",
                "line 4: peers.b.follow_from: write \"start\" or",
            ),
            ("name = 'a'\n[retention.rules]\nmatch = '*'", "line 3: each rule is a table of its own"),
            ("name = 'a'\n[[retention.rule]]\nmatch = '*'", "did you mean retention.rules?"),
            ("name = 'a'\n[[retention.rules]]\nmax_age = '1d'", "line 3: retention rule 1 has no match"),
            ("name = 'a'\n[[retention.rules]]\nmatch = '*'\nmax_size = 1", "line 4: there is no setting"),
            (
                "name = 'a'\n[[retention.rules]]\nmatch = 'a'\n[[retention.rules]]\nmatch = 'b'\nmax_age = 30",
                "line 6: retention.rules.max_age: write a time",
            ),
            ("", "name is missing"),
            ("name = 'a'\n[cluster]\nlease = '5s'", "line 3: cluster.member is missing"),
            ("name = 'a'\n[cluster]\nmin_insync = 1", "did you mean cluster.min_in_sync?"),
            (
                "name = 'a'\n[cluster]\nmember = 'a'\nroles = 'etcd://e:1/k'\nlisten = '0.0.0.0:1'",
                "line 5: the other members cannot dial 0.0.0.0:1",
            ),
            (
                "name = 'a'\n[cluster]\nmember = 'a'\nroles = 'etcd://e:1/k'\nlisten = '[::1]:1'\nlease = '900ms'",
                "line 6: cluster.lease: the least allowed is 1s",
            ),
        ];
        for (text, expected) in cases {
            let error = parse(text, &[]).unwrap_err();
            assert!(error.contains(expected), "{text:?} gave {error:?}");
        }
        assert!(parse("name = 'a'", &["api.wiat=1s"]).unwrap_err().starts_with("--set api.wiat"));
    }
}
