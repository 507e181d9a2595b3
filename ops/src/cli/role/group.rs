//! The process group in which `tidepost role run` runs its command while it holds a role, which is
//! a named lock with a lease.
//!
//! The group has the [guard](super::guard), a watchdog process, as its leader, then the command,
//! and all that the command starts. This file starts them, and sends the guard new deadlines at
//! each renewal of the lease. Without a renewal the group gets SIGTERM and then SIGKILL, both
//! before the lease ends.

use std::io::{self, IsTerminal, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::{Instant, timeout_at};

use super::guard::{Deadlines, LEASE_RAN_OUT};
use super::run::RunArgs;

/// The part of the lease after which the group gets SIGTERM.
const TERMINATE_AFTER: f64 = 0.7;
/// The part of the lease after which the group gets SIGKILL. The rest allows for clocks that drift.
const KILL_AFTER: f64 = 0.9;

/// A process group with a running guard, and with the command once that has been started.
pub(super) struct Group {
    /// The guard is not reaped before the group has been killed, so that the group's id cannot have
    /// passed to another process by then.
    guard: Child,
    /// The id of the group, which is the guard's process id.
    id: Pid,
    /// The pipe on which the guard gets its deadlines. Closing it has the group terminated.
    to_guard: ChildStdin,
    from_guard: ChildStdout,
    /// The moment from which deadlines are counted. The guard counts from an earlier one, so it
    /// acts early and never late.
    clock_start: Instant,
    lease: Duration,
    /// When the current lease began.
    renewed_at: Instant,
    /// A pipe that the command and its descendants inherit, and that nobody writes to. The guard
    /// sees it close when the last of them has exited.
    lifeline: PipeWriter,
    command: Option<Child>,
    /// The command's process id, which `command` no longer gives once it has been reaped.
    command_id: Option<Pid>,
}

/// How a group has ended.
pub(super) struct Ended {
    /// The command's exit status, or `None` if it was never started.
    pub(super) status: Option<ExitStatus>,
    /// Whether the guard terminated the group by itself, because no renewal came in time.
    pub(super) lease_ran_out: bool,
}

impl Group {
    /// Starts a guard, in a new group.
    pub(super) async fn new(lease: Duration) -> Result<Self> {
        Self::start_guard(lease)
            .await
            .context("could not start the process that guards the command")
    }

    async fn start_guard(lease: Duration) -> Result<Self> {
        let mut launch = Command::new(this_program()?);
        let (watched, lifeline) = io::pipe()?;
        launch.arg0("tidepost").args(["role", "guard"]).process_group(0);
        let mut guard =
            launch.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(watched).spawn()?;
        let id = pid_of(&guard).context("it has no id")?;
        let to_guard = guard.stdin.take().context("it has no pipes")?;
        let mut from_guard = guard.stdout.take().context("it has no pipes")?;
        // The guard's clock has started by the time that it writes this.
        let _ready = from_guard.read_u8().await?;
        let clock_start = Instant::now();
        Ok(Self {
            guard,
            id,
            to_guard,
            from_guard,
            clock_start,
            lease,
            renewed_at: clock_start,
            lifeline,
            command: None,
            command_id: None,
        })
    }

    /// When the group gets SIGTERM, unless the lease is renewed before then.
    pub(super) fn terminate_at(&self) -> Instant {
        self.renewed_at + self.lease.mul_f64(TERMINATE_AFTER)
    }

    fn kill_at(&self) -> Instant {
        self.renewed_at + self.lease.mul_f64(KILL_AFTER)
    }

    /// Tells the guard that the lease now runs from `renewed_at`. If the guard has gone, this sends
    /// the group SIGTERM in its place, and fails.
    pub(super) async fn extend(&mut self, renewed_at: Instant) -> io::Result<()> {
        self.renewed_at = renewed_at;
        let deadlines = Deadlines {
            terminate: self.terminate_at() - self.clock_start,
            kill: self.kill_at() - self.clock_start,
            command: self.command_id,
        };
        let sent = self.to_guard.write_all(&deadlines.to_bytes()).await;
        if sent.is_err() {
            let _ = kill_process_group(self.id, Signal::TERM);
        }
        sent
    }

    /// Starts the command. [`Group::extend`] must have given the guard its deadlines first.
    pub(super) async fn start(&mut self, args: &RunArgs, epoch: u64) -> Result<()> {
        assert!(self.command.is_none(), "a group runs one command");
        let (program, arguments) = args.command.split_first().context("give a command after --")?;
        let mut launch = Command::new(program);
        launch.args(arguments).process_group(self.id.as_raw_pid());
        launch.env("TIDEPOST_EPOCH", epoch.to_string());
        launch.env("TIDEPOST_ROLE", args.role.as_str());
        launch.env("TIDEPOST_MEMBER", args.member.as_str());
        // A group that is not in the foreground would be stopped for reading from the terminal.
        if io::stdin().is_terminal() {
            launch.stdin(Stdio::null());
        }
        // This clears close-on-exec, so that the command inherits the lifeline.
        fcntl_setfd(&self.lifeline, FdFlags::empty())?;
        let command = launch.spawn().with_context(|| {
            format!(
                "could not start {}; check its name, and that it may be executed",
                program.display()
            )
        })?;
        self.command_id = pid_of(&command);
        self.command = Some(command);
        // This gives the guard the command's id. If the guard has gone, the next renewal fails too.
        let _ = self.extend(self.renewed_at).await;
        Ok(())
    }

    /// Waits until the command has exited.
    pub(super) async fn exited(&mut self) {
        if let Some(command) = &mut self.command {
            let _ = command.wait().await;
        }
    }

    /// Has the group terminated, waits for it until the deadline to kill, and kills what is left.
    pub(super) async fn end(self) -> Result<Ended> {
        let kill_at = self.kill_at();
        let Self {
            mut guard, id, to_guard, mut from_guard, lifeline, mut command, command_id, ..
        } = self;
        // The guard sends the SIGTERM, so that the command gets only one.
        drop(to_guard);
        if let Some(command) = &mut command {
            let _ = timeout_at(kill_at, command.wait()).await;
            // The command is killed by its own id too, since it may have left the group.
            let _ = command.start_kill();
        }
        drop(lifeline);
        // The guard's output ends with the guard, which lasts until the lifeline has closed.
        let mut report = Vec::new();
        let _ = timeout_at(kill_at, from_guard.read_to_end(&mut report)).await;
        if let Some(own_group) = command_id {
            let _ = kill_process_group(own_group, Signal::KILL);
        }
        let _ = kill_process_group(id, Signal::KILL);
        from_guard.read_to_end(&mut report).await?;
        guard.wait().await?;
        let status = match &mut command {
            Some(command) => Some(command.wait().await?),
            None => None,
        };
        Ok(Ended { status, lease_ran_out: report.contains(&LEASE_RAN_OUT) })
    }
}

fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

/// The path of this program. Where the system has `/proc`, the path still works after an upgrade
/// has replaced the file.
fn this_program() -> io::Result<PathBuf> {
    let link = Path::new("/proc/self/exe");
    if link.exists() { Ok(link.into()) } else { std::env::current_exe() }
}
