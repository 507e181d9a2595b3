//! The process group of one tenure: the [guard](super::guard) that leads it, the command, and all that the command starts.

use std::io::{self, IsTerminal, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::{Instant, timeout_at};

use super::guard::{Deadlines, RAN_OUT};
use crate::cli::args::RoleRun;

/// The parts of the lease after which the command gets SIGTERM and SIGKILL. The rest is for clocks that drift.
const TERMINATE_AFTER: f64 = 0.7;
const KILL_AFTER: f64 = 0.9;

pub(super) struct Group {
    /// It is not reaped before the group has been killed, so the group's id cannot be another's by then.
    guard: Child,
    id: Pid,
    orders: ChildStdin,
    reports: ChildStdout,
    /// Later than the moment from which the guard counts, so the guard is never late.
    origin: Instant,
    lease: Duration,
    renewed_at: Instant,
    /// The command and its descendants inherit it, so the guard sees it end with the last of them.
    lifeline: PipeWriter,
    command: Option<Child>,
    command_id: Option<Pid>,
}

impl Group {
    pub(super) async fn new(lease: Duration) -> Result<Self> {
        Self::led_by_a_guard(lease).await.context("could not start the process that guards the command")
    }

    async fn led_by_a_guard(lease: Duration) -> Result<Self> {
        let (mut guard, (watched, lifeline)) = (Command::new(this_program()?), io::pipe()?);
        guard.arg0("tidepost").args(["role", "guard"]).process_group(0);
        let mut guard = guard.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(watched).spawn()?;
        let id = guard.id().and_then(|id| Pid::from_raw(id as i32)).context("it has no id")?;
        let (orders, mut reports) = guard.stdin.take().zip(guard.stdout.take()).context("it has no pipes")?;
        let _ready = reports.read_u8().await?;
        let origin = Instant::now();
        Ok(Self {
            guard,
            id,
            orders,
            reports,
            origin,
            lease,
            renewed_at: origin,
            lifeline,
            command: None,
            command_id: None,
        })
    }

    pub(super) fn terminate_at(&self) -> Instant {
        self.renewed_at + self.lease.mul_f64(TERMINATE_AFTER)
    }

    fn kill_at(&self) -> Instant {
        self.renewed_at + self.lease.mul_f64(KILL_AFTER)
    }

    /// Times the lease from this moment. It fails if the guard has gone, and the group has then had its SIGTERM.
    pub(super) async fn extend(&mut self, renewed_at: Instant) -> io::Result<()> {
        self.renewed_at = renewed_at;
        let (terminate, kill) = (self.terminate_at() - self.origin, self.kill_at() - self.origin);
        let deadlines = Deadlines { terminate, kill, command: self.command_id };
        self.orders
            .write_all(&deadlines.to_bytes())
            .await
            .inspect_err(|_| _ = kill_process_group(self.id, Signal::TERM))
    }

    pub(super) async fn start(&mut self, RoleRun { role, member, command, .. }: &RoleRun, epoch: u64) -> Result<()> {
        let (program, arguments) = command.split_first().context("give a command after --")?;
        let mut command = Command::new(program);
        command.args(arguments).process_group(self.id.as_raw_pid()).env("TIDEPOST_EPOCH", epoch.to_string());
        command.env("TIDEPOST_ROLE", role.as_str()).env("TIDEPOST_MEMBER", member.as_str());
        // A group that is not in the foreground would be stopped for reading from the terminal.
        if io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        fcntl_setfd(&self.lifeline, FdFlags::empty())?;
        let child = command.spawn().with_context(|| {
            format!("could not start {}; check its name, and that it may be executed", program.display())
        })?;
        (self.command_id, self.command) = (child.id().and_then(|id| Pid::from_raw(id as i32)), Some(child));
        // If the guard has gone, the next renewal finds that out.
        let _ = self.extend(self.renewed_at).await;
        Ok(())
    }

    pub(super) async fn exited(&mut self) {
        if let Some(command) = &mut self.command {
            let _ = command.wait().await;
        }
    }

    /// Has the group terminated, and kills what is left of it. Gives the status of a command that was started, and
    /// whether the guard had found the lease run out.
    pub(super) async fn end(self) -> Result<(Option<ExitStatus>, bool)> {
        let (kill_at, Self { mut guard, id, orders, mut reports, lifeline, mut command, command_id, .. }) =
            (self.kill_at(), self);
        // The guard sends the SIGTERM, so that the command gets only one.
        drop(orders);
        if let Some(command) = &mut command {
            let _ = timeout_at(kill_at, command.wait()).await;
            // It may have moved to a group of its own.
            let _ = command.start_kill();
        }
        drop(lifeline);
        let mut reported = Vec::new();
        let _ = timeout_at(kill_at, reports.read_to_end(&mut reported)).await;
        command_id.into_iter().chain([id]).for_each(|group| _ = kill_process_group(group, Signal::KILL));
        reports.read_to_end(&mut reported).await?;
        guard.wait().await?;
        let status = OptionFuture::from(command.as_mut().map(Child::wait)).await.transpose()?;
        Ok((status, reported.contains(&RAN_OUT)))
    }
}

/// Where the system has it, a name that still works after an upgrade has replaced the file.
fn this_program() -> io::Result<PathBuf> {
    let link = Path::new("/proc/self/exe");
    if link.exists() { Ok(link.into()) } else { std::env::current_exe() }
}
