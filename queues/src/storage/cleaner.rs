//! Carries out the cleaning of one file at a time: removes it, wipes its garbage, or moves what is
//! live in it to the end of a segment.
//!
//! It works only on files that no start would replay, no member of a cluster would be sent, and no
//! snapshot is reading. Moved bytes are synced in their new place, and a save records that, before
//! the old place is touched. So a crash at any point leaves every payload where the index says.

use super::catalog::{CatalogFile, Edit};
use super::packer::{Packer, compressed_bytes, is_worth_compressing};
use super::pieces::{Pieces, cut_out, stored_pieces};
use super::policy::{Job, gaps, in_partly_dead_blocks, is_fragmented};
use super::reserve::Claim;
use super::saver::Saver;
use super::shared::Shared;
use crate::base::address::Address;
use crate::base::error::{Result, unless_damaged};
use crate::base::files::FileName;

/// The number of blocks of a file that are tried, to tell whether it compresses.
const SAMPLES: usize = 3;

/// The mover of payloads.
pub(super) struct Cleaner {
    /// The number of the newest segment. Numbers are not reused while the storage is open.
    last_segment: u64,
    /// The bytes that have been written to segments since the opening.
    moved_bytes: u64,
}

impl Cleaner {
    pub(super) fn new(shared: &Shared) -> Self {
        let last_segment = match shared.catalog().files().keys().next_back() {
            Some(FileName::Segment(number)) => *number,
            _ => 0,
        };
        Self { last_segment, moved_bytes: 0 }
    }

    pub(super) fn last_segment(&self) -> u64 {
        self.last_segment
    }

    pub(super) fn moved_bytes(&self) -> u64 {
        self.moved_bytes
    }

    /// Does a job, or as much of it as takes `room` bytes of new space.
    pub(super) fn run(
        &mut self,
        shared: &Shared,
        saver: &mut Saver,
        (name, job): (FileName, Job),
        room: u64,
    ) -> Result<()> {
        let file = shared.catalog().files()[&name].clone();
        let pieces = || file.row.read_pieces(name, &*shared.view.index());
        let was_readable = match job {
            Job::Remove => {
                shared.files.remove(name)?;
                shared.view.payloads.forget(name);
                shared.catalog_mut().forget(name);
                true
            }
            Job::Truncate => unless_damaged(truncate(shared, name, file.row.length))?.is_some(),
            Job::Clean => {
                let pieces = pieces()?;
                let moving = to_move(&file, &pieces, shared.sizes.block());
                let must_move = !moving.is_empty() && room >= shared.sizes.block();
                if must_move && self.move_some(shared, saver, name, moving, room)? {
                    return Ok(());
                }
                // Pieces that cannot be read stay, and the garbage around them still goes.
                let was_wiped = unless_damaged(wipe(shared, name, &pieces))?.is_some();
                shared.catalog_mut().update(name, |file| file.is_wiped = true);
                was_wiped && !must_move
            }
            Job::Compress => {
                let pieces = pieces()?;
                match unless_damaged(compresses(shared, &pieces))? {
                    Some(true) => self.move_some(shared, saver, name, pieces, room)?,
                    Some(false) => {
                        shared.catalog_mut().update(name, |file| file.row.is_compressed = true);
                        true
                    }
                    None => false,
                }
            }
        };
        if !was_readable {
            shared.catalog_mut().update(name, |file| file.is_unreadable = true);
        }
        Ok(())
    }

    /// The segment to which payloads from the file `source` are moved, and its length.
    fn target(&mut self, shared: &Shared, source: FileName) -> (FileName, u64) {
        let last = FileName::Segment(self.last_segment);
        if let Some(file) = shared.catalog().files().get(&last)
            && last != source
            && file.row.pieces > 0
            && file.row.is_compressed
            && !file.is_unreadable
            && file.size.length == file.row.length
            && file.row.length < shared.sizes.file_bytes
        {
            return (last, file.row.length);
        }
        self.last_segment += 1;
        (FileName::Segment(self.last_segment), 0)
    }

    /// Moves the first of `pieces`, up to `room` bytes, out of the file `source`. Those that cannot
    /// be read stay. Returns whether any could.
    fn move_some(
        &mut self,
        shared: &Shared,
        saver: &mut Saver,
        source: FileName,
        pieces: Pieces,
        mut room: u64,
    ) -> Result<bool> {
        let (target, at) = self.target(shared, source);
        let mut packer = Packer::new(target, at, shared.sizes.block())?;
        let mut taken = Pieces::new();
        let mut remains = Pieces::new();
        for (start, piece) in pieces {
            let part = piece.part(0, piece.length.min(room));
            if part.length == 0 {
                break;
            }
            let Some(bytes) = unless_damaged(shared.view.payloads.read(&part))? else { continue };
            packer.add(start, piece.purpose, &bytes)?;
            room -= part.length;
            taken.insert(start, piece);
            remains.insert(start, piece);
            cut_out(&mut remains, &start.range(part.length), |_| {});
        }
        if taken.is_empty() {
            return Ok(false);
        }
        let (bytes, moved) = packer.finish()?;
        if unless_damaged(write_segment(shared, target, at, &bytes))?.is_none() {
            shared.catalog_mut().update(target, |file| file.is_unreadable = true);
            return Ok(true);
        }
        self.moved_bytes += bytes.len() as u64;

        repoint(shared, saver, &taken, remains, moved)?;
        Ok(true)
    }

    /// Writes `sound` to a new segment, in place of the live bytes from `start`, which the index
    /// must have. Bytes that have been released stay so.
    pub(super) fn rewrite(
        &mut self,
        shared: &Shared,
        saver: &mut Saver,
        start: Address,
        sound: &[u8],
    ) -> Result<()> {
        let range = start.range(sound.len() as u64);
        let mut taken = Pieces::new();
        for found in stored_pieces(&*shared.view.index(), start) {
            let (first, piece) = found?;
            if first >= range.end {
                break;
            }
            taken.insert(first, piece);
        }
        if taken.is_empty() {
            return Ok(());
        }
        self.last_segment += 1;
        let target = FileName::Segment(self.last_segment);
        let mut packer = Packer::new(target, 0, shared.sizes.block())?;
        for (first, piece) in &taken {
            let from = start.max(*first);
            let to = range.end.min(first.plus(piece.length));
            let part = (from.offset - start.offset) as usize..(to.offset - start.offset) as usize;
            packer.add(from, piece.purpose, &sound[part])?;
        }
        let (bytes, moved) = packer.finish()?;
        write_segment(shared, target, 0, &bytes)?;
        let mut remains = taken.clone();
        cut_out(&mut remains, &range, |_| {});
        repoint(shared, saver, &taken, remains, moved)
    }
}

/// Saves that the pieces `taken` have become those that remain in their old files, and those that
/// were `moved` to a segment.
fn repoint(
    shared: &Shared,
    saver: &mut Saver,
    taken: &Pieces,
    remains: Pieces,
    moved: Pieces,
) -> Result<()> {
    let catalog = shared.catalog();
    let mut edit = Edit::new(&catalog);
    for (start, piece) in taken {
        edit.remove(*start, piece);
        // The old copies must be wiped if their records are ever erased.
        edit.file(piece.file).has_dead_records = true;
    }
    for (start, piece) in &remains {
        edit.add(*start, piece);
    }
    for (start, piece) in &moved {
        edit.add(*start, piece);
        edit.file(piece.file).is_compressed = true;
    }
    let edited = edit.finish();
    drop(catalog);
    saver.save_edit(shared, edited)
}

/// The pieces that must move before a file's garbage can be wiped, or all if wiping would not help.
fn to_move(file: &CatalogFile, pieces: &Pieces, block_bytes: u64) -> Pieces {
    let partly_dead = in_partly_dead_blocks(pieces);
    // A file that is still worth cleaning after it was wiped is on a file system without holes.
    let was_wiped_in_vain = file.is_wiped && partly_dead.is_empty();
    if was_wiped_in_vain || file.row.live_bytes() < block_bytes || is_fragmented(pieces) {
        pieces.clone()
    } else {
        partly_dead
    }
}

/// Whether samples from the start, the middle and the end of some pieces compress.
fn compresses(shared: &Shared, pieces: &Pieces) -> Result<bool> {
    let block_bytes = shared.sizes.block();
    let mut raw = 0;
    let mut stored = 0;
    for first in (0..pieces.len()).step_by(pieces.len().div_ceil(SAMPLES)) {
        let mut sample = Vec::new();
        for piece in pieces.values().skip(first) {
            let length = piece.length.min(block_bytes - sample.len() as u64);
            if length == 0 {
                break;
            }
            sample.extend_from_slice(&shared.view.payloads.read(&piece.part(0, length))?);
        }
        raw += sample.len();
        stored += compressed_bytes(&sample)?;
    }
    Ok(is_worth_compressing(raw, stored))
}

/// Writes and syncs bytes at the end of a segment, which is created if `at` is 0.
fn write_segment(shared: &Shared, name: FileName, at: u64, bytes: &[u8]) -> Result<()> {
    let file = if at == 0 { shared.files.create(name)? } else { shared.files.open(name)? };
    let written = file.write(at, &[bytes]).and_then(|()| file.sync());
    file.uncache();
    // After a failure too, so that the bytes which no piece refers to are cut off again.
    let size = file.size()?;
    shared.catalog_mut().set_size(name, size);
    written
}

fn truncate(shared: &Shared, name: FileName, length: u64) -> Result<()> {
    let file = shared.files.open(name)?;
    file.truncate(length)?;
    shared.catalog_mut().set_size(name, file.size()?);
    Ok(())
}

/// Replaces all of a file that its pieces do not need with zeros.
fn wipe(shared: &Shared, name: FileName, pieces: &Pieces) -> Result<()> {
    let file = shared.files.open(name)?;
    let end = pieces.values().map(|piece| piece.stored_range().end).max().unwrap_or(0);
    let tail = end..file.size()?.length;
    shared.reserve.retry(Claim::Cleaning, || {
        for gap in gaps(pieces).into_iter().chain([tail.clone()]).filter(|gap| !gap.is_empty()) {
            file.erase(gap)?;
        }
        file.sync()
    })?;
    shared.view.payloads.forget(name);
    let size = file.size()?;
    let has_dead_records = !in_partly_dead_blocks(pieces).is_empty();
    shared.catalog_mut().update(name, |file| {
        file.size = size;
        file.is_wiped = true;
        file.row.has_dead_records = has_dead_records;
    });
    Ok(())
}
