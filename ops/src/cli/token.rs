//! `tidepost token`.

use anyhow::Result;
use axum::http::Method;

use super::args::{Discarding, TokenCommand};
use super::listings;
use super::stream::confirm;
use crate::base::output::{self, tell};
use crate::client::{Call, Client, parsed};
use crate::schema::{TokenAdded, TokenEntry, TokenName, TokenRemoval};

pub(super) async fn run(client: &mut Client, command: TokenCommand, json: bool) -> Result<()> {
    match command {
        TokenCommand::Add { name, read, append, write } => {
            add(client, TokenEntry { name, read, append, write }, json).await
        }
        TokenCommand::List => listings::tokens(client, json).await,
        TokenCommand::Remove { name, discarding } => remove(client, &name, discarding, json).await,
    }
}

async fn add(client: &mut Client, entry: TokenEntry, json: bool) -> Result<()> {
    let call = Call::new(Method::POST, "/v1/admin/tokens").json(&entry)?;
    let added: TokenAdded = parsed(&client.send(call).await?)?;
    if let Err(why) = output::secret(&added.token, &added, json) {
        // Nobody can use the token, and its name would stand in the way of another try.
        let name = &added.name;
        let removal = client.send(Call::new(Method::DELETE, format!("/v1/admin/tokens?name={name}"))).await;
        return Err(why.context(match removal.and_then(|answer| parsed::<TokenRemoval>(&answer)) {
            Ok(_) => format!("the token {name} was not added"),
            Err(_) => format!("run `tidepost token remove {name}`, and add it again"),
        }));
    }
    if json {
        return Ok(());
    }
    let has_grants = [&entry.read, &entry.append, &entry.write].iter().any(|patterns| !patterns.is_empty());
    let grants = if has_grants { "" } else { ", with no grant on any stream" };
    tell!("added the token {}{grants}; keep its secret, which cannot be shown again", added.name);
    Ok(())
}

async fn remove(client: &mut Client, name: &TokenName, discarding: Discarding, json: bool) -> Result<()> {
    let call = |dry_run| Call::new(Method::DELETE, format!("/v1/admin/tokens?name={name}&dry_run={dry_run}"));
    if discarding.asks() {
        parsed::<TokenRemoval>(&client.send(call(true)).await?)?;
        confirm(client, &format!("remove the token {name}, and lock out whatever uses it?")).await?;
    }
    let removal: TokenRemoval = parsed(&client.send(call(discarding.dry_run)).await?)?;
    match discarding.dry_run {
        _ if json => output::json(&removal)?,
        true => output::line(format_args!("would remove the token {name}"))?,
        false => tell!("removed the token {name}"),
    }
    Ok(())
}
