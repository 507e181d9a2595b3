//! Tests of real servers under faults that take the operating system to make: a full file system, a
//! power cut and a failed fsync. Nothing that was acknowledged may be lost. They need root, loop
//! devices, `mkfs.ext4` and `strace`, so they run only with `--ignored`.
//!
//! A prefix such as `f11_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

mod cluster;
mod log;
mod recovery;
mod remains;
mod shares;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tidepost_tests::process::{Server, random_bytes, wait_until};

use crate::{DRAIN, init, pair, peered, program};

fn run(program: &str, arguments: &[&str]) {
    assert!(
        Command::new(program).args(arguments).status().unwrap().success(),
        "{program} {arguments:?}"
    );
}

/// A small file system of the test's own. It must outlive the servers on it.
struct Volume(TempDir);

impl Volume {
    fn tmpfs() -> Self {
        let volume = Self(TempDir::new().unwrap());
        fs::create_dir(volume.path()).unwrap();
        run("mount", &["-t", "tmpfs", "-o", "size=96m", "tmpfs", &volume.at("mount")]);
        volume
    }

    fn ext4() -> Self {
        let volume = Self(TempDir::new().unwrap());
        fs::create_dir(volume.path()).unwrap();
        File::create(volume.at("image")).unwrap().set_len(128 << 20).unwrap();
        run("mkfs.ext4", &["-q", "-m", "0", "-b", "4096", &volume.at("image")]);
        volume.mount();
        volume
    }

    /// Mounts the image with a long commit interval, so that only an fsync gets anything into it.
    fn mount(&self) {
        run("mount", &["-o", "loop,commit=600", &self.at("image"), &self.at("mount")]);
    }

    fn at(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn path(&self) -> PathBuf {
        self.at("mount").into()
    }

    /// Goes back to what had reached the device, as a power cut does.
    fn cut_power(&self) {
        fs::write(self.path().join("unsynced"), "lost").unwrap();
        run("cp", &["--sparse=always", &self.at("image"), &self.at("copy")]);
        run("umount", &[&self.at("mount")]);
        fs::rename(self.at("copy"), self.at("image")).unwrap();
        self.mount();
        assert!(
            !fs::read(self.path().join("unsynced")).is_ok_and(|text| text == b"lost"),
            "the cut lost nothing"
        );
    }

    /// Takes every free byte, and gives the file that has them.
    fn fill(&self) -> PathBuf {
        let (path, block) = (self.path().join("filler"), vec![1; 1 << 20]);
        let mut file = File::create(&path).unwrap();
        for length in [1 << 20, 4096] {
            while file.write_all(&block[..length]).and_then(|()| file.sync_data()).is_ok() {}
        }
        path
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").args(["--lazy", &self.at("mount")]).status();
    }
}

fn init_on(volume: &Volume, name: &str) -> Server {
    Server::init_in(Some(&volume.path()), &program(), name, &[])
}

fn assert_holds(server: &Server, stream: &str, records: impl IntoIterator<Item = Vec<u8>>) {
    assert!(
        server.run(&["read", stream]).stdout == records.into_iter().flatten().collect::<Vec<_>>(),
        "at {}",
        server.name
    );
    server.ok(&["verify"]);
}

const RESERVE: &str = "limits.min_free_disk=16 MiB";

#[test]
#[ignore = "needs root"]
fn f11_a_host_stops_at_its_reserve_survives_a_restart_with_no_byte_free_and_resumes_by_itself() {
    for volume in [Volume::tmpfs(), Volume::ext4()] {
        let (mut north, mut south, _proxy) = peered(init_on(&volume, "north"), init("south"));
        let (ballast, record) = (volume.path().join("ballast"), |n| {
            random_bytes(n, if n % 2 == 0 { 900_000 } else { 20_000 })
        });
        fs::write(&ballast, vec![1; 60 << 20]).unwrap();
        north.start(&[RESERVE]);
        south.start(&[]);
        (0..120).for_each(|n| assert_eq!(south.post_bytes("a@north", record(n), false), 202));
        north.wait_for_state("disk_full");
        assert_eq!(north.post_bytes("b", vec![1], true), 507);
        assert_eq!(
            north.anonymous(Method::GET, "metrics", "/readyz").send().unwrap().status(),
            503
        );
        south.wait_for_peer("unsettled", 0);
        south.run(&["queue", "drain", "--timeout", "100ms"]).expect(3, "disk");

        let (taken, filler) = (north.version("a"), volume.fill());
        north.kill();
        north.start(&[RESERVE]);
        assert_eq!(
            (&north.status()["state"], north.post_bytes("b", vec![1], true)),
            (&"disk_full".into(), 507)
        );
        assert!(
            (1..120).contains(&taken) && north.version("a") >= taken,
            "it still serves what it has"
        );

        [ballast, filler].into_iter().for_each(|file| fs::remove_file(file).unwrap());
        south.ok(DRAIN);
        assert_eq!(
            (&north.status()["state"], &north.status()["last_exit"]),
            (&"ready".into(), &"crash".into())
        );
        assert_holds(&north, "a", (0..120).map(record));
        assert_holds(&south, "a@north", (0..120).map(record));
    }
}

/// Appends numbered records until told to stop, each under its own key until it is acknowledged.
fn write_on(server: (String, String), acknowledged: &AtomicU64, stop: &AtomicBool) {
    let client =
        reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
    while !stop.load(Ordering::SeqCst) {
        let n = acknowledged.load(Ordering::SeqCst);
        let request = client
            .post(&server.0)
            .bearer_auth(&server.1)
            .header("content-type", "application/octet-stream");
        let response = request
            .header("idempotency-key", n)
            .header("prefer", "respond-async")
            .body(numbered(n))
            .send();
        acknowledged.fetch_add(
            response.is_ok_and(|response| response.status().is_success()).into(),
            Ordering::SeqCst,
        );
    }
}

/// The record with this number. Every eighth takes many pages.
fn numbered(n: u64) -> Vec<u8> {
    random_bytes(n, if n.is_multiple_of(8) { 70_000 } else { 100 })
}

/// Runs `fault` while a client writes at `server`, and until 20 more records have been acknowledged
/// before it.
fn under_load(server: &mut Server, acknowledged: &AtomicU64, fault: impl FnOnce(&mut Server)) {
    let (url, stop) = (
        format!("http://{}/v1/stream/a@north?create=true", server.address("api")),
        AtomicBool::new(false),
    );
    let (target, before) = ((url, server.token()), acknowledged.load(Ordering::SeqCst));
    std::thread::scope(|scope| {
        scope.spawn(|| write_on(target, acknowledged, &stop));
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_until("some writes", || acknowledged.load(Ordering::SeqCst) >= before + 20);
            fault(server);
        }));
        stop.store(true, Ordering::SeqCst);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

/// Requires that all that was acknowledged is at both servers, once and in order. The last,
/// unanswered write may be there too.
fn assert_nothing_was_lost(north: &Server, south: &Server, acknowledged: &AtomicU64) {
    south.ok(DRAIN);
    north.ok(DRAIN);
    let (version, acknowledged) = (north.version("a"), acknowledged.load(Ordering::SeqCst));
    assert!((acknowledged..=acknowledged + 1).contains(&version), "{version} of {acknowledged}");
    [north, south]
        .into_iter()
        .for_each(|server| assert_holds(server, "a@north", (0..version).map(numbered)));
}

#[test]
#[ignore = "needs root"]
fn f11_a_disk_that_something_else_fills_under_load_fails_a_write_and_loses_nothing() {
    for volume in [Volume::tmpfs(), Volume::ext4()] {
        let (mut north, mut south, _proxy) = peered(init("north"), init_on(&volume, "south"));
        let acknowledged = AtomicU64::new(0);
        north.start(&[]);
        south.start(&["limits.min_free_disk=0"]);
        for _ in 0..3 {
            under_load(&mut south, &acknowledged, |south| {
                let filler = volume.fill();
                south.wait_for_state("disk_full");
                fs::remove_file(filler).unwrap();
            });
        }
        south.wait_for_state("ready");
        assert_nothing_was_lost(&north, &south, &acknowledged);
    }
}

#[test]
#[ignore = "needs root"]
fn f17_everything_acknowledged_is_there_after_a_power_cut_of_both_sides() {
    let volume = Volume::ext4();
    let (mut north, mut south, _proxy) =
        peered(init_on(&volume, "north"), init_on(&volume, "south"));
    let acknowledged = AtomicU64::new(0);
    for _ in 0..6 {
        north.start(&[RESERVE]);
        south.start(&[RESERVE]);
        under_load(&mut south, &acknowledged, |south| {
            north.signal(Signal::KILL);
            south.kill();
            north.wait();
        });
        volume.cut_power();
    }
    north.start(&[RESERVE]);
    south.start(&[RESERVE]);
    assert_nothing_was_lost(&north, &south, &acknowledged);
}

/// An strace that fails or delays every `fdatasync` of a server, until it is dropped.
struct Meddler(Child);

impl Meddler {
    fn attach(server: &Server, injection: &str) -> Self {
        let mut strace = Command::new("strace");
        strace.args([
            "-f",
            "-q",
            "-e",
            "trace=fdatasync",
            "-o",
            "/dev/null",
            "-e",
            &format!("inject=fdatasync:{injection}"),
        ]);
        let meddler = Self(
            strace.args(["-p", &server.pid().to_string()]).stdin(Stdio::null()).spawn().unwrap(),
        );
        let is_traced = |task: &Path| {
            fs::read_to_string(task.join("status"))
                .is_ok_and(|status| !status.contains("TracerPid:\t0\n"))
        };
        let tasks = || fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().flatten();
        wait_until("strace to attach", || tasks().all(|task| is_traced(&task.path())));
        meddler
    }
}

impl Drop for Meddler {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs root"]
fn f17_a_failed_sync_acknowledges_nothing_and_the_server_recovers_by_itself() {
    for length in [100, 100_000] {
        let (north, south, _proxy) = pair();
        assert_eq!(south.post_bytes("a@north", vec![0], true), 204);
        north.ok(DRAIN);
        let failing = Meddler::attach(&north, "error=EIO");
        assert_eq!(south.post_bytes("a@north", random_bytes(1, length), false), 202);
        north.wait_for_state("failed");
        assert_eq!(north.post_bytes("b", vec![1], false), 503);
        assert!(
            north.ok(&["status"]).contains("the disk has failed")
                && north.log().contains("nothing is acknowledged")
        );
        assert_eq!(
            (&south.status()["peers"][0]["outbound"], south.version("a@north")),
            (&1.into(), 1)
        );

        drop(failing);
        south.ok(DRAIN);
        north.wait_for_state("ready");
        [&north, &south]
            .into_iter()
            .for_each(|server| assert_holds(server, "a@north", [vec![0], random_bytes(1, length)]));
    }
}

#[test]
#[ignore = "needs root"]
fn a_server_that_is_slow_to_open_its_data_again_still_says_that_its_disk_failed() {
    let north = crate::alone();
    let (gate, failing) = (north.block_opening(), Meddler::attach(&north, "error=EIO"));
    assert_eq!(north.post_bytes("a", vec![1], false), 503);
    drop(failing);
    gate.open_after(|| {
        assert_eq!(north.run(&["health"]).text(), "failed\n");
        assert_eq!(north.metric(r#"tidepost_state{state="failed"}"#), Some(1.0));
        assert_eq!(north.metric("tidepost_broken_streams"), None);
    });
    north.wait_for_state("ready");
}

#[test]
#[ignore = "needs root"]
fn f17_syncs_that_fail_now_and_then_under_load_lose_and_repeat_nothing() {
    let ((north, mut south, _proxy), acknowledged) = (pair(), AtomicU64::new(0));
    under_load(&mut south, &acknowledged, |south| {
        let _failing =
            [&north, &*south].map(|server| Meddler::attach(server, "error=EIO:when=25+"));
        let recoveries = |server: &Server| server.log().matches("open again").count();
        wait_until("several recoveries", || recoveries(&north) >= 2 && recoveries(south) >= 2);
    });
    [&north, &south].into_iter().for_each(|server| server.wait_for_state("ready"));
    assert_nothing_was_lost(&north, &south, &acknowledged);
}

#[test]
#[ignore = "needs root"]
fn f12_a_host_whose_disk_hangs_answers_heartbeats_and_is_stalled() {
    let (mut north, mut south, proxy) = crate::stopped_pair();
    north.start(&[]);
    south.start(&["flow.stall_after=200ms", "link.dead_after=5s"]);
    south.ok(&["append", "a@north", "--create", "0"]);
    south.ok(DRAIN);
    let (hanging, connections) = (Meddler::attach(&north, "delay_enter=600s"), proxy.connections());
    south.ok(&["append", "a@north", "--no-wait", "1"]);
    south.wait_for_peer("link", "stalled");
    south.run(&["append", "a@north", "2"]).expect(0, "queued");
    wait_until("it to outlast dead_after", || {
        south.status()["peers"][0]["oldest_age_s"].as_u64() > Some(6)
    });
    assert_eq!(
        (south.metric(r#"tidepost_link_stalled{peer="north"}"#), proxy.connections()),
        (Some(1.0), connections)
    );
    assert_eq!(south.status()["peers"][0]["in_flight"], 1, "nothing new is sent");
    assert!(
        (2.0..15.0)
            .contains(&south.metric(r#"tidepost_retransmissions_total{peer="north"}"#).unwrap())
    );
    drop(hanging);
    south.ok(DRAIN);
    assert_eq!(north.ok(&["read", "a"]), "0\n1\n2\n");
}

#[test]
#[ignore = "needs root"]
fn a_token_can_be_removed_with_no_byte_free() {
    let volume = Volume::tmpfs();
    let mut north = init_on(&volume, "north");
    north.ok(&["token", "add", "leaked", "--read", "a"]);
    north.start(&["limits.min_free_disk=4 MiB"]);
    volume.fill();
    north.ok(&["token", "remove", "leaked"]);
    assert!(!north.ok(&["token", "list"]).contains("leaked"));
    assert!(!fs::read_to_string(north.dir().join("tidepost.toml")).unwrap().contains("leaked"));
}

#[test]
#[ignore = "needs root"]
fn a_clean_stop_on_a_nearly_full_disk_takes_no_space() {
    let volume = Volume::tmpfs();
    let mut north = init_on(&volume, "north");
    fs::write(volume.path().join("ballast"), vec![1; 80 << 20]).unwrap();
    north.start(&["limits.min_free_disk=4 MiB"]);
    (0..).find(|n| north.post_bytes("a", random_bytes(*n, 20_000), true) == 507);
    north.stop();
    let space = rustix::fs::statvfs(volume.path()).unwrap();
    assert!(space.f_bavail * space.f_frsize > 3 << 20);
}
