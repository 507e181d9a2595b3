//! Segment files.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use rustix::io::Errno;

use super::placement::Identity;
use crate::base::disk::SegmentId;
use crate::base::error::{Result, StoreError};

pub(super) const DIRECTORY: &str = "segments";

/// The newest segments, which are left in the page cache.
const CACHED_SEGMENTS: u64 = 8;

struct Unsynced {
    file: File,
    is_new: bool,
}

/// The backups that are under way, and the removals that wait for their end.
#[derive(Default)]
struct Holds {
    count: usize,
    unused: Vec<SegmentId>,
}

pub(super) struct Segments {
    directory: PathBuf,
    /// A write and its sync use one descriptor, because only that one is sure to hear of an error.
    unsynced: Mutex<BTreeMap<SegmentId, Unsynced>>,
    holds: Mutex<Holds>,
}

impl Segments {
    pub(super) fn new(directory: PathBuf) -> Self {
        Self { directory, unsynced: Mutex::default(), holds: Mutex::default() }
    }

    pub(super) fn path(&self, segment: SegmentId) -> PathBuf {
        self.directory.join(segment.to_string())
    }

    fn failed(&self, verb: &str, segment: SegmentId, error: io::Error) -> StoreError {
        StoreError::io(format_args!("{verb} {}", self.path(segment).display()), error)
    }

    fn unsynced(&self) -> MutexGuard<'_, BTreeMap<SegmentId, Unsynced>> {
        self.unsynced.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn append(&self, segment: SegmentId, at: u64, bytes: &[u8]) -> Result<()> {
        let failed = |error| self.failed("write", segment, error);
        if at == 0 {
            // A store that is rebuilt makes segments again under names that it has given up.
            self.holds().unused.retain(|unused| *unused != segment);
        }
        let mut unsynced = self.unsynced();
        let open = match unsynced.remove(&segment) {
            Some(open) => open,
            None => {
                let is_new = at == 0;
                let file = OpenOptions::new()
                    .write(true)
                    .create(is_new)
                    .truncate(is_new)
                    .open(self.path(segment));
                Unsynced { file: file.map_err(failed)?, is_new }
            }
        };
        if at == 0 {
            self.uncache(SegmentId(segment.0.saturating_sub(CACHED_SEGMENTS)));
        }
        unsynced.entry(segment).or_insert(open).file.write_all_at(bytes, at).map_err(failed)
    }

    /// Most bytes are read once, just after they are written. Giving their pages back lets the next
    /// writes use them again, which is quicker than taking new ones and pushes nothing else out.
    fn uncache(&self, segment: SegmentId) {
        if let Ok(file) = File::open(self.path(segment)) {
            let _ = super::drop_clean_pages(&file);
        }
    }

    /// Gives the number of syncs that it took.
    pub(super) fn sync(&self, segment: SegmentId) -> Result<u64> {
        let Some(Unsynced { file, is_new }) = self.unsynced().remove(&segment) else {
            return Ok(0);
        };
        let synced = file
            .sync_data()
            .and_then(|()| if is_new { super::sync(&self.directory) } else { Ok(()) });
        let written = synced
            .and_then(|()| file.metadata())
            .map_err(|error| self.failed("sync", segment, error))?;
        Identity::new(self.path(segment), &written).check()?;
        Ok(1 + u64::from(is_new))
    }

    pub(super) fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(length);
        let read = File::open(self.path(segment)).and_then(|mut file| {
            file.seek(SeekFrom::Start(start))?;
            file.take(length as u64).read_to_end(&mut bytes)
        });
        let damaged = |how| {
            Err(StoreError::damaged(format_args!("{} ({how})", self.path(segment).display())))
        };
        match read {
            Ok(read) if read == length => Ok(bytes.into()),
            Ok(_) => damaged("it is too short"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => damaged("it is missing"),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => {
                damaged("the disk cannot read it")
            }
            Err(error) => Err(self.failed("read", segment, error)),
        }
    }

    fn holds(&self) -> MutexGuard<'_, Holds> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts off every removal until [`Segments::release`].
    pub(super) fn hold(&self) {
        self.holds().count += 1;
    }

    /// The next start removes what a crash or a failure here leaves.
    pub(super) fn release(&self) {
        self.holds().count -= 1;
        // One at a time, so that the writer never waits for all of them.
        while let mut holds = self.holds()
            && holds.count == 0
            && let Some(segment) = holds.unused.pop()
        {
            let _ = self.shorten(segment, 0);
        }
    }

    pub(super) fn cut(&self, segment: SegmentId, length: u64) -> Result<()> {
        let mut holds = self.holds();
        if length == 0 && holds.count > 0 {
            holds.unused.push(segment);
            return Ok(());
        }
        self.shorten(segment, length)
    }

    fn shorten(&self, segment: SegmentId, length: u64) -> Result<()> {
        let path = self.path(segment);
        let cut = match length {
            0 => fs::remove_file(path),
            _ => OpenOptions::new().write(true).open(path).and_then(|file| file.set_len(length)),
        };
        cut.or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(self.failed("shorten", segment, error)),
        })
    }

    pub(super) fn list(&self) -> Result<Vec<(SegmentId, u64)>> {
        let list = || {
            let mut segments = Vec::new();
            for entry in fs::read_dir(&self.directory)? {
                let entry = entry?;
                let name = entry.file_name();
                let segment = name
                    .to_str()
                    .and_then(|name| name.strip_suffix(".seg")?.parse().ok())
                    .map(SegmentId);
                // A stray `1.seg` is not segment 1, whose name has leading zeros.
                if let Some(segment) = segment.filter(|segment| name == *segment.to_string()) {
                    segments.push((segment, entry.metadata()?.len()));
                }
            }
            io::Result::Ok(segments)
        };
        list().map_err(|error| {
            StoreError::io(format_args!("list {}", self.directory.display()), error)
        })
    }
}
