//! Reads the journals of format 1's database before fjall does, since that cuts them at the first
//! byte which it cannot take.
//!
//! A batch is a start marker with its count of items and its sequence number, the items, and an end
//! marker with the XXH3 of the items. A journal is batches and then zeros.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::database::COUNT_KEY;
use crate::base::error::{Result, StoreError};
use crate::system::files::missing;

const START: u8 = 1;
const ITEM: u8 = 2;
const END: u8 = 3;
const MAGIC: &[u8] = b"FJL\x03";
const START_BYTES: usize = 13;
const ITEM_BYTES: usize = 21;
const END_BYTES: usize = 13;
/// No database comes near this sequence number, and fjall panics not far above it.
const ABSURD_SEQNO: u64 = 1 << 62;
const BUFFER_BYTES: usize = 64 << 10;

/// What is in a database's journals.
pub(super) struct Journals {
    /// Each one's path and length, oldest first.
    files: Vec<(PathBuf, u64)>,
    pub(super) newest: PathBuf,
    /// The transactions that the database holds after the last sound batch, if there is one.
    pub(super) count: Option<u64>,
    /// Where the newest stops being sound, if more than zeros follow.
    pub(super) unsound_at: Option<u64>,
    /// The highest count in a sound batch beyond that place, or 0.
    pub(super) beyond: u64,
}

struct Batch {
    end: u64,
    seqno: u64,
    /// The number of transactions after the batch. A batch that only forced a flush has none.
    count: Option<u64>,
}

/// The journals in `rows`, oldest first.
fn list(rows: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files: Vec<_> =
        fs::read_dir(rows)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    files.retain(|path| number_of(path).is_some());
    files.sort_by_key(|path| number_of(path));
    Ok(files)
}

/// The number in a journal's name, if that is one.
pub(super) fn number_of(path: &Path) -> Option<u64> {
    path.file_name()?.to_str()?.strip_suffix(".jnl")?.parse().ok()
}

impl Journals {
    /// Reads the journals, and changes nothing. Only the newest may be unsound, since fjall would
    /// go on past a hole in another.
    pub(super) fn survey(rows: &Path) -> Result<Self> {
        let paths = list(rows)
            .map_err(|error| StoreError::io(format_args!("list {}", rows.display()), error))?;
        let newest = paths.last().ok_or_else(|| missing(&rows.join("0.jnl")))?.clone();
        let mut journals =
            Self { files: Vec::new(), newest, count: None, unsound_at: None, beyond: 0 };
        for path in paths {
            let sound_bytes = journals.walk(&path);
            let sound_bytes = sound_bytes
                .map_err(|error| StoreError::io(format_args!("read {}", path.display()), error))?;
            if path != journals.newest && (journals.unsound_at.is_some() || sound_bytes == 0) {
                return Err(StoreError::damaged(format_args!(
                    "{} (from byte {sound_bytes})",
                    path.display()
                )));
            }
        }
        Ok(journals)
    }

    /// Gives the length of the part that is sound.
    fn walk(&mut self, path: &Path) -> io::Result<u64> {
        let mut reader = Reader::open(path)?;
        self.files.push((path.to_owned(), reader.length));
        let (mut end, mut seqno, mut before) = (0, None, (0, self.count));
        while let Some(batch) = reader.batch()? {
            // No checksum covers a sequence number, and either of the two may be the wrong one.
            if seqno >= Some(batch.seqno) {
                (end, self.count) = before;
                reader.seek(end)?;
                break;
            }
            before = (end, self.count);
            (end, seqno, self.count) = (batch.end, Some(batch.seqno), batch.count.or(self.count));
        }
        if reader.find(end, |bytes| bytes[0] != 0)?.is_some() {
            self.unsound_at = Some(end);
            // What the bad batch's items took is not searched: a payload may hold anything.
            let mut from = reader.trusted;
            while let Some(start) = reader.find(from, begins_a_batch)? {
                reader.seek(start)?;
                let batch = reader.batch()?;
                self.beyond =
                    self.beyond.max(batch.as_ref().and_then(|batch| batch.count).unwrap_or(0));
                from = batch.map_or(start + 1, |batch| batch.end);
            }
        }
        Ok(end)
    }

    /// Makes the journals be read from the disk itself.
    pub(super) fn forget_cached(&self) -> Result<()> {
        let forgotten =
            self.files.iter().try_for_each(|(path, _)| super::forget_cached(&File::open(path)?));
        forgotten.map_err(|error| StoreError::io("read the journal anew", error))
    }

    /// Cuts off what is unsound, some of which fjall would refuse to open.
    pub(super) fn cut(&self) -> Result<()> {
        let cut = |length| {
            let file = File::options().write(true).open(&self.newest)?;
            file.set_len(length).and_then(|()| file.sync_all())
        };
        let failed =
            |error| StoreError::io(format_args!("shorten {}", self.newest.display()), error);
        self.unsound_at.map_or(Ok(()), cut).map_err(failed)
    }

    /// Undoes [`Journals::cut`] from a `copy` of the newest journal, and gives each journal back
    /// the zeros that fjall cut off.
    pub(super) fn put_back(&self, copy: Option<&Path>) -> Result<()> {
        let put_back = || {
            if let Some((copy, at)) = copy.zip(self.unsound_at) {
                let (mut from, mut to) =
                    (File::open(copy)?, File::options().write(true).open(&self.newest)?);
                from.seek(SeekFrom::Start(at)).and_then(|_| to.seek(SeekFrom::Start(at)))?;
                io::copy(&mut from, &mut to).and_then(|_| to.sync_all())?;
            }
            for (path, length) in &self.files {
                if fs::metadata(path).is_ok_and(|now| now.len() < *length) {
                    File::options().write(true).open(path)?.set_len(*length)?;
                }
            }
            io::Result::Ok(())
        };
        put_back().map_err(|error| {
            StoreError::io(format_args!("put back {}", self.newest.display()), error)
        })
    }
}

fn begins_a_batch(bytes: &[u8]) -> bool {
    bytes[0] == START && matches!(bytes.get(START_BYTES..START_BYTES + 3), Some([ITEM, 0 | 1, 0]))
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

struct Reader {
    file: BufReader<File>,
    length: u64,
    at: u64,
    /// The end of the last marker or item that was well formed.
    trusted: u64,
    hasher: Xxh3,
    window: Vec<u8>,
}

impl Reader {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let (length, file) = (file.metadata()?.len(), BufReader::with_capacity(BUFFER_BYTES, file));
        Ok(Self {
            file,
            length,
            at: 0,
            trusted: 0,
            hasher: Xxh3::new(),
            window: vec![0; BUFFER_BYTES],
        })
    }

    fn seek(&mut self, to: u64) -> io::Result<()> {
        (self.at, self.trusted) = (to, to);
        self.file.seek(SeekFrom::Start(to)).map(drop)
    }

    /// The batch that starts here, if it is whole.
    fn batch(&mut self) -> io::Result<Option<Batch>> {
        match self.read_batch() {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            result => result,
        }
    }

    fn read_batch(&mut self) -> io::Result<Option<Batch>> {
        let start = self.take::<START_BYTES>()?;
        let (items, seqno, mut count) = (number(&start[1..5]), number(&start[5..]), None);
        if start[0] != START || items == 0 || seqno >= ABSURD_SEQNO {
            return Ok(None);
        }
        self.hasher.reset();
        for _ in 0..items {
            self.trusted = self.at;
            let item = self.take::<ITEM_BYTES>()?;
            let (key_bytes, value_bytes) = (number(&item[11..13]), number(&item[13..17]));
            // A value or a tombstone, not compressed.
            if !matches!(item[..3], [ITEM, 0 | 1, 0]) || item[13..17] != item[17..] {
                return Ok(None);
            }
            if (key_bytes, value_bytes) == (COUNT_KEY.len() as u64, 8) {
                let [key, value @ ..] = self.take::<9>()?;
                count = ([key] == COUNT_KEY).then(|| u64::from_be_bytes(value)).or(count);
            } else {
                self.pass(key_bytes + value_bytes)?;
            }
        }
        self.trusted = self.at;
        let (checksum, end) = (self.hasher.digest(), self.take::<END_BYTES>()?);
        if end[0] != END || number(&end[1..9]) != checksum || end[9..] != *MAGIC {
            return Ok(None);
        }
        self.trusted = self.at;
        Ok(Some(Batch { end: self.at, seqno, count }))
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes)?;
        self.hasher.update(&bytes);
        self.at += N as u64;
        Ok(bytes)
    }

    fn pass(&mut self, mut length: u64) -> io::Result<()> {
        while length > 0 {
            let bytes = self.file.fill_buf()?;
            let taken = length.min(bytes.len() as u64) as usize;
            if taken == 0 {
                self.trusted = self.at;
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.hasher.update(&bytes[..taken]);
            self.file.consume(taken);
            (self.at, length) = (self.at + taken as u64, length - taken as u64);
        }
        Ok(())
    }

    /// The first place from `at` on whose bytes are `wanted`, which zeros are not. This moves the
    /// file's position.
    fn find(&mut self, mut at: u64, wanted: impl Fn(&[u8]) -> bool) -> io::Result<Option<u64>> {
        while at < self.length && has_data(self.file.get_ref(), at) {
            let window = &mut self.window[..(self.length - at).min(BUFFER_BYTES as u64) as usize];
            self.file.get_ref().read_exact_at(window, at)?;
            // The next window goes over the last few bytes again.
            let places = window.len().min(BUFFER_BYTES - START_BYTES - ITEM_BYTES);
            if let Some(place) = (0..places).find(|place| wanted(&window[*place..])) {
                return Ok(Some(at + place as u64));
            }
            at += places as u64;
        }
        Ok(None)
    }
}

/// A new journal is 64 MiB that were never written, and need not be read.
#[cfg(target_os = "linux")]
fn has_data(file: &File, from: u64) -> bool {
    rustix::fs::seek(file, rustix::fs::SeekFrom::Data(from)) != Err(rustix::io::Errno::NXIO)
}

#[cfg(not(target_os = "linux"))]
fn has_data(_: &File, _: u64) -> bool {
    true
}
