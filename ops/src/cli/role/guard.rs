//! `tidepost role guard`, the watchdog process that leads the process group of `role run`'s
//! command. The role is a named lock with a lease, and the guard ends the group before that lease
//! can pass to another worker, even if `role run` is killed or frozen.
//!
//! The guard reads [`Deadlines`] from its standard input. When the latest `terminate` passes, or
//! the input ends, the group gets SIGTERM. At `kill` it gets SIGKILL, the guard included. That
//! comes sooner if the *lifeline* closes, which is a pipe that `role run` and all of the command's
//! processes hold open, and that the guard has in place of standard error.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal, getpgrp, getpid, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout_at};

use crate::base::failure::WrongUsage;
use crate::base::output;

/// The byte that the guard writes once its clock has started.
const READY: u8 = b'.';
/// The byte that the guard writes before it terminates the group for want of a renewal.
pub(super) const LEASE_RAN_OUT: u8 = b'!';

/// When the guard is to end the group. The times count from the guard's start, so a message that is
/// delayed gives no more time.
#[derive(Clone, Copy)]
pub(super) struct Deadlines {
    /// When to send SIGTERM.
    pub(super) terminate: Duration,
    /// When to send SIGKILL.
    pub(super) kill: Duration,
    /// The command's process id, once it has started. The command may make a group of its own under
    /// this id, as `timeout` does, and that group is signalled too.
    pub(super) command: Option<Pid>,
}

impl Deadlines {
    /// Both times in milliseconds and then the process id, or 0 for none, all big-endian.
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.extend((self.terminate.as_millis() as u64).to_be_bytes());
        bytes.extend((self.kill.as_millis() as u64).to_be_bytes());
        bytes.extend(self.command.map_or(0, Pid::as_raw_pid).to_be_bytes());
        bytes
    }

    async fn read(input: &mut pipe::Receiver) -> io::Result<Self> {
        let terminate = Duration::from_millis(input.read_u64().await?);
        let kill = Duration::from_millis(input.read_u64().await?);
        let command = Pid::from_raw(input.read_i32().await?.max(0));
        Ok(Self { terminate, kill, command })
    }

    /// Signals the command's own group, if it has made one, and then the guard's.
    fn signal_all(self, signal: Signal) -> rustix::io::Result<()> {
        if let Some(command) = self.command {
            let _ = kill_process_group(command, signal);
        }
        kill_process_group(getpid(), signal)
    }
}

/// The pipes that `role run` gives a guard.
struct Pipes {
    lifeline: pipe::Receiver,
    deadlines: pipe::Receiver,
}

impl Pipes {
    /// `None` unless this process leads its own group and has both pipes, as `role run` starts it.
    fn of_this_process() -> Option<Self> {
        if getpgrp() != getpid() {
            return None;
        }
        Some(Self { lifeline: as_pipe(io::stderr())?, deadlines: as_pipe(io::stdin())? })
    }
}

fn as_pipe(stream: impl AsFd) -> Option<pipe::Receiver> {
    stream.as_fd().try_clone_to_owned().and_then(pipe::Receiver::from_owned_fd).ok()
}

pub(super) async fn run() -> Result<()> {
    let Some(mut pipes) = Pipes::of_this_process() else {
        return Err(WrongUsage("only `tidepost role run` starts this; use that".into()).into());
    };
    // The guard must outlive the signals that it, or the command, sends to their common group.
    let _ignored = [
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::hangup())?,
    ];
    let started_at = Instant::now();
    output::bytes(&[READY])?;
    // With no first deadlines, the role was never won and there is no command to end.
    let Ok(mut deadlines) = Deadlines::read(&mut pipes.deadlines).await else { return Ok(()) };
    loop {
        let next = Deadlines::read(&mut pipes.deadlines);
        match timeout_at(started_at + deadlines.terminate, next).await {
            Ok(Ok(later)) => deadlines = later,
            Ok(Err(_input_ended)) => break,
            Err(_elapsed) => {
                let _ = output::bytes(&[LEASE_RAN_OUT]);
                break;
            }
        }
    }
    let _ = deadlines.signal_all(Signal::TERM);
    let mut nowhere = tokio::io::sink();
    let lifeline_closed = tokio::io::copy(&mut pipes.lifeline, &mut nowhere);
    let _ = timeout_at(started_at + deadlines.kill, lifeline_closed).await;
    Ok(deadlines.signal_all(Signal::KILL)?)
}
