//! Tests that real commands and servers send no token over a network without TLS, unless the
//! operator asks for that by name.
//!
//! `0.0.0.0` stands for an address off loopback. It is never dialled, and if a fault did that, only
//! a mock would be reached.

use tidepost_tests::process::{ANY_MEMBER_PORTS, ANY_PORT, Ran, Server};

use super::Mock;
use crate::{alone, init, program};

fn off_loopback(url: &str) -> String {
    url.replace("127.0.0.1", "0.0.0.0")
}

#[test]
fn a_plain_url_off_loopback_is_refused_unless_that_is_asked_for() {
    let (north, mock) = (init("north"), Mock::start(|_| "404 Not Found"));
    let url = off_loopback(&mock.url);
    for command in [&["status"][..], &["append", "a", "1"], &["backup", "-"]] {
        north.run(&[command, &["--url", &url]].concat()).expect(2, "--allow-cleartext");
    }
    // This command passes the check, and fails before it dials.
    north
        .run(&["append", "a", "--file", "/nonexistent", "--url", &url, "--allow-cleartext"])
        .expect(1, "could not open");
    assert_eq!(mock.requests(), [""; 0]);
}

#[test]
fn proxies_in_the_environment_get_nothing() {
    let (witness, proxy) = (alone(), Mock::start(|_| "502 Bad Gateway"));
    let url = format!("http://{}", witness.address("api"));
    let roles = format!("{url}/v1/stream/roles");
    let found =
        ["cluster", "init", "--member", "a", "--cluster-listen", ANY_PORT, "--roles", &roles];
    for arguments in [&["status", "--url", &url][..], &found] {
        let south = init("south");
        let mut command = south.command(arguments);
        command.envs(
            ["http_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, &proxy.url)),
        );
        command.env_remove("NO_PROXY").env_remove("no_proxy");
        command
            .envs(["TIDEPOST_TOKEN", "TIDEPOST_ROLES_TOKEN"].map(|name| (name, witness.token())));
        Ran::of(command.spawn().unwrap()).expect(0, "");
    }
    assert_eq!(proxy.requests(), [""; 0]);
}

#[test]
fn a_plain_witness_off_loopback_is_refused_unless_each_members_operator_asks_for_it() {
    let (mut a, witness, mock) = (init("west"), alone(), Mock::start(|_| "404 Not Found"));
    let exposed = off_loopback(&mock.url) + "/v1/stream/roles";
    let found = ["cluster", "init", "--member", "a", "--cluster-listen", ANY_PORT, "--roles"];
    a.run(&[&found[..], &[&exposed]].concat()).expect(2, "--allow-cleartext");

    let local = format!("http://{}/v1/stream/roles", witness.address("api"));
    std::fs::write(a.dir().join("roles.token"), witness.token()).unwrap();
    a.ok(&[&found[..], &[&local, "--allow-cleartext"]].concat());
    a.start(&[]);
    a.wait_for_state("ready");
    let join = |name: &str, flags: &[&str]| {
        let (member, invite) =
            (Server::vacant(None, &program(), name), a.ok(&["cluster", "invite", name]));
        member.ok(&[&["cluster", "join", invite.trim()], &ANY_MEMBER_PORTS[..], flags].concat());
        member.edit_config(|text| text.replace(&local, &exposed));
        member
    };
    let (b, c) = (join("b", &[]), join("c", &["--allow-cleartext"]));
    for command in [&["config", "check"][..], &["serve"], &["cluster", "status"]] {
        b.run(command).expect(1, "cluster.allow_cleartext");
    }
    c.ok(&["config", "check"]);
    a.ok(&["config", "check", "--set", &format!("cluster.roles={exposed}")]);
    assert_eq!(mock.requests(), [""; 0]);
}
