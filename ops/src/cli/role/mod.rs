//! `tidepost role`.

mod candidacy;
mod group;
mod guard;
mod run;

use std::time::Duration;

use anyhow::Result;
use tidepost_wire::RoleName;

use crate::base::output::{self, Listing};
use crate::cli::args::RoleCommand;
use crate::client::Client;
use crate::config::duration_text;
use crate::schema::RoleBody;

pub(super) async fn run(client: &mut Client, command: RoleCommand, json: bool) -> Result<()> {
    match command {
        RoleCommand::Show { role } => show(client, &role, json).await,
        RoleCommand::Run(options) => match run::run(client, &options).await? {
            0 => Ok(()),
            // The status is the command's, which has had its say. No data is open here.
            status => {
                crate::base::stderr::flush();
                std::process::exit(status)
            }
        },
        RoleCommand::Guard => guard::run().await,
    }
}

async fn show(client: &mut Client, role: &RoleName, json: bool) -> Result<()> {
    let body: RoleBody = client.get(format!("/v1/roles/{role}")).await?;
    if json {
        return output::json(&body);
    }
    match (&body.holder, body.epoch, body.lease_ms) {
        (Some(holder), Some(epoch), Some(lease_ms)) => {
            let left = match body.expires_in_ms {
                None => String::new(),
                Some(0) => " that has expired".into(),
                Some(left_ms) => format!(" that has {:.1}s left", left_ms as f64 / 1000.0),
            };
            let lease = duration_text(Duration::from_millis(lease_ms));
            output::line(format_args!("{holder} holds {role} in epoch {epoch}, on a lease of {lease}{left}"))?;
        }
        _ => output::line(format_args!("nobody holds {role}"))?,
    }
    let mut listing = Listing::new(["MEMBER", "STATE", "RANK"], false);
    listing.page(&body.members, |member| {
        let state = if body.holder.as_ref() == Some(&member.name) { "holder" } else { "standby" };
        [member.name.clone(), state.into(), member.rank.to_string()]
    })?;
    listing.finish("it has no members; start one with `tidepost role run`")
}
