//! `tidepost invite` and `tidepost join`, which make two servers each other's peers without their
//! operators exchanging keys. An invite is a secret that works once, for one name, until it
//! expires.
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
use tidepost_wire::ServerName;

use super::common::flags::GrantFlags;
use super::common::prompt::read_invite;
use crate::base::output::{self, tell};
use crate::client::{Call, Client};
use crate::config::{duration_text, parse_address, parse_duration};
use crate::schema::{Invitation, Invited, JoinRequest, PeerChanged};

/// The arguments of `tidepost invite`.
#[derive(Debug, Args)]
pub(super) struct InviteArgs {
    /// The name of the server that is to join
    name: ServerName,
    /// The address at which that server can dial this one
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    address: String,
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
    #[command(flatten)]
    grants: GrantFlags,
}

pub(super) async fn invite(client: &mut Client, args: InviteArgs, json: bool) -> Result<()> {
    let InviteArgs { name, address, grants: GrantFlags { read, append, write }, expires } = args;
    let expires = duration_text(expires);
    let invitation =
        Invitation { name, address, read, append, write, expires: Some(expires.clone()) };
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
    let must = if client.is_offline() { "be running, and answer" } else { "answer" };
    tell!("this server must then {must} at {}", invitation.address);
    Ok(())
}

pub(super) async fn join(client: &mut Client, args: JoinArgs, json: bool) -> Result<()> {
    let GrantFlags { read, append, write } = args.grants;
    let request = JoinRequest { invite: read_invite(&args.invite)?, read, append, write };
    let call = Call::new(Method::POST, "/v1/admin/join").json(&request)?;
    let joined: PeerChanged = client.request(call).await?;
    if json {
        return output::json(&joined);
    }
    let next = if client.is_offline() { "; the link comes up once this server runs" } else { "" };
    tell!("joined {}, and each is now the other's peer{next}", joined.peer.name);
    Ok(())
}
