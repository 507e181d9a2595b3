//! `tidepost peer`.

use anyhow::{Result, ensure};
use axum::http::Method;
use tidepost_replicator::Mode;
use tidepost_wire::ServerName;

use super::args::{Discarding, PeerCommand, PeerFlags, PeerList};
use super::listings;
use super::stream::confirm;
use crate::base::failure::WrongUsage;
use crate::base::output::{self, count, tell};
use crate::client::{Call, Client, parsed};
use crate::config::duration_text;
use crate::schema::{PeerChange, PeerChanged, PeerHold, PeerRemoval, Retried};

pub(super) async fn run(client: &mut Client, command: PeerCommand, json: bool) -> Result<()> {
    match command {
        PeerCommand::Add(peer) => add(client, change(*peer, &[])?, json).await,
        PeerCommand::Set { peer, clear } => set(client, change(*peer, &clear)?, json).await,
        PeerCommand::List => listings::peers(client, json).await,
        PeerCommand::Retry { name } => retry(client, &name, json).await,
        PeerCommand::Hold { name } => set_held(client, &name, true, json).await,
        PeerCommand::Release { name } => set_held(client, &name, false, json).await,
        PeerCommand::Remove { name, force, discarding } => remove(client, &name, force, discarding, json).await,
    }
}

fn change(flags: PeerFlags, clear: &[PeerList]) -> Result<PeerChange> {
    fn list<T>(given: Option<Vec<T>>, is_cleared: bool) -> Result<Option<Vec<T>>> {
        ensure!(!is_cleared || given.is_none(), WrongUsage("a list cannot be both given and cleared".into()));
        Ok(given.or(is_cleared.then(Vec::new)))
    }
    Ok(PeerChange {
        name: flags.name,
        key: flags.key.map(|key| key.to_string()),
        address: list(flags.address, clear.contains(&PeerList::Address))?,
        via: list(flags.via, clear.contains(&PeerList::Via))?,
        relay: (flags.relay || flags.no_relay).then_some(flags.relay),
        read: list(flags.grants.read, clear.contains(&PeerList::Read))?,
        append: list(flags.grants.append, clear.contains(&PeerList::Append))?,
        write: list(flags.grants.write, clear.contains(&PeerList::Write))?,
        follow: list(flags.follow, clear.contains(&PeerList::Follow))?,
        follow_from: flags.follow_from,
        expect_offline: flags.expect_offline.map(duration_text),
    })
}

async fn send(client: &mut Client, method: Method, change: &PeerChange) -> Result<PeerChanged> {
    let answer: PeerChanged = parsed(&client.send(Call::new(method, "/v1/admin/peers").json(change)?).await?)?;
    answer.warnings.iter().for_each(|warning| tell!("warning: {warning}"));
    Ok(answer)
}

async fn add(client: &mut Client, change: PeerChange, json: bool) -> Result<()> {
    let answer @ PeerChanged { peer, changed, .. } = &send(client, Method::POST, &change).await?;
    let has_grants = [&peer.read, &peer.append, &peer.write].iter().any(|patterns| !patterns.is_empty());
    match (changed, has_grants) {
        _ if json => output::json(answer)?,
        (false, _) => tell!("{} is a peer already, with these settings", peer.name),
        (true, true) => tell!("added the peer {}", peer.name),
        (true, false) => tell!("added the peer {}, with no grant on the streams hosted here", peer.name),
    }
    Ok(())
}

async fn set(client: &mut Client, change: PeerChange, json: bool) -> Result<()> {
    let nothing = || WrongUsage("name what to change, as in --read 'orders/*' or --clear write".into());
    ensure!(change.settings().next().is_some(), nothing());
    let answer = send(client, Method::PATCH, &change).await?;
    match answer.changed {
        _ if json => output::json(&answer)?,
        true => tell!("changed the peer {}", change.name),
        false => tell!("{} has these settings already", change.name),
    }
    Ok(())
}

async fn remove(client: &mut Client, name: &ServerName, force: bool, discarding: Discarding, json: bool) -> Result<()> {
    let call =
        |dry_run| Call::new(Method::DELETE, format!("/v1/admin/peers?peer={name}&force={force}&dry_run={dry_run}"));
    let mut removal: PeerRemoval = parsed(&client.send(call(true)).await?)?;
    let letters = |removal: &PeerRemoval| match removal.dead_letters {
        0 => String::new(),
        deltas => format!(", with {} kept as dead letters whose outcome is unknown", count(deltas, "queued delta")),
    };
    if !discarding.dry_run {
        if removal.dead_letters > 0 && discarding.asks() {
            confirm(client, &format!("remove {name}{}?", letters(&removal))).await?;
        }
        client.open_for(Mode::Offline).await?;
        removal = parsed(&client.send(call(false)).await?)?;
    }
    match discarding.dry_run {
        _ if json => output::json(&removal)?,
        true => output::line(format_args!("would remove the peer {name}{}", letters(&removal)))?,
        false => tell!("removed the peer {name}{}", letters(&removal)),
    }
    Ok(())
}

async fn retry(client: &mut Client, name: &ServerName, json: bool) -> Result<()> {
    let retried: Retried = client.post(format!("/v1/admin/peers/retry?peer={name}")).await?;
    ensure!(!retried.held, "the link to {name} is held; `tidepost peer release {name}` opens it");
    ensure!(!client.is_offline(), "the server is stopped; start it, or run `tidepost queue drain --peer {name}`");
    if json {
        return output::json(&retried);
    }
    tell!("trying {name} now; `tidepost status` shows the link");
    Ok(())
}

async fn set_held(client: &mut Client, name: &ServerName, held: bool, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let hold: PeerHold =
        client.post(format!("/v1/admin/peers/{}?peer={name}", if held { "hold" } else { "release" })).await?;
    match held {
        _ if json => output::json(&hold)?,
        true => {
            tell!("holding {name}: deltas are still queued, and nothing passes until `tidepost peer release {name}`")
        }
        false => tell!("released {name}"),
    }
    Ok(())
}
