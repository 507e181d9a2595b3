//! The mark that a data directory is that of a cluster's member: the empty directory `journal/`.
//!
//! A directory with the mark may be changed only by its cluster. An operator removes the mark to
//! make it a single server's, and the next opening then applies every entry in its log.

use std::fs;
use std::path::Path;

use crate::base::error::Result;
use crate::base::filesystem;
use crate::system::files::failed;

const NAME: &str = "journal";

pub fn exists(data: &Path) -> bool {
    data.join(NAME).exists()
}

/// Sets the mark, and syncs it.
pub fn create(data: &Path) -> Result<()> {
    let path = data.join(NAME);
    filesystem::create_private_dir(&path).map_err(failed("create", &path))
}

/// Removes the mark, and syncs that.
pub fn remove(data: &Path) -> Result<()> {
    let path = data.join(NAME);
    fs::remove_dir_all(&path).and_then(|()| filesystem::sync(data)).map_err(failed("remove", &path))
}
