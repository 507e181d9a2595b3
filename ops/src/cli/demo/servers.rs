//! The demo's servers, each a real process with a directory of its own, and links that can be cut.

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

const PATIENCE: Duration = Duration::from_secs(60);
const ANY_PORT: &str = "127.0.0.1:0";

pub(super) struct Actor {
    pub(super) name: &'static str,
    pub(super) home: Home,
    program: PathBuf,
    process: Option<Child>,
}

impl Actor {
    pub(super) async fn init(root: &Path, name: &'static str) -> Result<Self> {
        let actor =
            Self { name, home: Home::new(root.join(name), None), program: std::env::current_exe()?, process: None };
        actor
            .run(&["init", "--name", name, "--listen", ANY_PORT, "--api", ANY_PORT, "--metrics", ANY_PORT], "")
            .await?;
        Ok(actor)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--dir").arg(&self.home.dir).args(arguments).kill_on_drop(true);
        command
    }

    /// Runs a command with this input, and gives what it printed.
    pub(super) async fn run(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut child =
            self.command(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        child.stdin.take().context("there is a pipe")?.write_all(input.as_bytes()).await?;
        let output = child.wait_with_output().await?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`tidepost {}` failed at {}: {said}", arguments.join(" "), self.name);
        Ok(String::from_utf8(output.stdout)?)
    }

    pub(super) async fn start(&mut self) -> Result<()> {
        let log_file = self.home.dir.join("serve.log");
        let log = std::fs::OpenOptions::new().create(true).append(true).open(&log_file)?;
        let mut serve = self.command(&["serve", "--set", "link.redial_max=500ms"]);
        let process = self.process.insert(serve.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()?);
        while self.home.addresses().is_none() {
            if process.try_wait()?.is_some() {
                bail!("{} did not start: {}", self.name, std::fs::read_to_string(&log_file)?);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// `kill -9`.
    pub(super) async fn kill(&mut self) -> Result<()> {
        match self.process.take() {
            Some(mut process) => Ok(process.kill().await?),
            None => Ok(()),
        }
    }

    pub(super) async fn wait_until(&self, what: &str, holds: impl Fn(&StatusBody) -> bool) -> Result<StatusBody> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            let status = serde_json::from_str(&self.run(&["status", "--json"], "").await?)?;
            if holds(&status) {
                return Ok(status);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        bail!("{} waited a minute for {what}", self.name)
    }
}

/// A port that leads to a server's link listener, wherever that is now.
pub(super) struct Cable {
    pub(super) address: String,
    is_cut: watch::Sender<bool>,
}

impl Cable {
    pub(super) async fn to(server: &Actor) -> Result<Self> {
        let (listener, home, is_cut) =
            (TcpListener::bind(ANY_PORT).await?, server.home.clone(), watch::Sender::new(false));
        let cable = Self { address: listener.local_addr()?.to_string(), is_cut: is_cut.clone() };
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let Some(link) = home.addresses().and_then(|addresses| addresses.link) else { continue };
                let mut is_cut = is_cut.subscribe();
                tokio::spawn(async move {
                    let carry =
                        async { tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(link).await?).await };
                    tokio::select! {
                        biased;
                        _ = is_cut.wait_for(|is_cut| *is_cut) => {}
                        _ = carry => {}
                    }
                });
            }
        });
        Ok(cable)
    }

    pub(super) fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}
