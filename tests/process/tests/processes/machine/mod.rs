//! Tests of what the machine around a server does to it: other users and file modes, files that
//! vanish, crowds of clients, and full pipes. They need Linux. Those that also need root run only
//! with `--ignored`.

mod connections;
mod memory;
mod mounts;
mod outputs;
mod packages;
mod privacy;
mod removal;
mod users;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Everything below a directory.
fn tree(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| tree(&path).into_iter().chain([path])).collect()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}
