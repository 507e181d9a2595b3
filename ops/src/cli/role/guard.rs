//! The process that leads a command's group, and ends that group in time even if `role run` is killed or frozen.
//!
//! It reads deadlines from its standard input. When the first of the latest two passes, or the input ends, the group
//! gets SIGTERM. At the second it gets SIGKILL, the guard included. That comes sooner if the lifeline ends: a pipe
//! that `role run` and all of the command hold open, and that the guard has in the place of standard error.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal, getpgrp, getpid, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout_at};

use crate::base::failure::WrongUsage;
use crate::base::output;

/// What it writes once its clock has started, and before a SIGTERM that nobody asked for.
const READY: u8 = b'.';
pub(super) const RAN_OUT: u8 = b'!';

/// Counted from the guard's start, so that an order that is delayed gives no more time.
#[derive(Clone, Copy)]
pub(super) struct Deadlines {
    pub(super) terminate: Duration,
    pub(super) kill: Duration,
    /// Once it has started. It may make a group of its own under this id, as `timeout` does, which is ended too.
    pub(super) command: Option<Pid>,
}

impl Deadlines {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let times = [self.terminate, self.kill].map(|time| (time.as_millis() as u64).to_be_bytes()).concat();
        [&times[..], &self.command.map_or(0, Pid::as_raw_pid).to_be_bytes()].concat()
    }

    async fn read(orders: &mut pipe::Receiver) -> io::Result<Self> {
        let mut time = async || orders.read_u64().await.map(Duration::from_millis);
        let (terminate, kill) = (time().await?, time().await?);
        Ok(Self { terminate, kill, command: Pid::from_raw(orders.read_i32().await?.max(0)) })
    }

    fn signal(self, signal: Signal) -> rustix::io::Result<()> {
        self.command.inspect(|command| _ = kill_process_group(*command, signal));
        kill_process_group(getpid(), signal)
    }
}

pub(super) async fn run() -> Result<()> {
    let reader = |pipe: BorrowedFd| pipe.try_clone_to_owned().and_then(pipe::Receiver::from_owned_fd).ok();
    let pipes = (getpgrp() == getpid()).then(|| Some((reader(io::stderr().as_fd())?, reader(io::stdin().as_fd())?)));
    let Some((mut lifeline, mut orders)) = pipes.flatten() else {
        return Err(WrongUsage("only `tidepost role run` starts this; use that".into()).into());
    };
    // It outlives what it sends to its own group, and what the command does.
    let _ignored = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    let origin = Instant::now();
    output::bytes(&[READY])?;
    let Ok(mut deadlines) = Deadlines::read(&mut orders).await else { return Ok(()) };
    loop {
        match timeout_at(origin + deadlines.terminate, Deadlines::read(&mut orders)).await {
            Ok(Ok(later)) => deadlines = later,
            Ok(Err(_ended)) => break,
            Err(_ran_out) => break drop(output::bytes(&[RAN_OUT])),
        }
    }
    let _ = deadlines.signal(Signal::TERM);
    let _ = timeout_at(origin + deadlines.kill, tokio::io::copy(&mut lifeline, &mut tokio::io::sink())).await;
    Ok(deadlines.signal(Signal::KILL)?)
}
