//! Decides which file is cleaned next, and how. Nothing here does I/O.
//!
//! *Garbage* is the part of a file that no live payload needs. A file with nothing live is removed
//! at once. Otherwise its garbage is *wiped* in place, which frees whole pages and copies nothing,
//! or what is live is *moved* to a segment, which also compresses it. A busy storage leaves some
//! garbage, since much of what is live in a young file is soon released.

use std::collections::BTreeMap;
use std::ops::Range;

use super::catalog::CatalogFile;
use super::pieces::Pieces;
use super::sizes::Sizes;
use crate::base::files::{FileName, PAGE_BYTES};

/// A file is worth cleaning once one part in this many is garbage.
const GARBAGE_SHARE: u64 = 8;

/// What makes cleaning more or less pressing.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Circumstances {
    /// Whether all garbage that is worth it is to be cleaned, because the storage is quiet or short
    /// of space, or an operator waits.
    pub(super) is_tidying: bool,
    /// Whether a file may be compressed now.
    pub(super) may_compress: bool,
    /// If an erasure is under way, the last log file that may hold what it must wipe.
    pub(super) erase_through: Option<u64>,
    /// Whether the disk has room for moving payloads.
    pub(super) may_move: bool,
}

/// A piece of work on one file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Job {
    /// Nothing in the file is live.
    Remove,
    /// The file has bytes beyond its last payload.
    Truncate,
    /// The file's garbage is to go.
    Clean,
    /// The file has not been tried for compression.
    Compress,
}

fn garbage(file: &CatalogFile) -> u64 {
    file.size.allocated.saturating_sub(file.row.live_bytes())
}

/// Whether an erasure through this log file still has something to wipe in a file.
pub(super) fn needs_erasing(name: FileName, file: &CatalogFile, erase_through: u64) -> bool {
    let is_covered = !matches!(name, FileName::Log(number) if number > erase_through);
    // Dead records that share a damaged block with live ones can be neither moved nor wiped.
    let is_stuck = file.is_unreadable && file.is_wiped;
    is_covered && (file.row.has_dead_records || file.row.pieces == 0) && !is_stuck
}

/// The most pressing job among the files that may be changed.
pub(super) fn choose(
    files: &[(FileName, &CatalogFile)],
    sizes: Sizes,
    now: Circumstances,
) -> Option<(FileName, Job)> {
    let first = |job, is_due: &dyn Fn(FileName, &CatalogFile) -> bool| {
        files.iter().find(|(name, file)| is_due(*name, file)).map(|(name, _)| (*name, job))
    };
    // With no room to move anything, a file that has been wiped cannot be helped.
    // Nor can one whose pieces cannot be read.
    let can_clean = |file: &CatalogFile| !file.is_wiped || (now.may_move && !file.is_unreadable);
    let erase = || {
        let through = now.erase_through?;
        first(Job::Clean, &|name, file| needs_erasing(name, file, through) && can_clean(file))
    };
    let reclaim = || {
        let all_garbage: u64 = files.iter().map(|(_, file)| garbage(file)).sum();
        let all_live: u64 = files.iter().map(|(_, file)| file.row.live_bytes()).sum();
        if !now.is_tidying && all_garbage <= sizes.busy_garbage().max(all_live / GARBAGE_SHARE) {
            return None;
        }
        let is_worth_it = |(name, file): &&(FileName, &CatalogFile)| {
            // Moving a small segment would only make another as small.
            let least =
                if let FileName::Segment(_) = name { sizes.block() + PAGE_BYTES } else { 1 };
            garbage(file) >= least.max(file.size.allocated / GARBAGE_SHARE) && can_clean(file)
        };
        let share = |file: &CatalogFile| garbage(file) * 1024 / file.size.allocated;
        let worst = files.iter().filter(is_worth_it).max_by_key(|(_, file)| share(file));
        worst.map(|(name, _)| (*name, Job::Clean))
    };
    let compress = || {
        let may = now.may_compress && now.may_move;
        first(Job::Compress, &|_, file| may && !file.row.is_compressed && !file.is_unreadable)
    };
    first(Job::Remove, &|_, file| file.row.pieces == 0)
        .or_else(|| {
            first(Job::Truncate, &|_, file| {
                file.size.length > file.row.length && !file.is_unreadable
            })
        })
        .or_else(erase)
        .or_else(reclaim)
        .or_else(compress)
}

/// The pieces that lie in compressed blocks of which a part has been released. Such a block cannot
/// be wiped until they have moved.
pub(super) fn in_partly_dead_blocks(pieces: &Pieces) -> Pieces {
    let mut live = BTreeMap::<u64, u64>::new();
    for piece in pieces.values() {
        *live.entry(piece.position).or_default() += piece.length;
    }
    let mut partly_dead = pieces.clone();
    partly_dead.retain(|_, piece| {
        piece.block.is_some_and(|block| live[&piece.position] < block.raw_bytes.into())
    });
    partly_dead
}

/// The ranges of a file, up to the end of its last piece, that none of its pieces needs.
pub(super) fn gaps(pieces: &Pieces) -> Vec<Range<u64>> {
    let mut needed: Vec<_> = pieces.values().map(|piece| piece.stored_range()).collect();
    needed.sort_by_key(|range| range.start);
    let mut gaps = Vec::new();
    let mut end = 0;
    for range in needed {
        if end < range.start {
            gaps.push(end..range.start);
        }
        end = end.max(range.end);
    }
    gaps
}

/// Whether so much of a file's garbage shares pages with its pieces that wiping would leave the
/// file worth cleaning.
pub(super) fn is_fragmented(pieces: &Pieces) -> bool {
    let in_shared_pages = |gap: &Range<u64>| {
        let whole_pages = gap.start.next_multiple_of(PAGE_BYTES)..gap.end / PAGE_BYTES * PAGE_BYTES;
        (gap.end - gap.start) - whole_pages.end.saturating_sub(whole_pages.start)
    };
    let left: u64 = gaps(pieces).iter().map(in_shared_pages).sum();
    let live: u64 = pieces.values().map(|piece| piece.stored_bytes()).sum();
    left > live / GARBAGE_SHARE
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::address::{Address, Purpose};
    use crate::base::files::FileSize;
    use crate::storage::pieces::{Block, Piece};

    const MIB: u64 = 1 << 20;
    const SIZES: Sizes = Sizes { file_bytes: MIB, reserve_bytes: MIB };
    const BUSY: Circumstances = Circumstances {
        is_tidying: false,
        may_compress: false,
        erase_through: None,
        may_move: true,
    };

    /// A compressed file of 1 MiB, of which this many bytes are live.
    fn file(live: u64) -> CatalogFile {
        let size = FileSize { length: MIB, allocated: MIB };
        let mut file = CatalogFile { size, ..CatalogFile::default() };
        file.row.length = MIB;
        file.row.pieces = live.min(1);
        file.row.live[0] = live;
        file.row.is_compressed = true;
        file
    }

    fn chosen(files: &[CatalogFile], now: Circumstances) -> Option<(u64, Job)> {
        let files: Vec<_> = (1..).map(FileName::Log).zip(files).collect();
        let (FileName::Log(number), job) = choose(&files, SIZES, now)? else { unreachable!() };
        Some((number, job))
    }

    #[test]
    fn a_busy_storage_removes_dead_files_and_cleans_only_beyond_its_allowance() {
        assert_eq!(chosen(&[file(9), file(0)], BUSY), Some((2, Job::Remove)));
        let mut files = vec![file(MIB / 2), file(9), file(99), file(99)];
        assert_eq!(chosen(&files, BUSY), None);
        files.push(file(99));
        assert!(matches!(chosen(&files, BUSY), Some((2.., Job::Clean))));
    }

    #[test]
    fn tidying_takes_the_emptiest_file_and_leaves_one_that_is_nearly_all_live() {
        let tidying = Circumstances { is_tidying: true, ..BUSY };
        assert_eq!(chosen(&[file(MIB / 2), file(MIB / 4)], tidying).unwrap().0, 2);
        assert_eq!(chosen(&[file(MIB - MIB / 9)], tidying), None);
    }

    #[test]
    fn an_erasure_cleans_any_file_with_dead_records_that_it_covers() {
        let mut files = [file(MIB - 1), file(MIB - 1), file(MIB - 1)];
        files[2].row.has_dead_records = true;
        let through = |last| Circumstances { erase_through: Some(last), ..BUSY };
        assert_eq!(chosen(&files, through(2)), None);
        assert_eq!(chosen(&files, through(3)), Some((3, Job::Clean)));
        files[2].is_wiped = true;
        assert_eq!(chosen(&files, Circumstances { may_move: false, ..through(3) }), None);
    }

    fn pieces(places: &[(u64, u64, Option<Block>)]) -> Pieces {
        let piece = |&(position, length, block): &(u64, u64, Option<Block>)| Piece {
            length,
            purpose: Purpose::History,
            file: FileName::Segment(1),
            position,
            block,
        };
        let addresses = (0..).map(|n| Address::default().plus(n * MIB));
        addresses.zip(places.iter().map(piece)).collect()
    }

    #[test]
    fn a_block_is_needed_whole_and_is_partly_dead_if_its_pieces_do_not_fill_it() {
        let block = |skip| Some(Block { stored_bytes: 10, raw_bytes: 100, skip });
        let all =
            pieces(&[(20, 40, block(0)), (20, 60, block(40)), (50, 99, block(0)), (70, 5, None)]);
        assert_eq!(gaps(&all), [0..20, 30..50, 60..70]);
        let partly_dead: Vec<_> = in_partly_dead_blocks(&all).into_values().collect();
        assert_eq!((partly_dead.len(), partly_dead[0].position), (1, 50));
    }

    #[test]
    fn small_payloads_between_small_gaps_are_fragmented_and_large_ones_are_not() {
        assert!(is_fragmented(&pieces(&[(700, 300, None), (1700, 300, None)])));
        assert!(!is_fragmented(&pieces(&[(700, 100_000, None), (900_000, 100_000, None)])));
    }
}
