//! Tests of an operator's work on a real cluster: making one from a single server, adding and
//! removing members, handing over the role of coordinator (leader), watching the cluster, and
//! making it a single server again. Peers and clients must not notice.

use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use reqwest::Method;
use serde_json::{Value, json};
use tidepost_tests::process::{Ran, wait_until};

use super::{Cluster, LONG, NAMES, NOTES, Witness, probe, vacant, view};
use crate::{assert_agree, init, numbers, pair};

#[test]
fn a_server_with_data_and_a_peer_becomes_a_cluster_and_the_peer_notices_nothing() {
    let (witness, (mut north, south, _proxy)) = (Witness::start(), pair());
    north.pipe(&["append", NOTES, "--create"], numbers(0..100).as_bytes()).expect(0, "committed");
    north.ok(&["retire"]);
    north.stop();
    south.run(&["append", NOTES, "--no-wait", "100"]).expect(0, "queued");

    let cluster = Cluster::from(north, 2, &witness.roles, LONG);
    let second = cluster[1].proxy();
    south.ok(&["peer", "set", "north", "--address", &second.address()]);
    assert_eq!(cluster[1].key(), cluster[0].key());
    cluster[0].run(&["cluster", "handover"]).expect(0, "b is the coordinator");
    assert_eq!(probe(&cluster[1], "/readyz"), 200);
    assert_agree(&[&south, &cluster[1]]);
    assert_eq!(cluster[1].ok(&["read", NOTES]), numbers(0..101));
}

#[test]
fn members_join_leave_and_hand_over_under_load() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(1, &witness.roles, LONG);
    let mut append =
        cluster[0].command(&["append", NOTES, "--create"]).stdin(Stdio::piped()).spawn().unwrap();
    let (mut pipe, is_done) = (append.stdin.take().unwrap(), AtomicBool::new(false));
    let written = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let batches = (0..100_000).step_by(10).take_while(|_| !is_done.load(Ordering::Relaxed));
            let written = batches.map(|first| {
                pipe.write_all(numbers(first..first + 10).as_bytes()).unwrap();
                thread::sleep(std::time::Duration::from_millis(10));
                first + 10
            });
            written.last().unwrap()
        });
        let wait_for_more = |cluster: &Cluster| {
            let coordinator = &cluster[cluster.coordinator()];
            let before = coordinator.version(NOTES);
            wait_until("more records", || coordinator.version(NOTES) > before);
        };
        for size in 2..=4 {
            wait_for_more(&cluster);
            cluster.add();
            cluster.wait_for_in_sync(&NAMES[..size]);
        }
        assert_eq!(
            cluster[3].json(&["cluster", "remove", "b", "--dry-run"])["in_sync"],
            json!(["a", "c", "d"])
        );
        assert_eq!(view(&cluster[0])["members"].as_array().unwrap().len(), 4);
        cluster[3].run(&["cluster", "remove", "b"]).expect(0, "key rotate");
        cluster[1].wait_for_finding("error", &["has been removed"]);
        cluster[1].stop();
        wait_for_more(&cluster);
        assert_eq!(
            cluster[2].json(&["cluster", "handover", "d"]),
            json!({ "from": "a", "coordinator": "d" })
        );
        wait_for_more(&cluster);
        cluster[3].stop();
        cluster[3].wait_for_log("it has given the role up");
        wait_for_more(&cluster);
        is_done.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });
    drop(pipe);
    Ran::of(append).expect(0, "committed");
    assert_eq!(cluster.read_at(2), numbers(0..written));
}

#[test]
fn a_standby_answers_for_itself_and_names_the_coordinator_for_all_else() {
    let witness = Witness::start();
    let cluster = Cluster::of(2, &witness.roles, LONG);
    let (standby, url) = (&cluster[1], format!("http://{}", cluster[0].address("api")));
    wait_until("the standby to have read it", || view(standby)["in_sync"] == json!(["a", "b"]));
    assert_eq!(
        [probe(standby, "/healthz"), probe(standby, "/readyz"), probe(&cluster[0], "/readyz")],
        [200, 503, 200]
    );
    let (status, own) = (standby.json(&["status"]), standby.json(&["cluster", "status"]));
    assert_eq!((&status["state"], &status["cluster"]["member"]), (&json!("standby"), &json!("b")));
    assert_eq!((&own["coordinator"], &own["epoch"]), (&json!("a"), &view(&cluster[0])["epoch"]));
    assert!(standby.ok(&["status"]).contains("the coordinator is a"));
    assert_eq!(standby.ok(&["health"]), "standby\n");
    assert_eq!(standby.metric("tidepost_state{state=\"standby\"}"), Some(1.0));
    assert_eq!(
        [0, 1].map(|n| cluster[n].metric("tidepost_cluster_coordinator")),
        [Some(1.0), Some(0.0)]
    );

    let path = format!("/v1/stream/{NOTES}");
    assert_eq!(standby.anonymous(Method::GET, "api", &path).send().unwrap().status(), 401);
    let answer = standby.request(Method::PUT, &path).send().unwrap();
    assert_eq!(
        (answer.status().as_u16(), answer.headers()["tidepost-coordinator-url"].to_str().unwrap()),
        (503, &*url)
    );
    assert_eq!(
        answer.json::<Value>().unwrap()["coordinator"],
        json!({ "member": "a", "url": url })
    );

    // With a token of its own, an application's command follows too, and gets no more than its
    // grants.
    let token = standby.ok(&["token", "add", "app", "--append", "notes"]);
    wait_until("the standby to know it", || {
        fs::read_to_string(standby.dir().join("tidepost.toml")).unwrap().contains("tokens.app")
    });
    let own_url = format!("http://{}", standby.address("api"));
    let by_url = |arguments: &[&str]| {
        Ran::of(
            standby
                .command(arguments)
                .args(["--url", &own_url])
                .env("TIDEPOST_TOKEN", &token)
                .spawn()
                .unwrap(),
        )
    };
    by_url(&["append", NOTES, "--create", "1"]).expect(0, "committed");
    by_url(&["read", NOTES]).expect(1, "may not read");
    by_url(&["cluster", "handover"]).expect(1, "use the one in admin.token");
    standby.ok(&["queue", "drain"]);
}

#[test]
fn a_command_sends_its_token_nowhere_that_the_roster_alone_vouches_for() {
    let (witness, stranger) = (Witness::start(), crate::alone());
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    let claim = |cluster: &mut Cluster, url: &str| {
        cluster[0].kill();
        cluster[0].start(&[&format!("cluster.api_url={url}")]);
        let is_claimed = |member: &Value| member["name"] == "a" && member["api_url"] == url;
        wait_until("the standby to read it", || {
            view(&cluster[1])["members"].as_array().unwrap().iter().any(is_claimed)
        });
    };
    claim(&mut cluster, "http://a.invalid:7401");
    cluster[1].run(&["streams"]).expect(1, "in the clear");
    let own = format!("http://{}", cluster[1].address("api"));
    claim(&mut cluster, &own);
    cluster[1].run(&["streams"]).expect(1, "this member's own address");

    let line = stranger.proxy_to("api");
    claim(&mut cluster, &format!("http://{}", line.address()));
    let _streams = tidepost_tests::process::Running::start(cluster[1].command(&["streams"]));
    let (before, mut seen) = (line.bytes()[1], Vec::new());
    wait_until("it to have been answered there several times", || {
        seen.push(line.bytes()[1]);
        seen.dedup();
        seen.iter().filter(|bytes| **bytes > before).count() > 3
    });
    assert_eq!(stranger.refusals("unauthorized"), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn a_command_follows_to_a_coordinator_with_tls_if_it_can_trust_it() {
    let (witness, (mut first, certificate), mut second) =
        (Witness::start(), crate::tls::with_tls(), vacant("b"));
    witness.roles.init(&first, &["--lease", LONG]).expect(0, "");
    first.launch(&[]);
    witness.roles.join(&second, &first.ok(&["cluster", "invite", "b"]), &[]).expect(0, "");
    second.start(&[]);
    wait_until("it to be in sync", || view(&second)["in_sync"] == json!(["a", "b"]));
    let trusted = second.file("trusted.pem", certificate);
    let append = || second.command(&["append", NOTES, "--create", "1"]);
    Ran::of(append().spawn().unwrap()).expect(1, "SSL_CERT_FILE");
    Ran::of(append().env("SSL_CERT_FILE", trusted).spawn().unwrap()).expect(0, "committed");
    assert_eq!(first.ok(&["read", NOTES]), "1\n");
}

#[test]
fn a_stopped_member_reports_on_its_copy_and_changes_nothing() {
    let (witness, south) = (Witness::start(), init("south"));
    let mut cluster = Cluster::of(3, &witness.roles, LONG);
    cluster.append("1");
    wait_until("c to apply it", || view(&cluster[2])["applied"] == view(&cluster[0])["head"]);
    cluster[2].stop();
    let (stopped, key) = (&cluster[2], south.key());
    assert_eq!(stopped.ok(&["read", NOTES]), "1\n");
    assert_eq!(stopped.json(&["status"])["state"], "stopped");
    let own = stopped.json(&["cluster", "status"]);
    assert_eq!((&own["state"], &own["coordinator"]), (&json!("stopped"), &json!("a")));
    stopped.ok(&["verify"]);
    stopped.ok(&["config", "check"]);
    let changes: [&[&str]; 7] = [
        &["append", NOTES, "2"],
        &["peer", "add", "south", "--key", &key],
        &["token", "add", "app"],
        &["key", "rotate"],
        &["retire"],
        &["queue", "pause"],
        &["cluster", "invite", "d"],
    ];
    changes
        .iter()
        .for_each(|change| drop(stopped.run(change).expect(1, "start it, or run the command on")));
    cluster[2].start(&[]);
    cluster.wait_for_in_sync(&NAMES[..3]);
    assert_eq!(cluster.read_at(2), "1\n");
    assert_eq!(cluster[2].json(&["status"])["findings"], json!([]));
}

#[test]
fn a_cluster_becomes_a_single_server_again_by_a_backup_or_in_place() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    cluster.append("1");
    let (file, mut restored) = (cluster[1].file("backup", ""), vacant("restored"));
    cluster[1].ok(&["backup", &file]);
    restored.ok(&["restore", &file]);
    restored.start(&[]);
    restored.ok(&["append", NOTES, "2"]);
    assert_eq!(
        (restored.ok(&["read", NOTES]), restored.status()["cluster"].clone()),
        ("1\n2\n".into(), Value::Null)
    );
    assert_eq!(
        (restored.key(), restored.metric("tidepost_cluster_in_sync")),
        (cluster[0].key(), None)
    );

    cluster[0].ok(&["cluster", "remove", "b"]);
    let last = &mut cluster[0];
    last.stop();
    last.edit_config(|text| text[..text.find("[cluster]").unwrap()].into());
    last.run(&["serve"]).expect(1, "is that of a cluster's member");
    fs::remove_file(last.dir().join("cluster.key")).unwrap();
    fs::remove_dir_all(last.dir().join("data/journal")).unwrap();
    last.start(&[]);
    last.ok(&["append", NOTES, "3"]);
    assert_eq!(last.ok(&["read", NOTES]), "1\n3\n");
}
