//! `tidepost cluster init`, which makes a stopped server the first member of a cluster. A cluster
//! is one server on several machines, each of which is a member.
//!
//! The command writes the member's own files, and founds the cluster in the role log, the store in
//! etcd or on another Tidepost server that says which member serves. `[cluster]` is written to the
//! configuration last. Until then the directory does not count as a member, and the command can be
//! run again.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use tidepost_replicator::{Cluster, Mode, ServerFiles};
use tidepost_wire::MemberName;

use super::flags::MemberFlags;
use super::stopped::lock_if_stopped;
use crate::base::failure::WrongUsage;
use crate::base::home::{Home, Lock};
use crate::base::output::{self, tell};
use crate::base::text;
use crate::base::user::as_invoker;
use crate::cluster::files::{self, SharedFiles};
use crate::config::{
    Config, duration_text, for_sharing, parse_lease, with_cleartext, with_cluster,
};
use crate::http::state::server::{Opening, Server};
use crate::role_log::{Credentials, RolesUrl};
use crate::{cluster, role_log};

/// The arguments of `tidepost cluster init`.
#[derive(Debug, Args)]
pub(crate) struct InitArgs {
    /// This member's name, such as a or rack-1
    #[arg(long, value_name = "NAME")]
    member: MemberName,
    #[command(flatten)]
    flags: MemberFlags,
    /// The role log: http(s)://HOST:PORT/v1/stream/NAME, with its token in TIDEPOST_ROLES_TOKEN, or
    /// etcd://HOST:PORT[,HOST:PORT].../KEY
    #[arg(long, value_name = "URL")]
    roles: RolesUrl,
    /// Reach the role log over TLS, and trust this certificate authority (PEM)
    #[arg(long, value_name = "FILE")]
    roles_ca: Option<PathBuf>,
    /// How long the other members wait for a silent coordinator before one takes over
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_lease)]
    lease: Duration,
}

pub(crate) async fn run(
    home: &Home,
    args: InitArgs,
    allow_cleartext: bool,
    json: bool,
) -> Result<()> {
    let InitArgs { member, flags, roles, roles_ca, lease } = args;
    let dir = home.dir.display();
    let exposed = "--roles is plain HTTP off loopback, so its token would cross the network in the \
                   clear; use https://, or give --allow-cleartext if the way there is private";
    ensure!(allow_cleartext || !roles.exposes_token(), WrongUsage(exposed.into()));
    let mut settings = flags.settings(&member)?;
    let lock = lock_if_stopped(home).await?;
    let lock =
        Arc::new(lock.with_context(|| format!("the server in {dir} is running; stop it first"))?);
    let _config_lock = home.lock_config()?;
    let old_text = home.read_config()?;
    let old_config = Config::parse(&home.config, &old_text, &[])?;
    if let Some(cluster) = &old_config.cluster {
        bail!(
            "{dir} is the member {} of a cluster already; `tidepost cluster invite` adds others",
            cluster.identity.member
        );
    }

    let ca = as_invoker(|| roles_ca.as_deref().map(text::read_file))
        .transpose()
        .context("--roles-ca")?;
    // This only checks that the URL and the authority fit, before anything is written.
    role_log::open(&roles, ca.as_deref().map(str::as_bytes), Credentials::default())?;
    let ca_setting = match ca {
        Some(pem) => Some(files::write_roles_ca(home, &pem)?),
        None => None,
    };
    settings.extend([
        ("roles", Some(roles.to_string())),
        ("roles_ca", ca_setting),
        ("lease", Some(duration_text(lease))),
    ]);
    let own_files = SharedFiles {
        config: with_cleartext(with_cluster(&old_text, &settings)?, allow_cleartext)?,
        key: home.key()?.to_pem().to_string(),
        token: home.token()? + "\n",
    };
    let config = Config::parse(&home.config, &own_files.config, &[])?;
    config.check_listeners()?;
    // An earlier try has opened the data already, if it got as far as making the journal, which is
    // the log that the members replicate.
    if !files::has_journal(home) {
        open_data_once(home, lock.clone(), old_config).await?;
    }
    found(home, &config, &own_files).await?;

    let name = &config.node.name;
    if json {
        return output::json(
            &serde_json::json!({ "name": name, "member": member, "roles": roles.to_string() }),
        );
    }
    tell!("{name} is now a cluster, with {dir} as its member {member}");
    tell!("next: `tidepost serve`, and `tidepost cluster invite MEMBER` for each further machine");
    Ok(())
}

/// Opens and closes the data as a single server. That makes the data if the server has never run,
/// and records it if data has been lost. A member would do neither.
async fn open_data_once(home: &Home, lock: Arc<Lock>, config: Config) -> Result<()> {
    let server =
        Server::open(Opening::for_command(home.clone(), lock, config, Mode::Offline)).await?;
    Ok(server.node.stop().await?)
}

/// Founds the cluster, and then makes the directory a member of it.
async fn found(home: &Home, config: &Config, own_files: &SharedFiles) -> Result<()> {
    const UNFINISHED: &str =
        "the cluster is not finished; mend this, and run the same command again";
    files::make_key(home)?;
    files::make_seat(home)?;
    let (options, roles) = cluster::options(home, config, None)?;
    let shared = ServerFiles {
        config: for_sharing(&own_files.config, &roles)?.into(),
        key: own_files.key.clone().into(),
        token: own_files.token.clone().into(),
    };
    Cluster::found(&options, shared).await.context("no cluster was made")?;
    files::save_roles_token(home).context(UNFINISHED)?;
    own_files.record_fingerprints(home).context(UNFINISHED)?;
    home.write_config(&own_files.config).context(UNFINISHED)
}
