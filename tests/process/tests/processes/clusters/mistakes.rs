//! Tests of `cluster` commands that cannot work on real servers, such as a bad `init`, `join` or
//! removal. Each must fail with its cause and its remedy, and lose nothing.

use std::fs;

use serde_json::json;

use super::{Cluster, LONG, NOTES, Roles, Witness, vacant, view};
use crate::{alone, init};

#[test]
fn an_init_that_fails_leaves_a_single_server_and_can_be_run_again() {
    let (mut witness, mut north) = (Witness::start(), alone());
    let roles = witness.roles.clone();
    north.ok(&["append", NOTES, "--create", "1"]);
    roles.init(&north, &[]).expect(1, "stop it first");
    north.run(&["cluster", "status"]).expect(1, "no member of a cluster");
    north.stop();
    north.run(&["cluster", "invite", "b"]).expect(1, "no member of a cluster");

    roles.init(&north, &["--lease", "10ms"]).expect(2, "the least allowed is 1s");
    roles.init(&north, &["--roles-ca", "missing.pem"]).expect(1, "could not read missing.pem");
    let wildcard = [
        "cluster",
        "init",
        "--member",
        "a",
        "--cluster-listen",
        "0.0.0.0:0",
        "--roles",
        &roles.url,
    ];
    north.run(&wildcard).expect(2, "--advertise");
    Roles { url: "ftp://127.0.0.1/roles".into(), ..roles.clone() }
        .init(&north, &[])
        .expect(2, "etcd://");
    Roles { token: "a-token-that-it-does-not-know".into(), ..roles.clone() }
        .init(&north, &[])
        .expect(1, "token");
    witness.server.stop();
    roles.init(&north, &[]).expect(1, "no cluster was made");
    north.ok(&["append", NOTES, "2"]);

    // As if it had been cut short just before its last write.
    witness.server.start(&[]);
    let before = fs::read_to_string(north.dir().join("tidepost.toml")).unwrap();
    roles.init(&north, &[]).expect(0, "");
    roles.init(&north, &[]).expect(1, "of a cluster already");
    north.edit_config(|_| before);
    let cluster = Cluster::from(north, 1, &roles, LONG);
    assert_eq!(cluster.read_at(0), "1\n2\n");
    roles.init(&init("south"), &[]).expect(1, "in use");
}

#[test]
fn a_join_that_cannot_work_leaves_the_invite_and_the_directory_as_they_were() {
    let witness = Witness::start();
    let (mut cluster, roles) = (Cluster::of(1, &witness.roles, LONG), &witness.roles);
    cluster[0].run(&["cluster", "invite", "no/name"]).expect(2, "member name");
    let (invite, taken, new) =
        (cluster[0].ok(&["cluster", "invite", "b"]), init("south"), vacant("b"));
    let key = taken.key();
    roles.join(&taken, &invite, &[]).expect(1, "is not empty");
    assert_eq!(taken.key(), key);
    roles.join(&new, &invite[..invite.len() - 9], &[]).expect(1, "invite");
    let same_port = ["cluster", "join", invite.trim(), "--cluster-listen", "127.0.0.1:7401"];
    new.run(&same_port).expect(1, "api.listen and cluster.listen both use port 7401");
    assert!(!new.dir().exists());

    roles.join(&new, &invite, &[]).expect(0, "next: `tidepost serve`");
    assert_eq!(new.json(&["status"])["state"], "stopped");
    new.run(&["streams"]).expect(1, "no copy of the data yet");
    let again = vacant("again");
    roles.join(&again, &invite, &[]).expect(3, "has been used");
    let invite = cluster[0].ok(&["cluster", "invite", "c"]);
    cluster[0].stop();
    roles.join(&again, &invite, &[]).expect(1, "could not join at");
    assert!(!again.dir().exists());
}

#[test]
fn a_change_that_would_leave_no_coordinator_or_too_few_copies_is_refused() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, LONG);
    cluster[2].stop();
    cluster.wait_for_in_sync(&["a", "b"]);
    for flags in [&[][..], &["--dry-run"]] {
        for (member, why) in
            [("a", "cluster handover"), ("b", "fewer than 2"), ("z", "there is no member z")]
        {
            cluster[1].run(&[&["cluster", "remove", member], flags].concat()).expect(1, why);
        }
    }
    cluster[1]
        .run(&["cluster", "handover", "c"])
        .expect(1, "c is not a standby that is running and in sync");
    cluster[1].run(&["cluster", "recover", "--force"]).expect(1, "a is running as the coordinator");
    assert_eq!(
        (&view(&cluster[0])["state"], &view(&cluster[0])["in_sync"]),
        (&json!("coordinator"), &json!(["a", "b"]))
    );

    fs::write(cluster[2].dir().join("cluster.seat"), "none").unwrap();
    cluster[2].run(&["config", "check"]).expect(1, "holds no number");
    fs::remove_file(cluster[2].dir().join("cluster.key")).unwrap();
    cluster[2].run(&["serve"]).expect(1, "join again under the same name");
}

#[test]
fn a_member_that_is_pointed_at_another_role_log_says_so() {
    let (witness, mut other) = (Witness::start(), init("north"));
    let mut cluster = Cluster::of(1, &witness.roles, LONG);
    let foreign = Roles {
        url: witness.roles.url.clone() + "-other",
        token: witness.server.token(),
        ..Roles::default()
    };
    foreign.init(&other, &["--lease", "1s"]).expect(0, "");
    other.start(&[]);
    fs::write(cluster[0].dir().join("roles.token"), &foreign.token).unwrap();
    for (suffix, words) in [("-other", "another cluster's"), ("-none", "the role log is empty")] {
        cluster[0].stop();
        cluster[0].start(&[&format!("cluster.roles={}{suffix}", witness.roles.url)]);
        cluster[0].wait_for_finding("error", &[words, "cluster.roles"]);
        assert_eq!(cluster[0].status()["state"], "standby");
    }
}
