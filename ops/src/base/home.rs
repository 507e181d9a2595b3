//! A server's directory: the paths of its files, their permissions, and the locks on them.
//!
//! The directory holds the configuration, the key, the admin token and `data/`, which the
//! replicator owns. Only the process that holds `lock` may open the data. A running server also
//! locks `listening.json`, which tells the commands where to reach it. The key, the token and the
//! configuration are replaced atomically and synced, so a crash leaves the old file or the new one.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tidepost_queues::filesystem::{self, PARTIAL_PREFIX, PRIVATE, private_file};
use tidepost_wire::SecretKey;

use super::user::as_invoker;
use super::{member_files, text};

/// What to tell a user who may not read one of the server's files.
const PERMISSION_REMEDY: &str = "run the command as root or as the server's user, and give that user all of its directory with `chown -R`";

/// The paths of one server. The directory need not exist.
#[derive(Debug, Clone)]
pub(crate) struct Home {
    pub(crate) dir: PathBuf,
    /// The configuration file: `tidepost.toml` in `dir`, unless `--config` names another.
    pub(crate) config: PathBuf,
}

/// Where a running server listens. Its configuration cannot say, since a port there may be 0.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Addresses {
    /// The port that peers dial, if there is one.
    pub(crate) link: Option<SocketAddr>,
    pub(crate) api: SocketAddr,
    /// A second port for the API, on loopback and without TLS, so that commands neither compete
    /// with applications for connections nor need to trust the certificate. A server of 0.1.0 has
    /// this port only if its API uses TLS.
    pub(crate) commands: Option<SocketAddr>,
    pub(crate) metrics: Option<SocketAddr>,
    /// The port that the other members dial, if this is a member of a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) cluster: Option<SocketAddr>,
}

/// A lock that the system lifts when the process ends, however it ends.
pub(crate) struct Lock(#[expect(dead_code, reason = "held until it is dropped")] File);

impl Home {
    pub(crate) fn new(dir: PathBuf, config: Option<PathBuf>) -> Self {
        Self { config: config.unwrap_or_else(|| dir.join("tidepost.toml")), dir }
    }

    /// Whether a path, with its links resolved, is one of the files of any server.
    pub(crate) fn owns(path: &Path) -> bool {
        let homes = path.ancestors().skip(1).map(|dir| Self::new(dir.into(), None));
        homes.filter(|home| home.key_file().exists()).any(|home| {
            let of_a_member = member_files::NAMES.map(|name| home.dir.join(name));
            let keys = [home.key_file(), home.peer_keys_file()];
            [home.data(), home.token_file(), home.made_file(), home.config]
                .iter()
                .chain(&keys)
                .chain(&of_a_member)
                .any(|own| path.starts_with(own))
        })
    }

    pub(crate) fn data(&self) -> PathBuf {
        self.dir.join("data")
    }

    /// The directories in which earlier starts have set damaged files aside, as paths within the
    /// server's directory.
    pub(crate) fn damaged_dirs(&self) -> Vec<String> {
        let entries = fs::read_dir(self.data().join("damaged")).into_iter().flatten().flatten();
        let mut numbers: Vec<u64> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        numbers.sort_unstable();
        numbers.iter().map(|number| format!("data/damaged/{number}")).collect()
    }

    /// A marker that exists once `data/` has been made, so that the loss of `data/` is not taken
    /// for a first start.
    pub(crate) fn made_file(&self) -> PathBuf {
        self.dir.join("data.made")
    }

    pub(crate) fn note_data_made(&self) -> Result<()> {
        write_file(&self.made_file(), "")
    }

    pub(crate) fn key_file(&self) -> PathBuf {
        self.dir.join("server.key")
    }

    /// The keys that peers have changed to, which are kept here in case `data/` is lost.
    pub(crate) fn peer_keys_file(&self) -> PathBuf {
        self.dir.join("peer-keys.json")
    }

    pub(crate) fn token_file(&self) -> PathBuf {
        self.dir.join("admin.token")
    }

    pub(crate) fn addresses_file(&self) -> PathBuf {
        self.dir.join("listening.json")
    }

    fn keeps_config_elsewhere(&self) -> bool {
        !self.config.starts_with(&self.dir)
    }

    /// Runs `work` on the configuration's path. A configuration that is kept outside the directory
    /// is a file that the command was given. So if root is acting as the directory's owner, it
    /// becomes root again for this.
    fn using_config<T>(&self, work: impl FnOnce(&Path) -> T) -> T {
        if self.keeps_config_elsewhere() {
            as_invoker(|| work(&self.config))
        } else {
            work(&self.config)
        }
    }

    pub(crate) fn has_config(&self) -> bool {
        self.using_config(Path::exists)
    }

    pub(crate) fn read_config(&self) -> Result<String> {
        self.using_config(text::read_file)
    }

    /// Replaces the configuration. A new file is private, unless it is kept outside the directory,
    /// where one user may make it for another to run.
    pub(crate) fn write_config(&self, text: &str) -> Result<()> {
        let mode = if self.keeps_config_elsewhere() { 0o644 } else { PRIVATE };
        self.using_config(|path| write_with_mode(path, text, mode))
    }

    /// Closes the data and the secrets to other users. Returns the paths that everybody can still
    /// read, each with the error that prevented the change.
    pub(crate) fn make_private(&self) -> Vec<(PathBuf, io::Error)> {
        let of_a_member = member_files::SECRETS.map(|name| self.dir.join(name));
        let paths =
            [self.data(), self.key_file(), self.token_file()].into_iter().chain(of_a_member);
        let failures =
            paths.filter_map(|path| filesystem::make_private(&path).err().map(|why| (path, why)));
        // A read-only secret that an orchestrator has mounted for the server's group is as private
        // as it can be.
        failures
            .filter(|(path, _)| fs::metadata(path).is_ok_and(|found| found.mode() & 0o004 != 0))
            .collect()
    }

    /// Makes the directory if it is missing, for its owner alone.
    pub(crate) fn make_dir(&self) -> Result<()> {
        filesystem::create_private_dir(&self.dir)
            .with_context(|| format!("could not make {}", self.dir.display()))
    }

    /// Fails if the directory holds anything other than the names in `but`, `lost+found`, and the
    /// partial files that a killed command left.
    pub(crate) fn check_is_empty(&self, but: &[&str]) -> Result<()> {
        let dir = self.dir.display();
        for entry in fs::read_dir(&self.dir).with_context(|| format!("could not look in {dir}"))? {
            let name = entry?.file_name();
            let is_partial = name.as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes());
            if name != "lost+found" && !is_partial && !but.iter().any(|allowed| name == *allowed) {
                bail!(
                    "{dir} is not empty (it holds {}); move it aside, or give another --dir",
                    name.display()
                );
            }
        }
        Ok(())
    }

    /// Fails unless the directory holds a server that this user may look at.
    pub(crate) fn check_exists(&self) -> Result<()> {
        let dir = self.dir.display();
        let exists =
            self.key_file().try_exists().with_context(|| format!("could not look in {dir}"));
        let exists = exists.map_err(|why| with_remedy(why, "check --dir"))?;
        // A user who may not read this would take a running server for a stopped one.
        check_is_permitted(&self.addresses_file())?;
        ensure!(
            exists || self.has_config(),
            "there is no server in {dir}; make one with `tidepost init --name NAME`, or give --dir"
        );
        Ok(())
    }

    /// Reads the server's private key.
    pub(crate) fn key(&self) -> Result<SecretKey> {
        self.check_exists()?;
        let remedy = "put the key back, or if it is lost for good, make a new one with `tidepost \
                      key rotate`; if data/ is lost too, `tidepost join` what `tidepost invite \
                      NAME --replace` prints at a peer";
        read_key(&self.key_file()).map_err(|why| with_remedy(why, remedy))
    }

    /// Replaces the key file. If the old file holds no valid key it is moved aside, and its new
    /// path is returned.
    pub(crate) fn replace_key(&self, key: &SecretKey) -> Result<Option<PathBuf>> {
        let path = self.key_file();
        let mut aside = None;
        if let Err(why) = read_key(&path) {
            if is_permission_error(&why) {
                bail!("{why:#}; {PERMISSION_REMEDY}");
            }
            if path.symlink_metadata().is_ok() {
                let mut names =
                    (1..).map(|number| self.dir.join(format!("server.key.unreadable-{number}")));
                let free = names
                    .find(|name| name.symlink_metadata().is_err())
                    .context("no name is free")?;
                fs::rename(&path, &free)
                    .with_context(|| format!("could not move {} aside", path.display()))?;
                aside = Some(free);
            }
        }
        write_file(&path, &key.to_pem())?;
        Ok(aside)
    }

    /// Reads the admin token.
    pub(crate) fn token(&self) -> Result<String> {
        check_is_permitted(&self.token_file())?;
        let token = text::read_file(&self.token_file())?.trim().to_owned();
        let is_word = token.len() >= 16 && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            is_word,
            "{} must hold one secret word of at least 16 ASCII characters",
            self.token_file().display()
        );
        Ok(token)
    }

    /// Opens a lock file, and makes it if it is missing. This takes no lock.
    fn lock_file(&self, name: &str) -> Result<File> {
        // A user who cannot run this server must leave no file that would stop the one who can.
        check_is_permitted(&self.key_file())?;
        let path = self.dir.join(name);
        // NFS grants an exclusive lock only to a writer. Elsewhere, a file that root has left will
        // do as it is.
        let file = private_file().read(true).write(true).create(true).open(&path);
        let file = file.or_else(|error| File::open(&path).map_err(|_| error));
        file.with_context(|| format!("could not open {}", path.display()))
    }

    /// Signals that this process waits for the data, until the returned lock is dropped. A long
    /// command that has the data open then makes way.
    pub(crate) fn signal_waiting(&self) -> Result<Lock> {
        let file = self.lock_file("lock.waiting")?;
        file.lock_shared().map(|()| Lock(file)).context("could not lock lock.waiting")
    }

    /// Whether some process has called [`Self::signal_waiting`] and still waits for the data.
    pub(crate) fn has_waiter(&self) -> bool {
        self.lock_file("lock.waiting").is_ok_and(|file| file.try_lock().is_err())
    }

    /// Takes the right to open the data. Returns `None` if another process has it.
    pub(crate) fn try_lock(&self) -> Result<Option<Lock>> {
        let path = self.dir.join("lock");
        let file = self.lock_file("lock")?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => bail!("could not lock {}: {error}", path.display()),
        }
    }

    /// Waits for the right to edit the configuration.
    pub(crate) fn lock_config(&self) -> Result<Lock> {
        let locked = File::open(&self.dir).and_then(|dir| dir.lock().map(|()| Lock(dir)));
        locked.with_context(|| format!("could not lock {}", self.dir.display()))
    }

    /// Publishes where this process listens, for as long as the returned lock is kept. The file of
    /// the previous process is overwritten in place, which works on a full disk too.
    pub(crate) fn announce(&self, addresses: &Addresses) -> Result<Lock> {
        let path = self.addresses_file();
        let text = serde_json::to_string(addresses)? + "\n";
        let write = || {
            let mut file = private_file().write(true).create(true).truncate(false).open(&path)?;
            file.write_all(text.as_bytes())?;
            file.set_len(text.len() as u64)?;
            file.lock().map(|()| Lock(file))
        };
        write().with_context(|| format!("could not write {}", path.display()))
    }

    /// Where the server listens, if it is running. A file that nobody locks is from a process that
    /// has ended.
    pub(crate) fn addresses(&self) -> Option<Addresses> {
        let file = File::open(self.addresses_file()).ok()?;
        if !matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) {
            return None;
        }
        serde_json::from_reader(io::BufReader::new(file)).ok()
    }
}

/// Fails if the file is there and this user may not read it.
fn check_is_permitted(path: &Path) -> Result<()> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!("could not read {}: {error}; {PERMISSION_REMEDY}", path.display())
        }
        _ => Ok(()),
    }
}

/// Reads a private key in PKCS#8 PEM.
pub(crate) fn read_key(path: &Path) -> Result<SecretKey> {
    SecretKey::from_pem(&text::read_file(path)?)
        .with_context(|| format!("could not use {}", path.display()))
}

/// Writes a file whole or not at all, and syncs it. A new file is private, and an existing file
/// keeps its mode and its owner.
pub(crate) fn write_file(path: &Path, text: &str) -> Result<()> {
    write_with_mode(path, text, PRIVATE)
}

fn write_with_mode(path: &Path, text: &str, mode: u32) -> Result<()> {
    filesystem::replace(path, text.as_bytes(), mode)
        .with_context(|| format!("could not write {}", path.display()))
}

fn is_permission_error(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// Adds the `remedy` for a file that is lost or damaged, unless the file is only closed to this
/// user.
pub(crate) fn with_remedy(error: anyhow::Error, remedy: &str) -> anyhow::Error {
    anyhow!("{error:#}; {}", if is_permission_error(&error) { PERMISSION_REMEDY } else { remedy })
}
