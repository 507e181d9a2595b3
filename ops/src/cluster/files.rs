//! What a member has in its directory beside a server's files, and how it keeps those as the cluster has them.
//!
//! `cluster.written` has a fingerprint of each shared file as the cluster last left it. A file that no longer fits its
//! fingerprint was edited here, and is copied aside before it is written over.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tidepost_queues::filesystem::{self, PRIVATE};
use tidepost_queues::{JournalFiles, LocalDisk, StandbyStore};
use tidepost_replicator::ServerFiles;
use tidepost_wire::SecretKey;

use crate::base::home::{Home, read_key, with_remedy, write_file};
use crate::base::member_files::{KEY, ROLES_CA, ROLES_TOKEN, SEAT, WRITTEN};
use crate::base::random::random_bytes;
use crate::base::text;
use crate::config::fingerprint;
use crate::findings::KeptAside;

const SET_ASIDE: &str = ".set-aside-";
const REJOIN: &str = "put it back, or move the directory aside and join again under the same name";

pub(crate) fn key(home: &Home) -> Result<SecretKey> {
    read_key(&home.dir.join(KEY)).map_err(|why| with_remedy(why, REJOIN))
}

pub(crate) fn write_key(home: &Home, key: &SecretKey) -> Result<()> {
    write_file(&home.dir.join(KEY), &key.to_pem())
}

/// Makes the cluster's key, unless an earlier try has. The role log may name that one already.
pub(crate) fn make_key(home: &Home) -> Result<()> {
    if home.dir.join(KEY).exists() { Ok(()) } else { write_key(home, &SecretKey::from_seed(random_bytes()?)) }
}

/// The number that tells this directory from any other that has joined under its name.
pub(crate) fn seat(home: &Home) -> Result<u64> {
    let path = home.dir.join(SEAT);
    let seat = text::read_file(&path).map_err(|why| with_remedy(why, REJOIN))?;
    seat.trim().parse().map_err(|_| anyhow!("{} holds no number; {REJOIN}", path.display()))
}

/// Makes one, unless an earlier try has.
pub(crate) fn make_seat(home: &Home) -> Result<u64> {
    if !home.dir.join(SEAT).exists() {
        write_file(&home.dir.join(SEAT), &format!("{}\n", u64::from_be_bytes(random_bytes()?)))?;
    }
    seat(home)
}

fn given_roles_token() -> Option<String> {
    std::env::var("TIDEPOST_ROLES_TOKEN").ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// The one in the environment, or else the one that this directory was made a member with.
pub(super) fn roles_token(home: &Home) -> Result<Option<String>> {
    match (given_roles_token(), home.dir.join(ROLES_TOKEN)) {
        (None, path) if path.exists() => Ok(Some(text::read_file(&path)?.trim().into())),
        (given, _) => Ok(given),
    }
}

/// So that a recovery does not begin with a search for it.
pub(crate) fn keep_roles_token(home: &Home) -> Result<()> {
    given_roles_token().map_or(Ok(()), |token| write_file(&home.dir.join(ROLES_TOKEN), &(token + "\n")))
}

/// Gives what `cluster.roles_ca` is to say.
pub(crate) fn keep_roles_ca(home: &Home, pem: &str) -> Result<String> {
    let path = home.dir.join(ROLES_CA);
    write_file(&path, pem)?;
    let is_beside = home.config.parent() == Some(&home.dir);
    Ok(if is_beside { ROLES_CA.into() } else { std::path::absolute(path)?.to_string_lossy().into() })
}

/// A server's three files, as they are to stand in one member's directory.
pub(crate) struct Texts {
    pub(crate) config: String,
    pub(crate) key: String,
    pub(crate) token: String,
}

/// One of them, with the way to take its fingerprint.
struct Shared<'a>(PathBuf, &'a str, fn(&str) -> blake3::Hash);

impl Texts {
    pub(crate) fn of(files: &ServerFiles) -> Result<Self> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.into()).context("one of the cluster's files is not text");
        Ok(Self { config: text(&files.config)?, key: text(&files.key)?, token: text(&files.token)? })
    }

    /// The configuration is last, since no server starts without it.
    fn each(&self, home: &Home) -> [Shared<'_>; 3] {
        fn whole(text: &str) -> blake3::Hash {
            blake3::hash(text.split_whitespace().collect::<String>().as_bytes())
        }
        [
            Shared(home.key_file(), &self.key, whole),
            Shared(home.token_file(), &self.token, whole),
            Shared(home.config.clone(), &self.config, |text| fingerprint(text).unwrap_or_else(|_| whole(text))),
        ]
    }

    /// Takes note that the cluster has these.
    pub(crate) fn note(&self, home: &Home) -> Result<()> {
        let lines = self.each(home).map(|Shared(_, text, print)| format!("{}\n", print(text))).concat();
        let path = home.dir.join(WRITTEN);
        if text::read_file(&path).is_ok_and(|noted| noted == lines) { Ok(()) } else { write_file(&path, &lines) }
    }

    /// Writes those that differ, and gives the copies that it made of edited ones. With `is_refused` the configuration
    /// counts as edited. After a crash in here a copy may be made once too often, but none is left out.
    pub(crate) fn write(&self, home: &Home, is_refused: bool) -> Result<Vec<PathBuf>> {
        let (noted, mut copies) = (text::read_file(&home.dir.join(WRITTEN)).unwrap_or_default(), Vec::new());
        for (n, Shared(path, text, print)) in self.each(home).into_iter().enumerate() {
            let present = match path == home.config {
                true => home.read_config().ok().filter(|_| !is_refused),
                false => text::read_file(&path).ok(),
            };
            let present = present.map(|present| print(&present));
            if present == Some(print(text)) {
                continue;
            }
            if path.exists() && present.is_none_or(|present| noted.lines().nth(n) != Some(&present.to_hex())) {
                copies.push(copy_aside(home, &path)?);
            }
            if path == home.config { home.write_config(text) } else { write_file(&path, text) }?;
        }
        self.note(home).map(|()| copies)
    }
}

/// Whether what the members have in common is no longer in the configuration as the cluster left it.
pub(crate) fn is_edited(home: &Home) -> bool {
    let present = home.read_config().and_then(|text| fingerprint(&text));
    let noted = text::read_file(&home.dir.join(WRITTEN));
    noted.is_ok_and(|noted| present.is_ok_and(|present| noted.lines().last() != Some(&present.to_hex())))
}

fn copy_aside(home: &Home, path: &Path) -> Result<PathBuf> {
    let name = path.file_name().unwrap_or_default().display();
    let mut copies = (1..).map(|number| home.dir.join(format!("{name}{SET_ASIDE}{number}")));
    let copy = copies.find(|copy| copy.symlink_metadata().is_err()).context("no name is free")?;
    let copied = fs::read(path).and_then(|content| filesystem::replace(&copy, &content, PRIVATE));
    copied.with_context(|| format!("could not copy {} aside", path.display())).map(|()| copy)
}

fn names_in(dir: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| is_wanted(name));
    names.sort_unstable();
    names
}

/// What the member has set aside for its operator.
pub(crate) fn kept_aside(home: &Home) -> KeptAside {
    KeptAside { edited: set_aside(home), diverged: diverged(home) }
}

/// The copies of edited files, as paths within the directory.
pub(crate) fn set_aside(home: &Home) -> Vec<String> {
    names_in(&home.dir, |name| name.contains(SET_ASIDE))
}

/// The backups of what this member held when it had diverged, likewise.
pub(crate) fn diverged(home: &Home) -> Vec<String> {
    let names = names_in(&home.data(), |name| name.starts_with("diverged-") && name.ends_with(".backup"));
    names.iter().map(|name| format!("data/{name}")).collect()
}

pub(crate) fn has_journal(home: &Home) -> bool {
    JournalFiles::exist(&home.data())
}

/// A stopped member has nothing to report on.
#[derive(Debug, thiserror::Error)]
#[error(
    "this member has no copy of the data yet, or only part of one; start it, or run the command on one that is running"
)]
pub(crate) struct NoCopy;

/// A store that was stopped in the midst of a snapshot would pass for a server with less history. It needs the lock.
pub(crate) fn check_has_copy(home: &Home) -> Result<()> {
    ensure!(has_journal(home) && StandbyStore(&LocalDisk::open(&home.data())?).applied()?.is_some(), NoCopy);
    Ok(())
}
