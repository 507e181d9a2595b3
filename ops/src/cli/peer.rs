//! `tidepost peer`, which manages the servers that this one exchanges streams with.
//!
//! Every subcommand is a request to the server. For `add`, `set` and `remove`, the server edits its
//! own configuration file and applies the change at once. `hold` keeps the link, the connection to
//! a peer, closed until `release`. That is stored with the data and not in the file.
//!
//! A peer for which deltas (writes) are still queued is removed only with `--force`. Those deltas
//! become dead letters, which are kept for an operator to requeue or drop.

use std::time::Duration;

use anyhow::{Result, ensure};
use axum::http::Method;
use clap::{Args, Subcommand, ValueEnum};
use tidepost_replicator::Mode;
use tidepost_wire::{Pattern, PublicKey, ServerName};

use super::common::cells::list_cell;
use super::common::flags::{Discarding, GrantFlags};
use super::common::prompt::confirm;
use crate::base::failure::WrongUsage;
use crate::base::listing::Listing;
use crate::base::output::{self, tell};
use crate::base::wording::count;
use crate::client::{Call, Client};
use crate::config::{duration_text, parse_address, parse_duration};
use crate::schema::{
    FollowFrom, PeerChange, PeerChanged, PeerEntry, PeerHold, PeerRemoval, Retried,
};

/// The subcommands of `tidepost peer`.
#[derive(Debug, Subcommand)]
pub(super) enum PeerCommand {
    /// Add a peer. It may use the streams hosted here only as far as it is granted
    #[command(mut_arg("key", |key| key.required(true)))]
    Add(Box<PeerFlags>),
    /// List the peers and their grants
    List,
    /// Change a peer. Each flag replaces the setting that it names, and the other settings stay
    Set {
        #[command(flatten)]
        peer: Box<PeerFlags>,
        /// Make this list empty
        #[arg(long, value_name = "LIST")]
        clear: Vec<PeerList>,
    },
    /// Dial or resend now, without waiting for the next try
    Retry { name: ServerName },
    /// Close a peer's link and keep it closed, across restarts too. Deltas are still queued for it
    Hold { name: ServerName },
    /// Let a held link open again
    Release { name: ServerName },
    /// Remove a peer, and close its link. The copies of its streams stay
    Remove {
        name: ServerName,
        /// Remove it even if deltas are queued for it. They become dead letters, whose outcome is
        /// unknown
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        discarding: Discarding,
    },
}

/// A peer's settings, as `peer add` and `peer set` take them.
#[derive(Debug, Args)]
pub(super) struct PeerFlags {
    name: ServerName,
    /// The peer's public key, as `tidepost id` prints it there
    #[arg(long)]
    key: Option<PublicKey>,
    /// Where to dial the peer. With no address, it dials this server, or is reached by relay or
    /// bundle
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    address: Option<Vec<String>>,
    /// A relay that is the first hop on the way to the peer
    #[arg(long, value_name = "PEER")]
    via: Option<Vec<ServerName>>,
    /// Let the peer carry, and so read, what passes between this server and other peers
    #[arg(long, conflicts_with = "no_relay")]
    relay: bool,
    /// Undo --relay
    #[arg(long)]
    no_relay: bool,
    #[command(flatten)]
    grants: GrantFlags,
    /// Which of the peer's streams to copy here. A new peer's default is all that it grants
    #[arg(long, value_name = "PATTERN")]
    follow: Option<Vec<Pattern>>,
    /// Copy a stream from its start, which is a new peer's default, or skip the records that it has
    /// when the link next comes up
    #[arg(long, value_name = "WHEN")]
    follow_from: Option<FollowFrom>,
    /// How long the peer may be away before the alerts and the status report a problem
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    expect_offline: Option<Duration>,
}

/// The settings of a peer that are lists, which `peer set --clear` can empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum PeerList {
    Address,
    Via,
    Read,
    Append,
    Write,
    Follow,
}

pub(super) async fn run(client: &mut Client, command: PeerCommand, json: bool) -> Result<()> {
    match command {
        PeerCommand::Add(peer) => add(client, peer.into_change(&[])?, json).await,
        PeerCommand::Set { peer, clear } => set(client, peer.into_change(&clear)?, json).await,
        PeerCommand::List => list(client, json).await,
        PeerCommand::Retry { name } => retry(client, &name, json).await,
        PeerCommand::Hold { name } => {
            let done = format!(
                "holding {name}: deltas are still queued, and nothing passes until \
                 `tidepost peer release {name}`"
            );
            change_hold(client, &format!("/v1/admin/peers/hold?peer={name}"), &done, json).await
        }
        PeerCommand::Release { name } => {
            let done = format!("released {name}");
            change_hold(client, &format!("/v1/admin/peers/release?peer={name}"), &done, json).await
        }
        PeerCommand::Remove { name, force, discarding } => {
            remove(client, &name, force, discarding, json).await
        }
    }
}

impl PeerFlags {
    /// The request that sets what the flags give, and empties the lists in `clear`.
    fn into_change(self, clear: &[PeerList]) -> Result<PeerChange> {
        Ok(PeerChange {
            name: self.name,
            key: self.key.map(|key| key.to_string()),
            address: new_list(self.address, clear.contains(&PeerList::Address))?,
            via: new_list(self.via, clear.contains(&PeerList::Via))?,
            relay: (self.relay || self.no_relay).then_some(self.relay),
            read: new_list(self.grants.read, clear.contains(&PeerList::Read))?,
            append: new_list(self.grants.append, clear.contains(&PeerList::Append))?,
            write: new_list(self.grants.write, clear.contains(&PeerList::Write))?,
            follow: new_list(self.follow, clear.contains(&PeerList::Follow))?,
            follow_from: self.follow_from,
            expect_offline: self.expect_offline.map(duration_text),
        })
    }
}

/// The new value of one list. `None` leaves the list as it is.
fn new_list<T>(given: Option<Vec<T>>, is_cleared: bool) -> Result<Option<Vec<T>>> {
    if !is_cleared {
        return Ok(given);
    }
    ensure!(given.is_none(), WrongUsage("a list cannot be both given and cleared".into()));
    Ok(Some(Vec::new()))
}

/// Sends a change, and prints the server's warnings about it.
async fn send_change(
    client: &mut Client,
    method: Method,
    change: &PeerChange,
) -> Result<PeerChanged> {
    let answer: PeerChanged =
        client.request(Call::new(method, "/v1/admin/peers").json(change)?).await?;
    for warning in &answer.warnings {
        tell!("warning: {warning}");
    }
    Ok(answer)
}

async fn add(client: &mut Client, change: PeerChange, json: bool) -> Result<()> {
    let answer = send_change(client, Method::POST, &change).await?;
    let peer = &answer.peer;
    if json {
        output::json(&answer)?;
    } else if !answer.changed {
        tell!("{} is a peer already, with these settings", peer.name);
    } else if peer.read.is_empty() && peer.append.is_empty() && peer.write.is_empty() {
        tell!("added the peer {}, with no grant on the streams hosted here", peer.name);
    } else {
        tell!("added the peer {}", peer.name);
    }
    Ok(())
}

async fn set(client: &mut Client, change: PeerChange, json: bool) -> Result<()> {
    let usage = "name what to change, as in --read 'orders/*' or --clear write";
    ensure!(change.settings().next().is_some(), WrongUsage(usage.into()));
    let answer = send_change(client, Method::PATCH, &change).await?;
    if json {
        output::json(&answer)?;
    } else if answer.changed {
        tell!("changed the peer {}", change.name);
    } else {
        tell!("{} has these settings already", change.name);
    }
    Ok(())
}

async fn list(client: &mut Client, json: bool) -> Result<()> {
    let header =
        ["PEER", "ADDRESS", "VIA", "RELAY", "READ", "APPEND", "WRITE", "FOLLOW", "OFFLINE", "KEY"];
    let mut listing = Listing::new(header, json);
    let row = |peer: &PeerEntry| {
        let from_now = if peer.follow_from == FollowFrom::Now { " (from now)" } else { "" };
        let offline =
            Duration::try_from_secs_f64(peer.expect_offline_s).ok().filter(|time| !time.is_zero());
        [
            peer.name.to_string(),
            list_cell(&peer.address),
            list_cell(&peer.via),
            if peer.relay { "yes" } else { "-" }.into(),
            list_cell(&peer.read),
            list_cell(&peer.append),
            list_cell(&peer.write),
            list_cell(&peer.follow) + from_now,
            offline.map_or("-".into(), duration_text),
            peer.key.clone(),
        ]
    };
    client.pages("/v1/admin/peers?", |page| listing.page(&page, row)).await?;
    listing.finish("there are no peers; add one with `tidepost peer add`")
}

/// Removes a peer. The user is asked first only if deltas would become dead letters.
async fn remove(
    client: &mut Client,
    name: &ServerName,
    force: bool,
    discarding: Discarding,
    json: bool,
) -> Result<()> {
    let call = |dry_run| {
        Call::new(
            Method::DELETE,
            format!("/v1/admin/peers?peer={name}&force={force}&dry_run={dry_run}"),
        )
    };
    let dry_run = true;
    let mut removal: PeerRemoval = client.request(call(dry_run)).await?;
    if !discarding.dry_run {
        if removal.dead_letters > 0 && discarding.asks() {
            confirm(client, &format!("remove {name}{}?", dead_letters_clause(&removal))).await?;
        }
        client.open_for(Mode::Offline).await?;
        let dry_run = false;
        removal = client.request(call(dry_run)).await?;
    }
    if json {
        output::json(&removal)?;
    } else if discarding.dry_run {
        output::line(format_args!(
            "would remove the peer {name}{}",
            dead_letters_clause(&removal)
        ))?;
    } else {
        tell!("removed the peer {name}{}", dead_letters_clause(&removal));
    }
    Ok(())
}

fn dead_letters_clause(removal: &PeerRemoval) -> String {
    match removal.dead_letters {
        0 => String::new(),
        deltas => format!(
            ", with {} kept as dead letters whose outcome is unknown",
            count(deltas, "queued delta")
        ),
    }
}

async fn retry(client: &mut Client, name: &ServerName, json: bool) -> Result<()> {
    let retried: Retried = client.post(format!("/v1/admin/peers/retry?peer={name}")).await?;
    ensure!(!retried.held, "the link to {name} is held; `tidepost peer release {name}` opens it");
    ensure!(
        !client.is_offline(),
        "the server is stopped; start it, or run `tidepost queue drain --peer {name}`"
    );
    if json {
        return output::json(&retried);
    }
    tell!("trying {name} now; `tidepost status` shows the link");
    Ok(())
}

/// Holds or releases a link by a `POST` to `path`, and then says `done`.
async fn change_hold(client: &mut Client, path: &str, done: &str, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let hold: PeerHold = client.post(path).await?;
    if json {
        return output::json(&hold);
    }
    tell!("{done}");
    Ok(())
}
