//! The *catalog*: what is live in each file that holds payloads, which are log files and segments.
//!
//! Each such file has a row in the index, and all the rows are also kept in memory. They change
//! only through an [`Edit`], together with the *pieces* (the rows that locate payloads) that they
//! count. A file that has no piece is needed by no reader.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidepost_wire::{decode, encode};

use super::pieces::{Piece, Pieces, piece_key, stored_pieces};
use crate::base::address::Address;
use crate::base::error::{Result, StoreError};
use crate::base::files::{FileName, FileSize};
use crate::base::index::Index;
use crate::base::transaction::RowChanges;

/// The first bytes of the key of every file's row. The file's encoded name follows.
const PREFIX: [u8; 2] = [0, 2];
/// The first key after those of all files' rows.
const END: [u8; 2] = [0, 3];

/// The row of one file.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileRow {
    /// For each arena, a range of addresses that includes all of the file's pieces in that arena.
    spans: Vec<Range<Address>>,
    /// The number of pieces.
    pub(super) pieces: u64,
    /// The pieces' share of the file, by the number of their purpose.
    pub(super) live: [u64; 4],
    /// No piece has ever reached beyond this offset.
    pub(super) length: u64,
    /// Whether the bytes between the pieces may hold records, which an erasure must wipe.
    pub(super) has_dead_records: bool,
    /// Whether the pieces have been compressed, or found not to be worth it.
    pub(super) is_compressed: bool,
}

impl FileRow {
    pub(super) fn live_bytes(&self) -> u64 {
        self.live.iter().sum()
    }

    /// The pieces that lie in this row's file, which is `name`.
    pub(super) fn read_pieces(&self, name: FileName, index: &dyn Index) -> Result<Pieces> {
        let mut pieces = Pieces::new();
        for span in &self.spans {
            for found in stored_pieces(index, span.start) {
                let (start, piece) = found?;
                if start >= span.end {
                    break;
                }
                if piece.file == name {
                    pieces.insert(start, piece);
                }
            }
        }
        if pieces.len() as u64 != self.pieces {
            return Err(StoreError::damaged(format_args!("the index of {name}")));
        }
        Ok(pieces)
    }
}

/// What is known of one file.
#[derive(Debug, Clone, Default)]
pub(super) struct CatalogFile {
    pub(super) row: FileRow,
    /// The size when it was last measured. A log file is not measured while a start would replay it.
    pub(super) size: FileSize,
    /// Whether all that lies between the pieces has been wiped since they last changed.
    pub(super) is_wiped: bool,
    /// Whether cleaning could not read the file, and so moves nothing more until its pieces change.
    pub(super) is_unreadable: bool,
}

/// Every file that holds payloads, or did and has not been removed.
#[derive(Default)]
pub(super) struct Catalog {
    files: BTreeMap<FileName, CatalogFile>,
    /// The files whose rows have changed in ways that need not be saved at once.
    unsaved: BTreeSet<FileName>,
}

impl Catalog {
    /// Reads the rows, and adds the `listed` files that have none.
    pub(super) fn load(index: &dyn Index, listed: &[(FileName, FileSize)]) -> Result<Self> {
        let mut catalog = Self::default();
        for row in index.range(&PREFIX[..]..&END[..]) {
            let (key, value) = row?;
            let damaged = |_| StoreError::damaged("the index of files");
            let name = decode(&key[PREFIX.len()..]).map_err(damaged)?;
            catalog.files.entry(name).or_default().row = decode(&value).map_err(damaged)?;
        }
        for (name, size) in listed {
            catalog.set_size(*name, *size);
        }
        Ok(catalog)
    }

    pub(super) fn files(&self) -> &BTreeMap<FileName, CatalogFile> {
        &self.files
    }

    pub(super) fn set_size(&mut self, name: FileName, size: FileSize) {
        self.files.entry(name).or_default().size = size;
    }

    /// Changes what is known of a file. If a crash loses the change, some work is done again.
    pub(super) fn update(&mut self, name: FileName, change: impl FnOnce(&mut CatalogFile)) {
        change(self.files.entry(name).or_default());
        self.unsaved.insert(name);
    }

    /// Forgets a file that has been removed.
    pub(super) fn forget(&mut self, name: FileName) {
        self.files.remove(&name);
        self.unsaved.insert(name);
    }

    /// Counts every file as empty, because all pieces are gone.
    pub(super) fn clear(&mut self) {
        self.unsaved.clear();
        for file in self.files.values_mut() {
            *file = CatalogFile { size: file.size, ..CatalogFile::default() };
        }
    }

    /// Takes over the rows of an edit that has been saved.
    pub(super) fn apply(&mut self, rows: &BTreeMap<FileName, FileRow>) {
        for (name, row) in rows {
            let file = self.files.entry(*name).or_default();
            *file = CatalogFile { row: row.clone(), size: file.size, ..CatalogFile::default() };
        }
        self.unsaved.clear();
    }
}

/// Changes to pieces, with the rows of the files that they touch.
pub(super) struct Edit<'a> {
    catalog: &'a Catalog,
    rows: RowChanges,
    files: BTreeMap<FileName, FileRow>,
}

/// An edit that is ready to be saved.
#[derive(Default)]
pub(super) struct Edited {
    /// The changes to the index.
    pub(super) rows: RowChanges,
    /// The new row of each file that was touched.
    pub(super) files: BTreeMap<FileName, FileRow>,
}

impl<'a> Edit<'a> {
    pub(super) fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, rows: RowChanges::new(), files: BTreeMap::new() }
    }

    pub(super) fn file(&mut self, name: FileName) -> &mut FileRow {
        let known = || self.catalog.files.get(&name).map(|file| file.row.clone());
        self.files.entry(name).or_insert_with(|| known().unwrap_or_default())
    }

    /// Removes a piece that is in the index. All removals must come before the additions.
    pub(super) fn remove(&mut self, start: Address, piece: &Piece) {
        self.rows.insert(piece_key(start.plus(piece.length)), None);
        let row = self.file(piece.file);
        row.pieces = row.pieces.saturating_sub(1);
        let live = &mut row.live[piece.purpose as usize];
        *live = live.saturating_sub(piece.stored_bytes());
    }

    pub(super) fn add(&mut self, start: Address, piece: &Piece) {
        let end = start.plus(piece.length);
        self.rows.insert(piece_key(end), Some(encode(piece)));
        let row = self.file(piece.file);
        row.pieces += 1;
        row.live[piece.purpose as usize] += piece.stored_bytes();
        row.length = row.length.max(piece.stored_range().end);
        match row.spans.binary_search_by_key(&start.arena, |span| span.start.arena) {
            Ok(at) => row.spans[at] = row.spans[at].start.min(start)..row.spans[at].end.max(end),
            Err(at) => row.spans.insert(at, start..end),
        }
    }

    pub(super) fn finish(self) -> Edited {
        let Self { catalog, mut rows, files } = self;
        let key = |name: &FileName| [&PREFIX[..], &encode(name)].concat();
        for name in &catalog.unsaved {
            rows.insert(key(name), catalog.files.get(name).map(|file| encode(&file.row)));
        }
        for (name, row) in &files {
            rows.insert(key(name), Some(encode(row)));
        }
        Edited { rows, files }
    }
}
