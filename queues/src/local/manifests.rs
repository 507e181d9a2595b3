//! Checks the files that tell fjall which others it has. It deletes whatever they do not name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use xxhash_rust::xxh3::xxh3_128;

use super::database::KEYSPACES;
use super::missing;
use crate::{Result, StoreError};

/// A manifest takes 33 bytes for each table.
const MOST_BYTES: u64 = 64 << 20;
const VERSION: &[u8] = b"FJL\x03";

/// fjall would make a new database in place of a missing one, and delete a keyspace that has lost
/// its `current` file. That file has the checksum of the keyspace's manifest, which fjall never checks.
pub(super) fn check(rows: &Path) -> Result<()> {
    let (version, keyspaces) = (rows.join("version"), rows.join("keyspaces"));
    if read(&version)? != VERSION {
        return Err(StoreError::damaged(version.display()));
    }
    // The first has the names of the others. Without one of those, fjall would drop its rows with the next journal.
    let ours: Vec<_> = (0..=KEYSPACES.len()).map(|number| keyspaces.join(number.to_string())).collect();
    ours.iter().try_for_each(|keyspace| check_keyspace(keyspace))?;
    // fjall deletes any other directory here, or panics at its name.
    let mut all = fs::read_dir(&keyspaces).into_iter().flatten().flatten().map(|entry| entry.path());
    match all.find(|path| !path.is_file() && !ours.contains(path)) {
        Some(stray) => Err(StoreError::Stray(stray)),
        None => Ok(()),
    }
}

fn check_keyspace(keyspace: &Path) -> Result<()> {
    let current = keyspace.join("current");
    let pointer = read(&current)?;
    let parts = pointer.split_first_chunk().and_then(|(number, rest)| Some((*number, *rest.first_chunk()?)));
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
