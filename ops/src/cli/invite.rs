//! `tidepost invite` and `tidepost join`, which make two servers each other's peers without their
//! operators exchanging keys. An invite is a secret that works once, for one name, until it
//! expires. With `--replace` it lets a new machine take the place of a peer that has been lost.
//!
//! Both commands are single requests to their own server. For `join`, that server then dials the
//! one that made the invite. The grants that each operator gives say what the other server may do
//! with the streams that the operator's own server hosts: copy them, append to them, or also close
//! and delete them.

use std::time::Duration;

use anyhow::Result;
use axum::http::Method;
use clap::Args;
use tidepost_replicator::Mode;
use tidepost_wire::{Invite, Pattern, Replacement, ServerName};

use super::common::flags::GrantFlags;
use super::common::prompt::read_invite;
use super::common::status::fetch_status;
use super::init;
use crate::base::home::Home;
use crate::base::output::{self, plain_line, tell};
use crate::base::wording::listed;
use crate::client::{Call, Client};
use crate::config::{Config, duration_text, parse_address, parse_duration};
use crate::schema::{Invitation, Invited, JoinRequest, PeerChanged, PeerEntry};

/// The arguments of `tidepost invite`.
#[derive(Debug, Args)]
pub(super) struct InviteArgs {
    /// The name of the server that is to join
    name: ServerName,
    /// The address at which that server can dial this one
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    #[arg(required_unless_present = "replace")]
    address: Option<String>,
    /// Let a new machine take the place of the peer NAME, which keeps its grants here
    #[arg(long, conflicts_with_all = ["read", "append", "write"])]
    replace: bool,
    #[command(flatten)]
    grants: GrantFlags,
    /// How long the invite can be used
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    expires: Duration,
}

/// The arguments of `tidepost join`.
#[derive(Debug, Args)]
pub(super) struct JoinArgs {
    /// What `tidepost invite` printed at the other server, or - for standard input. Spaces and line
    /// breaks do not matter
    #[arg(required = true)]
    invite: Vec<String>,
    /// When replacing a server: do not dial the inviter, and print the command to run there
    #[arg(long)]
    no_dial: bool,
    #[command(flatten)]
    grants: GrantFlags,
}

pub(super) async fn invite(client: &mut Client, args: InviteArgs, json: bool) -> Result<()> {
    let InviteArgs { name, address, replace, grants: GrantFlags { read, append, write }, expires } =
        args;
    let expires = duration_text(expires);
    let invitation =
        Invitation { name, address, replace, read, append, write, expires: Some(expires.clone()) };
    client.open_for(Mode::Offline).await?;
    let call = Call::new(Method::POST, "/v1/admin/invites").json(&invitation)?;
    let invited: Invited = client.request(call).await?;
    output::secret(&invited.invite, &invited, json)?;
    if json {
        return Ok(());
    }
    tell!(
        "give this only to the operator of {}, who runs `tidepost join INVITE`; it works once, \
         within {expires}",
        invitation.name
    );
    let Invite { address, guest, replacement, .. } = invited.invite.parse()?;
    if address.is_empty() {
        tell!(
            "it has no --address, so unless {guest} has one for this server, `join` prints a \
             command to run here"
        );
    } else {
        let must = if client.is_offline() { "be running, and answer" } else { "answer" };
        tell!("this server must then {must} at {address}");
    }
    if replacement.is_some() {
        tell!(
            "the old key works until then; if it may have been stolen, run `tidepost peer hold \
             {guest}` now, and release it afterwards"
        );
    }
    Ok(())
}

pub(super) async fn join(client: &mut Client, args: JoinArgs, json: bool) -> Result<()> {
    let JoinArgs { invite, no_dial, grants: GrantFlags { read, append, write } } = args;
    let invite = read_invite(&invite)?;
    // It is left to the server to refuse text that is no invite.
    let replacing = invite.parse::<Invite>().ok().filter(|invite| invite.replacement.is_some());
    if let Some(Invite { inviter, guest, replacement: Some(replacement), .. }) = &replacing {
        if let Some(home) = client.home() {
            init::complete(home, guest)?;
        }
        show_former_keys(inviter, guest, replacement);
        if let Some(home) = client.home() {
            warn_of_what_stays_lost(home, replacement)?;
        }
        client.open_for(Mode::Offline).await?;
    }
    let request = JoinRequest { invite, no_dial, read, append, write };
    let call = Call::new(Method::POST, "/v1/admin/join").json(&request)?;
    let joined: PeerChanged = client.request(call).await?;
    if json {
        return output::json(&joined);
    }
    if replacing.is_some() {
        return report_replacement(client, &joined).await;
    }
    let next = if client.is_offline() { "; the link comes up once this server runs" } else { "" };
    tell!("joined {}, and each is now the other's peer{next}", joined.peer.name);
    Ok(())
}

/// Shows the keys for which the operator vouches by joining.
fn show_former_keys(inviter: &ServerName, guest: &ServerName, replacement: &Replacement) {
    tell!(
        "{inviter} says that {guest} had these keys; the history that they signed is taken back:"
    );
    for key in &replacement.former_keys {
        tell!("  {key}");
    }
}

/// Warns of what the lost server had decided about its history, and no peer can give back.
fn warn_of_what_stays_lost(home: &Home, replacement: &Replacement) -> Result<()> {
    if Config::load(home, &[])?.node.retention.is_empty() {
        tell!(
            "warning: this server has no retention rules, so it takes back all that its peers \
             hold; if the lost one had any, put them in tidepost.toml before it starts"
        );
    }
    // Peers keep the record of a server's trims encrypted under a secret derived from its key.
    if !replacement.former_keys.contains(&home.key()?.public()) {
        tell!(
            "warning: the key is new, so records that `tidepost trim` had removed come back if a \
             peer has them; trim them again after the recovery"
        );
    }
    Ok(())
}

/// Says what the inviter may do here, and what is left to do before the server orders writes.
async fn report_replacement(client: &mut Client, joined: &PeerChanged) -> Result<()> {
    let PeerEntry { name: inviter, read, append, write, .. } = &joined.peer;
    let list = |patterns: &[Pattern]| match patterns {
        [] => "nothing".into(),
        _ => {
            plain_line(&listed(&Vec::from_iter(patterns.iter().map(Pattern::as_str)))).into_owned()
        }
    };
    tell!(
        "joined {inviter}, which may read {}, append to {} and write {} here",
        list(read),
        list(append),
        list(write)
    );
    for warning in &joined.warnings {
        tell!("warning: {warning}");
    }
    let recovery = fetch_status(client).await?.recovering;
    if let Some(recovery) = recovery.filter(|recovery| !recovery.awaited.is_empty()) {
        tell!(
            "writes to the streams hosted here are queued until this server has compared with {}",
            listed(&recovery.awaited)
        );
    }
    let start = if client.is_offline() { "`tidepost serve`, and then " } else { "" };
    tell!("next: {start}`tidepost status`, which gives any command that another server needs");
    Ok(())
}
