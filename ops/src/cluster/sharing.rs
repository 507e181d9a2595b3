//! The coordinator shares a change of the server's files before it is in force, and every member takes what was shared
//! before it opens a server. So no failover loses a change that was acknowledged, or brings back a former key.

use anyhow::{Context, Result};
use tidepost_replicator::{Node, ServerFiles};
use tidepost_wire::SecretKey;
use tokio::task::block_in_place;
use tracing::{error, warn};

use super::files::Texts;
use super::{Member, settings};
use crate::config::{Config, for_sharing, token, with_own};

impl Member {
    /// Writes the cluster's files into the directory and puts them in force, with this member's own settings as they
    /// are in its file. With `None` it takes the newest that it has had again. A failure is logged and shows in the status.
    pub(crate) fn take(&self, newer: Option<ServerFiles>) -> Result<()> {
        let Some(files) = newer.or_else(|| self.in_force().shared.clone()) else { return Ok(()) };
        let taken = block_in_place(|| self.write(&files));
        let trouble = taken.as_ref().err().map(|why| format!("{why:#}"));
        let mut in_force = self.in_force();
        if let Some(why) = trouble.as_ref().filter(|_| trouble != in_force.trouble) {
            error!("this member cannot take the cluster's configuration, and will not serve until it can: {why}");
        }
        (in_force.shared, in_force.trouble) = (Some(files), trouble);
        taken
    }

    pub(crate) fn has_trouble(&self) -> bool {
        self.in_force().trouble.is_some()
    }

    fn write(&self, files: &ServerFiles) -> Result<()> {
        let (shared, _edits) = (Texts::of(files)?, self.home.lock_config()?);
        let (old, last_good) = (self.config(), self.in_force().text.clone());
        let merged = |own: &str| {
            let text = with_own(&shared.config, own)?;
            anyhow::Ok((Config::parse(&self.home.config, &text, &self.overrides)?.after(&old)?, text))
        };
        // A mistake in the file must not keep this member from taking over.
        let present = self.home.read_config().and_then(|own| merged(&own));
        let is_refused = present.is_err();
        let (config, text) = present.or_else(|_| merged(&last_good))?;
        let texts = Texts { config: text, ..shared };
        for copy in texts.write(&self.home, is_refused)? {
            warn!(
                "a file was changed here and not through the coordinator, so the cluster's has replaced it; the changed one is {}",
                copy.display()
            );
        }
        self.take_limits(&config)?;
        self.put_in_force(config, texts.config, &texts.token);
        Ok(())
    }

    /// They do not wait to be shared, since a lower `cluster.min_in_sync` may be what lets anything be shared again.
    pub(crate) fn take_limits(&self, config: &Config) -> Result<()> {
        settings(config, self.entry.clone()).map(|settings| self.cluster.configure(&settings))
    }

    fn put_in_force(&self, config: Config, text: String, admin: &str) {
        let mut in_force = self.in_force();
        (in_force.config, in_force.text, in_force.admin) = (config.into(), text, token::hash(admin.trim()));
    }

    /// Shares the configuration that was read from `text`, and `admin.token` as it is now.
    pub(crate) async fn share_config(&self, node: &Node, config: &Config, text: String) -> Result<()> {
        let (admin, shared) = (self.home.token()? + "\n", for_sharing(&text, &self.roles)?);
        self.take_limits(config)?;
        self.share(node, |files| (files.config, files.token) = (shared.into(), admin.clone().into())).await?;
        self.put_in_force(config.clone(), text, &admin);
        Ok(())
    }

    pub(crate) async fn share_key(&self, node: &Node, key: &SecretKey) -> Result<()> {
        self.share(node, |files| files.key = key.to_pem().to_string().into()).await
    }

    /// New members are to find the role log where this one does.
    pub(crate) async fn share_roles(&self, node: &Node) -> Result<()> {
        let hinted = |files: &ServerFiles| for_sharing(str::from_utf8(&files.config).ok()?, &self.roles).ok();
        self.share(node, |files| hinted(files).into_iter().for_each(|config| files.config = config.into())).await
    }

    async fn share(&self, node: &Node, change: impl FnOnce(&mut ServerFiles)) -> Result<()> {
        let _turn = self.sharing.lock().await;
        let old = self.in_force().shared.clone().context("this member has yet to take the cluster's configuration")?;
        let mut new = old.clone();
        change(&mut new);
        if new != old {
            node.share(new.clone()).await?;
            if let Err(why) = block_in_place(|| Texts::of(&new)?.note(&self.home)) {
                warn!("the next change from another coordinator may take this one for an edit by hand: {why:#}");
            }
            self.in_force().shared = Some(new);
        }
        Ok(())
    }
}
