//! Real servers on loopback, driven as a user drives them: by commands and over HTTP.

mod api;
mod command;
mod etcd;
mod files;
mod mesh;
mod usage;

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::TempDir;

pub use self::api::Api;
pub use self::command::{Ran, Running};
pub use self::etcd::Etcd;
pub use self::usage::Usage;
use crate::proxy::Proxy;

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(120);
/// Well before a server closes an idle connection.
const IDLE: Duration = Duration::from_secs(3);
const ANY_PORT: &str = "127.0.0.1:0";

/// Polls until `probe` gives something.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Polls, less often, until `probe` succeeds. If it never does, the test fails with the last reason that it gave.
pub fn wait_for_ok<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Ok(found) => return found,
            Err(why) => assert!(began.elapsed() < PATIENCE, "waited in vain: {why}"),
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Bytes that do not compress.
pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A named pipe in the place of the first file that a server reads of its data.
pub struct Gate {
    format: PathBuf,
    real: PathBuf,
}

impl Gate {
    /// Waits until the server is at the gate, and lets it through once `meanwhile` has returned.
    pub fn open_after(self, meanwhile: impl FnOnce()) {
        let mut pipe = OpenOptions::new().write(true).open(&self.format).unwrap();
        meanwhile();
        fs::rename(&self.real, &self.format).unwrap();
        pipe.write_all(&fs::read(&self.format).unwrap()).unwrap();
    }
}

/// A server's directory, and its process while it runs. Both go when it is dropped.
pub struct Server {
    pub name: String,
    program: PathBuf,
    dir: PathBuf,
    process: Option<Child>,
    http: Client,
    scratch: TempDir,
}

impl Server {
    /// Runs `init`, with free ports and these further flags.
    pub fn init(program: &Path, name: &str, flags: &[&str]) -> Self {
        Self::init_in(None, program, name, flags)
    }

    /// The same with its directory in `parent`. Its log and its input files stay elsewhere.
    pub fn init_in(parent: Option<&Path>, program: &Path, name: &str, flags: &[&str]) -> Self {
        let server = Self::vacant(parent, program, name);
        server.ok(&[&["init", "--name", name, "--listen", ANY_PORT, "--api", ANY_PORT, "--metrics", ANY_PORT], flags]
            .concat());
        server
    }

    /// One whose directory has yet to be made.
    pub fn vacant(parent: Option<&Path>, program: &Path, name: &str) -> Self {
        let scratch = TempDir::new().unwrap();
        let (dir, http) = (
            parent.unwrap_or(scratch.path()).join(name),
            Client::builder().tls_certs_only([]).no_proxy().timeout(PATIENCE).pool_idle_timeout(IDLE).build().unwrap(),
        );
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

    pub fn edit_config(&self, edit: impl FnOnce(String) -> String) {
        let path = self.dir.join("tidepost.toml");
        fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.env("TIDEPOST_DIR", &self.dir).env_remove("TIDEPOST_TOKEN").args(arguments);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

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

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    pub fn key(&self) -> String {
        self.ok(&["id"]).trim().into()
    }

    pub fn add_peer(&self, peer: &Self, flags: &[&str]) {
        self.ok(&[&["peer", "add", &peer.name, "--key", &peer.key()], flags].concat());
    }

    /// A port that leads to this server's link listener, through all its restarts.
    pub fn proxy(&self) -> Proxy {
        self.proxy_to("link")
    }

    /// The same for `link`, `api`, `metrics` or `cluster`.
    pub fn proxy_to(&self, listener: &'static str) -> Proxy {
        let dir = self.dir.clone();
        Proxy::start(move || listening(&dir, listener))
    }

    /// Starts `serve` with these `--set` values, and waits until it is ready.
    pub fn start(&mut self, settings: &[&str]) {
        self.launch(settings);
        self.status();
    }

    /// The same, but it waits only until the server listens.
    pub fn launch(&mut self, settings: &[&str]) {
        let mut serve = self.command(&["serve", "--set", "link.redial_max=200ms"]);
        serve.args(settings.iter().flat_map(|setting| ["--set", setting]));
        self.start_as(serve);
    }

    /// The same with any command that runs the server.
    pub fn start_as(&mut self, mut serve: Command) {
        assert!(self.process.is_none(), "{} is running already", self.name);
        let log = OpenOptions::new().create(true).append(true).open(self.scratch.path().join("log")).unwrap();
        self.process = Some(serve.stdout(Stdio::null()).stderr(log).spawn().unwrap());
        wait_until("the server to listen", || {
            assert!(self.process.as_mut().unwrap().try_wait().unwrap().is_none(), "it did not start: {}", self.log());
            listening(&self.dir, "api").is_some()
        });
    }

    /// Starts `serve` through a shell, after this command of it.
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

    /// The next opening of the data waits until the test opens the gate.
    #[cfg(target_os = "linux")]
    pub fn block_opening(&self) -> Gate {
        use rustix::fs::{CWD, FileType, Mode, mknodat};

        let (format, real) = (self.dir.join("data/format"), self.dir.join("data/format.real"));
        // A running server must never find the file missing.
        let pipe = self.dir.join("data/format.pipe");
        fs::hard_link(&format, &real).unwrap();
        mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
        fs::rename(&pipe, &format).unwrap();
        Gate { format, real }
    }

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
        send(self.process.as_ref().expect("the server runs"), signal);
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    /// SIGTERM, which must end it cleanly.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success(), "{}", self.log());
    }

    pub fn wait(&mut self) -> ExitStatus {
        let status = wait_for("the server to end", || self.process.as_mut().unwrap().try_wait().unwrap());
        self.process = None;
        status
    }

    /// What `serve` has written in all its runs.
    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap_or_default()
    }

    /// A line may be written a moment after what it tells of can be seen.
    pub fn wait_for_log(&self, words: &str) {
        wait_until(&format!("{} to log {words:?}", self.name), || self.log().contains(words));
    }

    /// Where it listens for `link`, `api` or `metrics`.
    pub fn address(&self, listener: &str) -> SocketAddr {
        listening(&self.dir, listener).expect("the server listens")
    }

    pub fn token(&self) -> String {
        fs::read_to_string(self.dir.join("admin.token")).unwrap().trim().into()
    }

    /// A request with no token.
    pub fn anonymous(&self, method: Method, listener: &str, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://{}{path}", self.address(listener)))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, "api", path).bearer_auth(self.token())
    }

    pub fn get(&self, path: &str) -> Value {
        self.request(Method::GET, path).send().unwrap().json().unwrap()
    }

    pub fn status(&self) -> Value {
        self.get("/v1/admin/status")
    }

    /// Waits until the first peer's `field` in the status has this value.
    pub fn wait_for_peer(&self, field: &str, value: impl Into<Value>) {
        let value = value.into();
        wait_until(&format!("{field} to be {value} at {}", self.name), || self.status()["peers"][0][field] == value);
    }

    pub fn wait_for_state(&self, state: &str) {
        wait_until(&format!("{} to be {state}", self.name), || self.status()["state"] == state);
    }

    /// Waits for a finding of this level that holds all these words, in what it says or in its remedy.
    pub fn wait_for_finding(&self, level: &str, words: &[&str]) {
        let is_it = |finding: &Value| {
            let text = ["what", "next"].map(|field| finding[field].as_str().unwrap()).join("\n");
            finding["level"] == level && words.iter().all(|words| text.contains(words))
        };
        wait_until(&format!("a finding with {words:?}"), || {
            self.json(&["status"])["findings"].as_array().unwrap().iter().any(is_it)
        });
    }

    /// What `streams` says of one, or null.
    pub fn stream(&self, stream: &str) -> Value {
        let all = self.json(&["streams"]);
        all.as_array().unwrap().iter().find(|entry| entry["stream"] == stream).cloned().unwrap_or_default()
    }

    /// Appends these JSON records to a stream, which is made if it is missing, and gives the status.
    pub fn post_json(&self, stream: &str, records: &str) -> u16 {
        let request = self.request(Method::POST, &format!("/v1/stream/{stream}?create=true")).body(records.to_owned());
        request.header("content-type", "application/json").send().unwrap().status().as_u16()
    }

    /// The committed version of a stream here, or 0.
    pub fn version(&self, stream: &str) -> u64 {
        self.get(&format!("/v1/records/{stream}?limit=0"))["version"].as_u64().unwrap_or(0)
    }

    pub fn refusals(&self, reason: &str) -> u64 {
        self.metric(&format!("tidepost_refused_total{{reason=\"{reason}\"}}")).unwrap_or(0.0) as u64
    }

    /// Appends bytes to a binary stream, which is made if it is missing, and gives the status.
    pub fn post_bytes(&self, stream: &str, body: Vec<u8>, waits: bool) -> u16 {
        let request = self.request(Method::POST, &format!("/v1/stream/{stream}?create=true")).body(body);
        let request = request
            .header("content-type", "application/octet-stream")
            .header("prefer", if waits { "" } else { "respond-async" });
        request.send().unwrap().status().as_u16()
    }

    /// The value of one series, which is written as in the scrape.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let scrape = self.anonymous(Method::GET, "metrics", "/metrics").send().unwrap().text().unwrap();
        scrape.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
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

/// A file that nobody locks is from a run that has ended, and another test may have its ports by now.
fn listening(dir: &Path, listener: &str) -> Option<SocketAddr> {
    let file = fs::File::open(dir.join("listening.json")).ok().filter(|file| file.try_lock_shared().is_err())?;
    let addresses: Value = serde_json::from_str(&std::io::read_to_string(file).ok()?).ok()?;
    addresses[listener].as_str()?.parse().ok()
}

/// After SIGSTOP it waits until every thread has stopped. On a busy machine the others run on until one has taken it.
fn send(process: &Child, signal: Signal) {
    let id = Pid::from_child(process);
    kill_process(id, signal).unwrap();
    if signal == Signal::STOP {
        waitid(WaitId::Pid(id), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    }
}
