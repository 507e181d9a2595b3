//! Makes a data directory, and reads and raises the format that its file `format` states. A newer
//! format is refused before anything else in the directory is touched.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::base::error::Result;
use crate::base::filesystem::{self, sync};
use crate::base::format::{self, FORMAT};
use crate::system::files::{DIRECTORIES, failed, missing};
use crate::system::index;

const FORMAT_PREFIX: &str = "tidepost data ";
/// The name that the format's file has while the directory is being made.
const UNFINISHED: &str = "format.new";

pub(super) fn format_file(data: &Path) -> PathBuf {
    data.join("format")
}

pub(super) fn is_made(data: &Path) -> bool {
    format_file(data).exists()
}

fn format_text() -> String {
    format!("{FORMAT_PREFIX}{FORMAT}\n")
}

/// Makes the directory unless it has been made, with `fill` to write an empty storage there.
///
/// The format's file comes last, and marks the directory as made. Until then a crash leaves only
/// files that hold nothing, so the next start begins again.
pub(super) fn ensure_made(data: &Path, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    if is_made(data) {
        return Ok(());
    }
    let failed = failed("create", data);
    // Another opening must not take this one's files for a crash's, and remove them.
    let lock =
        filesystem::create_private_dir(data).and_then(|()| File::open(data)).map_err(&failed)?;
    if lock.lock().and_then(|()| format_file(data).try_exists()).map_err(&failed)? {
        return Ok(());
    }
    let unfinished = data.join(UNFINISHED);
    let parts = DIRECTORIES.into_iter().chain([index::DIRECTORY]).map(|part| data.join(part));
    let parts: Vec<_> = parts.filter(|part| part.exists()).collect();
    if !parts.is_empty() && !unfinished.exists() {
        return Err(missing(&format_file(data)));
    }
    fs::write(&unfinished, format_text())
        .and_then(|()| sync(&unfinished))
        .and_then(|()| sync(data))
        .map_err(&failed)?;
    for part in parts {
        fs::remove_dir_all(part).map_err(&failed)?;
    }
    fill()?;
    fs::rename(&unfinished, format_file(data)).map_err(&failed)?;
    sync(data).and_then(|()| sync(&data.join(".."))).map_err(failed)
}

/// Whether the directory has an older format. A newer one is refused, and may say more after its
/// number.
pub(super) fn is_older(data: &Path) -> Result<bool> {
    let file = format_file(data);
    let text = fs::read(&file).map_err(failed("read", &file))?;
    let text = String::from_utf8_lossy(&text);
    let found = text
        .strip_prefix(FORMAT_PREFIX)
        .and_then(|rest| rest.split_whitespace().next()?.parse().ok());
    format::check(found, file.display())?;
    Ok(found != Some(FORMAT))
}

/// Gives the directory this release's format, so that older releases refuse it. A crash leaves the
/// old number or the new.
pub(super) fn raise_format(data: &Path) -> Result<()> {
    let file = format_file(data);
    filesystem::replace(&file, format_text().as_bytes(), filesystem::PRIVATE)
        .map_err(failed("write", &file))
}
