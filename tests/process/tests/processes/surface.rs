//! Tests that nothing which users build on has gone from the real program: no command, flag,
//! setting, route, field or metric. `surface.txt` lists them all, and may only grow.
//!
//! With `TIDEPOST_SURFACE=grow` they add what is new to the list. New settings are added by hand.

use std::collections::BTreeSet;
use std::sync::Mutex;

use reqwest::Method;
use serde_json::Value;
use tidepost_tests::process::{ANY_MEMBER_PORTS, ANY_PORT, Server, wait_until};

use crate::{DRAIN, alone, init, pair, program};

const LIST: &str = include_str!("surface.txt");

type Entries = BTreeSet<String>;

fn listed(kind: &str) -> impl Iterator<Item = &'static str> {
    LIST.lines().filter_map(move |line| line.strip_prefix(kind)?.strip_prefix(' '))
}

#[track_caller]
fn assert_none_has_gone(kind: &str, found: &Entries) {
    let gone: Vec<_> = listed(kind).filter(|entry| !found.contains(*entry)).collect();
    assert!(gone.is_empty(), "a release has promised these, and they have gone: {gone:#?}");
    if std::env::var_os("TIDEPOST_SURFACE").is_none_or(|wish| wish != "grow") {
        return assert!(listed(kind).next().is_some(), "the list has no {kind}");
    }
    static EDITING: Mutex<()> = Mutex::new(());
    let (path, _turn) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes/surface.txt"), EDITING.lock());
    let mut lines: Entries =
        std::fs::read_to_string(path).unwrap().lines().map(|line| format!("{line}\n")).collect();
    lines.extend(found.iter().map(|entry| format!("{kind} {entry}\n")));
    std::fs::write(path, lines.into_iter().collect::<String>()).unwrap();
}

/// Adds a command, its flags and its subcommands. The flags of all commands stand only under the
/// program itself.
fn add_command(server: &Server, words: &[&str], found: &mut Entries) {
    let (help, name) =
        (server.ok(&[words, &["-h"]].concat()), [&["tidepost"], words].concat().join(" "));
    for (heading, lines) in help.split("\n\n").filter_map(|section| section.split_once(":\n")) {
        for line in lines.lines().map(str::trim) {
            let mut parts = line.split([' ', ',']).filter(|part| !part.is_empty());
            if heading == "Commands" {
                parts
                    .next()
                    .filter(|word| *word != "help")
                    .inspect(|word| add_command(server, &[words, &[word]].concat(), found));
                continue;
            }
            let is_own = |flag: &&str| {
                words.is_empty()
                    || !["--dir", "--config", "--url", "--json", "-h", "--help"].contains(flag)
            };
            found.extend(
                parts
                    .take_while(|part| part.starts_with('-'))
                    .filter(is_own)
                    .map(|flag| format!("{name} {flag}")),
            );
        }
    }
    found.insert(name);
}

#[test]
fn no_command_or_flag_has_gone() {
    let mut found = Entries::new();
    add_command(&Server::vacant(None, &program(), "unused"), &[], &mut found);
    assert_none_has_gone("command", &found);
}

#[test]
fn no_setting_has_gone() {
    let server = Server::vacant(None, &program(), "unused");
    // Any other complaint is about the value, or about what else is missing.
    let is_known = |setting: &str| {
        let name = if setting == "name" { "" } else { "name = 'north'" };
        let file = server.file("a.toml", format!("{name}\n{} = [[]]", setting.replace(' ', "\n")));
        !server.run(&["--config", &file, "config", "check"]).stderr.contains("there is no setting")
    };
    let found: Entries =
        listed("setting").filter(|setting| is_known(setting)).map(String::from).collect();
    let tables: BTreeSet<_> = found
        .iter()
        .map(|setting| setting.split_once(' ').map_or("", |(table, _)| table))
        .collect();
    for table in tables {
        assert!(
            !is_known(&format!("{table} nonsense")),
            "anything passes for a setting in {table}"
        );
    }
    assert_none_has_gone("setting", &found);
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// Adds each field with its type, and each word that it may hold. The names of the schemas are no
/// promise.
fn add_schema(api: &Value, schema: &Value, at: &str, found: &mut Entries) {
    if let Some(reference) = schema["$ref"].as_str() {
        return add_schema(api, api.pointer(&reference[1..]).unwrap(), at, found);
    }
    let kinds = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
    found.extend(
        kinds
            .filter(|kind| !["null", "object", "array"].contains(kind))
            .map(|kind| format!("{at} {kind}")),
    );
    found.extend(items(&schema["enum"]).map(|word| format!("{at} {word}")));
    if schema.as_object().is_some_and(|schema| schema.keys().all(|key| key == "description")) {
        found.insert(format!("{at} any"));
    }
    for part in ["allOf", "oneOf", "anyOf"].into_iter().flat_map(|key| items(&schema[key])) {
        add_schema(api, part, at, found);
    }
    for (name, field) in members(&schema["properties"]) {
        add_schema(api, field, &format!("{at}.{name}"), found);
    }
    schema.get("items").inspect(|item| add_schema(api, item, &format!("{at}[]"), found));
}

#[test]
fn no_route_parameter_or_field_has_gone() {
    let (api, mut found) = (alone().get("/v1/openapi.json"), Entries::new());
    for (path, methods) in members(&api["paths"]) {
        for (method, operation) in members(methods).filter(|(method, _)| *method != "parameters") {
            let route = format!("{path} {}", method.to_uppercase());
            found.insert(format!("{route} is {}", operation["operationId"].as_str().unwrap()));
            for parameter in items(&operation["parameters"]) {
                let [place, name] = ["in", "name"].map(|key| parameter[key].as_str().unwrap());
                add_schema(
                    &api,
                    &parameter["schema"],
                    &format!("{route} {place} {name}"),
                    &mut found,
                );
            }
            let answers =
                members(&operation["responses"]).map(|(status, answer)| match status.as_str() {
                    "default" => ("any error".into(), answer),
                    status => (format!("{route} {status}"), answer),
                });
            for (at, message) in answers
                .chain(operation.get("requestBody").map(|body| (format!("{route} body"), body)))
            {
                for (_, content) in members(&message["content"]) {
                    add_schema(&api, &content["schema"], &format!("{at} "), &mut found);
                }
                found.extend(
                    members(&message["headers"]).map(|(name, _)| format!("{at} header {name}")),
                );
                found.insert(at);
            }
        }
    }
    assert_none_has_gone("route", &found.iter().map(|entry| entry.replace("  ", " ")).collect());
}

/// Adds each metric with its kind and its labels, and the values of those labels that are words of
/// ours.
fn add_metrics(server: &Server, found: &mut Entries) {
    let scrape =
        server.anonymous(Method::GET, "metrics", "/metrics").send().unwrap().text().unwrap();
    for line in scrape.lines() {
        found.extend(
            line.strip_prefix("# TYPE ")
                .filter(|typed| typed.starts_with("tidepost_"))
                .map(String::from),
        );
        let Some((name, labels)) =
            line.split_once('}').and_then(|(series, _)| series.split_once('{'))
        else {
            continue;
        };
        for label in labels.split(',') {
            let key = label.split('=').next().unwrap();
            found.insert(format!(
                "{name}{{{}}}",
                if ["queue", "reason", "state"].contains(&key) { label } else { key }
            ));
        }
    }
}

/// Runs a command with `--json`, and adds the fields of its report, or of the first item if that is
/// a list.
fn report(server: &Server, name: &str, arguments: &[&str], found: &mut Entries) -> Value {
    let report = server.json(&name.split(' ').chain(arguments.iter().copied()).collect::<Vec<_>>());
    let (fields, list) = report.get(0).map_or((&report, ""), |first| (first, "[]"));
    assert!(fields.is_object(), "{name} reported {report}");
    found.extend(members(fields).map(|(field, _)| format!("{name} {list}.{field}")));
    report
}

/// Fields that lie deeper are those of the route behind the command.
#[test]
fn every_command_that_reports_does_so_in_json_and_no_field_or_metric_has_gone() {
    let ((north, south, _proxy), mut found, mut metrics) = (pair(), Entries::new(), Entries::new());
    let (backup, bundle, east) = (north.file("backup", ""), north.file("bundle", ""), init("east"));
    let mut at = |server: &Server, name: &str, arguments: &[&str]| {
        report(server, name, arguments, &mut found)
    };
    at(&east, "init", &["--name", "east", "--if-missing"]);
    at(&north, "create", &["a"]);
    let appended = at(&north, "append", &["a", "1"]);
    at(&north, "receipt", &[appended["id"].as_str().unwrap()]);
    at(&north, "read", &["a"]);
    at(&north, "feed", &[]);
    at(&north, "close", &["a"]);
    at(&north, "queue drain", &DRAIN[2..]);
    add_metrics(&north, &mut metrics);
    at(&south, "forget", &["a@north", "--dry-run"]);
    at(&north, "trim", &["a", "--before", "2", "--dry-run"]);
    at(&north, "repair", &["a", "--accept-loss", "--dry-run"]);
    at(&north, "delete --dry-run", &["a"]);
    at(&north, "backup", &[&backup]);
    at(&north, "restore --check", &[&backup]);
    at(&north, "restore --finish", &["--dry-run"]);
    at(&north, "bundle export", &["--for", "south", &bundle]);
    at(&south, "bundle import", &[&bundle]);
    at(&north, "token add", &["app"]);
    at(&north, "role show", &["job"]);
    at(&north, "peer retry", &["south"]);
    at(&north, "peer set", &["south", "--append", "b"]);
    let invited = at(&north, "invite", &["east", "--address", &north.address("link").to_string()]);
    at(&east, "join", &[invited["invite"].as_str().unwrap()]);
    at(&east, "peer add", &["south", "--key", &south.key()]);
    at(&east, "peer hold", &["south"]);
    at(&east, "peer release", &["south"]);
    let queued = east.json(&["append", "a@south", "1"]);
    at(&east, "queue show", &[queued["id"].as_str().unwrap()]);
    at(&east, "queue drop", &["--all", "--dry-run"]);
    at(&east, "queue requeue", &["--all", "--dry-run"]);
    at(&east, "peer remove", &["south", "--force", "--dry-run"]);
    for name in ["queue list", "queue shape", "queue pause", "queue resume", "key rotate"] {
        at(&east, name, &[]);
    }
    for name in [
        "id",
        "config check",
        "health",
        "status",
        "streams",
        "verify",
        "retire",
        "peer list",
        "token list",
    ] {
        at(&north, name, &[]);
    }
    at(&north, "token remove", &["app", "--dry-run"]);
    at(&north, "delete", &["a"]);

    let mut witness = Server::init(&program(), "witness", &["--no-auth"]);
    witness.start(&[]);
    let roles = format!("http://{}/v1/stream/roles", witness.address("api"));
    let (mut a, mut b) = (init("west"), Server::vacant(None, &program(), "b"));
    at(&a, "cluster init", &["--member", "a", "--cluster-listen", ANY_PORT, "--roles", &roles]);
    a.start(&[]);
    a.wait_for_state("ready");
    let invited = at(&a, "cluster invite", &["b"]);
    at(
        &b,
        "cluster join",
        &[&[invited["invite"].as_str().unwrap()], &ANY_MEMBER_PORTS[..]].concat(),
    );
    b.start(&[]);
    wait_until("b to be in sync", || at(&a, "cluster status", &[])["in_sync"][1] == "b");
    add_metrics(&a, &mut metrics);
    at(&a, "cluster remove", &["b", "--dry-run"]);
    at(&a, "cluster handover", &[]);
    assert_none_has_gone("report", &found);
    assert_none_has_gone("metric", &metrics);
}
