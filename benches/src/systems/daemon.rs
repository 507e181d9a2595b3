//! Runs the server processes of the other systems, and finds them ports on loopback. A [`Daemon`]
//! kills its process group when it is dropped, so a failed benchmark leaves nothing running.

use std::fs::{self, OpenOptions};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tidepost_tests::process::wait_until;

/// Finds a program on `PATH`.
pub(super) fn on_path(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}

/// Distinct ports on loopback that were free a moment ago. Another process could take one before
/// its server does.
pub(super) fn free_ports<const N: usize>() -> [u16; N] {
    [(); N]
        .map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap())
        .map(|held| held.local_addr().unwrap().port())
}

/// A process in a group of its own, since some servers are scripts that start other processes.
pub(super) struct Daemon {
    /// The leader of the group, or `None` once it has been stopped.
    child: Option<Child>,
    /// The file that takes its output, which is printed if the benchmark panics.
    log: PathBuf,
}

impl Daemon {
    /// Starts `command`, with its output appended to the file `log`.
    pub(super) fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = OpenOptions::new().create(true).append(true).open(&log).unwrap();
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self { child: Some(command.spawn().unwrap()), log }
    }

    /// Waits until this port on loopback accepts connections, and panics if the process exits
    /// first.
    pub(super) fn wait_for_port(&mut self, port: u16) {
        wait_until("a server to listen", || {
            assert!(
                self.child.as_mut().unwrap().try_wait().unwrap().is_none(),
                "a server did not start"
            );
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
        });
    }

    /// Sends SIGTERM, and waits for the group to end.
    #[cfg(feature = "brokers")]
    pub(super) fn stop(&mut self) {
        self.end(Signal::TERM);
    }

    /// Signals the whole group, and waits for its leader and then up to two seconds for the rest.
    fn end(&mut self, signal: Signal) {
        if let Some(mut child) = self.child.take() {
            let group = Pid::from_child(&child);
            // Errors are ignored, since the group may have ended already and this also runs in
            // `drop`.
            let _ = kill_process_group(group, signal);
            let _ = child.wait();
            // An orphan that nobody reaps would stay in the group for ever, so this wait is short.
            for _ in 0..200 {
                if test_kill_process_group(group).is_err() {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.end(Signal::KILL);
        if std::thread::panicking() {
            eprintln!(
                "{}:\n{}",
                self.log.display(),
                fs::read_to_string(&self.log).unwrap_or_default()
            );
        }
    }
}
