//! Tests of replacing a lost site on real servers, by the commands of "A lost site" in
//! `docs/runbook.md` and those that `status` prints. north is the site that is lost.

use std::fs;

use serde_json::json;
use tidepost_tests::process::{ANY_PORT, Server, wait_for, wait_until};

use crate::{DRAIN, assert_agree, init, numbers, pair, peered, trio};

const STREAM: &str = "log@north";

/// Kills a server, and removes all of its directory but these files.
fn lose(server: &mut Server, kept: &[&str]) {
    server.kill();
    let files: Vec<_> = kept.iter().map(|name| server.dir().join(name)).collect();
    let contents: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    fs::remove_dir_all(server.dir()).unwrap();
    for (file, content) in files.iter().zip(contents) {
        fs::create_dir_all(server.dir()).unwrap();
        fs::write(file, content).unwrap();
    }
}

/// Starts a server whose configuration has the default ports.
fn start_on_free_ports(server: &mut Server) {
    let settings = ["link", "api", "metrics"].map(|name| format!("{name}.listen={ANY_PORT}"));
    server.start(&settings.each_ref().map(String::as_str));
}

/// Waits until `status` advises a command that begins with `start`, and gives its arguments.
fn advised(server: &Server, start: &str) -> Vec<String> {
    wait_for(&format!("{} to advise {start}", server.name), || {
        let status = server.run(&["status"]).text();
        let command = status.split('`').find(|text| text.starts_with(start))?;
        Some(command.split(' ').skip(1).map(String::from).collect())
    })
}

fn run(server: &Server, arguments: &[String]) -> String {
    server.ok(&Vec::from_iter(arguments.iter().map(String::as_str)))
}

fn wait_until_ready(server: &Server) {
    wait_until("the recovery to end", || server.status()["state"] == "ready");
}

#[test]
fn an_invite_and_a_join_replace_a_site_and_its_old_key_stays_out() {
    let (mut south, mut north, proxy) = peered(init("south"), init("north"));
    north.ok(&["peer", "set", "south", "--read", "*", "--append", "log"]);
    south.start(&[]);
    north.start(&[]);
    north.queue(STREAM, &numbers(0..50));
    north.ok(DRAIN);
    south.queue(STREAM, &numbers(50..100));
    assert_agree(&[&north, &south]);
    let old_key = north.key();
    north.stop();
    let mut thief = init("north");
    thief.roll_back(&north.snapshot());
    fs::remove_dir_all(north.dir()).unwrap();
    let grants = south.listed_peer("north");

    let word = south.ok(&["invite", "north", "--replace", "--address", &proxy.address()]);
    north.run(&["join", &word]).expect(0, &old_key);
    north.run(&["append", STREAM, "100"]).expect(0, "queued");
    start_on_free_ports(&mut north);
    wait_until_ready(&north);
    south.queue(STREAM, "101");
    south.ok(DRAIN);
    assert_agree(&[&north, &south]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..102));
    assert_eq!(north.listed_peer("south")["append"], json!(["log"]));
    let mut expected = grants;
    expected["key"] = north.key().into();
    assert_eq!(south.listed_peer("north"), expected);
    wait_until("the new key to be written", || south.config_text().contains(&north.key()));

    // Each survives the loss of its data, even under a configuration with the old key.
    for server in [&mut north, &mut south] {
        server.stop();
    }
    fs::remove_dir_all(north.dir().join("data")).unwrap();
    south.start(&[]);
    start_on_free_ports(&mut north);
    wait_until_ready(&north);
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..102));
    north.stop();
    south.stop();
    fs::remove_dir_all(south.dir().join("data")).unwrap();
    south.edit_config(|text| text.replace(&north.key(), &old_key));
    south.start(&[]);
    thief.start(&[]);
    thief.wait_for_peer("link", "refused");
}

#[test]
fn a_hub_that_cannot_dial_is_rebuilt_from_its_configuration() {
    for kept in [&["tidepost.toml"][..], &["tidepost.toml", "server.key"]] {
        let ([mut north, south, east], _proxies) = trio();
        south.queue(STREAM, &numbers(0..50));
        assert_agree(&[&north, &south, &east]);
        lose(&mut north, kept);
        east.queue(STREAM, &numbers(50..100));

        let word = south.ok(&["invite", "north", "--replace"]);
        north.ok(&["join", &word, "--no-dial"]);
        north.start(&[]);
        if !kept.contains(&"server.key") {
            let command = advised(&north, "tidepost peer set");
            for peer in [&south, &east] {
                assert_eq!(north.status()["state"], "recovering");
                assert_eq!(advised(peer, "tidepost peer set"), command);
                run(peer, &command);
            }
        }
        wait_until_ready(&north);
        east.ok(DRAIN);
        assert_agree(&[&north, &south, &east]);
        assert_eq!(north.ok(&["read", STREAM]), numbers(0..100));
    }
}

#[test]
fn a_site_waits_for_the_other_servers_that_its_invite_names() {
    let ([mut north, mut south, east], _proxies) = trio();
    east.queue(STREAM, &numbers(0..50));
    assert_agree(&[&north, &south, &east]);
    south.stop();
    north.queue(STREAM, &numbers(50..100));
    wait_until("east's copy", || east.version(STREAM) == 100);
    lose(&mut north, &[]);
    south.start(&[]);

    north.ok(&["join", &south.ok(&["invite", "north", "--replace"])]);
    start_on_free_ports(&mut north);
    north.queue(STREAM, "100");
    wait_until("south's history", || north.status()["recovering"]["awaited"] == json!(["east"]));
    assert_eq!(north.version(STREAM), 50);
    north.wait_for_finding("error", &["is recovering", "bring up any that is down"]);
    north.ok(&["join", &run(&east, &advised(&north, "tidepost invite"))]);
    wait_until_ready(&north);
    assert_agree(&[&north, &south, &east]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..101));
}

#[test]
fn a_server_that_is_given_a_new_key_and_has_no_data_recovers_before_it_orders() {
    let (mut north, south, _proxy) = pair();
    north.queue(STREAM, &numbers(0..10));
    assert_agree(&[&north, &south]);
    lose(&mut north, &["tidepost.toml", "admin.token"]);
    north.run(&["serve"]).expect(1, "--replace");
    north.ok(&["key", "rotate"]);
    north.start(&[]);
    north.queue(STREAM, "10");
    assert_eq!(north.status()["state"], "recovering");

    north.ok(&["join", &south.ok(&["invite", "north", "--replace"])]);
    wait_until_ready(&north);
    assert_agree(&[&north, &south]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..11));
}

#[test]
fn a_replacement_is_refused_for_a_stranger_with_grants_or_in_another_servers_directory() {
    let (north, south, _proxy) = pair();
    south.run(&["invite", "west", "--replace"]).expect(1, "nothing to replace");
    south.run(&["invite", "north", "--replace", "--read", "*"]).expect(2, "--read");
    let word = south.ok(&["invite", "north", "--replace"]);
    let east = init("east");
    east.run(&["join", &word]).expect(1, "the invite is for north");
    assert_eq!(east.json(&["status"])["recovering"], json!(null));
    assert_eq!(south.listed_peer("north")["key"], north.key());
}

#[test]
fn a_site_made_anew_by_hand_shows_its_failing_link_at_both_ends_until_it_joins() {
    let (mut north, south, _proxy) = pair();
    north.queue(STREAM, &numbers(0..10));
    assert_agree(&[&north, &south]);
    lose(&mut north, &["tidepost.toml"]);
    north.ok(&["init", "--name", "north"]);
    south.ok(&["peer", "set", "north", "--key", &north.key()]);
    north.start(&[]);
    let is_failing = |server: &Server| server.run(&["status"]).text().contains("times in a row");
    wait_until("the findings", || is_failing(&north) && is_failing(&south));

    north.ok(&["join", &run(&south, &advised(&north, "tidepost invite"))]);
    wait_until("the findings to go", || !is_failing(&north) && !is_failing(&south));
    assert_agree(&[&north, &south]);
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..10));
}

#[test]
fn join_warns_of_the_rules_and_the_trims_that_a_replacement_has_lost() {
    let cases = [
        (&[][..], [true, true]),
        (&["tidepost.toml"], [false, true]),
        (&["tidepost.toml", "server.key"], [false, false]),
    ];
    for (kept, expected) in cases {
        let (mut north, south, _proxy) = pair();
        north.edit_config(|text| text + "[[retention.rules]]\nmatch = '*'\nmax_age = '1d'\n");
        lose(&mut north, kept);
        let word = south.ok(&["invite", "north", "--replace"]);
        let said = north.run(&["join", &word, "--no-dial"]).expect(0, "").stderr;
        let warned = ["no retention rules", "`tidepost trim`"].map(|words| said.contains(words));
        assert_eq!(warned, expected, "with {kept:?}: {said}");
    }
}

#[test]
fn status_does_not_advise_inviting_back_a_peer_that_had_been_removed() {
    let ([mut north, south, east], _proxies) = trio();
    east.queue(STREAM, &numbers(0..10));
    assert_agree(&[&north, &south, &east]);
    north.ok(&["peer", "remove", "east"]);
    lose(&mut north, &[]);

    north.ok(&["join", &south.ok(&["invite", "north", "--replace"])]);
    start_on_free_ports(&mut north);
    north.wait_for_finding("error", &["waits for east", "skip any server that you had removed"]);
    wait_until("south's history", || north.status()["recovering"]["awaited"] == json!(["east"]));
    run(&north, &advised(&north, "tidepost restore --finish"));
    assert_agree(&[&north, &south]);
    assert_eq!(north.listed_peer("east"), json!(null));
}

#[test]
fn a_copy_that_breaks_for_want_of_a_writers_new_key_is_told_to_set_that_key() {
    // east writes to north's stream, and south, which copies that stream, knows east's key.
    let ([north, south, mut east], _proxies) = trio();
    south.add_peer(&east, &[]);
    east.queue(STREAM, "0");
    assert_agree(&[&north, &south, &east]);
    lose(&mut east, &[]);

    east.ok(&["join", &north.ok(&["invite", "east", "--replace"])]);
    east.queue(STREAM, "1");
    east.ok(DRAIN);
    let advice = "`tidepost peer set NAME --key KEY`";
    south.wait_for_finding("error", &["is broken", advice]);
    south.run(&["verify"]).expect(1, advice);
    south.ok(&["peer", "set", "east", "--key", &east.key()]);
    assert_agree(&[&north, &south]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..2));
}

#[test]
fn a_recovering_server_does_not_call_its_start_a_first_run() {
    let (mut north, south, _proxy) = pair();
    lose(&mut north, &["tidepost.toml", "server.key"]);
    let logged_before = north.log().len();
    let word = south.ok(&["invite", "north", "--replace"]);
    north.ok(&["join", &word, "--no-dial"]);
    south.ok(&["peer", "hold", "north"]);
    north.start(&[]);
    north.wait_for_log("no earlier run is on record");
    assert!(!north.log()[logged_before..].contains("first run"), "{}", north.log());
}
