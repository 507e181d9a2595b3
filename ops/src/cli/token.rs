//! `tidepost token`, which manages the secrets with which applications use this server's API.
//!
//! The server keeps only a token's hash and its grants, the patterns of the streams that it may
//! use, in its configuration file. So the secret is printed once, when it is made, and a token
//! whose secret could not be printed is removed again.

use anyhow::Result;
use axum::http::Method;
use clap::Subcommand;

use super::common::cells::list_cell;
use super::common::flags::Discarding;
use super::common::prompt::confirm;
use crate::base::listing::Listing;
use crate::base::output::{self, tell};
use crate::client::{Call, Client};
use crate::schema::pattern::StreamPattern;
use crate::schema::{TokenAdded, TokenEntry, TokenName, TokenRemoval};

/// The subcommands of `tidepost token`.
#[derive(Debug, Subcommand)]
pub(super) enum TokenCommand {
    /// Add a token, and print its secret, which is shown only this once
    Add {
        name: TokenName,
        /// Streams that it may read. In a pattern, * matches anything; with no @HOST, it covers
        /// only the streams of api.default_host, and with @* those of every host
        #[arg(long, value_name = "PATTERN[@HOST]")]
        read: Vec<StreamPattern>,
        /// Streams that it may create and append to
        #[arg(long, value_name = "PATTERN[@HOST]")]
        append: Vec<StreamPattern>,
        /// Streams that it may create, append to, close and delete
        #[arg(long, value_name = "PATTERN[@HOST]")]
        write: Vec<StreamPattern>,
    },
    /// List the tokens and their grants
    List,
    /// Remove a token, so that its secret no longer works
    Remove {
        name: TokenName,
        #[command(flatten)]
        discarding: Discarding,
    },
}

pub(super) async fn run(client: &mut Client, command: TokenCommand, json: bool) -> Result<()> {
    match command {
        TokenCommand::Add { name, read, append, write } => {
            add(client, TokenEntry { name, read, append, write }, json).await
        }
        TokenCommand::List => list(client, json).await,
        TokenCommand::Remove { name, discarding } => remove(client, &name, discarding, json).await,
    }
}

async fn add(client: &mut Client, entry: TokenEntry, json: bool) -> Result<()> {
    let call = Call::new(Method::POST, "/v1/admin/tokens").json(&entry)?;
    let added: TokenAdded = client.request(call).await?;
    let name = &added.name;
    if let Err(why) = output::secret(&added.token, &added, json) {
        // Nobody can use the token, and its name would stand in the way of another try.
        let removal = Call::new(Method::DELETE, format!("/v1/admin/tokens?name={name}"));
        return Err(why.context(match client.request::<TokenRemoval>(removal).await {
            Ok(_) => format!("the token {name} was not added"),
            Err(_) => format!("run `tidepost token remove {name}`, and add it again"),
        }));
    }
    if json {
        return Ok(());
    }
    let has_no_grant = entry.read.is_empty() && entry.append.is_empty() && entry.write.is_empty();
    let grants = if has_no_grant { ", with no grant on any stream" } else { "" };
    tell!("added the token {name}{grants}; keep its secret, which cannot be shown again");
    Ok(())
}

async fn list(client: &mut Client, json: bool) -> Result<()> {
    let mut listing = Listing::new(["TOKEN", "READ", "APPEND", "WRITE"], json);
    let row = |token: &TokenEntry| {
        [
            token.name.to_string(),
            list_cell(&token.read),
            list_cell(&token.append),
            list_cell(&token.write),
        ]
    };
    client.pages("/v1/admin/tokens?", |page| listing.page(&page, row)).await?;
    listing.finish("there are no tokens but admin.token; add one with `tidepost token add`")
}

async fn remove(
    client: &mut Client,
    name: &TokenName,
    discarding: Discarding,
    json: bool,
) -> Result<()> {
    let call = |dry_run| {
        Call::new(Method::DELETE, format!("/v1/admin/tokens?name={name}&dry_run={dry_run}"))
    };
    if discarding.asks() {
        // The dry run fails if there is no such token, which spares the user the question.
        let dry_run = true;
        client.request::<TokenRemoval>(call(dry_run)).await?;
        confirm(client, &format!("remove the token {name}, and lock out whatever uses it?"))
            .await?;
    }
    let removal: TokenRemoval = client.request(call(discarding.dry_run)).await?;
    if json {
        output::json(&removal)?;
    } else if discarding.dry_run {
        output::line(format_args!("would remove the token {name}"))?;
    } else {
        tell!("removed the token {name}");
    }
    Ok(())
}
