//! `tidepost invite` and `join`.

use std::io::{self, Read};

use anyhow::{Context, Result};
use axum::http::Method;
use tidepost_replicator::Mode;

use super::args::{GrantFlags, Invite, Join};
use crate::base::blocking::Blocking;
use crate::base::output::{self, tell};
use crate::base::text;
use crate::client::{Call, Client, parsed};
use crate::config::duration_text;
use crate::schema::{Invitation, Invited, JoinRequest, PeerChanged};

/// No invite comes near this, however it was wrapped.
const INPUT_BYTES: u64 = 64 << 10;

pub(super) async fn invite(client: &mut Client, options: Invite, json: bool) -> Result<()> {
    let Invite { name, address, grants: GrantFlags { read, append, write }, expires } = options;
    let expires = duration_text(expires);
    let invitation = Invitation { name, address, read, append, write, expires: Some(expires.clone()) };
    client.open_for(Mode::Offline).await?;
    let invited: Invited =
        parsed(&client.send(Call::new(Method::POST, "/v1/admin/invites").json(&invitation)?).await?)?;
    output::secret(&invited.invite, &invited, json)?;
    if json {
        return Ok(());
    }
    let Invitation { name, address, .. } = invitation;
    tell!("give this only to the operator of {name}, who runs `tidepost join INVITE`; it works once, within {expires}");
    tell!(
        "this server must then {} at {address}",
        if client.is_offline() { "be running, and answer" } else { "answer" }
    );
    Ok(())
}

/// The invite in these arguments, or on standard input if they are `-`.
pub(super) fn given_invite(words: &[String]) -> Result<String> {
    match words.concat() {
        invite if invite == "-" => {
            let input = text::decoded(Blocking(io::stdin()), None).take(INPUT_BYTES);
            io::read_to_string(input).context("could not read the invite from standard input")
        }
        invite => Ok(invite),
    }
}

pub(super) async fn join(client: &mut Client, Join { invite, grants }: Join, json: bool) -> Result<()> {
    let (GrantFlags { read, append, write }, invite) = (grants, given_invite(&invite)?);
    let call = Call::new(Method::POST, "/v1/admin/join").json(&JoinRequest { invite, read, append, write })?;
    let answer @ PeerChanged { peer, .. } = &parsed(&client.send(call).await?)?;
    if json {
        return output::json(answer);
    }
    let next = if client.is_offline() { "; the link comes up once this server runs" } else { "" };
    tell!("joined {}, and each is now the other's peer{next}", peer.name);
    Ok(())
}
