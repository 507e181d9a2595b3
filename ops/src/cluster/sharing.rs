//! Keeps a server's key, admin token and configuration the same at every member of its cluster.
//!
//! The coordinator, which is the member that serves, replicates a change of those files before it
//! puts the change in force. Every member installs the newest files before it opens a server. So no
//! failover loses a change that was acknowledged, or brings back a former key.

use anyhow::{Context, Result};
use tidepost_replicator::{Node, ServerFiles};
use tidepost_wire::SecretKey;
use tokio::task::block_in_place;
use tracing::{error, warn};

use super::Member;
use super::files::{PresentConfig, SharedFiles};
use super::options::member_settings;
use crate::config::{Config, for_sharing, token, with_own};

impl Member {
    /// Writes the cluster's files into the directory and puts them in force, with this member's own
    /// settings as they are in its file. With `None` it installs again the newest that it has had.
    /// A failure is also logged, and shows in the status.
    pub(crate) fn install_files(&self, newer: Option<ServerFiles>) -> Result<()> {
        let Some(files) = newer.or_else(|| self.in_force().shared.clone()) else { return Ok(()) };
        let installed = block_in_place(|| self.write_and_apply(&files));
        let files_error = installed.as_ref().err().map(|why| format!("{why:#}"));
        let mut in_force = self.in_force();
        if files_error != in_force.files_error
            && let Some(why) = &files_error
        {
            error!(
                "this member cannot take the cluster's configuration, and will not serve until it \
                 can: {why}"
            );
        }
        in_force.shared = Some(files);
        in_force.files_error = files_error;
        installed
    }

    /// Whether the last try to install the cluster's files failed.
    pub(crate) fn has_files_error(&self) -> bool {
        self.in_force().files_error.is_some()
    }

    fn write_and_apply(&self, files: &ServerFiles) -> Result<()> {
        let shared = SharedFiles::of(files)?;
        let _config_lock = self.home.lock_config()?;
        let old = self.config();
        let last_good_text = self.in_force().config_text.clone();
        let merge = |own_text: &str| -> Result<(Config, String)> {
            let text = with_own(&shared.config, own_text)?;
            let config = Config::parse(&self.home.config, &text, &self.overrides)?.after(&old)?;
            Ok((config, text))
        };
        // A mistake in the member's file must not keep it from taking over. Its own settings are
        // then those that were last in force.
        let merged = self.home.read_config().and_then(|own_text| merge(&own_text));
        let present = if merged.is_ok() { PresentConfig::Usable } else { PresentConfig::Refused };
        let (config, text) = merged.or_else(|_| merge(&last_good_text))?;
        let own_files = SharedFiles { config: text, ..shared };
        for copy in own_files.write(&self.home, present)? {
            warn!(
                "a file was changed here and not through the coordinator, so the cluster's has \
                 replaced it; the changed one is {}",
                copy.display()
            );
        }
        self.apply_limits(&config)?;
        self.put_in_force(config, own_files.config, &own_files.token);
        Ok(())
    }

    /// Puts the limits under `[cluster]` in force at this member. They do not wait to be shared,
    /// since a lower `cluster.min_in_sync` may be what lets anything be replicated again.
    pub(crate) fn apply_limits(&self, config: &Config) -> Result<()> {
        self.cluster.configure(&member_settings(config, self.entry.clone())?);
        Ok(())
    }

    fn put_in_force(&self, config: Config, config_text: String, admin_token: &str) {
        let mut in_force = self.in_force();
        in_force.config = config.into();
        in_force.config_text = config_text;
        in_force.admin = token::hash(admin_token.trim());
    }

    /// Shares the configuration that was parsed from `text`, and `admin.token` as it is now, and
    /// then puts both in force at this member.
    pub(crate) async fn share_config(&self, node: &Node, config: &Config, text: String) -> Result<()> {
        let admin_token = self.home.token()? + "\n";
        let shared_text = for_sharing(&text, &self.roles)?;
        self.apply_limits(config)?;
        let change = |files: &mut ServerFiles| {
            files.config = shared_text.into();
            files.token = admin_token.clone().into();
        };
        self.share(node, change).await?;
        self.put_in_force(config.clone(), text, &admin_token);
        Ok(())
    }

    /// Shares the server's new key.
    pub(crate) async fn share_key(&self, node: &Node, key: &SecretKey) -> Result<()> {
        self.share(node, |files| files.key = key.to_pem().to_string().into()).await
    }

    /// Shares the address of this member's role log, so that new members look for it there.
    pub(crate) async fn share_roles(&self, node: &Node) -> Result<()> {
        let change = |files: &mut ServerFiles| {
            if let Ok(text) = str::from_utf8(&files.config)
                && let Ok(text) = for_sharing(text, &self.roles)
            {
                files.config = text.into();
            }
        };
        self.share(node, change).await
    }

    /// Replicates the newest shared files with `change` made to them, unless it changes nothing.
    async fn share(&self, node: &Node, change: impl FnOnce(&mut ServerFiles)) -> Result<()> {
        let _one_at_a_time = self.sharing.lock().await;
        let old = self.in_force().shared.clone().context("this member has yet to take the cluster's configuration")?;
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            return Ok(());
        }
        node.share(new.clone()).await?;
        if let Err(why) = block_in_place(|| SharedFiles::of(&new)?.record_fingerprints(&self.home)) {
            warn!(
                "the next change from another coordinator may take this one for an edit by hand: \
                 {why:#}"
            );
        }
        self.in_force().shared = Some(new);
        Ok(())
    }
}
