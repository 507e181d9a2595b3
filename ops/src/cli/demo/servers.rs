//! The servers and the network of `tidepost demo`: real child processes, each with a directory of
//! its own, and proxies between them whose connections can be cut.
//!
//! Everything listens on a free port on loopback. The servers are driven only through the command
//! line, as a user would drive them, and are killed when they are dropped.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use crate::base::home::Home;
use crate::schema::StatusBody;

/// How long the demo waits for a server to reach a state. The error for it says "a minute".
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
/// The address that has the system choose a free port on loopback.
const ANY_PORT: &str = "127.0.0.1:0";

/// One of the demo's servers.
pub(super) struct DemoServer {
    pub(super) name: &'static str,
    pub(super) home: Home,
    /// The path of this program.
    program: PathBuf,
    /// The `tidepost serve` process, while it runs.
    process: Option<Child>,
}

impl DemoServer {
    /// Makes the server's directory under `root`, and does not start it.
    pub(super) async fn init(root: &Path, name: &'static str) -> Result<Self> {
        let home = Home::new(root.join(name), None);
        let server = Self { name, home, program: std::env::current_exe()?, process: None };
        server
            .run(&[
                "init",
                "--name",
                name,
                "--listen",
                ANY_PORT,
                "--api",
                ANY_PORT,
                "--metrics",
                ANY_PORT,
            ])
            .await?;
        Ok(server)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--dir").arg(&self.home.dir).args(arguments).kill_on_drop(true);
        command
    }

    /// Runs a `tidepost` command on this server, and gives what it printed.
    pub(super) async fn run(&self, arguments: &[&str]) -> Result<String> {
        self.run_with_input(arguments, "").await
    }

    /// Runs a `tidepost` command on this server with this standard input, and gives what it
    /// printed.
    pub(super) async fn run_with_input(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut child = self
            .command(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        child.stdin.take().context("there is a pipe")?.write_all(input.as_bytes()).await?;
        let output = child.wait_with_output().await?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`tidepost {}` failed at {}: {said}",
            arguments.join(" "),
            self.name
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Starts the server, and waits until it listens.
    pub(super) async fn start(&mut self) -> Result<()> {
        let log_file = self.home.dir.join("serve.log");
        let log = std::fs::OpenOptions::new().create(true).append(true).open(&log_file)?;
        let mut serve = self.command(&["serve", "--set", "link.redial_max=500ms"]);
        let process = self
            .process
            .insert(serve.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()?);
        while self.home.addresses().is_none() {
            if process.try_wait()?.is_some() {
                bail!("{} did not start: {}", self.name, std::fs::read_to_string(&log_file)?);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Ends the server with SIGKILL, if it runs.
    pub(super) async fn kill(&mut self) -> Result<()> {
        if let Some(mut process) = self.process.take() {
            process.kill().await?;
        }
        Ok(())
    }

    /// Gives the first status for which `holds` is true. `what` names the wait in the error.
    pub(super) async fn wait_until(
        &self,
        what: &str,
        holds: impl Fn(&StatusBody) -> bool,
    ) -> Result<StatusBody> {
        let began = Instant::now();
        while began.elapsed() < WAIT_TIMEOUT {
            let status = serde_json::from_str(&self.run(&["status", "--json"]).await?)?;
            if holds(&status) {
                return Ok(status);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        bail!("{} waited a minute for {what}", self.name)
    }
}

/// A TCP proxy to a server's port for peers. It keeps its own address when that server restarts on
/// another port.
pub(super) struct Proxy {
    pub(super) address: String,
    is_cut: watch::Sender<bool>,
}

impl Proxy {
    pub(super) async fn to(server: &DemoServer) -> Result<Self> {
        let listener = TcpListener::bind(ANY_PORT).await?;
        let home = server.home.clone();
        let is_cut = watch::Sender::new(false);
        let proxy = Self { address: listener.local_addr()?.to_string(), is_cut: is_cut.clone() };
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let Some(link) = home.addresses().and_then(|addresses| addresses.link) else {
                    continue;
                };
                let mut is_cut = is_cut.subscribe();
                tokio::spawn(async move {
                    let forward = async {
                        let mut far = TcpStream::connect(link).await?;
                        tokio::io::copy_bidirectional(&mut near, &mut far).await
                    };
                    tokio::select! {
                        biased;
                        _ = is_cut.wait_for(|is_cut| *is_cut) => {}
                        _ = forward => {}
                    }
                });
            }
        });
        Ok(proxy)
    }

    /// Closes every connection, and each new one, until [`Proxy::mend`].
    pub(super) fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    pub(super) fn mend(&self) {
        self.is_cut.send_replace(false);
    }
}
