//! Tests of parsing a whole configuration from text, with no files and no server.
//!
//! Values must be accepted in the forms that people write. Each mistake must be refused with an
//! error that gives its line and the remedy. A reload must keep the listen addresses, and must not
//! take the protection off an API that other machines can reach.

use tidepost_wire::SecretKey;

use super::*;

/// Parses `text` with these `--set` values. `KEY` in the text stands for a valid public key.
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
    let text = "name = 'a'\n[retention]\nkeep_recent = 5\n[[retention.rules]]\n\
                match = 'audit/*@B'\n\
                [[retention.rules]]\nmatch = '*'\nmax_age = '30d'\nmax_bytes = '1 KiB'";
    let rules = |overrides| {
        let rules = parse(text, overrides).unwrap().node.retention.into_iter();
        let days = |age: Duration| age.as_secs() / 86_400;
        rules
            .map(|rule| {
                (rule.host.map(|host| host.to_string()), rule.max_age.map(days), rule.max_bytes)
            })
            .collect::<Vec<_>>()
    };
    assert_eq!(parse(text, &[]).unwrap().node.keep_recent, 5);
    assert_eq!(rules(&[]), [(Some("b".into()), None, None), (None, Some(30), Some(1024))]);
    assert_eq!(rules(&["retention.rules=[{match='*', max_bytes=7}]"]), [(None, None, Some(7))]);
    assert_eq!(rules(&["retention.rules=[]"]), []);

    let key_age = |overrides| parse(text, overrides).unwrap().node.retention[0].key_age;
    assert_eq!(key_age(&[]), None);
    let set = key_age(&["retention.rules=[{match='*', key_age='2h'}]"]);
    assert_eq!(set.map(|age| age.as_secs()), Some(7200));
}

#[test]
fn a_rate_is_in_bytes_or_in_bits() {
    for (text, bytes) in [
        ("'1 MiB'", 1 << 20),
        ("'500 kB/s'", 500_000),
        ("'2 Mbit/s'", 250_000),
        ("'64kbps'", 8000),
        ("1000", 1000),
    ] {
        let config =
            parse(&format!("name = 'a'\n[peers.b]\nkey = KEY\nrate = {text}"), &[]).unwrap();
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
        (
            "name = 'a'\nlimits.max_delta = '17 MiB'",
            "line 2: limits.max_delta: the most allowed is 16",
        ),
        ("name = 'a'\nflow.retry_max = '25h'", "the most allowed is 24h"),
        ("name = 'a'\n[peers.b]\nread = ['*']", "line 3: the peer b has no key"),
        (
            "name = 'a'\n[peers.b]\nkey = KEY\nadress = ['x:1']",
            "line 4: there is no setting peers.b.adress; did you mean address?",
        ),
        ("name = 'a'\n[peers.b]\nkey = KEY\naddress = ['b.example']", "write HOST:PORT"),
        ("name = 'a'\n[peers.b.example]\nkey = KEY", "[peers.\"b.example\"]"),
        (
            "name = 'a'\n[peers.b]\nkey = KEY\n[peers.c]\nkey = KEY",
            "line 5: the peers b and c have the same key",
        ),
        (
            "name = 'a'\n[peers.b]\nkey = KEY\n[peers.B]\nkey = KEY",
            "line 5: the peer b is there twice",
        ),
        ("name = 'a'\n[peers.a]\nkey = KEY", "cannot be its own peer"),
        (
            "name = 'a'\n[peers.b]\nkey = KEY\nvia = ['c', 'B']",
            "line 4: b cannot be reached via itself",
        ),
        (
            "name = 'a'\n[peers.b]\nkey = KEY\nrelay = 'yes'",
            "line 4: peers.b.relay: write true or false",
        ),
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
        (
            "name = 'a'\n[[retention.rules]]\nmatch = '*'\nkey_age = '0s'",
            "line 4: retention.rules.key_age",
        ),
        ("name = 'a'\n[[retention.rule]]\nmatch = '*'", "did you mean retention.rules?"),
        (
            "name = 'a'\n[[retention.rules]]\nmax_age = '1d'",
            "line 3: retention rule 1 has no match",
        ),
        (
            "name = 'a'\n[[retention.rules]]\nmatch = '*'\nmax_size = 1",
            "line 4: there is no setting",
        ),
        (
            "name = 'a'\n[[retention.rules]]\nmatch = 'a'\n[[retention.rules]]\n\
             match = 'b'\nmax_age = 30",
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

#[test]
fn a_reload_keeps_the_listeners_and_may_not_unguard_one_that_is_off_loopback() {
    let old = parse("name = 'a'\n[api]\nlisten = '10.0.0.1:1'\nbehind_proxy = true", &[]).unwrap();
    let reload = |text| parse(text, &[]).unwrap().reloaded_over(&old);
    let new = reload("name = 'a'\n[api]\nwait = '9s'\nbehind_proxy = true").unwrap();
    assert_eq!((new.api.listen, new.api.wait.as_secs()), (old.api.listen, 9));
    assert!(reload("name = 'a'").unwrap_err().to_string().contains("must stay on"));
    assert!(reload("name = 'b'").unwrap_err().to_string().contains("name cannot change"));
}

#[test]
fn two_listeners_share_a_port_only_on_different_addresses() {
    let check = |link: &str| {
        parse(&format!("name = 'a'\nlink.listen = '{link}'"), &[]).unwrap().check_ports()
    };
    assert!(check("10.0.0.1:7401").is_ok());
    assert!(check("127.0.0.1:7401").is_err());
    assert!(check("0.0.0.0:7401").is_err());
}
