//! `tidepost role run`. The command has ended before the role is released, and before its lease can have passed.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::Result;

use super::candidacy::{Candidacy, Grant};
use super::group::Group;
use crate::base::output::tell;
use crate::base::stderr;
use crate::cli::args::RoleRun;
use crate::cli::common::interruption::Interruptions;
use crate::client::Client;

/// Why the command is to end.
#[derive(PartialEq)]
enum Cause {
    Exited,
    Stopped,
    Lost,
}

/// Gives the status to exit with.
pub(super) async fn run(client: &mut Client, options: &RoleRun) -> Result<i32> {
    // A wait for the reader of standard error would hold up the heartbeats.
    stderr::detach()?;
    client.check_exists()?;
    // Holding a stopped server's data would keep it from starting.
    client.may_open = false;
    let mut stops = Interruptions::catch()?;
    loop {
        let mut candidacy = Candidacy::new(client, options)?;
        let served = serve(&mut candidacy, options, &mut stops).await;
        let left = candidacy.leave().await;
        if let Some(status) = served? {
            if let Err(why) = left {
                tell!("could not leave {}, so the others may have to wait out a lease: {why}", options.role);
            }
            return Ok(status);
        }
    }
}

/// Stands by, and then runs the command. `None` means that the role was lost.
async fn serve(candidacy: &mut Candidacy<'_>, options: &RoleRun, stops: &mut Interruptions) -> Result<Option<i32>> {
    let RoleRun { role, member, .. } = options;
    let mut group = Group::new(options.lease).await?;
    let grant = tokio::select! {
        biased;
        () = stops.next() => return Ok(Some(0)),
        grant = candidacy.stand_by() => grant?,
    };
    if group.extend(grant.sent_at).await.is_err() {
        return Ok(None);
    }
    group.start(options, grant.epoch).await?;
    tell!("{member} holds {role}, in epoch {}", grant.epoch);
    let cause = hold(candidacy, &mut group, grant, stops).await;
    let (status, ran_out) = group.end().await?;
    let cause = cause?;
    if cause == Cause::Lost || (cause == Cause::Exited && ran_out) {
        tell!("{member} has lost {role}, and its command has ended");
        return Ok(None);
    }
    Ok(status.map(as_a_shell_gives_it))
}

async fn hold(
    candidacy: &mut Candidacy<'_>,
    group: &mut Group,
    mut grant: Grant,
    stops: &mut Interruptions,
) -> Result<Cause> {
    loop {
        let runs_out = tokio::time::sleep_until(group.terminate_at());
        let renewed = tokio::select! {
            biased;
            () = stops.next() => return Ok(Cause::Stopped),
            () = group.exited() => return Ok(Cause::Exited),
            () = runs_out => None,
            renewed = candidacy.renew(grant) => renewed?,
        };
        match renewed {
            Some(renewed) if group.extend(renewed.sent_at).await.is_ok() => grant = renewed,
            _ => return Ok(Cause::Lost),
        }
    }
}

fn as_a_shell_gives_it(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}
