//! One server under test: its temporary directory, the commands that run on it, and its `serve`
//! process.
//!
//! The server takes new free ports at every start and writes them to `listening.json`, where
//! [`listening`] finds them. Its standard error goes to a log that is printed if the test fails. A
//! `Server` runs at most one `serve` process at a time, and kills it when it is dropped.
//!
//! `start` and `start_after` wait until the server is ready, which means that it answers a request
//! for its status. `launch` and `start_as` wait only until it listens.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use reqwest::blocking::Client;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::ANY_PORT;
use super::command::{Ran, send_signal};
use super::wait::{PATIENCE, wait_for, wait_until};
use crate::proxy::Proxy;

/// How long the HTTP client keeps an idle connection. It is well before the server would close it.
const IDLE: Duration = Duration::from_secs(3);

/// A server's directory, and its process while it runs. Dropping it kills the process and removes
/// the directory, unless that was put in a `parent`, which the caller must clean up.
pub struct Server {
    pub name: String,
    /// The `tidepost` that runs its commands and its next start.
    pub(super) program: PathBuf,
    pub(super) dir: PathBuf,
    /// The `serve` process, from its start until it has been waited for.
    process: Option<Child>,
    pub(super) http: Client,
    /// Holds the log and the input files, and by default the directory too.
    pub(super) scratch: TempDir,
}

impl Server {
    /// Runs `init`, with free ports and these further flags.
    pub fn init(program: &Path, name: &str, flags: &[&str]) -> Self {
        Self::init_in(None, program, name, flags)
    }

    /// Like [`Server::init`], with the directory in `parent`. The log and the input files stay
    /// elsewhere.
    pub fn init_in(parent: Option<&Path>, program: &Path, name: &str, flags: &[&str]) -> Self {
        let server = Self::vacant(parent, program, name);
        server.ok(&[
            &[
                "init",
                "--name",
                name,
                "--listen",
                ANY_PORT,
                "--api",
                ANY_PORT,
                "--metrics",
                ANY_PORT,
            ],
            flags,
        ]
        .concat());
        server
    }

    /// A server whose directory has yet to be made, as for `join` or `restore`.
    pub fn vacant(parent: Option<&Path>, program: &Path, name: &str) -> Self {
        let scratch = TempDir::new().unwrap();
        let dir = parent.unwrap_or(scratch.path()).join(name);
        let http = Client::builder()
            .tls_certs_only([])
            .no_proxy()
            .timeout(PATIENCE)
            .pool_idle_timeout(IDLE)
            .build()
            .unwrap();
        Self { name: name.into(), program: program.into(), dir, process: None, http, scratch }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Writes a file beside the directory, and gives its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.scratch.path().join(name);
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    /// Rewrites the text of `tidepost.toml`.
    pub fn edit_config(&self, edit: impl FnOnce(String) -> String) {
        let path = self.dir.join("tidepost.toml");
        fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
    }

    /// Prepares a command on this server's directory, with its output captured.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.env("TIDEPOST_DIR", &self.dir).env_remove("TIDEPOST_TOKEN").args(arguments);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs a command to its end, whatever its status.
    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.command(arguments).spawn().unwrap())
    }

    /// Runs a command with a pipe as its standard input.
    pub fn pipe(&self, arguments: &[&str], input: &[u8]) -> Ran {
        let mut child = self.command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        // It may fail before it has read everything, and then its status says so.
        let _ = child.stdin.take().unwrap().write_all(input);
        Ran::of(child)
    }

    /// Runs a command that must succeed, and gives its output.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        self.run(arguments).expect(0, "").text()
    }

    /// Runs a command with `--json`, which must succeed, and parses its output.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    /// The server's public key.
    pub fn key(&self) -> String {
        self.ok(&["id"]).trim().into()
    }

    /// Runs `peer add` with these further flags.
    pub fn add_peer(&self, peer: &Self, flags: &[&str]) {
        self.ok(&[&["peer", "add", &peer.name, "--key", &peer.key()], flags].concat());
    }

    /// A proxy to the listener at which this server's peers connect. The proxy keeps its port
    /// through the server's restarts.
    pub fn proxy(&self) -> Proxy {
        self.proxy_to("link")
    }

    /// A proxy to the listener `link`, `api`, `metrics` or `cluster`.
    pub fn proxy_to(&self, listener: &'static str) -> Proxy {
        let dir = self.dir.clone();
        Proxy::start(move || listening(&dir, listener))
    }

    /// Starts `serve` with these `--set` values, and waits until it is ready.
    pub fn start(&mut self, settings: &[&str]) {
        self.launch(settings);
        // The answer comes only once the server has opened its data.
        self.status();
    }

    /// Starts `serve` with these `--set` values, and waits only until it listens.
    pub fn launch(&mut self, settings: &[&str]) {
        // The short cap on the dial backoff spares tests a long wait after a peer's restart.
        let mut serve = self.command(&["serve", "--set", "link.redial_max=200ms"]);
        serve.args(settings.iter().flat_map(|setting| ["--set", setting]));
        self.start_as(serve);
    }

    /// Starts any command that runs the server, and waits until it listens.
    pub fn start_as(&mut self, mut serve: Command) {
        assert!(self.process.is_none(), "{} is running already", self.name);
        let log = OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.scratch.path().join("log"))
            .unwrap();
        self.process = Some(serve.stdout(Stdio::null()).stderr(log).spawn().unwrap());
        wait_until("the server to listen", || {
            assert!(
                self.process.as_mut().unwrap().try_wait().unwrap().is_none(),
                "it did not start: {}",
                self.log()
            );
            listening(&self.dir, "api").is_some()
        });
    }

    /// Starts `serve` from a shell that first runs `shell_command`, such as a `ulimit`, and waits
    /// until it is ready.
    pub fn start_after(&mut self, shell_command: &str) {
        let mut shell = Command::new("sh");
        shell
            .arg("-c")
            .arg(format!("{shell_command}; exec \"$0\" --dir \"$1\" serve"))
            .arg(&self.program)
            .arg(&self.dir);
        self.start_as(shell);
        self.status();
    }

    /// Whether the server was started and has not been waited for. This does not look at the
    /// process, so it stays true after a crash. [`Server::assert_alive`] does look.
    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// Fails if a server that was started has ended by itself.
    pub fn assert_alive(&mut self) {
        let ended = self.process.as_mut().and_then(|process| process.try_wait().unwrap());
        assert_eq!(ended, None, "{} has ended by itself", self.name);
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the server runs").id()
    }

    pub fn signal(&self, signal: Signal) {
        send_signal(self.process.as_ref().expect("the server runs"), signal);
    }

    /// Sends SIGKILL, and waits for the end.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    /// Sends SIGTERM, and requires a successful exit.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success(), "{}", self.log());
    }

    /// Waits until the process ends.
    pub fn wait(&mut self) -> ExitStatus {
        let status =
            wait_for("the server to end", || self.process.as_mut().unwrap().try_wait().unwrap());
        self.process = None;
        status
    }

    /// What `serve` has written to standard error, through all its starts.
    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap_or_default()
    }

    /// Waits until the log holds these words. A line may be written a moment after its event can be
    /// seen.
    pub fn wait_for_log(&self, words: &str) {
        wait_until(&format!("{} to log {words:?}", self.name), || self.log().contains(words));
    }

    /// The address of the listener `link`, `api` or `metrics`.
    pub fn address(&self, listener: &str) -> SocketAddr {
        listening(&self.dir, listener).expect("the server listens")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
        if std::thread::panicking() {
            eprintln!("the log of {}:\n{}", self.name, self.log());
        }
    }
}

/// The address of a running server's listener. A file that nobody locks is ignored: its process has
/// ended, and another test may have its ports by now.
pub(super) fn listening(dir: &Path, listener: &str) -> Option<SocketAddr> {
    let file = fs::File::open(dir.join("listening.json"))
        .ok()
        .filter(|file| file.try_lock_shared().is_err())?;
    let addresses: Value = serde_json::from_str(&std::io::read_to_string(file).ok()?).ok()?;
    addresses[listener].as_str()?.parse().ok()
}
