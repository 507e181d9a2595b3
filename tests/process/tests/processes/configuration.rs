//! Tests of `tidepost.toml` as people and the real program's commands write it. An edit by a
//! command must keep the rest of the file as it was, and a mistake must be named with its line.

use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;
use tidepost_tests::process::wait_until;

use crate::{alone, init, stopped_pair};

#[test]
fn a_file_as_windows_saves_it_works_and_an_edit_keeps_its_line_ends_and_comments() {
    let (north, south) = (init("north"), init("south"));
    let peer = format!(
        "\n# The ship.\n[peers.SOUTH]\nkey = \"  {} \"\n# Ask first.\nread = [\"a\"] # why\n",
        south.key().to_uppercase()
    );
    north.edit_config(|text| {
        format!("\u{feff}{text}[limits]\nmax_delta = \"1 mib\"\n{peer}").replace('\n', "\r\n")
    });
    assert_eq!(
        north.json(&["config", "check"]),
        json!({"valid": true, "name": "north", "peers": 1, "warnings": []})
    );
    north
        .run(&["peer", "set", "South", "--read", "b", "--read", "c", "--expect-offline", "36H"])
        .expect(0, "changed");
    north.run(&["peer", "set", "south", "--expect-offline", "1d 12h"]).expect(0, "already");
    let text = std::fs::read_to_string(north.dir().join("tidepost.toml")).unwrap();
    assert!(
        text.ends_with(
            "# Ask first.\r\nread = [\"b\", \"c\"] # why\r\nexpect_offline = \"1d 12h\"\r\n"
        ),
        "{text}"
    );
    assert!(text.contains("# The ship.\r\n[peers.SOUTH]"));
}

#[test]
fn a_key_age_for_the_streams_of_another_host_gets_a_warning() {
    let north = init("north");
    let warnings = |pattern: &str| {
        let rules = format!("retention.rules=[{{match='{pattern}', key_age='30d'}}]");
        north.json(&["config", "check", "--set", &rules])["warnings"].to_string()
    };
    assert_eq!([warnings("a/*"), warnings("a/*@north")], ["[]", "[]"]);
    assert!(warnings("a/*@south").contains("key_age does nothing in retention rule 1"));
}

#[test]
fn peer_set_replaces_only_what_it_names_and_refuses_what_could_not_hold() {
    let (mut north, south, _proxy) = stopped_pair();
    north.start(&["peers.south.follow=[]"]);
    let peer = north.json(&["peer", "set", "south", "--append", "in/*", "--clear", "write"]);
    assert_eq!(
        [&peer["read"], &peer["append"], &peer["write"], &peer["key"]],
        [&json!(["*"]), &json!(["in/*"]), &json!([]), &json!(south.key())]
    );
    north.run(&["peer", "set", "south"]).expect(2, "name what to change");
    north.run(&["peer", "set", "south", "--read", "a", "--clear", "read"]).expect(2, "both");
    north.run(&["peer", "set", "west", "--read", "a"]).expect(1, "tidepost peer add");
    north.run(&["peer", "set", "south", "--key", &north.key()]).expect(1, "own key");
    north.run(&["peer", "set", "south", "--follow", "a"]).expect(1, "`serve --set` overrides");
}

#[test]
fn config_check_names_the_line_and_needs_no_server() {
    let north = init("north");
    let check = |text: &str| {
        north.run(&[
            "--dir",
            "/nonexistent",
            "--config",
            &north.file("a.toml", text),
            "config",
            "check",
        ])
    };
    check("name = 'a'").expect(0, "");
    check("name = 'a'\n[flow]\nstall_after = 'soon'").expect(1, "line 3: flow.stall_after");
    check("name = 'a'\n\napi.listen = '0.0.0.0:1'").expect(1, "line 3: api.listen is 0.0.0.0:1");
    check(&format!("name = 'a'\nlink.listen = 'none'\npeers.b.key = '{}'", north.key()))
        .expect(0, "no link to it");
    north.run(&["--config", "/nonexistent.toml", "config", "check"]).expect(1, "could not read");
    check("name = 'a'\napi.listen = '127.0.0.1:7400'")
        .expect(1, "link.listen and api.listen both use port 7400");
    north.ok(&["create", "a"]);
    north.run(&["config", "check", "--set", "name=south"]).expect(1, "set it back to north");
    std::fs::write(north.dir().join("server.key"), "nonsense").unwrap();
    north.run(&["config", "check"]).expect(1, "server.key");
}

#[test]
fn a_reload_cannot_leave_the_api_bare_off_loopback() {
    let mut north = init("north");
    north.edit_config(|text| text.replace("[api]", "[api]\nbehind_proxy = true"));
    north.start(&["api.listen=0.0.0.0:0"]);
    north.edit_config(|text| text.replace("behind_proxy = true", ""));
    north.signal(Signal::HUP);
    north.wait_for_log("kept the old configuration: the API listens off loopback");
}

#[test]
fn a_reload_says_that_a_new_address_awaits_a_restart() {
    let north = alone();
    north.edit_config(|text| text.replacen("127.0.0.1:0", "none", 1));
    north.signal(Signal::HUP);
    north.wait_for_log("until the next start");
}

#[test]
fn completions_name_the_commands_and_need_no_server() {
    for shell in ["bash", "zsh", "fish"] {
        let script = init("unused").ok(&["--dir", "/nonexistent", "completions", shell]);
        assert!(script.contains("requeue") && script.contains("expect-offline"));
    }
}

#[test]
fn each_command_has_a_manual_page_with_its_flags() {
    let server = init("unused");
    let folder = server.dir().join("man/man1");
    server.ok(&["--dir", "/nonexistent", "manpages", folder.to_str().unwrap()]);
    let page = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap().replace("\\-", "-");
    assert!(page("tidepost.1").contains("tidepost-queue(1)"));
    assert!(page("tidepost-queue-drain.1").contains("--timeout"));
    assert!(!folder.join("tidepost-role-guard.1").exists(), "what the help hides has no page");
    server.run(&["manpages", &server.file("in-the-way", "")]).expect(1, "name a folder");
}

#[test]
fn a_reload_takes_a_new_admin_token_and_the_logs_format() {
    let north = alone();
    let (old, path) = (north.token(), north.dir().join("admin.token"));
    let status_with = |token: &str| {
        north
            .anonymous(Method::GET, "api", "/v1/admin/status")
            .bearer_auth(token)
            .send()
            .unwrap()
            .status()
            .as_u16()
    };
    north.ok(&["create", "a"]);
    let live = north.request(Method::GET, "/v1/stream/a?offset=now&live=sse").send().unwrap();
    std::fs::write(&path, "short").unwrap();
    north.edit_config(|text| text + "[log]\nformat = 'json'\n");
    north.signal(Signal::HUP);
    wait_until("the reload", || {
        north.log().contains("the old configuration") || north.log().contains("reloaded")
    });
    assert!(north.log().contains("one secret word") && status_with(&old) == 200);

    std::fs::write(&path, "a-new-secret-that-is-long-enough\n").unwrap();
    north.signal(Signal::HUP);
    north.wait_for_log("reloaded");
    assert_eq!([status_with(&old), status_with(&north.token())], [401, 200]);
    north.ok(&["append", "a", "\"secret\""]);
    assert!(!live.text().unwrap_or_default().contains("secret"), "a live read outlasts its token");
    let log = north.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("reloaded")).collect();
    assert!(
        lines.len() == 1 && lines[0].contains(r#""message":"reloaded the configuration""#),
        "{log}"
    );
}

#[test]
fn peer_set_keeps_the_comments_inside_a_list() {
    let (north, south) = (init("north"), init("south"));
    let list = "[ # by team\n  # Sales\n  'a#1', # until May\n  'b' # for ever\n  , 'c', # gone\n  # 'd',\n] # why\n";
    north
        .edit_config(|text| format!("{text}[peers.south]\nkey = '{}'\nread = {list}", south.key()));
    north.ok(&["peer", "set", "south", "--read", "b", "--read", "new", "--read", "a#1"]);
    let text = std::fs::read_to_string(north.dir().join("tidepost.toml")).unwrap();
    let kept = "[ # by team\n    \"b\", # for ever\n    \"new\",\n    # Sales\n    \"a#1\", # until May\n    # 'c', # gone\n    # 'd',\n] # why\n";
    assert!(text.ends_with(kept), "{text}");
    assert_eq!(north.json(&["peer", "set", "south", "--clear", "read"])["read"], json!([]));
    assert!(
        std::fs::read_to_string(north.dir().join("tidepost.toml")).unwrap().contains("# until May")
    );
}
