//! Keeps the *shared files*, which are the server's key, admin token and configuration, the same at
//! every member of a cluster. A few settings, such as listen addresses, are each member's *own
//! settings*. They are left out of the replicated configuration, and merged back in at each member.
//!
//! The coordinator, the member that serves requests, replicates a change with the `share_` methods
//! before it puts the change *in force*, that is, starts to use it. The one exception is the limits
//! under `[cluster]`, which it applies first (see `apply_limits`). Every member writes the
//! replicated files into its directory with `install_files`, and must do so before it opens the
//! data as coordinator. So no failover loses a change that was acknowledged, or brings back a
//! former key.
//!
//! Each member also records a fingerprint (a hash) of each shared file. A file that no longer
//! matches was edited by hand, and is copied aside before it is overwritten.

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
    /// settings as they are in its file. With `None` it installs the newest files that it was given
    /// before, if any. A failure is also logged, and shows in the status.
    pub(crate) fn install_files(&self, newer: Option<ServerFiles>) -> Result<()> {
        let Some(files) = newer.or_else(|| self.lock_in_force().shared.clone()) else {
            return Ok(());
        };
        let installed = block_in_place(|| self.write_and_apply(&files));
        let files_error = installed.as_ref().err().map(|why| format!("{why:#}"));
        let mut in_force = self.lock_in_force();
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
        self.lock_in_force().files_error.is_some()
    }

    /// Merges the replicated configuration with this member's own settings, writes the three files,
    /// and starts to use the configuration and the admin token.
    fn write_and_apply(&self, files: &ServerFiles) -> Result<()> {
        let shared = SharedFiles::of(files)?;
        let _config_lock = self.home.lock_config()?;
        let old = self.config();
        let last_good_text = self.lock_in_force().config_text.clone();
        // `with_own` takes the own settings from `own_text` and all others from the shared text.
        // A reload keeps the old value of each setting that needs a restart, and refuses a change
        // that a running server cannot make.
        let merge = |own_text: &str| -> Result<(Config, String)> {
            let text = with_own(&shared.config, own_text)?;
            let config =
                Config::parse(&self.home.config, &text, &self.overrides)?.reloaded_over(&old)?;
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

    /// Puts the limits under `[cluster]` in force at this member: the lease, `min_in_sync` and
    /// `journal_bytes`. They do not wait to be shared, since a lower `cluster.min_in_sync` may be
    /// what lets anything be replicated again.
    pub(crate) fn apply_limits(&self, config: &Config) -> Result<()> {
        // The settings include this member's entry in the roster (its addresses), which stays as it
        // was at the start.
        self.cluster.configure(&member_settings(config, self.entry.clone())?);
        Ok(())
    }

    /// Replaces the configuration and the admin token that the member uses. This writes no file.
    fn put_in_force(&self, config: Config, config_text: String, admin_token: &str) {
        let mut in_force = self.lock_in_force();
        in_force.config = config.into();
        in_force.config_text = config_text;
        in_force.admin = token::hash(admin_token.trim());
    }

    /// Shares the configuration that was parsed from `text`, and `admin.token` as it is now, and
    /// then puts both in force at this member.
    pub(crate) async fn share_config(
        &self,
        node: &Node,
        config: &Config,
        text: String,
    ) -> Result<()> {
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

    /// Shares the server's new key. The caller writes it to this member's `server.key` afterwards.
    pub(crate) async fn share_key(&self, node: &Node, key: &SecretKey) -> Result<()> {
        self.share(node, |files| files.key = key.to_pem().to_string().into()).await
    }

    /// Shares the address at which this member finds the role log, the external store that records
    /// who the coordinator is, so that new members look for it there.
    pub(crate) async fn share_roles(&self, node: &Node) -> Result<()> {
        let change = |files: &mut ServerFiles| {
            // Neither step should fail, because this text was parsed when the files were installed.
            // If one does, nothing is shared, and new members are only told the former address.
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
        let old = self
            .lock_in_force()
            .shared
            .clone()
            .context("this member has yet to take the cluster's configuration")?;
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            return Ok(());
        }
        node.share(new.clone()).await?;
        // The coordinator changes its own files directly, so their fingerprints are recorded here.
        // The change has been replicated by now, so a failure is only a warning. At worst a file is
        // later copied aside for no reason.
        if let Err(why) = block_in_place(|| SharedFiles::of(&new)?.record_fingerprints(&self.home))
        {
            warn!(
                "the next change from another coordinator may take this one for an edit by hand: \
                 {why:#}"
            );
        }
        self.lock_in_force().shared = Some(new);
        Ok(())
    }
}
