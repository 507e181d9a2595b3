//! Tests in which nobody reads a real server's standard error or its systemd notify socket. The
//! server must start, serve and stop all the same, and count the log lines that it drops.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Stdio};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};
use tidepost_tests::process::{Server, wait_for, wait_until};

use crate::{alone, init};

/// A pipe that takes no further byte until it is read.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

/// A process that is killed if the test fails.
struct Process(Child);

impl Process {
    fn start(server: &Server, arguments: &[&str], stderr: PipeWriter) -> Self {
        Self(server.command(arguments).stdout(Stdio::null()).stderr(stderr).spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn exit_code(mut self) -> Option<i32> {
        wait_for("the process to end", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn wait_until_healthy(server: &Server) {
    wait_until("the server to be ready", || server.run(&["health"]).code == Some(0));
}

#[test]
fn a_server_starts_serves_and_stops_while_nobody_reads_its_log() {
    let (north, (_unread, stderr)) = (init("north"), full_pipe());
    let serve = Process::start(&north, &["serve"], stderr);
    wait_until_healthy(&north);
    north.run(&["append", "a", "--create", "1"]).expect(0, "committed");
    serve.signal(Signal::TERM);
    assert_eq!(serve.exit_code(), Some(0));
}

#[test]
fn a_signal_ends_a_command_whose_outputs_nobody_reads() {
    let (north, (_unread, full)) = (init("north"), full_pipe());
    north.ok(&["append", "a", "--create", "1"]);
    let backup =
        north.command(&["backup", "-"]).stdout(full.try_clone().unwrap()).stderr(full).spawn();
    let backup = Process(backup.unwrap());
    let lock = std::fs::File::open(north.dir().join("lock")).unwrap();
    wait_until("the backup to open the data", || {
        lock.try_lock().is_err() || lock.unlock().is_err()
    });
    backup.signal(Signal::TERM);
    assert_eq!(backup.exit_code(), Some(1));
}

#[test]
fn lines_that_have_no_room_are_counted_and_the_log_says_so_once_it_is_read() {
    let (north, (log, stderr)) = (init("north"), full_pipe());
    let serve = Process::start(&north, &["serve", "--set", "log.format=json"], stderr);
    wait_until_healthy(&north);
    // Each reload is refused in a line that quotes this key.
    north.edit_config(|text| format!("{} = 1\n{text}", "x".repeat(100_000)));
    wait_until("a line to be dropped", || {
        serve.signal(Signal::HUP);
        north.metric("tidepost_log_lines_dropped_total").unwrap() > 0.0
    });
    let mut lines = BufReader::new(log).lines().map(Result::unwrap).filter(|line| !line.is_empty());
    assert!(lines.any(|line| {
        let line: serde_json::Value = serde_json::from_str(&line).unwrap();
        line["message"].as_str().unwrap().contains("lines were dropped")
    }));
}

#[test]
fn a_worker_keeps_its_role_while_nobody_reads_its_messages() {
    let (north, (_unread, stderr)) = (alone(), full_pipe());
    // The command outlasts two leases, so it ends by itself only if they are renewed.
    let run = [
        "role",
        "run",
        "mailer",
        "--member",
        "a",
        "--lease",
        "3s",
        "--",
        "sh",
        "-c",
        "sleep 6; exit 7",
    ];
    assert_eq!(Process::start(&north, &run, stderr).exit_code(), Some(7));
}

#[test]
fn a_server_goes_on_while_nobody_reads_its_notify_socket() {
    let mut north = init("north");
    let path = north.dir().with_file_name("notify");
    let _unread = UnixDatagram::bind(&path).unwrap();
    // A sender's own buffer may fill before the receiver's queue does, so each message has a new
    // sender.
    let sender =
        || UnixDatagram::unbound().inspect(|sender| sender.set_nonblocking(true).unwrap()).unwrap();
    while sender().send_to(b".", &path).is_ok() {}
    north.start_after(&format!("export NOTIFY_SOCKET='{}'", path.display()));
    north.signal(Signal::HUP);
    north.wait_for_log("reloaded the configuration");
    north.stop();
}
