//! `tidepost cluster join`, which makes an empty directory a new member of a cluster. A cluster is
//! one server on several machines, each of which is a member.
//!
//! The command presents an invite, a secret code from `tidepost cluster invite`, to the cluster's
//! coordinator (its leader), which answers with the keys and the configuration. An invite works
//! once, so all that can be checked is checked before it is used. The data is not copied here: the
//! coordinator sends it once the new member runs.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use tidepost_replicator::{Welcome, join_cluster};
use tidepost_wire::{MemberInvite, ServerName};

use super::flags::MemberFlags;
use crate::base::failure::NotDone;
use crate::base::home::Home;
use crate::base::member_files;
use crate::base::output::{self, plain_line, tell};
use crate::cli::common::flags::Ports;
use crate::cli::common::prompt::read_invite;
use crate::cluster::files::{self, SharedFiles};
use crate::cluster::{open_role_log, roster_entry};
use crate::config::{
    Config, MemberIdentity, parse_address, roles_hint, template, with_cleartext, with_cluster,
    with_own,
};

/// How long the trial read of the role log may take. That is the external store which records who
/// the coordinator is.
const ROLE_LOG_TIMEOUT: Duration = Duration::from_secs(5);

/// The arguments of `tidepost cluster join`.
#[derive(Debug, Args)]
pub(crate) struct JoinArgs {
    /// What `tidepost cluster invite` printed, or - for standard input. Spaces and line breaks do
    /// not matter
    #[arg(required = true)]
    invite: Vec<String>,
    #[command(flatten)]
    flags: MemberFlags,
    #[command(flatten)]
    ports: Ports,
}

pub(crate) async fn run(
    home: &Home,
    args: JoinArgs,
    allow_cleartext: bool,
    json: bool,
) -> Result<()> {
    let JoinArgs { invite, flags, ports } = args;
    let invite: MemberInvite = read_invite(&invite)?.parse()?;
    parse_address(&invite.address).map_err(|why| anyhow!("the invite cannot be used: {why}"))?;
    // The server's name and the role log are placeholders until the coordinator gives the real
    // ones.
    let auth = true;
    let own_text =
        template(&"cluster".parse::<ServerName>()?, ports.listen, ports.api, ports.metrics, auth);
    let own_text = with_cleartext(
        with_cluster(&own_text, &flags.settings(&invite.member)?)?,
        allow_cleartext,
    )?;
    let trial_text =
        with_cluster(&own_text, &[("roles", Some("etcd://localhost:2379/cluster".into()))])?;
    let trial = Config::parse(&home.config, &trial_text, &[])?;
    trial.check_ports()?;

    let dir = home.dir.display();
    let dir_is_new = !home.dir.exists();
    home.make_dir()?;
    let _config_lock = home.lock_config()?;
    check_is_usable(home)?;
    let welcome = match present_invite(home, &invite, &trial).await {
        Ok(welcome) => welcome,
        Err(error) => {
            remove_own_files(home, dir_is_new);
            return Err(error);
        }
    };
    let config = write_files(home, &own_text, &welcome).with_context(|| {
        format!(
            "the invite is used up, and {dir} is not finished; empty it, and join with a new \
             invite for the same name"
        )
    })?;

    let name = &config.node.name;
    let member = &invite.member;
    if let Some(cluster) = &config.cluster {
        let cannot_run =
            || format!("{dir} is now the member {member} of {name}, and cannot run yet");
        cluster.identity.check_roles().with_context(cannot_run)?;
        if let Err(why) = try_role_log(home, &cluster.identity).await {
            tell!("warning: this member cannot take over until it can read the role log: {why:#}");
        }
    }
    if json {
        return output::json(&serde_json::json!({ "name": name, "member": member }));
    }
    tell!("{dir} is now the member {member} of {name}");
    match config.check_listeners() {
        Err(why) => tell!("before it can run: {why}"),
        Ok(()) => tell!(
            "next: `tidepost serve`, which copies the data; and give each peer this member's \
             address too"
        ),
    }
    Ok(())
}

/// Fails unless the directory is empty, and the configuration does not exist and can be written.
fn check_is_usable(home: &Home) -> Result<()> {
    let config = home.config.display();
    home.check_is_empty(&[])?;
    ensure!(!home.has_config(), "{config} exists; move it aside, or leave out --config");
    let config_dir = std::path::absolute(&home.config)?.with_file_name("");
    tempfile::tempfile_in(config_dir).with_context(|| format!("could not write {config}"))?;
    Ok(())
}

/// Uses the invite up, and gives the coordinator's answer. `trial` has this member's addresses.
async fn present_invite(home: &Home, invite: &MemberInvite, trial: &Config) -> Result<Welcome> {
    let entry = roster_entry(trial, files::make_seat(home)?, None)?;
    match join_cluster(invite, entry).await {
        Ok(Ok(welcome)) => Ok(welcome),
        Ok(Err(refusal)) => Err(NotDone(format!("the coordinator refused: {refusal}")).into()),
        Err(error) => bail!(
            "could not join at {}: {}; check that the member which made the invite runs there, and \
             try again",
            invite.address,
            plain_line(&error.to_string())
        ),
    }
}

/// Undoes a join that has failed, as far as it can, so that the next try finds the directory empty.
fn remove_own_files(home: &Home, dir_is_new: bool) {
    for name in member_files::NAMES {
        let _ = fs::remove_file(home.dir.join(name));
    }
    if dir_is_new {
        let _ = fs::remove_dir(&home.dir);
    }
}

/// Writes the member's files from the coordinator's answer and the member's own settings in
/// `own_text`, and gives the resulting configuration.
fn write_files(home: &Home, own_text: &str, welcome: &Welcome) -> Result<Config> {
    let shared = SharedFiles::of(&welcome.files)?;
    let roles = roles_hint(&shared.config)?;
    let ca_setting = match roles.ca {
        Some(pem) => Some(files::write_roles_ca(home, &pem)?),
        None => None,
    };
    let own_text = with_cluster(own_text, &[("roles", Some(roles.url)), ("roles_ca", ca_setting)])?;
    let own_files = SharedFiles { config: with_own(&shared.config, &own_text)?, ..shared };
    let config = Config::parse(&home.config, &own_files.config, &[])?;
    files::write_key(home, &welcome.key)?;
    files::save_roles_token(home)?;
    own_files.write(home, files::PresentConfig::Usable)?;
    Ok(config)
}

/// Reads the role log once, to show that this member can reach it.
async fn try_role_log(home: &Home, identity: &MemberIdentity) -> Result<()> {
    let (log, _) = open_role_log(home, identity)?;
    let Ok(answer) = tokio::time::timeout(ROLE_LOG_TIMEOUT, log.read()).await else {
        bail!("it gave no answer in {ROLE_LOG_TIMEOUT:?}; check cluster.roles");
    };
    answer?;
    Ok(())
}
