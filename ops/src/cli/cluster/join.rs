//! `tidepost cluster join`. All that can be checked is, before the invite is used up.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tidepost_replicator::{Welcome, join_cluster};
use tidepost_wire::{MemberInvite, ServerName};

use super::own_settings;
use crate::base::failure::NotDone;
use crate::base::home::Home;
use crate::base::member_files;
use crate::base::output::{self, plain_line, tell};
use crate::cli::args::{ClusterJoin, Ports};
use crate::cli::invite::given_invite;
use crate::cluster::files::{self, Texts};
use crate::cluster::{open_role_log, roster_entry};
use crate::config::{Config, Place, parse_address, roles_hint, template, with_cleartext, with_cluster, with_own};

/// For the role log, which is only tried here.
const PATIENCE: Duration = Duration::from_secs(5);

pub(in crate::cli) async fn run(home: &Home, options: ClusterJoin, allow_cleartext: bool, json: bool) -> Result<()> {
    let ClusterJoin { invite, flags, ports: Ports { listen, api, metrics } } = options;
    let invite: MemberInvite = given_invite(&invite)?.parse()?;
    parse_address(&invite.address).map_err(|why| anyhow!("the invite cannot be used: {why}"))?;
    // The name and the role log are stand-ins, until the coordinator has given the real ones.
    let own = template(&"cluster".parse::<ServerName>()?, listen, api, metrics, true);
    let own = with_cleartext(with_cluster(&own, &own_settings(&invite.member, &flags)?)?, allow_cleartext)?;
    let trial = with_cluster(&own, &[("roles", Some("etcd://localhost:2379/cluster".into()))])?;
    let trial = Config::parse(&home.config, &trial, &[])?;
    trial.check_ports()?;

    let (dir, is_new) = (home.dir.display(), !home.dir.exists());
    home.make_dir()?;
    let _edits = home.lock_config()?;
    check_is_empty(home)?;
    let welcome = present(home, &invite, &trial).await.inspect_err(|_| {
        member_files::NAMES.iter().for_each(|name| drop(fs::remove_file(home.dir.join(name))));
        is_new.then(|| fs::remove_dir(&home.dir));
    })?;
    let config = settle(home, &own, &welcome).with_context(|| {
        format!(
            "the invite is used up, and {dir} is not finished; empty it, and join with a new invite for the same name"
        )
    })?;

    let (name, member) = (&config.node.name, &invite.member);
    if let Some(cluster) = &config.cluster {
        let cannot_run = || format!("{dir} is now the member {member} of {name}, and cannot run yet");
        cluster.place.check_roles().with_context(cannot_run)?;
        if let Err(why) = try_role_log(home, &cluster.place).await {
            tell!("warning: this member cannot take over until it can read the role log: {why:#}");
        }
    }
    if json {
        return output::json(&serde_json::json!({ "name": name, "member": member }));
    }
    tell!("{dir} is now the member {member} of {name}");
    match config.check_listeners() {
        Err(why) => tell!("before it can run: {why}"),
        Ok(()) => tell!("next: `tidepost serve`, which copies the data; and give each peer this member's address too"),
    }
    Ok(())
}

fn check_is_empty(home: &Home) -> Result<()> {
    let config = home.config.display();
    home.check_is_empty(&[])?;
    ensure!(!home.has_config(), "{config} exists; move it aside, or leave out --config");
    let beside = std::path::absolute(&home.config)?.with_file_name("");
    tempfile::tempfile_in(beside).map(drop).with_context(|| format!("could not write {config}"))
}

async fn present(home: &Home, invite: &MemberInvite, trial: &Config) -> Result<Welcome> {
    match join_cluster(invite, roster_entry(trial, files::make_seat(home)?, None)?).await {
        Ok(welcome) => welcome.map_err(|refusal| NotDone(format!("the coordinator refused: {refusal}")).into()),
        Err(error) => bail!(
            "could not join at {}: {}; check that the member which made the invite runs there, and try again",
            invite.address,
            plain_line(&error.to_string())
        ),
    }
}

/// Writes the directory's files, and gives the configuration.
fn settle(home: &Home, own: &str, welcome: &Welcome) -> Result<Config> {
    let shared = Texts::of(&welcome.files)?;
    let hint = roles_hint(&shared.config)?;
    let ca = hint.ca.map(|ca| files::keep_roles_ca(home, &ca)).transpose()?;
    let own = with_cluster(own, &[("roles", Some(hint.url)), ("roles_ca", ca)])?;
    let texts = Texts { config: with_own(&shared.config, &own)?, ..shared };
    let config = Config::parse(&home.config, &texts.config, &[])?;
    files::write_key(home, &welcome.key)?;
    files::keep_roles_token(home)?;
    texts.write(home, false).map(|_| config)
}

async fn try_role_log(home: &Home, place: &Place) -> Result<()> {
    let (log, _) = open_role_log(home, place)?;
    let answer = tokio::time::timeout(PATIENCE, log.read()).await;
    Ok(answer.map_err(|_| anyhow!("it gave no answer in {PATIENCE:?}; check cluster.roles"))?.map(drop)?)
}
