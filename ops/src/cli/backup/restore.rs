//! `tidepost restore`. Nothing is in the server's directory before all of it has been checked.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use tidepost_replicator::{BackupError, BackupReader, BackupSummary, ServerFiles};
use tidepost_wire::ServerName;
use tokio::task::spawn_blocking;

use super::HOLDS;
use super::staging::Site;
use crate::base::blocking::Blocking;
use crate::base::home::{Home, write_file};
use crate::base::output::{self, count, size, tell};
use crate::cli::common::files::open_input;
use crate::cli::common::interruption::unless_interrupted;
use crate::cli::verify::{self, Verdict};
use crate::client::{Client, Target};
use crate::config::{Config, without_cluster};

pub(in crate::cli) async fn run(home: &Home, path: PathBuf, check: bool, json: bool) -> Result<()> {
    let (from, input) = open_input(&path, "backup", "tidepost backup")?;
    let site = if check { Site::for_rehearsal()? } else { Site::within(home)? };
    let scratch = site.scratch.dir.clone();
    if check {
        tell!("rehearsing the restore in {}; TMPDIR chooses that place", scratch.display());
    }
    let built = unless_interrupted(build(input, site.scratch.clone())).await;
    let (name, summary, verdict) =
        built.with_context(|| format!("{from} cannot be restored, and nothing was changed"))?;
    match check {
        true => drop(site),
        false => site.move_to(home)?,
    }

    let (damage, Verdict { streams, records, .. }) = (verdict.trouble(), verdict);
    let dir = if check { &scratch } else { &home.dir }.to_string_lossy();
    let reported = json.then(|| {
        output::json(&serde_json::json!({
            "name": name, "restored": !check, "dir": dir, "bytes": summary.bytes,
            "streams": streams, "records": records, "damage": damage,
        }))
    });
    let history = format!("{} in {}", count(records, "record"), count(streams, "stream"));
    let damaged = "the backup is intact, but what it holds was damaged or broken before it was made";
    match (check, damage) {
        (true, Some(damage)) => bail!("{damaged}: {damage}"),
        (true, None) => {
            tell!("{from} is a sound backup of {name} ({}): it holds {HOLDS}, {history}", size(summary.bytes))
        }
        (false, damage) => {
            tell!("restored {name} in {dir}: {HOLDS}, with {history} verified");
            tell!(
                "next: make sure that the old {name} never runs again, and `tidepost serve`, which takes back what its peers have had since"
            );
            if let Some(damage) = damage {
                bail!("{damaged}: {damage}; the rest can be served, and `tidepost verify` says how to mend that");
            }
        }
    }
    reported.unwrap_or(Ok(()))
}

async fn build(input: File, scratch: Home) -> Result<(ServerName, BackupSummary, Verdict)> {
    let mut client = Client::new(Target::Dir(scratch.clone()))?;
    let (name, summary) = spawn_blocking(move || unpack(Blocking(input), &scratch)).await??;
    let verdict = verify::check(&mut client, None, |_| {}).await;
    let rested = client.rest().await;
    Ok((name, summary, verdict.and_then(|verdict| rested.map(|()| verdict))?))
}

fn unpack(input: impl Read, scratch: &Home) -> Result<(ServerName, BackupSummary)> {
    let backup = BackupReader::start(input).map_err(explained)?;
    let ServerFiles { config, key, token } = backup.files();
    let text = |bytes| str::from_utf8(bytes).context("a file in it is not text; use another backup");
    // What a diverged member keeps aside has the cluster's configuration.
    let config = without_cluster(text(config)?).context("a file in it cannot be used")?;
    for (path, text) in
        [(&scratch.config, &*config), (&scratch.key_file(), text(key)?), (&scratch.token_file(), text(token)?)]
    {
        write_file(path, text)?;
    }
    let usable = || anyhow::Ok((Config::load(scratch, &[])?.node.name, scratch.key()?, scratch.token()?));
    let (name, key, _) = usable().context("a file in it cannot be used")?;
    let summary = backup.restore(&scratch.data(), &name, &key.public()).map_err(explained)?;
    scratch.note_data_made()?;
    Ok((name, summary))
}

fn explained(error: BackupError) -> anyhow::Error {
    match error {
        BackupError::Unreadable(error) => anyhow::anyhow!("it could not be read ({error}); use another copy"),
        error => error.into(),
    }
}
