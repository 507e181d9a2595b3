//! Reads and writes the files in the directory of a member of a cluster, which is one server on
//! several machines. These are the files that only a member has, such as the cluster's key and the
//! credentials for the role log (the external store that elects the coordinator), and the *shared
//! files*: the server's key, admin token and configuration, which are the same at all members.
//!
//! The cluster overwrites the shared files, but an operator's edit is never lost. The file
//! `cluster.written` has a fingerprint (a hash) of each shared file as the cluster last left it. A
//! file that no longer matches its fingerprint was edited here, and is copied aside before it is
//! overwritten.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tidepost_queues::filesystem::{self, PRIVATE};
use tidepost_queues::{Journal, LocalDisk, member_mark};
use tidepost_replicator::ServerFiles;
use tidepost_wire::SecretKey;

use crate::base::home::{Home, read_key, with_remedy, write_file};
use crate::base::member_files::{KEY, ROLES_CA, ROLES_TOKEN, SEAT, WRITTEN};
use crate::base::random::random_bytes;
use crate::base::text;
use crate::config::fingerprint;
use crate::findings::KeptAside;

/// What stands between a file's name and a number, in the name of a copy that was set aside.
const SET_ASIDE: &str = ".set-aside-";
/// The most streams that are read from the lists beside the backups of a diverged member.
const LOST_STREAMS: usize = 100;
/// The remedy for a member's file that is lost or damaged.
const REJOIN: &str = "put it back, or move the directory aside and join again under the same name";

/// The cluster's key, with which the members authenticate each other. It is not the server's key.
pub(super) fn key(home: &Home) -> Result<SecretKey> {
    read_key(&home.dir.join(KEY)).map_err(|why| with_remedy(why, REJOIN))
}

/// Writes the cluster's key.
pub(crate) fn write_key(home: &Home, key: &SecretKey) -> Result<()> {
    write_file(&home.dir.join(KEY), &key.to_pem())
}

/// Makes the cluster's key, unless an earlier try has. That key is kept, because the role log may
/// name it already.
pub(crate) fn make_key(home: &Home) -> Result<()> {
    if home.dir.join(KEY).exists() {
        return Ok(());
    }
    write_key(home, &SecretKey::from_seed(random_bytes()?))
}

/// The member's seat: a random number that tells this directory from any other that has joined
/// under the same name.
pub(super) fn seat(home: &Home) -> Result<u64> {
    let path = home.dir.join(SEAT);
    let seat = text::read_file(&path).map_err(|why| with_remedy(why, REJOIN))?;
    seat.trim().parse().map_err(|_| anyhow!("{} holds no number; {REJOIN}", path.display()))
}

/// Makes the member's [`seat`], unless an earlier try has, and gives it.
pub(crate) fn make_seat(home: &Home) -> Result<u64> {
    let path = home.dir.join(SEAT);
    if !path.exists() {
        write_file(&path, &format!("{}\n", u64::from_be_bytes(random_bytes()?)))?;
    }
    seat(home)
}

fn roles_token_from_environment() -> Option<String> {
    let token = std::env::var("TIDEPOST_ROLES_TOKEN").ok()?.trim().to_owned();
    (!token.is_empty()).then_some(token)
}

/// The token for the role log: the one in the environment, or else the one that was saved when this
/// directory became a member.
pub(super) fn roles_token(home: &Home) -> Result<Option<String>> {
    if let Some(token) = roles_token_from_environment() {
        return Ok(Some(token));
    }
    let path = home.dir.join(ROLES_TOKEN);
    if !path.exists() {
        return Ok(None);
    }
    Ok(Some(text::read_file(&path)?.trim().into()))
}

/// Saves the role log's token from the environment, if there is one, so that an operator in an
/// emergency does not have to search for it.
pub(crate) fn save_roles_token(home: &Home) -> Result<()> {
    match roles_token_from_environment() {
        Some(token) => write_file(&home.dir.join(ROLES_TOKEN), &(token + "\n")),
        None => Ok(()),
    }
}

/// Writes the role log's certificate authority, and gives the value for `cluster.roles_ca`. That is
/// a relative path if the configuration lies in the directory too.
pub(crate) fn write_roles_ca(home: &Home, pem: &str) -> Result<String> {
    let path = home.dir.join(ROLES_CA);
    write_file(&path, pem)?;
    let is_beside = home.config.parent() == Some(&home.dir);
    Ok(if is_beside {
        ROLES_CA.into()
    } else {
        std::path::absolute(path)?.to_string_lossy().into()
    })
}

/// The text of the server's three files that all members share.
pub(crate) struct SharedFiles {
    pub(crate) config: String,
    pub(crate) key: String,
    pub(crate) token: String,
}

/// Whether the configuration file that is in the directory now can be used.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PresentConfig {
    Usable,
    /// The file has a mistake, so it is set aside and replaced whatever its fingerprint is.
    Refused,
}

/// One of the shared files.
#[derive(Clone, Copy)]
enum SharedFile {
    Key,
    Token,
    Config,
}

impl SharedFile {
    /// The order of the lines in `cluster.written`, and of writing. The configuration is last,
    /// since no server starts without it.
    const ALL: [Self; 3] = [Self::Key, Self::Token, Self::Config];

    fn path(self, home: &Home) -> PathBuf {
        match self {
            Self::Key => home.key_file(),
            Self::Token => home.token_file(),
            Self::Config => home.config.clone(),
        }
    }

    /// A hash of `text` that ignores spacing, and in a configuration the member's own settings.
    fn fingerprint(self, text: &str) -> blake3::Hash {
        let without_spaces =
            || blake3::hash(text.split_whitespace().collect::<String>().as_bytes());
        match self {
            Self::Key | Self::Token => without_spaces(),
            Self::Config => fingerprint(text).unwrap_or_else(|_| without_spaces()),
        }
    }

    /// The text that is in the directory now, unless it is missing or cannot be used.
    fn read(self, home: &Home, present_config: PresentConfig) -> Option<String> {
        match self {
            Self::Key | Self::Token => text::read_file(&self.path(home)).ok(),
            Self::Config if present_config == PresentConfig::Refused => None,
            Self::Config => home.read_config().ok(),
        }
    }

    fn write(self, home: &Home, text: &str) -> Result<()> {
        match self {
            Self::Key | Self::Token => write_file(&self.path(home), text),
            Self::Config => home.write_config(text),
        }
    }
}

impl SharedFiles {
    /// The files as the cluster has replicated them.
    pub(crate) fn of(files: &ServerFiles) -> Result<Self> {
        let text = |bytes: &[u8]| {
            String::from_utf8(bytes.into()).context("one of the cluster's files is not text")
        };
        Ok(Self {
            config: text(&files.config)?,
            key: text(&files.key)?,
            token: text(&files.token)?,
        })
    }

    fn text(&self, file: SharedFile) -> &str {
        match file {
            SharedFile::Key => &self.key,
            SharedFile::Token => &self.token,
            SharedFile::Config => &self.config,
        }
    }

    /// Records in `cluster.written` that these are the files as the cluster has them.
    pub(crate) fn record_fingerprints(&self, home: &Home) -> Result<()> {
        let lines =
            SharedFile::ALL.map(|file| format!("{}\n", file.fingerprint(self.text(file)))).concat();
        let path = home.dir.join(WRITTEN);
        if text::read_file(&path).is_ok_and(|recorded| recorded == lines) {
            return Ok(());
        }
        write_file(&path, &lines)
    }

    /// Writes the files that differ from those in the directory, and gives the copies that it made
    /// of edited ones. After a crash in here a copy may be made once too often, but never too
    /// seldom.
    pub(crate) fn write(&self, home: &Home, present_config: PresentConfig) -> Result<Vec<PathBuf>> {
        // Without readable fingerprints every file that differs counts as edited, which errs on the
        // side of keeping a copy.
        let recorded = text::read_file(&home.dir.join(WRITTEN)).unwrap_or_default();
        let mut recorded_lines = recorded.lines();
        let mut copies = Vec::new();
        for file in SharedFile::ALL {
            let recorded = recorded_lines.next();
            let present = file.read(home, present_config).map(|text| file.fingerprint(&text));
            if present == Some(file.fingerprint(self.text(file))) {
                continue;
            }
            let is_as_recorded =
                present.is_some_and(|present| recorded == Some(present.to_hex().as_str()));
            let path = file.path(home);
            if !is_as_recorded && path.exists() {
                copies.push(copy_aside(home, &path)?);
            }
            file.write(home, self.text(file))?;
        }
        self.record_fingerprints(home)?;
        Ok(copies)
    }
}

/// Whether the settings that all members share have been edited in this member's file, since the
/// cluster last wrote it. It is false if either that file or the fingerprints cannot be read.
pub(crate) fn is_config_edited(home: &Home) -> bool {
    let Ok(present) = home.read_config().and_then(|text| fingerprint(&text)) else { return false };
    let Ok(recorded) = text::read_file(&home.dir.join(WRITTEN)) else { return false };
    recorded.lines().last() != Some(present.to_hex().as_str())
}

/// Copies a file into the member's directory under a name that is not taken, and gives that path.
fn copy_aside(home: &Home, path: &Path) -> Result<PathBuf> {
    let name = path.file_name().unwrap_or_default().display();
    let mut copies = (1..).map(|number| home.dir.join(format!("{name}{SET_ASIDE}{number}")));
    let copy = copies.find(|copy| copy.symlink_metadata().is_err()).context("no name is free")?;
    let copied = fs::read(path).and_then(|content| filesystem::replace(&copy, &content, PRIVATE));
    copied.with_context(|| format!("could not copy {} aside", path.display()))?;
    Ok(copy)
}

/// The sorted names of the wanted files in `dir`. A directory that cannot be read has none.
fn names_in(dir: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| is_wanted(name));
    names.sort_unstable();
    names
}

/// The files that the member has set aside for its operator.
pub(crate) fn kept_aside(home: &Home) -> KeptAside {
    let edited = names_in(&home.dir, |name| name.contains(SET_ASIDE));
    let backups =
        names_in(&home.data(), |name| name.starts_with("diverged-") && name.ends_with(".backup"));
    let lists = backups.iter().map(|name| home.data().join(name).with_extension("streams"));
    let lists = lists.filter_map(|path| fs::File::open(path).ok());
    let streams = lists.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    KeptAside {
        edited,
        diverged: backups.iter().map(|name| format!("data/{name}")).collect(),
        lost_streams: streams.take(LOST_STREAMS).collect(),
    }
}

/// Whether the data is marked as a member's, by the directory `journal`.
pub(crate) fn has_journal(home: &Home) -> bool {
    member_mark::exists(&home.data())
}

/// A stopped member has no whole copy of the data for a command to report on.
#[derive(Debug, thiserror::Error)]
#[error(
    "this member has no copy of the data yet, or only part of one; start it, or run the command on \
     one that is running"
)]
pub(crate) struct NoCopy;

/// Fails with [`NoCopy`] unless the member has a whole copy. One that was stopped while it received
/// a snapshot would otherwise pass for a server with less history. The data must be locked.
pub(crate) fn check_has_copy(home: &Home) -> Result<()> {
    ensure!(
        has_journal(home)
            && Journal::applied_in(LocalDisk::open(&home.data())?.storage()).is_some(),
        NoCopy
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_token(token: &str) -> SharedFiles {
        SharedFiles { config: "name = 'north'\n".into(), key: "key\n".into(), token: token.into() }
    }

    #[test]
    fn a_file_is_copied_aside_only_if_it_was_edited_here() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::new(dir.path().into(), None);
        for token in ["first", "second"] {
            assert!(with_token(token).write(&home, PresentConfig::Usable).unwrap().is_empty());
        }
        fs::write(home.token_file(), "edited").unwrap();
        let copies = with_token("third").write(&home, PresentConfig::Usable).unwrap();
        assert_eq!(fs::read_to_string(&copies[0]).unwrap(), "edited");
        assert_eq!(fs::read_to_string(home.token_file()).unwrap(), "third");
        assert_eq!(kept_aside(&home).edited, ["admin.token.set-aside-1"]);
    }
}
