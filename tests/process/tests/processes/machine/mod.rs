//! Tests of what the machine around a real server does to it. The server must go on working or name
//! the cause, and must acknowledge no write that it cannot keep. The tests need Linux, and those
//! that also need root run only with `--ignored`.
//!
//! - `users` and `privacy` cover other users, and the owners and modes of files.
//! - `removal` and `mounts` cover files that vanish, stray files and bind mounts.
//! - `connections`, `outputs` and `memory` cover crowds of clients, full pipes and bursts of
//!   writes.
//! - `packages` checks the files that package the program.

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
