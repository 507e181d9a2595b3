//! Checks the files that tell fjall which others it has. It deletes whatever they do not name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use xxhash_rust::xxh3::xxh3_128;

use super::database::KEYSPACES;
use super::fjall_journal;
use crate::base::error::{Result, StoreError};
use crate::system::files::missing;

/// A manifest takes 33 bytes for each table.
const MOST_BYTES: u64 = 64 << 20;
const VERSION: &[u8] = b"FJL\x03";

/// Fails unless the database in `rows` is whole. fjall would make a new one in place of a missing
/// one, and delete a keyspace that has lost its `current` file. That file has the checksum of the
/// keyspace's manifest, which fjall never checks.
pub(super) fn check(rows: &Path) -> Result<()> {
    let (version, keyspaces) = (rows.join("version"), rows.join("keyspaces"));
    if read(&version)? != VERSION {
        return Err(StoreError::damaged(version.display()));
    }
    // Keyspace 0 has the names of the others, and fjall drops the rows of any that is missing.
    let ours: Vec<_> =
        (0..=KEYSPACES.len()).map(|number| keyspaces.join(number.to_string())).collect();
    ours.iter().try_for_each(|keyspace| check_keyspace(keyspace))?;
    // fjall deletes any other directory here, or panics at its name.
    refuse_strays(&keyspaces, |path| !path.is_file() && !ours.iter().any(|own| own == path))?;
    // At each of these, fjall reports damage and names no file.
    refuse_strays(rows, is_no_journal)?;
    ours.iter().try_for_each(|keyspace| refuse_strays(&keyspace.join("tables"), is_no_table))
}

fn refuse_strays(directory: &Path, is_stray: impl Fn(&Path) -> bool) -> Result<()> {
    let mut all = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    all.find(|path| is_stray(path)).map_or(Ok(()), |stray| Err(StoreError::Stray(stray)))
}

/// Whether fjall would take it for a journal, or fail at its name, though it is none.
fn is_no_journal(path: &Path) -> bool {
    let is_taken_for_one =
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jnl"));
    let is_one = fjall_journal::number_of(path).is_some() && path.is_file();
    name_of(path).is_none() || (is_taken_for_one && !is_one)
}

/// Among the tables, fjall passes over only the files that macOS leaves.
fn is_no_table(path: &Path) -> bool {
    let is_known =
        |name: &str| name == ".DS_Store" || name.starts_with("._") || name.parse::<u64>().is_ok();
    path.is_dir() || !name_of(path).is_some_and(is_known)
}

fn name_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

fn check_keyspace(keyspace: &Path) -> Result<()> {
    let current = keyspace.join("current");
    let pointer = read(&current)?;
    let parts = pointer
        .split_first_chunk()
        .and_then(|(number, rest)| Some((*number, *rest.first_chunk()?)));
    let (number, checksum) = parts.ok_or_else(|| StoreError::damaged(current.display()))?;
    let manifest = keyspace.join(format!("v{}", u64::from_le_bytes(number)));
    if manifest.exists() && xxh3_128(&read(&manifest)?) == u128::from_le_bytes(checksum) {
        return Ok(());
    }
    Err(StoreError::damaged(format_args!("{} or {}", current.display(), manifest.display())))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => Ok(bytes),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing(path)),
        Err(error) => Err(StoreError::io(format_args!("read {}", path.display()), error)),
    }
}
