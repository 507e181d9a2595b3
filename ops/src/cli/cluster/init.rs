//! `tidepost cluster init`. The configuration is written last, so one that failed or was cut short can be run again.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tidepost_replicator::{Cluster, Mode, ServerFiles};

use super::{lock_if_stopped, own_settings};
use crate::base::failure::WrongUsage;
use crate::base::home::{Home, Lock};
use crate::base::output::{self, tell};
use crate::base::text;
use crate::base::user::as_invoker;
use crate::cli::args::ClusterInit;
use crate::cluster::files::{self, Texts};
use crate::cluster::{self};
use crate::config::{Config, duration_text, for_sharing, with_cleartext, with_cluster};
use crate::http::state::server::{Opening, Server};
use crate::role_log;

pub(in crate::cli) async fn run(home: &Home, options: ClusterInit, allow_cleartext: bool, json: bool) -> Result<()> {
    let ClusterInit { member, flags, roles, roles_ca, lease } = options;
    let exposed = "--roles is plain HTTP off loopback, so its token would cross the network in the clear; \
                   use https://, or give --allow-cleartext if the way there is private";
    ensure!(allow_cleartext || !roles.exposes_token(), WrongUsage(exposed.into()));
    let (mut settings, dir) = (own_settings(&member, &flags)?, home.dir.display());
    let running = || format!("the server in {dir} is running; stop it first");
    let (lock, _edits) = (Arc::new(lock_if_stopped(home).await?.with_context(running)?), home.lock_config()?);
    let before = home.read_config()?;
    let alone = Config::parse(&home.config, &before, &[])?;
    if let Some(cluster) = &alone.cluster {
        bail!(
            "{dir} is the member {} of a cluster already; `tidepost cluster invite` adds others",
            cluster.place.member
        );
    }

    let ca = as_invoker(|| roles_ca.as_deref().map(text::read_file)).transpose().context("--roles-ca")?;
    role_log::open(&roles, ca.as_deref().map(str::as_bytes), None)?;
    settings.extend([
        ("roles", Some(roles.to_string())),
        ("roles_ca", ca.map(|ca| files::keep_roles_ca(home, &ca)).transpose()?),
        ("lease", Some(duration_text(lease))),
    ]);
    let texts = Texts {
        config: with_cleartext(with_cluster(&before, &settings)?, allow_cleartext)?,
        key: home.key()?.to_pem().to_string(),
        token: home.token()? + "\n",
    };
    let config = Config::parse(&home.config, &texts.config, &[])?;
    config.check_listeners()?;
    // An earlier try has done this, if it got as far as a journal.
    if !files::has_journal(home) {
        open_once(home, lock.clone(), alone).await?;
    }
    files::make_key(home)?;
    files::make_seat(home)?;
    let (options, hint) = cluster::options(home, &config, None)?;
    let shared = ServerFiles {
        config: for_sharing(&texts.config, &hint)?.into(),
        key: texts.key.clone().into(),
        token: texts.token.clone().into(),
    };
    Cluster::found(&options, shared).await.context("no cluster was made")?;
    let finished = files::keep_roles_token(home).and_then(|()| texts.note(home));
    let finished = finished.and_then(|()| home.write_config(&texts.config));
    finished.context("the cluster is not finished; mend this, and run the same command again")?;

    let name = &config.node.name;
    if json {
        return output::json(&serde_json::json!({ "name": name, "member": member, "roles": hint.url }));
    }
    tell!("{name} is now a cluster, with {dir} as its member {member}");
    tell!("next: `tidepost serve`, and `tidepost cluster invite MEMBER` for each further machine");
    Ok(())
}

/// Makes the data if the server has never run, and takes note if it has lost any. A member would know of neither.
async fn open_once(home: &Home, lock: Arc<Lock>, config: Config) -> Result<()> {
    let server = Server::open(Opening::for_command(home.clone(), lock, config, Mode::Offline)).await?;
    Ok(server.node.stop().await?)
}
