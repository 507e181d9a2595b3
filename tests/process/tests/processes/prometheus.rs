//! Tests of the shipped scrape configuration, alerts and dashboard against a real Prometheus. An
//! outage must show in the alerts and the dashboard until its queues have drained. The tests need
//! `prometheus` and `promtool`, so they run only with `--ignored`, by `.ci/monitoring`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::Client;
use serde_json::Value;
use tempfile::TempDir;
use tidepost_tests::process::{Ran, wait_for, wait_until};
use tidepost_tests::proxy::Proxy;

use crate::clusters::{Cluster, LONG, Witness};
use crate::{DRAIN, init, numbers, pair};

/// A range that is longer than any of these tests, so that a query over it sees all that happened.
const WHOLE_RUN: &str = "1h";

fn ops(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../ops").join(path)
}

fn shipped(path: &str) -> String {
    fs::read_to_string(ops(path)).unwrap()
}

/// A shipped file with these replacements, each of which must match just once.
fn edited(path: &str, replacements: &[(&str, &str)]) -> String {
    replacements.iter().fold(shipped(path), |text, (from, to)| {
        assert_eq!(text.matches(from).count(), 1, "{from:?} in {path}");
        text.replace(from, to)
    })
}

#[track_caller]
fn promtool(arguments: &[&str], input: Stdio) -> String {
    let mut command = Command::new("promtool");
    command
        .args(arguments)
        .current_dir(ops("prometheus"))
        .stdin(input)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let ran = Ran::of(command.spawn().expect("promtool is installed"));
    let said = format!("{}{}", String::from_utf8_lossy(&ran.stdout), ran.stderr);
    assert_eq!(ran.code, Some(0), "promtool {arguments:?}: {said}");
    said
}

struct Prometheus {
    process: Child,
    url: String,
    http: Client,
    dir: TempDir,
}

impl Prometheus {
    /// Runs the shipped configuration and rules, with these targets and shorter times.
    fn start(targets: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let config = [
            ("scrape_interval: 15s", "scrape_interval: 1s"),
            ("evaluation_interval: 15s", "evaluation_interval: 1s"),
            (r#"["127.0.0.1:7402"]"#, &format!("{targets:?}")),
        ];
        let rules = [
            ("for: 2m", "for: 2s"),
            ("> 15 * 60", "> 2"),
            ("tidepost_link_down_seconds\n            > 5 * 60", "tidepost_link_down_seconds > 2"),
        ];
        fs::write(dir.path().join("prometheus.yml"), edited("prometheus/prometheus.yml", &config))
            .unwrap();
        fs::write(dir.path().join("alerts.yml"), edited("prometheus/alerts.yml", &rules)).unwrap();
        let process = Command::new("prometheus")
            .args([
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                "--web.listen-address=127.0.0.1:0",
            ])
            .current_dir(dir.path())
            .stderr(File::create(dir.path().join("log")).unwrap())
            .spawn()
            .expect("prometheus is installed");
        let http = Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
        let mut prometheus = Self { process, url: String::new(), http, dir };
        prometheus.url = wait_for("Prometheus to be ready", || {
            assert!(prometheus.process.try_wait().unwrap().is_none(), "Prometheus did not start");
            let log = Some(prometheus.log()).filter(|log| log.contains("Server is ready"))?;
            let (_, rest) = log.split_once(r#"msg="Listening on""#)?;
            let address =
                rest.split_whitespace().find_map(|field| field.strip_prefix("address="))?;
            Some(format!("http://{address}/api/v1"))
        });
        prometheus
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    fn get(&self, path: &str, parameters: &[(&str, &str)]) -> Value {
        let request = self.http.get(format!("{}/{path}", self.url)).query(parameters);
        let mut answer: Value = request.send().unwrap().json().unwrap();
        assert_eq!(answer["status"], "success", "{parameters:?}: {answer}");
        answer["data"].take()
    }

    fn query(&self, query: &str) -> Vec<Value> {
        serde_json::from_value(self.get("query", &[("query", query)])["result"].take()).unwrap()
    }

    /// Waits until the query gives a series.
    fn wait_for(&self, query: &str) {
        wait_until(query, || {
            std::thread::sleep(Duration::from_millis(50));
            !self.query(query).is_empty()
        });
    }

    /// Waits until the query has given a number at some time. A quantile of nothing is NaN, which
    /// fails `>=`.
    fn wait_for_history(&self, query: &str) {
        self.wait_for(&format!("count_over_time((({query}) >= 0)[{WHOLE_RUN}:1s])"));
    }

    /// Waits until the alert fires with these labels, and gives its annotations.
    fn wait_for_alert(&self, name: &str, labels: &[(&str, &str)]) -> Value {
        wait_for(&format!("{name} to fire with {labels:?}"), || {
            std::thread::sleep(Duration::from_millis(50));
            let alerts = self.get("alerts", &[]);
            let alert = alerts["alerts"].as_array()?.iter().find(|alert| {
                let has_labels =
                    labels.iter().all(|(label, value)| alert["labels"][label] == *value);
                alert["state"] == "firing" && alert["labels"]["alertname"] == name && has_labels
            })?;
            Some(alert["annotations"].clone())
        })
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        if std::thread::panicking() {
            eprintln!("the log of Prometheus:\n{}", self.log());
        }
    }
}

/// Requires that every variable and every panel has data, both with all servers and peers chosen
/// and with just these. For the panels of clusters, `coordinator` stands in for `instance`.
fn check_dashboard(prometheus: &Prometheus, instance: &str, coordinator: &str, peer: &str) {
    let dashboard: Value = serde_json::from_str(&shipped("grafana/dashboard.json")).unwrap();
    let variables = dashboard["templating"]["list"].as_array().unwrap();
    let variable = |name: &str| variables.iter().find(|variable| variable["name"] == name).unwrap();
    let all = |name| variable(name)["allValue"].as_str().unwrap();
    assert_eq!(variables.len(), 3, "the data source, and the two that are checked here");

    for (instances, members, peers) in
        [(all("instance"), all("instance"), all("peer")), (instance, coordinator, peer)]
    {
        let fill = |query: &Value| {
            let query = query.as_str().unwrap();
            let instances = if query.contains("tidepost_cluster_") { members } else { instances };
            query
                .replace("$instance", instances)
                .replace("$peer", peers)
                .replace("$__rate_interval", "1m")
        };
        for (name, wanted) in [("instance", instance), ("peer", peer)] {
            let query = fill(&variable(name)["query"]);
            let arguments = query
                .strip_prefix("label_values(")
                .and_then(|rest| rest.strip_suffix(')'))
                .unwrap();
            let (series, label) = arguments.rsplit_once(", ").unwrap();
            let values = prometheus.get(&format!("label/{label}/values"), &[("match[]", series)]);
            assert!(values.as_array().unwrap().contains(&wanted.into()), "{query} gave {values}");
        }
        for panel in dashboard["panels"].as_array().unwrap() {
            if panel["type"] == "row" {
                assert_eq!(
                    panel["panels"],
                    Value::Array(vec![]),
                    "a collapsed row would hide its queries"
                );
                continue;
            }
            let targets = panel["targets"].as_array().unwrap();
            assert!(!targets.is_empty(), "{} has no query", panel["title"]);
            targets.iter().for_each(|target| prometheus.wait_for_history(&fill(&target["expr"])));
        }
    }
}

/// A rule about a metric that no server has would be quiet for ever, and its unit test would still
/// pass.
fn check_rules(prometheus: &Prometheus) {
    let rules = shipped("prometheus/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let metrics: BTreeSet<_> = words.filter(|word| word.starts_with("tidepost_")).collect();
    let known = prometheus.get("label/__name__/values", &[]);
    for metric in metrics {
        let mut names = known.as_array().unwrap().iter();
        assert!(
            names.any(|name| *name == metric || *name == format!("{metric}_count")),
            "no server has {metric}"
        );
    }
    for group in prometheus.get("rules", &[])["groups"].as_array().unwrap() {
        group["rules"]
            .as_array()
            .unwrap()
            .iter()
            .for_each(|rule| assert_eq!(rule["health"], "ok", "{rule}"));
    }
}

#[test]
#[ignore = "needs prometheus"]
fn an_outage_of_the_host_shows_in_the_alerts_and_the_dashboard_until_it_is_drained() {
    let (mut north, south, _link) = pair();
    // north listens on another port after its restart, and has to stay the same instance.
    let north_listens = Arc::new(Mutex::new(Some(north.address("metrics"))));
    let listens = north_listens.clone();
    let north_metrics = Proxy::start(move || *listens.lock().unwrap());
    let (at_north, at_south) = (north_metrics.address(), south.address("metrics").to_string());
    // A healthy cluster beside them, whose standby must raise no alert.
    let witness = Witness::start();
    let cluster = Cluster::of(2, &witness.roles, LONG);
    let [coordinator, standby] =
        [0, 1].map(|member| cluster[member].address("metrics").to_string());
    let prometheus = Prometheus::start(&[&at_north, &at_south, &coordinator, &standby]);
    let to_north = format!(r#"instance="{at_south}", peer="north""#);
    let depth = format!(r#"tidepost_queue_depth{{{to_north}, queue="outbound"}}"#);
    prometheus.wait_for("count(tidepost_link_up == 1) == 2");
    prometheus.wait_for(&format!("{depth} == 0"));

    *north_listens.lock().unwrap() = None;
    north.kill();
    south.wait_for_peer("link", "down");
    let acks_before = south.metric(r#"tidepost_ack_latency_seconds_count{peer="north"}"#).unwrap();
    south.ok(&["create", "notes@north"]);
    south
        .pipe(&["append", "notes@north", "--no-wait", "--id", "each"], numbers(0..20).as_bytes())
        .expect(0, "queued");
    prometheus.wait_for(&format!("{depth} == 21"));
    let labels = [("instance", &*at_south), ("peer", "north"), ("queue", "outbound")];
    let backlog = prometheus.wait_for_alert("TidepostBacklogOld", &labels);
    assert!(
        backlog["description"].as_str().unwrap().contains("`tidepost queue drain --peer north`"),
        "{backlog}"
    );
    prometheus.wait_for_alert("TidepostLinkDown", &labels[..2]);
    prometheus.wait_for_alert("TidepostServerDown", &[("instance", &at_north)]);

    north.start(&[]);
    *north_listens.lock().unwrap() = Some(north.address("metrics"));
    south.ok(DRAIN);
    assert_eq!(north.version("notes"), 20);
    prometheus.wait_for(&format!("{depth} == 0"));
    prometheus
        .wait_for(&format!("tidepost_ack_latency_seconds_count{{{to_north}}} > {acks_before}"));
    prometheus.wait_for(&format!("tidepost:ack_latency_seconds:p90{{{to_north}}} > 0"));
    // A host with little room for temporary files is rightly warned about its disk.
    prometheus.wait_for(
        r#"count(up == 1) == 4 unless count(ALERTS{alertname!="TidepostDiskNearlyFull"})"#,
    );

    // These give the panels for refusals and dead letters something to show.
    assert_eq!(
        south.anonymous(Method::GET, "api", "/v1/admin/status").send().unwrap().status(),
        401
    );
    south.ok(&["append", "missing@north", "--no-wait", "1"]);
    prometheus.wait_for_alert("TidepostDeadLetters", &labels[..1]);
    check_dashboard(&prometheus, &at_south, &coordinator, "north");
    check_rules(&prometheus);
}

#[test]
#[ignore = "needs prometheus"]
fn a_peer_raises_no_alert_within_its_expect_offline() {
    let mut port = init("port");
    port.add_peer(&init("ship"), &["--expect-offline", "7d"]);
    port.add_peer(&init("depot"), &[]);
    port.start(&[]);
    // The ship's backlog is the older, so it would raise its alert no later than the depot's.
    port.ok(&["append", "log@ship", "1"]);
    port.ok(&["append", "log@depot", "1"]);
    let prometheus = Prometheus::start(&[&port.address("metrics").to_string()]);
    let both_fire = |peer| {
        let alerts = r#"alertname=~"TidepostBacklogOld|TidepostLinkDown", alertstate="firing""#;
        prometheus.wait_for(&format!(r#"count(ALERTS{{{alerts}, peer="{peer}"}}) == 2"#));
    };

    both_fire("depot");
    let ever = prometheus.query(&format!(r#"count_over_time(ALERTS{{peer="ship"}}[{WHOLE_RUN}])"#));
    assert!(ever.is_empty(), "{ever:?}");

    port.ok(&["peer", "set", "ship", "--expect-offline", "1s"]);
    both_fire("ship");
}

#[test]
#[ignore = "needs prometheus"]
fn promtool_finds_no_fault_in_a_scrape() {
    let (north, south, _link) = pair();
    south.ok(&["append", "notes@north", "--create", "1"]);
    south.ok(DRAIN);
    let witness = Witness::start();
    let (cluster, acks) =
        (Cluster::of(2, &witness.roles, LONG), "tidepost_ack_latency_seconds_bucket{");
    let (lag, role) = ("tidepost_cluster_member_lag{", "tidepost_cluster_coordinator 0");
    for (server, series) in
        [(&north, acks), (&south, acks), (&cluster[0], lag), (&cluster[1], role)]
    {
        let scrape =
            server.anonymous(Method::GET, "metrics", "/metrics").send().unwrap().text().unwrap();
        assert!(scrape.contains(series), "{scrape}");
        let said = promtool(
            &["check", "metrics"],
            File::open(server.file("scrape", scrape)).unwrap().into(),
        );
        assert_eq!(said.trim(), "");
    }
}

#[test]
#[ignore = "needs prometheus"]
fn promtool_accepts_the_configuration_and_sees_every_alert_fire() {
    let said = promtool(&["check", "config", "prometheus.yml"], Stdio::null());
    assert!(said.contains("alerts.yml"), "the rules are not loaded: {said}");
    promtool(&["test", "rules", "alerts.test.yml"], Stdio::null());

    let (rules, tests) = (shipped("prometheus/alerts.yml"), shipped("prometheus/alerts.test.yml"));
    let alerts: Vec<_> =
        rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        assert!(
            tests.contains(&format!(r#"alertname="{alert}""#)),
            "no test expects {alert} to fire"
        );
    }
}
