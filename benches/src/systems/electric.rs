//! Runs Electric's Durable Streams server, which speaks the same HTTP protocol as Tidepost. It has
//! its default settings, under which it fsyncs before it answers. It does not replicate.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::daemon::{Daemon, free_ports, on_path};
use super::http::Target;

pub(super) const MISSING: &str =
    "`durable-streams-server` is not on PATH; `benches/install-peers` builds it";

/// The server's program, if it is on `PATH`.
pub(super) fn find() -> Option<PathBuf> {
    on_path("durable-streams-server")
}

/// The running server. It ends, and its files go, when this is dropped.
pub(crate) struct Electric {
    pub(super) target: Target,
    _daemon: Daemon,
    _dir: TempDir,
}

impl Electric {
    pub(super) fn start(program: &Path) -> Self {
        let dir = TempDir::new().unwrap();
        let [port] = free_ports();
        let mut command = Command::new(program);
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        command.arg("--data-dir").arg(dir.path().join("data"));
        let mut daemon = Daemon::spawn(&mut command, dir.path().join("log"));
        daemon.wait_for_port(port);
        let target = Target { address: (Ipv4Addr::LOCALHOST, port).into(), token: None };
        Self { target, _daemon: daemon, _dir: dir }
    }
}
