//! `tidepost restore FILE`, which makes a server's directory from a backup.
//!
//! The backup is unpacked into a staging directory and verified there. Only then is it moved into
//! the server's directory, so a backup that cannot be read changes nothing. With `--check` the
//! staging directory is under TMPDIR, and is removed afterwards.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use tidepost_replicator::{BackupError, BackupReader, ServerFiles};
use tidepost_wire::Grants;
use tokio::task::spawn_blocking;

use super::CONTENTS;
use super::staging::Staging;
use crate::base::blocking::Blocking;
use crate::base::home::{Home, write_file};
use crate::base::output::{self, plain_line, tell};
use crate::base::wording::{count, listed, size};
use crate::cli::common::files::Input;
use crate::cli::common::flags::Discarding;
use crate::cli::common::interruption::unless_interrupted;
use crate::cli::common::verification::{Verification, verify};
use crate::client::{Client, Target};
use crate::config::{Config, without_cluster};
use crate::schema::TokenGrants;

/// How the report begins for a backup that is whole and whose history fails verification.
const DAMAGED_BEFORE: &str =
    "the backup is intact, but what it holds was damaged or broken before it was made";

/// The arguments of `tidepost restore`, with exactly one of `file` and `finish`.
#[derive(Debug, Args)]
pub(crate) struct RestoreArgs {
    /// The backup, or - for standard input
    #[arg(required_unless_present = "finish")]
    pub(crate) file: Option<PathBuf>,
    /// Only rehearse the restore in a scratch directory under TMPDIR, and verify the result
    #[arg(long)]
    pub(crate) check: bool,
    /// In place of FILE: end a recovery without the peers that will not come
    #[arg(long, conflicts_with_all = ["file", "check"])]
    pub(crate) finish: bool,
    /// With --finish: name the peers that would no longer be waited for, and do nothing
    #[arg(long, conflicts_with_all = ["file", "check"])]
    dry_run: bool,
    /// With --finish: do not ask for confirmation on a terminal
    #[arg(long, short, conflicts_with_all = ["file", "check"])]
    yes: bool,
}

impl RestoreArgs {
    /// The flags that go with `--finish`.
    pub(crate) fn discarding(&self) -> Discarding {
        Discarding { dry_run: self.dry_run, yes: self.yes }
    }
}

/// The configuration and the size of a backup that has been unpacked.
struct Unpacked {
    config: Config,
    /// The size of the backup.
    bytes: u64,
}

/// Restores the backup at `path` into `home`, or with `is_rehearsal` only checks that it could.
pub(crate) async fn run(home: &Home, path: PathBuf, is_rehearsal: bool, json: bool) -> Result<()> {
    let Input { name: source, file } = Input::open(&path, "backup", "tidepost backup")?;
    let staging = if is_rehearsal { Staging::for_rehearsal()? } else { Staging::within(home)? };
    let scratch = staging.home.dir.clone();
    if is_rehearsal {
        tell!("rehearsing the restore in {}; TMPDIR chooses that place", scratch.display());
    }
    let built = unless_interrupted(unpack_and_verify(file, staging.home.clone())).await;
    let (Unpacked { config, bytes }, verification) =
        built.with_context(|| format!("{source} cannot be restored, and nothing was changed"))?;
    if is_rehearsal {
        drop(staging);
    } else {
        staging.move_to(home)?;
    }

    let name = &config.node.name;
    let damage = verification.failure();
    let Verification { streams, records, .. } = verification;
    let dir = if is_rehearsal { &scratch } else { &home.dir }.to_string_lossy();
    // A failure to print this must not keep the user from hearing what was done.
    let mut printed = Ok(());
    if json {
        printed = output::json(&serde_json::json!({
            "name": name, "restored": !is_rehearsal, "dir": dir, "bytes": bytes,
            "streams": streams, "records": records, "damage": damage,
            "peers": Vec::from_iter(config.node.peers.keys()),
            "tokens": Vec::from_iter(config.tokens.keys()),
        }));
    }
    let history = format!("{} in {}", count(records, "record"), count(streams, "stream"));
    if is_rehearsal {
        if let Some(damage) = damage {
            bail!("{DAMAGED_BEFORE}: {damage}");
        }
        tell!(
            "{source} is a sound backup of {name} ({}): it holds {CONTENTS}, {history}",
            size(bytes)
        );
        return printed;
    }
    tell!("restored {name} in {dir}: {CONTENTS}, with {history} verified");
    list_access(&config);
    tell!(
        "next: make sure that the old {name} never runs again, and `tidepost serve`, which takes \
         back what its peers have had since"
    );
    if let Some(damage) = damage {
        bail!(
            "{DAMAGED_BEFORE}: {damage}; the rest can be served, and `tidepost verify` says how to \
             mend that"
        );
    }
    printed
}

/// Says who has access again, since the operator may have revoked some of it after the backup.
fn list_access(config: &Config) {
    tell!("these have access as they had at the backup:");
    tell!("  admin.token");
    for (name, peer) in &config.node.peers {
        let Grants { read, append, write } = &peer.grants;
        tell!("  the peer {name}: {}", described([read, append, write]));
    }
    for (name, token) in &config.tokens {
        let TokenGrants { read, append, write } = &token.grants;
        tell!("  the token {name}: {}", described([read, append, write]));
    }
    tell!(
        "what you have revoked of peers and tokens since is revoked again once a peer that heard of \
         it connects; until then it works, so remove it now if it must not"
    );
}

/// The lists of patterns to read, append to and write, in words.
fn described(lists: [&Vec<impl Display>; 3]) -> String {
    let granted = ["read", "append", "write"].into_iter().zip(lists);
    let parts: Vec<_> = granted
        .filter(|(_, patterns)| !patterns.is_empty())
        .map(|(grant, patterns)| format!("{grant} {}", listed(patterns)))
        .collect();
    if parts.is_empty() { "no grants".into() } else { plain_line(&parts.join("; ")).into_owned() }
}

/// Unpacks the backup into `staging`, and checks the hashes and signatures of all its streams.
/// Damage is reported in the `Verification`, and is no error.
async fn unpack_and_verify(backup: File, staging: Home) -> Result<(Unpacked, Verification)> {
    let mut client = Client::new(Target::Dir(staging.clone()))?;
    let unpacked = spawn_blocking(move || unpack(Blocking(backup), &staging)).await??;
    let verified = verify(&mut client, None, |_| {}).await;
    let released = client.release().await;
    let verification = verified?;
    released?;
    Ok((unpacked, verification))
}

/// Writes the backup's files and data into `staging`, as a server that is no member of a cluster.
fn unpack(input: impl Read, staging: &Home) -> Result<Unpacked> {
    const UNUSABLE: &str = "a file in it cannot be used";
    let backup = BackupReader::start(input).map_err(with_remedy)?;
    let ServerFiles { config, key, token } = backup.files();
    let text =
        |bytes| str::from_utf8(bytes).context("a file in it is not text; use another backup");
    // The backup that a member makes when it has diverged from its cluster still has `[cluster]`.
    let config = without_cluster(text(config)?).context(UNUSABLE)?;
    let key = text(key)?;
    let token = text(token)?;
    write_file(&staging.config, &config)?;
    write_file(&staging.key_file(), key)?;
    write_file(&staging.token_file(), token)?;

    let config = Config::load(staging, &[]).context(UNUSABLE)?;
    let name = &config.node.name;
    let key = staging.key().context(UNUSABLE)?;
    staging.token().context(UNUSABLE)?;
    let summary = backup.restore(&staging.data(), name, &key.public()).map_err(with_remedy)?;
    staging.note_data_made()?;
    Ok(Unpacked { config, bytes: summary.bytes })
}

fn with_remedy(error: BackupError) -> anyhow::Error {
    match error {
        BackupError::Unreadable(error) => {
            anyhow!("it could not be read ({error}); use another copy")
        }
        error => error.into(),
    }
}
