//! `tidepost cluster`.

mod init;
mod join;
mod recover;
mod status;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use axum::http::Method;
use tidepost_wire::MemberName;

pub(super) use self::init::run as init;
pub(super) use self::join::run as join;
pub(super) use self::status::print_members;
use crate::base::failure::{NotDone, WrongUsage};
use crate::base::home::{Home, Lock};
use crate::base::output::{self, listed, tell};
use crate::cli::args::{ClusterCommand, Discarding, MemberFlags};
use crate::cli::stream::confirm;
use crate::client::{Call, Client, LOCK_PATIENCE, OutOfReach, parsed, succeeded};
use crate::cluster::{Member, NOT_A_MEMBER};
use crate::config::Config;
use crate::schema::{ClusterBody, HandedOver, MemberInvited, MemberRemoval};

const STATUS: &str = "/v1/admin/cluster";
const POLL: Duration = Duration::from_millis(25);
/// How long a member that has been given the role gets to take it.
const TAKING_OVER: Duration = Duration::from_secs(30);

pub(super) async fn run(client: &mut Client, command: ClusterCommand, json: bool) -> Result<()> {
    match command {
        ClusterCommand::Status => status::run(client, json).await,
        ClusterCommand::Recover { discarding, .. } => recover::run(client, discarding, json).await,
        ClusterCommand::Invite { member } => invite(running(client)?, member, json).await,
        ClusterCommand::Handover { member } => hand_over(running(client)?, member, json).await,
        ClusterCommand::Remove { member, discarding } => remove(running(client)?, member, discarding, json).await,
        ClusterCommand::Init(_) | ClusterCommand::Join(_) => unreachable!("these need no API"),
    }
}

fn running(client: &mut Client) -> Result<&mut Client> {
    client.check_exists()?;
    if let Some(home) = client.home().filter(|_| !client.finds_it_running()) {
        ensure!(Config::load(home, &[])?.cluster.is_some(), NOT_A_MEMBER);
        bail!("this member is stopped; start it, or run the command on one that is running");
    }
    Ok(client)
}

/// The right to open the data, or `None` if a server has it.
async fn lock_if_stopped(home: &Home) -> Result<Option<Lock>> {
    home.check_exists()?;
    let (began, mut _waiting) = (Instant::now(), None);
    while home.addresses().is_none() {
        if let Some(lock) = home.try_lock()? {
            return Ok(Some(lock));
        }
        ensure!(
            began.elapsed() < LOCK_PATIENCE,
            "another tidepost command has {} open; wait for it",
            home.dir.display()
        );
        _waiting = Some(home.queue_up()?);
        tokio::time::sleep(POLL).await;
    }
    Ok(None)
}

/// The member that the command is for, if it is stopped. It claims nothing, and must be stopped again.
async fn open_if_stopped(client: &Client) -> Result<Option<Arc<Member>>> {
    let Some(home) = client.home() else { return Ok(None) };
    let Some(lock) = lock_if_stopped(home).await? else { return Ok(None) };
    let config = Config::load(home, &[])?;
    Member::open((home.clone(), lock.into()), (config, Vec::new()), None, Arc::new(|_| {})).await.map(Some)
}

/// What `[cluster]` says of a member with these flags.
fn own_settings(member: &MemberName, flags: &MemberFlags) -> Result<Vec<(&'static str, Option<String>)>> {
    let MemberFlags { cluster_listen, advertise, api_url } = flags;
    ensure!(
        advertise.is_some() || !cluster_listen.ip().is_unspecified(),
        WrongUsage(format!(
            "the other members cannot dial {cluster_listen}; listen on one address, or give the one that they can dial as --advertise HOST:PORT"
        ))
    );
    Ok(vec![
        ("member", Some(member.to_string())),
        ("listen", Some(cluster_listen.to_string())),
        ("advertise", advertise.clone()),
        ("api_url", api_url.clone()),
    ])
}

async fn invite(client: &mut Client, member: MemberName, json: bool) -> Result<()> {
    let invited: MemberInvited = client.post(format!("{STATUS}/invites?member={member}")).await?;
    output::secret(&invited.invite, &invited, json)?;
    if json {
        return Ok(());
    }
    tell!("keep this secret, since it gives the server's key to whoever runs `tidepost cluster join INVITE` with it");
    tell!("it works once, within an hour, and only until this coordinator stops");
    Ok(())
}

async fn hand_over(client: &mut Client, to: Option<MemberName>, json: bool) -> Result<()> {
    let query = to.map_or(String::new(), |member| format!("?member={member}"));
    let mut handed: HandedOver = client.post(format!("{STATUS}/handover{query}")).await?;
    let Ok(successor) = tokio::time::timeout(TAKING_OVER, successor(client)).await else {
        let HandedOver { from, coordinator } = handed;
        return Err(NotDone(format!(
            "{from} has given the role to {coordinator}, which does not serve yet; see `tidepost cluster status`"
        ))
        .into());
    };
    let (wanted, successor) = (handed.coordinator, successor?);
    ensure!(
        successor == wanted,
        NotDone(format!(
            "{wanted} did not take the role, and {successor} has; see `tidepost cluster status` on {wanted}"
        ))
    );
    handed.coordinator = successor;
    match json {
        true => output::json(&handed)?,
        false => tell!("{} is the coordinator, and {} a standby", handed.coordinator, handed.from),
    }
    Ok(())
}

/// Waits until the member that gave the role up has heard of the next coordinator, and until that one answers.
async fn successor(client: &mut Client) -> Result<MemberName> {
    client.follows = false;
    let successor = loop {
        let status: ClusterBody = client.get(STATUS).await?;
        match status.coordinator.filter(|_| status.hears_coordinator) {
            Some(successor) => break successor,
            None => tokio::time::sleep(POLL).await,
        }
    };
    client.follows = true;
    match client.send_patiently(Call::new(Method::GET, "/v1/admin/status")).await {
        Err(error) if error.is::<OutOfReach>() => {
            tell!("{successor} has the role; whether it serves yet cannot be seen from here")
        }
        answer => succeeded(&answer?)?,
    }
    Ok(successor)
}

async fn remove(client: &mut Client, member: MemberName, discarding: Discarding, json: bool) -> Result<()> {
    let call = |dry_run| Call::new(Method::DELETE, format!("{STATUS}/members?member={member}&dry_run={dry_run}"));
    let left =
        |removal: &MemberRemoval| format!("the member {member}, which leaves {} in sync", listed(&removal.in_sync));
    if discarding.asks() {
        let removal = parsed(&client.send(call(true)).await?)?;
        confirm(client, &format!("remove {}?", left(&removal))).await?;
    }
    let removal = parsed(&client.send(call(discarding.dry_run)).await?)?;
    match discarding.dry_run {
        _ if json => output::json(&removal)?,
        true => output::line(format_args!("would remove {}", left(&removal)))?,
        false => {
            tell!("removed {}", left(&removal));
            tell!(
                "its directory still holds the server's key and tokens; delete it, or else run `tidepost key rotate` and replace admin.token"
            );
        }
    }
    Ok(())
}
