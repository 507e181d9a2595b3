//! Tests of what a real cluster's members share besides data: peers, tokens, settings and the
//! server's key. Every in-sync member must have a change of them before it is acknowledged, so that
//! it survives a failover.

use std::fs;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;
use tidepost_tests::process::{Server, wait_until};
use tidepost_wire::MemberInvite;

use super::{Cluster, LONG, NAMES, NOTES, SHORT, Witness, vacant, view};
use crate::{assert_agree, init};

fn file(member: &Server, name: &str) -> String {
    fs::read_to_string(member.dir().join(name)).unwrap()
}

fn reads(member: &Server, token: &str) -> u16 {
    let request = member
        .anonymous(Method::GET, "api", &format!("/v1/stream/{NOTES}"))
        .bearer_auth(token.trim());
    request.send().unwrap().status().as_u16()
}

#[test]
fn peers_tokens_and_a_rotated_key_survive_a_failover_that_follows_at_once() {
    let (witness, mut south, mut guest) = (Witness::start(), init("south"), init("guest"));
    let mut cluster = Cluster::of(3, &witness.roles, SHORT);
    let proxies = cluster.peer_with(&south);
    cluster.append("1");
    let [kept, removed] =
        ["kept", "removed"].map(|name| cluster[1].ok(&["token", "add", name, "--read", "*"]));
    let address = proxies[cluster.coordinator()].address();
    guest.ok(&[
        "join",
        cluster[2].ok(&["invite", "guest", "--address", &address, "--read", "*"]).trim(),
    ]);
    wait_until("the guest to be in every file", || {
        cluster.members.iter().all(|n| file(n, "tidepost.toml").contains("guest"))
    });
    cluster.wait_for_in_sync(&NAMES[..3]);
    let lost = cluster.coordinator();
    cluster[lost].ok(&["token", "remove", "removed"]);
    let key = cluster[lost].ok(&["key", "rotate"]);
    cluster[lost].kill();

    let next = cluster.coordinator();
    let north = &cluster[next];
    assert_eq!(
        (north.key(), [reads(north, &kept), reads(north, &removed)]),
        (key.trim().into(), [200, 401])
    );
    guest.ok(&["peer", "set", "north", "--address", &proxies[next].address()]);
    guest.start(&[]);
    south.start(&[]);
    south.ok(&["append", NOTES, "2"]);
    assert_agree(&[&south, north, &guest]);
    assert_eq!(guest.version(NOTES), 2);
    assert_eq!(south.status()["peers"][0]["key"], key.trim());
    for member in cluster.members.iter().filter(|member| member.is_running()) {
        assert!(!member.log().contains("set-aside"), "{}", member.log());
    }
}

#[test]
fn a_member_that_may_have_missed_a_token_does_not_call_it_unknown() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, LONG);
    cluster[2].kill();
    let token = cluster[0].ok(&["token", "add", "app", "--read", "*"]);
    assert_eq!(reads(&cluster[1], &token), 503);
    [0, 1].into_iter().for_each(|member| cluster[member].kill());
    cluster[2].start(&[]);
    assert_eq!(reads(&cluster[2], &token), 503);
}

#[test]
fn a_lower_min_in_sync_counts_while_taking_over_and_not_in_a_reload_that_is_refused() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    let good =
        file(&cluster[0], "tidepost.toml").replace("[cluster]", "[cluster]\nmin_in_sync = 1");
    cluster[0].edit_config(|_| good.replace("name = \"north\"", "name = \"other\""));
    cluster[0].signal(Signal::HUP);
    cluster[0].wait_for_log("kept the old configuration");
    assert_eq!(view(&cluster[0])["min_in_sync"], 2);

    cluster[0].edit_config(|_| good.replace("\nmin_in_sync = 1", ""));
    [1, 0].into_iter().for_each(|member| cluster[member].kill());
    cluster[0].start(&[]);
    cluster[0].wait_for_finding("error", &["writes wait for"]);
    cluster[0].edit_config(|_| good.clone());
    cluster[0].signal(Signal::HUP);
    cluster.append("1");
    assert_eq!(view(&cluster[0])["in_sync"], json!(["a"]));
}

#[test]
fn an_edit_counts_on_the_coordinator_and_is_set_aside_anywhere_else() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, LONG);
    cluster.append("1");
    let (old_token, new_token) = (cluster[0].token(), "a-new-secret-word-for-all");
    fs::write(cluster[0].dir().join("admin.token"), new_token).unwrap();
    cluster[0].edit_config(|text| text + "\n[limits]\n# for the tills\nmax_delta = '1 KiB'\n");
    cluster[0].signal(Signal::HUP);
    wait_until("the standbys to have it", || {
        [1, 2].iter().all(|n| file(&cluster[*n], "tidepost.toml").contains("# for the tills"))
    });
    wait_until("it to be in force", || {
        [reads(&cluster[1], new_token), reads(&cluster[1], &old_token)] == [503, 401]
    });
    assert_eq!(cluster[1].token(), new_token);

    // A member's own settings stay as they are, and no copy of the file is made for them.
    cluster[1].edit_config(|text| text + "\n[log]\nformat = 'json'\n");
    cluster[0].ok(&["token", "add", "app"]);
    wait_until("the token", || file(&cluster[1], "tidepost.toml").contains("tokens.app"));
    assert!(
        file(&cluster[1], "tidepost.toml").contains("'json'")
            && !file(&cluster[0], "tidepost.toml").contains("'json'")
    );
    assert_eq!(cluster[1].json(&["status"])["findings"], json!([]));

    cluster[1].edit_config(|text| text.replace("1 KiB", "2 KiB"));
    cluster[1].signal(Signal::HUP);
    cluster[2].stop();
    cluster[2].edit_config(|text| text.replace("1 KiB", "3 KiB"));
    cluster[2].run(&["config", "check"]).expect(0, "they are set aside");
    cluster[2].start(&[]);
    for (member, edit) in [(&cluster[1], "2 KiB"), (&cluster[2], "3 KiB")] {
        member.wait_for_finding("warning", &["are not in force", "tidepost.toml.set-aside-1"]);
        wait_until("the cluster's to be back", || file(member, "tidepost.toml").contains("1 KiB"));
        assert!(file(member, "tidepost.toml.set-aside-1").contains(edit));
    }

    // A file that is no configuration at all does not keep its member from taking over.
    cluster[1].edit_config(|_| "half an [edit".into());
    assert_eq!(cluster.read_at(1), "1\n");
    assert_eq!(file(&cluster[1], "tidepost.toml.set-aside-2"), "half an [edit");
    assert_eq!(cluster[1].post_bytes("large", vec![0; 1500], true), 413);
}

#[test]
fn the_authority_of_the_role_log_reaches_a_new_member() {
    let (mut witness, certificate) = crate::tls::with_tls();
    let (token, first) = (witness.token(), init("north"));
    witness.launch(&[]);
    let roles = super::Roles {
        url: format!("https://{}/v1/stream/roles", witness.address("api")),
        token,
        ..Default::default()
    };
    roles.init(&first, &[]).expect(1, "certificate");
    let ca = first.file("ca.pem", certificate);
    roles.init(&first, &["--roles-ca", &ca, "--lease", LONG]).expect(0, "");
    fs::remove_file(ca).unwrap();
    let mut cluster = Cluster { members: vec![first], roles };
    cluster[0].start(&[]);
    cluster.append("1");
    cluster.add();
    cluster.wait_for_in_sync(&["a", "b"]);
    assert_eq!(cluster.read_at(1), "1\n");
}

#[test]
fn a_removal_changes_the_key_once_every_member_has_it_and_the_old_one_is_then_refused() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(4, &witness.roles, LONG);
    cluster.append("1");
    cluster[2].stop();
    cluster[3].stop();
    cluster.wait_for_in_sync(&["a", "b"]);
    cluster[0].ok(&["cluster", "remove", "d"]);
    cluster[0].wait_for_finding("warning", &["the new one has not reached c"]);
    cluster[2].start(&[]);
    (0..3).for_each(|member| cluster[member].wait_for_log("the cluster's key has changed"));
    cluster[3].start(&[]);
    cluster[3].wait_for_finding("error", &["has been removed"]);
    let removed = cluster.members.pop().unwrap();

    // The new key outlasts a restart of all, and reaches a member that joins.
    cluster.members.iter_mut().for_each(|member| member.kill());
    cluster.members.iter_mut().for_each(|member| member.start(&[]));
    cluster.add();
    cluster.append("2");
    cluster.wait_for_in_sync(&NAMES);
    assert_eq!(cluster.read_at(3), "1\n2\n");

    // A member that has only the removed one's key is sent nothing.
    let file = |member: &Server, name| member.dir().join(name);
    cluster[1].stop();
    fs::remove_file(file(&cluster[1], "cluster.keys")).unwrap();
    fs::copy(file(&removed, "cluster.key"), file(&cluster[1], "cluster.key")).unwrap();
    let listen = format!("cluster.listen={}", address_of(&cluster[3], "b"));
    cluster[1].start(&[&listen]);
    cluster[3].wait_for_finding("warning", &["the member b", "is no member of this cluster"]);
}

#[test]
fn a_removal_voids_the_open_invites_and_so_does_the_change_of_the_key() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, LONG);
    cluster[2].stop();
    cluster.wait_for_in_sync(&["a", "b"]);
    let before = cluster[0].ok(&["cluster", "invite", "c"]);
    cluster[1].stop();
    cluster[0].ok(&["cluster", "remove", "c"]);
    witness.roles.join(&vacant("c"), &before, &[]).expect(3, "removal");

    // The new key waits for b.
    let invite = |cluster: &Cluster, name| -> MemberInvite {
        cluster[0].ok(&["cluster", "invite", name]).trim().parse().unwrap()
    };
    let mut between = invite(&cluster, "d");
    cluster[1].start(&[]);
    cluster[0].wait_for_log("the cluster's key has changed");
    // The new key's public half is no secret, so the joiner's own check of it proves nothing.
    between.key = invite(&cluster, "e").key;
    witness.roles.join(&vacant("d"), &between.to_string(), &[]).expect(3, "removal");
}

/// The address at which the roster lists a member.
fn address_of(coordinator: &Server, name: &str) -> String {
    let view = view(coordinator);
    let listed = view["members"].as_array().unwrap().iter().find(|member| member["name"] == name);
    listed.unwrap()["address"].as_str().unwrap().into()
}
