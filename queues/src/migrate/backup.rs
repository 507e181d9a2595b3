//! Restores the contents of a backup of format 1 into an empty storage. Such a backup has the old
//! rows, and then each segment file in pieces.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::convert::Converter;
use super::format1::SegmentPiece;
use crate::base::error::Result;
use crate::base::files::FileName;
use crate::base::filesystem;
use crate::base::transaction::RowChanges;
use crate::storage::Storage;
use crate::system::files::failed;

/// Writes pieces to their segment files, and syncs each file when the next one begins.
pub(super) struct SegmentWriter<'a> {
    data: &'a Path,
    unsynced: Option<(PathBuf, File)>,
}

impl<'a> SegmentWriter<'a> {
    pub(super) fn new(data: &'a Path) -> Self {
        Self { data, unsynced: None }
    }

    pub(super) fn write(
        &mut self,
        SegmentPiece { segment, at, bytes }: &SegmentPiece,
    ) -> Result<()> {
        let path = self.data.join(FileName::Segment(*segment).to_string());
        if self.unsynced.as_ref().is_none_or(|(open, _)| *open != path) {
            self.sync()?;
            let file = filesystem::private_file().write(true).create(true).open(&path);
            self.unsynced = Some((path.clone(), file.map_err(failed("create", &path))?));
        }
        let (_, file) = self.unsynced.as_ref().expect("the file has been opened");
        file.write_all_at(bytes, *at).map_err(failed("write", &path))
    }

    /// Syncs all that has been written, with the files' names.
    pub(super) fn sync(&mut self) -> Result<()> {
        let Some((path, file)) = self.unsynced.take() else { return Ok(()) };
        let directory = path.parent().expect("a segment lies in a directory");
        file.sync_data().and_then(|()| filesystem::sync(directory)).map_err(failed("sync", &path))
    }
}

/// A restore that is under way. The storage must be opened again afterwards, so that it finds the
/// segment files.
pub(crate) struct OldBackup<'a> {
    converter: Converter<'a>,
    segments: SegmentWriter<'a>,
}

impl<'a> OldBackup<'a> {
    /// Begins to restore into `storage`, which is that of the directory `data`.
    pub(crate) fn new(storage: &'a Storage, data: &'a Path) -> Self {
        Self { converter: Converter::new(storage), segments: SegmentWriter::new(data) }
    }

    pub(crate) fn add_rows(&mut self, rows: RowChanges) -> Result<()> {
        for (key, value) in rows {
            self.converter.add_row(key, value.unwrap_or_default())?;
        }
        Ok(())
    }

    pub(crate) fn add_piece(&mut self, piece: SegmentPiece) -> Result<()> {
        self.segments.write(&piece)
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        self.segments.sync()?;
        self.converter.finish()
    }
}
