//! *Pieces*: the rows of the index that say in which file each range of payload addresses lies.
//!
//! A byte of payload is live exactly if a piece covers it, and pieces never overlap. Releasing
//! bytes cuts them out of their pieces, and cleaning points pieces at another file. These rows are
//! private to one disk: they are in no transaction and no snapshot.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Buf;
use serde::{Deserialize, Serialize};

use crate::base::address::{Address, Arena, Purpose, length_of};
use crate::base::error::{Result, StoreError};
use crate::base::files::FileName;
use crate::base::index::Index;

/// The first bytes of every piece's key. The address of the piece's end follows.
const PREFIX: [u8; 2] = [0, 3];
/// The length of a piece's key.
pub(super) const KEY_BYTES: usize = PREFIX.len() + 16;
/// The first key after those of all pieces.
const END: [u8; 2] = [0, 4];

/// A compressed block of a segment, and the place of one piece in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Block {
    /// The block's size in the file.
    pub(super) stored_bytes: u32,
    /// The block's size once it is decompressed.
    pub(super) raw_bytes: u32,
    /// The offset of the piece in the decompressed block.
    pub(super) skip: u32,
}

/// Where the bytes at some consecutive addresses are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Piece {
    /// The number of bytes, which is at least one.
    pub(super) length: u64,
    pub(super) purpose: Purpose,
    pub(super) file: FileName,
    /// The offset in the file of the first byte, or of the block if there is one.
    pub(super) position: u64,
    pub(super) block: Option<Block>,
}

/// Pieces by their first address.
pub(super) type Pieces = BTreeMap<Address, Piece>;

impl Piece {
    /// The piece for `length` of these bytes, after the first `skip`.
    pub(super) fn part(&self, skip: u64, length: u64) -> Self {
        assert!(skip + length <= self.length, "a part lies within its piece");
        match self.block {
            Some(block) => {
                let block = Some(Block { skip: block.skip + skip as u32, ..block });
                Self { length, block, ..*self }
            }
            None => Self { length, position: self.position + skip, ..*self },
        }
    }

    /// The bytes of the file that are needed to read the piece.
    pub(super) fn stored_range(&self) -> Range<u64> {
        let length = self.block.map_or(self.length, |block| block.stored_bytes.into());
        self.position..self.position + length
    }

    /// The piece's share of its file. A block is shared in proportion to its pieces' lengths.
    pub(super) fn stored_bytes(&self) -> u64 {
        match self.block {
            Some(block) => {
                self.length * u64::from(block.stored_bytes) / u64::from(block.raw_bytes.max(1))
            }
            None => self.length,
        }
    }
}

/// The key of the piece that ends at this address.
pub(super) fn piece_key(end: Address) -> Vec<u8> {
    [&PREFIX[..], &end.arena.0.to_be_bytes(), &end.offset.to_be_bytes()].concat()
}

/// Decodes a piece's row, and gives the piece's first address with it.
pub(super) fn decode(key: &[u8], value: &[u8]) -> Option<(Address, Piece)> {
    let mut rest = key.strip_prefix(&PREFIX)?;
    let arena = Arena(rest.try_get_u64().ok()?);
    let end = rest.try_get_u64().ok()?;
    let piece: Piece = tidepost_wire::decode(value).ok()?;
    Some((Address { arena, offset: end.checked_sub(piece.length)? }, piece))
}

/// The pieces in the index that end after `from`, in order, as they are now.
pub(super) fn stored_pieces(
    index: &dyn Index,
    from: Address,
) -> impl Iterator<Item = Result<(Address, Piece)>> + Send + use<> {
    index.range(&piece_key(from.plus(1))[..]..&END[..]).map(|row| {
        let (key, value) = row?;
        decode(&key, &value).ok_or_else(|| StoreError::damaged("the index of payloads"))
    })
}

/// The piece that covers `address`, with its first address.
pub(super) fn piece_at(pieces: &Pieces, address: Address) -> Option<(Address, Piece)> {
    let (start, piece) = pieces.range(..=address).next_back()?;
    (address < start.plus(piece.length)).then_some((*start, *piece))
}

/// The number of addresses in `range` that `pieces` cover.
pub(super) fn covered_bytes(pieces: &Pieces, range: &Range<Address>) -> u64 {
    let overlap = |(start, piece): (&Address, &Piece)| {
        let overlap = range.start.max(*start)..range.end.min(start.plus(piece.length));
        (overlap.start < overlap.end).then(|| length_of(&overlap))
    };
    pieces.range(..range.end).rev().map_while(overlap).sum()
}

/// Takes the addresses in `range` out of `pieces`, and calls `on_cut` with each file that had some.
pub(super) fn cut_out(
    pieces: &mut Pieces,
    range: &Range<Address>,
    mut on_cut: impl FnMut(FileName),
) {
    while let Some((&start, &piece)) = pieces.range(..range.end).next_back()
        && range.start < start.plus(piece.length)
        && !range.is_empty()
    {
        pieces.remove(&start);
        on_cut(piece.file);
        let end = start.plus(piece.length);
        if range.end < end {
            let kept = length_of(&(range.end..end));
            pieces.insert(range.end, piece.part(piece.length - kept, kept));
        }
        if start < range.start {
            pieces.insert(start, piece.part(0, length_of(&(start..range.start))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64) -> Address {
        Address { arena: Arena(2), offset }
    }

    fn plain(position: u64, length: u64) -> Piece {
        Piece { length, purpose: Purpose::History, file: FileName::Log(1), position, block: None }
    }

    #[test]
    fn cutting_keeps_both_ends_at_their_places_in_the_file() {
        let mut pieces = Pieces::from([(at(0), plain(100, 10)), (at(10), plain(500, 10))]);
        assert_eq!(covered_bytes(&pieces, &(at(4)..at(30))), 16);
        let mut cuts = 0;
        cut_out(&mut pieces, &(at(4)..at(13)), |_| cuts += 1);
        assert_eq!(cuts, 2);
        assert_eq!(pieces, Pieces::from([(at(0), plain(100, 4)), (at(13), plain(503, 7))]));
        assert_eq!(piece_at(&pieces, at(4)), None);
        assert_eq!(piece_at(&pieces, at(19)), Some((at(13), plain(503, 7))));
    }

    #[test]
    fn cutting_leaves_other_arenas_and_neighbours_alone() {
        let other = Address { arena: Arena(1), offset: 5 };
        let whole = Pieces::from([(other, plain(0, 10)), (at(0), plain(10, 5))]);
        let mut pieces = whole.clone();
        cut_out(&mut pieces, &(at(5)..at(9)), |_| panic!("nothing lies there"));
        assert_eq!(pieces, whole);
        assert_eq!(covered_bytes(&pieces, &(at(0)..at(9))), 5);
    }

    #[test]
    fn a_part_of_a_block_needs_the_whole_block_and_has_its_share_of_it() {
        let block = Block { stored_bytes: 250, raw_bytes: 1000, skip: 100 };
        let part = Piece { block: Some(block), ..plain(7, 900) }.part(50, 400);
        assert_eq!((part.stored_range(), part.stored_bytes()), (7..257, 100));
        assert_eq!(part.block.unwrap().skip, 150);
    }

    #[test]
    fn a_row_decodes_to_its_piece() {
        let value = tidepost_wire::encode(&plain(3, 4));
        assert_eq!(decode(&piece_key(at(10)), &value), Some((at(6), plain(3, 4))));
        assert_eq!(decode(&piece_key(at(3)), &value), None);
    }
}
