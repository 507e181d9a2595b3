//! The storage's files in a real directory.
//!
//! A file that is missing, or that the disk cannot read, is reported as damage. Every other failure
//! is an I/O error that names the file.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, IoSlice};
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

use super::evidence::Evidence;
use super::placement::Placement;
use crate::base::error::{Result, StoreError};
use crate::base::files::{File, FileName, FileSize, Files};
use crate::base::filesystem;
use crate::base::space::DiskSpace;

/// The directories within a data directory that hold the storage's numbered files.
pub(crate) const DIRECTORIES: [&str; 3] = ["log", "segments", "checkpoint"];
/// The most parts that one system call writes.
const MOST_PARTS: usize = 1024;
/// The zeros that are written at a time, on a file system that cannot make holes or allocate.
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// Measures the disk on which a path is, or would be made.
pub(crate) fn disk_space(path: &Path) -> Result<DiskSpace> {
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let space = rustix::fs::statvfs(existing);
    let space = space.map_err(|error| StoreError::io("measure free space", error))?;
    let free = space.f_bavail.saturating_mul(space.f_frsize);
    // Some network and user-space file systems report no size.
    Ok(DiskSpace::new(free, space.f_blocks.saturating_mul(space.f_frsize).max(free)))
}

/// The error for a failure to `verb` a path.
pub(crate) fn failed<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> StoreError + 'a {
    move |error| StoreError::io(format_args!("{verb} {}", path.display()), error)
}

/// The error for a file that must exist and does not.
pub(crate) fn missing(path: &Path) -> StoreError {
    StoreError::damaged(format_args!("{} (it is missing)", path.display()))
}

/// One data directory.
pub(crate) struct LocalFiles {
    data: PathBuf,
    /// The path of the high-water mark.
    high_water: PathBuf,
    placement: Placement,
}

impl LocalFiles {
    /// The files in `data`, whose directories are made if they are missing. A start needs the paths
    /// in `also_needed` as well as the files that the storage names.
    pub(crate) fn new(data: &Path, also_needed: Vec<PathBuf>) -> Result<Self> {
        let directories = DIRECTORIES.map(|directory| data.join(directory));
        for directory in &directories {
            filesystem::create_private_dir(directory).map_err(failed("create", directory))?;
        }
        let needed = also_needed.into_iter().chain(directories).collect();
        let placement = Placement::of(data, &data.join(DIRECTORIES[0]), needed)?;
        let high_water = data.join(FileName::HighWater.to_string());
        Ok(Self { data: data.to_owned(), high_water, placement })
    }

    /// These files with the high-water mark at another path, so that its usual file stays as it is.
    pub(crate) fn with_high_water_at(self, high_water: PathBuf) -> Self {
        Self { high_water, ..self }
    }

    fn sync_directory_of(path: &Path) -> Result<()> {
        let directory = path.parent().expect("a file lies in a directory");
        filesystem::sync(directory).map_err(failed("sync", directory))
    }
}

/// The storage's file that has this path within the data directory, if there is one.
fn name_of(path: &str) -> Option<FileName> {
    let number = Path::new(path).file_stem()?.to_str()?.parse().unwrap_or(0);
    let names = [
        FileName::Log(number),
        FileName::Segment(number),
        FileName::Checkpoint(number),
        FileName::Spare,
        FileName::HighWater,
        FileName::Reserve,
    ];
    // A stray `1.seg` is not segment 1, whose name has leading zeros.
    names.into_iter().find(|name| name.to_string() == path)
}

fn size_of(metadata: &fs::Metadata) -> FileSize {
    FileSize { length: metadata.len(), allocated: metadata.blocks() * 512 }
}

impl Files for LocalFiles {
    fn create(&self, name: FileName) -> Result<Arc<dyn File>> {
        let path = self.path(name);
        let mut options = filesystem::private_file();
        let file = options.read(true).write(true).create(true).truncate(true).open(&path);
        let file = file.map_err(failed("create", &path))?;
        Self::sync_directory_of(&path)?;
        Ok(Arc::new(LocalFile { file, path }))
    }

    fn open(&self, name: FileName) -> Result<Arc<dyn File>> {
        let path = self.path(name);
        match OpenOptions::new().read(true).write(true).open(&path) {
            Ok(file) => Ok(Arc::new(LocalFile { file, path })),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(missing(&path)),
            Err(error) => Err(failed("open", &path)(error)),
        }
    }

    fn rename(&self, from: FileName, to: FileName) -> Result<()> {
        let from = self.path(from);
        let to = self.path(to);
        fs::rename(&from, &to).map_err(failed("rename", &from))?;
        Self::sync_directory_of(&to)
    }

    fn remove(&self, name: FileName) -> Result<()> {
        let path = self.path(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(failed("remove", &path)(error))
            }
            _ => Ok(()),
        }
    }

    fn list(&self) -> Result<Vec<(FileName, FileSize)>> {
        let mut listed = Vec::new();
        for directory in DIRECTORIES.into_iter().chain([""]) {
            let path = self.data.join(directory);
            for entry in fs::read_dir(&path).map_err(failed("list", &path))? {
                let entry = entry.map_err(failed("list", &path))?;
                let within = Path::new(directory).join(entry.file_name());
                let Some(name) = within.to_str().and_then(name_of) else { continue };
                match fs::metadata(entry.path()) {
                    Ok(metadata) => listed.push((name, size_of(&metadata))),
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => return Err(failed("look at", &entry.path())(error)),
                }
            }
        }
        listed.sort_by_key(|(name, _)| *name);
        Ok(listed)
    }

    fn space(&self) -> Result<DiskSpace> {
        disk_space(&self.data)
    }

    fn keep_as_evidence(&self, names: &[FileName]) -> Result<()> {
        let paths: Vec<_> = names.iter().map(|name| self.path(*name)).collect();
        Evidence::of(&self.data, &paths)?;
        Ok(())
    }

    fn check_directory(&self) -> Result<()> {
        self.placement.check_root()
    }

    fn check_in_place(&self, logs: RangeInclusive<u64>) -> Result<()> {
        self.placement.check(logs, |number| self.path(FileName::Log(number)))
    }

    fn path(&self, name: FileName) -> PathBuf {
        match name {
            FileName::HighWater => self.high_water.clone(),
            _ => self.data.join(name.to_string()),
        }
    }
}

/// An open file. A write and its sync use one descriptor, because only that one is sure to hear of
/// an error.
struct LocalFile {
    file: fs::File,
    path: PathBuf,
}

impl LocalFile {
    fn failed(&self, verb: &str, error: impl Into<io::Error>) -> StoreError {
        failed(verb, &self.path)(error.into())
    }

    fn write_zeros(&self, mut range: Range<u64>) -> io::Result<()> {
        while !range.is_empty() {
            let length = (range.end - range.start).min(ZEROS.len() as u64);
            self.file.write_all_at(&ZEROS[..length as usize], range.start)?;
            range.start += length;
        }
        Ok(())
    }

    /// Makes a hole, or with `is_hole` false allocates. Where neither can be done, it writes zeros.
    #[cfg(target_os = "linux")]
    fn fallocate(&self, range: Range<u64>, is_hole: bool) -> io::Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};
        let mut flags = FallocateFlags::empty();
        flags.set(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, is_hole);
        match rustix::io::retry_on_intr(|| {
            fallocate(&self.file, flags, range.start, range.end - range.start)
        }) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => self.write_zeros(range),
            result => Ok(result?),
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn fallocate(&self, range: Range<u64>, _is_hole: bool) -> io::Result<()> {
        self.write_zeros(range)
    }
}

impl File for LocalFile {
    fn read(&self, at: u64, length: u64) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(length as usize);
        while (bytes.len() as u64) < length {
            let from = at + bytes.len() as u64;
            match rustix::io::pread(&self.file, spare_capacity(&mut bytes), from) {
                Ok(0) => break,
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::IO) => {
                    let path = self.path.display();
                    return Err(StoreError::damaged(format_args!(
                        "{path} (the disk cannot read it)"
                    )));
                }
                Err(error) => return Err(self.failed("read", error)),
            }
        }
        bytes.truncate(length as usize);
        Ok(bytes.into())
    }

    fn write(&self, mut at: u64, parts: &[&[u8]]) -> Result<()> {
        let mut parts: Vec<_> =
            parts.iter().filter(|part| !part.is_empty()).map(|part| IoSlice::new(part)).collect();
        let mut rest = &mut parts[..];
        while !rest.is_empty() {
            let some = &rest[..rest.len().min(MOST_PARTS)];
            let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(&self.file, some, at))
                .map_err(|error| self.failed("write", error))?;
            if written == 0 {
                return Err(self.failed("write", ErrorKind::WriteZero));
            }
            at += written as u64;
            IoSlice::advance_slices(&mut rest, written);
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|error| self.failed("sync", error))
    }

    fn size(&self) -> Result<FileSize> {
        Ok(size_of(&self.file.metadata().map_err(|error| self.failed("look at", error))?))
    }

    fn truncate(&self, length: u64) -> Result<()> {
        self.file.set_len(length).map_err(|error| self.failed("shorten", error))
    }

    fn allocate(&self, length: u64) -> Result<()> {
        self.fallocate(0..length, false).map_err(|error| self.failed("allocate", error))
    }

    fn erase(&self, range: Range<u64>) -> Result<()> {
        self.fallocate(range, true).map_err(|error| self.failed("erase in", error))
    }

    fn uncache(&self) {
        // This is only advice, so a failure costs nothing but memory.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    #[test]
    fn only_a_files_own_name_is_taken_for_it() {
        assert_eq!(name_of("segments/000000000007.seg"), Some(FileName::Segment(7)));
        assert_eq!(name_of("log/spare"), Some(FileName::Spare));
        for stray in ["segments/7.seg", "log/000000000007.seg", "log/._000000000007.log", "format"]
        {
            assert_eq!(name_of(stray), None);
        }
    }

    #[test]
    fn many_parts_are_written_end_to_end_and_an_erased_range_reads_as_zeros() {
        let dir = TempDir::new().unwrap();
        let file =
            LocalFiles::new(dir.path(), Vec::new()).unwrap().create(FileName::Log(1)).unwrap();
        file.write(2, &vec![&b"abcdefg"[..]; 3000]).unwrap();
        file.erase(5..20_001).unwrap();
        assert_eq!(file.read(0, 7).unwrap(), &b"\0\0abc\0\0"[..]);
        assert_eq!(file.read(20_000, 3).unwrap(), &b"\0ab"[..]);
        assert_eq!(file.read(21_000, 9).unwrap(), "fg");
    }
}
