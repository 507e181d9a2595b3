//! Tests of the storage layer on real directories, for what the simulator's disk cannot show:
//! locks, file formats, and files that are damaged, removed or from a newer release. Each test
//! works in a temporary directory of its own, in this process and with no server. Throughout, a
//! write that was reported as synced must be read back, or its loss must be reported.

mod backups;
mod directory;
mod guard;
mod journal;
mod newer;
mod placement;
mod rows;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Every file under `dir`, with its bytes.
fn tree(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                tree(&path)
            } else {
                [(path.clone(), fs::read(path).unwrap())].into()
            }
        })
        .collect()
}
