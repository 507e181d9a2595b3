//! `tidepost role run`, which stands by for a role and runs a command while it holds it. A role is
//! a named lock that a server leases to one worker at a time, and this process is one worker.
//!
//! The command has always ended before the role is released, and before its lease can have passed
//! to another worker. A worker that loses the role stands by again. One whose command exits, or
//! that gets SIGTERM or Ctrl-C, releases the role and exits with the command's status.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tidepost_wire::{MemberName, RoleName};

use super::candidacy::{Candidacy, Lease};
use super::group::Group;
use crate::base::output::tell;
use crate::base::stderr;
use crate::cli::common::interruption::Interruptions;
use crate::client::Client;
use crate::http::streams::roles::parse_lease;

/// The arguments of `tidepost role run`.
#[derive(Debug, Args)]
pub(crate) struct RunArgs {
    /// The role's name. The role is made on first use
    pub(super) role: RoleName,
    /// This worker's name among those that want the role
    #[arg(long, value_name = "NAME")]
    pub(super) member: MemberName,
    /// How long the other workers wait for a holder that has gone silent. At least 1s
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_lease)]
    pub(super) lease: Duration,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    pub(super) command: Vec<OsString>,
}

/// Why a worker stops holding the role.
#[derive(PartialEq)]
enum StopReason {
    CommandExited,
    Interrupted,
    RoleLost,
}

/// Gives the status to exit with.
pub(super) async fn run(client: &mut Client, args: &RunArgs) -> Result<i32> {
    // A wait for the reader of standard error would hold up the heartbeats.
    stderr::detach()?;
    client.check_exists()?;
    // Opening a stopped server's data would keep that server from starting.
    client.may_open_data = false;
    let mut interruptions = Interruptions::catch()?;
    loop {
        let mut candidacy = Candidacy::new(client, args)?;
        let status = stand_by_and_run(&mut candidacy, args, &mut interruptions).await;
        let left = candidacy.leave().await;
        if let Some(status) = status? {
            if let Err(why) = left {
                tell!(
                    "could not leave {}, so the others may have to wait out a lease: {why}",
                    args.role
                );
            }
            return Ok(status);
        }
    }
}

/// Waits for the role, and runs the command until that has ended. Gives the status to exit with, or
/// `None` if the role was lost.
async fn stand_by_and_run(
    candidacy: &mut Candidacy<'_>,
    args: &RunArgs,
    interruptions: &mut Interruptions,
) -> Result<Option<i32>> {
    let RunArgs { role, member, .. } = args;
    let mut group = Group::new(args.lease).await?;
    let lease = tokio::select! {
        biased;
        () = interruptions.next() => return Ok(Some(0)),
        lease = candidacy.stand_by() => lease?,
    };
    // If the guard, the watchdog that leads the group, has gone, nothing would end the command in
    // time. So the role counts as lost.
    if group.extend(lease.sent_at).await.is_err() {
        return Ok(None);
    }
    group.start(args, lease.epoch).await?;
    tell!("{member} holds {role}, in epoch {}", lease.epoch);
    let reason = keep_renewing(candidacy, &mut group, lease, interruptions).await;
    // The group is ended even if renewing has failed.
    let ended = group.end().await?;
    let reason = reason?;
    // A command that the guard ended for want of a renewal did not finish by itself, so its worker
    // stands by again.
    if reason == StopReason::RoleLost
        || (reason == StopReason::CommandExited && ended.lease_ran_out)
    {
        tell!("{member} has lost {role}, and its command has ended");
        return Ok(None);
    }
    Ok(ended.status.map(exit_code))
}

/// Renews the lease and passes each new deadline to the group, until there is a reason to stop.
async fn keep_renewing(
    candidacy: &mut Candidacy<'_>,
    group: &mut Group,
    mut lease: Lease,
    interruptions: &mut Interruptions,
) -> Result<StopReason> {
    loop {
        let runs_out = tokio::time::sleep_until(group.terminate_at());
        let renewed = tokio::select! {
            biased;
            () = interruptions.next() => return Ok(StopReason::Interrupted),
            () = group.exited() => return Ok(StopReason::CommandExited),
            () = runs_out => None,
            renewed = candidacy.renew(lease) => renewed?,
        };
        let Some(renewed) = renewed else { return Ok(StopReason::RoleLost) };
        if group.extend(renewed.sent_at).await.is_err() {
            return Ok(StopReason::RoleLost);
        }
        lease = renewed;
    }
}

/// The status as a shell gives it, which for a signal is 128 plus its number.
fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}
