//! `tidepost peer add`, `remove` and `retry`.

use std::io::IsTerminal;

use anyhow::Result;
use axum::http::Method;
use tidepost_replicator::Mode;
use tidepost_wire::ServerName;

use super::change::confirm;
use crate::api::shapes::{PeerEntry, Removal};
use crate::cli::{PeerAdd, PeerRemove};
use crate::client::{Call, Client, parsed};
use crate::output::{self, count, tell};

pub(super) async fn add(client: &mut Client, peer: PeerAdd, json: bool) -> Result<()> {
    let PeerAdd { name, key, address, read, append, write, follow } = peer;
    let peer = PeerEntry { name, key: key.to_string(), address, read, append, write, follow };
    let call = Call::new(Method::POST, "/v1/admin/peers").body("application/json", serde_json::to_vec(&peer)?);
    let is_new: bool = parsed(&client.send(call).await?)?;
    let has_grants = [&peer.read, &peer.append, &peer.write].iter().any(|patterns| !patterns.is_empty());
    match (is_new, has_grants) {
        _ if json => output::json(&peer)?,
        (false, _) => tell!("{} is a peer already, with these settings", peer.name),
        (true, true) => tell!("added the peer {}", peer.name),
        (true, false) => tell!("added the peer {}, with no grant on the streams hosted here", peer.name),
    }
    Ok(())
}

pub(super) async fn remove(
    client: &mut Client,
    PeerRemove { name, force, dry_run, yes }: PeerRemove,
    json: bool,
) -> Result<()> {
    let call =
        |dry_run| Call::new(Method::DELETE, format!("/v1/admin/peers?peer={name}&force={force}&dry_run={dry_run}"));
    let mut removal: Removal = parsed(&client.send(call(true)).await?)?;
    let letters = |removal: &Removal| match removal.dead_letters {
        0 => String::new(),
        deltas => format!(", with {} kept as dead letters whose outcome is unknown", count(deltas, "queued delta")),
    };
    if !dry_run {
        if removal.dead_letters > 0 && !yes && std::io::stdin().is_terminal() {
            confirm(client, &format!("remove {name}{}?", letters(&removal))).await?;
        }
        client.open_for(Mode::Offline).await?;
        removal = parsed(&client.send(call(false)).await?)?;
    }
    match dry_run {
        _ if json => output::json(&removal)?,
        true => output::line(format_args!("would remove the peer {name}{}", letters(&removal)))?,
        false => tell!("removed the peer {name}{}", letters(&removal)),
    }
    Ok(())
}

pub(super) async fn retry(client: &mut Client, name: &ServerName, json: bool) -> Result<()> {
    client.post::<()>(format!("/v1/admin/retry?peer={name}")).await?;
    anyhow::ensure!(
        !client.is_offline(),
        "the server is stopped; start it, or run `tidepost queue drain --peer {name}`"
    );
    if json {
        return output::json(&serde_json::json!({ "name": name }));
    }
    tell!("trying {name} now; `tidepost status` shows the link");
    Ok(())
}
