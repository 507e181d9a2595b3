//! Lays live payloads out for a *segment*, the kind of file to which cleaning moves them.
//!
//! Payloads are given in the order of their addresses, and are compressed in blocks. A block has
//! bytes of only one arena, so that they tend to be released together. A block that zstd cannot
//! shrink by an eighth is stored as it is. Nothing here does I/O.

use super::pieces::{Block, Piece, Pieces};
use crate::base::address::{Address, Purpose};
use crate::base::error::{Result, StoreError};
use crate::base::files::FileName;

/// zstd's default level. Higher ones gain little on blocks of this size, and are much slower.
const LEVEL: i32 = 3;

/// New bytes for the end of a segment, and where each payload lies in them.
pub(super) struct Packer {
    file: FileName,
    /// The offset in the file at which `packed` will be written.
    at: u64,
    block_bytes: usize,
    compressor: zstd::bulk::Compressor<'static>,
    packed: Vec<u8>,
    pieces: Pieces,
    /// The bytes of the block that is being filled.
    block: Vec<u8>,
    /// What those bytes are, in order: each part's first address, length and purpose.
    parts: Vec<(Address, u64, Purpose)>,
}

fn failed(error: std::io::Error) -> StoreError {
    StoreError::io("compress", error)
}

/// Whether bytes that compress to `stored` of `raw` are worth storing so.
pub(super) fn is_worth_compressing(raw: usize, stored: usize) -> bool {
    stored < raw - raw / 8
}

/// The size to which these bytes compress.
pub(super) fn compressed_bytes(bytes: &[u8]) -> Result<usize> {
    Ok(zstd::bulk::compress(bytes, LEVEL).map_err(failed)?.len())
}

impl Packer {
    pub(super) fn new(file: FileName, at: u64, block_bytes: u64) -> Result<Self> {
        Ok(Self {
            file,
            at,
            block_bytes: block_bytes as usize,
            compressor: zstd::bulk::Compressor::new(LEVEL).map_err(failed)?,
            packed: Vec::new(),
            pieces: Pieces::new(),
            block: Vec::new(),
            parts: Vec::new(),
        })
    }

    /// Adds the bytes at `start`, which must lie after all that has been added.
    pub(super) fn add(
        &mut self,
        mut start: Address,
        purpose: Purpose,
        mut bytes: &[u8],
    ) -> Result<()> {
        while !bytes.is_empty() {
            let is_other_arena =
                self.parts.last().is_some_and(|(last, ..)| last.arena != start.arena);
            if is_other_arena || self.block.len() == self.block_bytes {
                self.end_block()?;
            }
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.block_bytes - self.block.len()));
            let length = part.len() as u64;
            self.block.extend_from_slice(part);
            match self.parts.last_mut() {
                Some((first, so_far, same)) if first.plus(*so_far) == start && *same == purpose => {
                    *so_far += length;
                }
                _ => self.parts.push((start, length, purpose)),
            }
            start = start.plus(length);
        }
        Ok(())
    }

    fn end_block(&mut self) -> Result<()> {
        let compressed = self.compressor.compress(&self.block).map_err(failed)?;
        let is_compressed = is_worth_compressing(self.block.len(), compressed.len());
        let position = self.at + self.packed.len() as u64;
        let block = is_compressed.then_some(Block {
            stored_bytes: compressed.len() as u32,
            raw_bytes: self.block.len() as u32,
            skip: 0,
        });
        self.packed.extend_from_slice(if is_compressed { &compressed } else { &self.block });
        let mut skip = 0;
        for (start, length, purpose) in std::mem::take(&mut self.parts) {
            let whole = Piece {
                length: self.block.len() as u64,
                purpose,
                file: self.file,
                position,
                block,
            };
            self.add_piece(start, whole.part(skip, length));
            skip += length;
        }
        self.block.clear();
        Ok(())
    }

    /// Adds a piece, and joins it to the last if neither is compressed and it continues that.
    fn add_piece(&mut self, start: Address, piece: Piece) {
        if let Some(mut last) = self.pieces.last_entry()
            && last.key().plus(last.get().length) == start
            && (last.get().block, piece.block) == (None, None)
            && last.get().purpose == piece.purpose
        {
            last.get_mut().length += piece.length;
        } else {
            self.pieces.insert(start, piece);
        }
    }

    /// The bytes to write, and the pieces that then lie in them.
    pub(super) fn finish(mut self) -> Result<(Vec<u8>, Pieces)> {
        if !self.block.is_empty() {
            self.end_block()?;
        }
        Ok((self.packed, self.pieces))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::address::Arena;

    fn at(arena: u64, offset: u64) -> Address {
        Address { arena: Arena(arena), offset }
    }

    fn pack(parts: &[(Address, &[u8])]) -> (Vec<u8>, Pieces) {
        let mut packer = Packer::new(FileName::Segment(1), 50, 1000).unwrap();
        for (start, bytes) in parts {
            packer.add(*start, Purpose::History, bytes).unwrap();
        }
        packer.finish().unwrap()
    }

    #[test]
    fn random_bytes_at_consecutive_addresses_are_one_plain_piece() {
        let mut bytes = [0; 2500];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let (packed, pieces) = pack(&[(at(1, 7), &bytes[..900]), (at(1, 907), &bytes[900..])]);
        assert_eq!(packed, bytes);
        assert_eq!(pieces.len(), 1);
        assert_eq!(pieces[&at(1, 7)].stored_range(), 50..2550);
    }

    #[test]
    fn a_block_may_span_a_gap_in_the_addresses_but_not_two_arenas() {
        let text = [b'a'; 300];
        let (packed, pieces) = pack(&[(at(1, 0), &text), (at(1, 400), &text), (at(2, 0), &text)]);
        assert!(packed.len() < 100);
        let places: Vec<_> = pieces
            .values()
            .map(|piece| (piece.position == 50, piece.block.unwrap().skip, piece.length))
            .collect();
        assert_eq!(places, [(true, 0, 300), (true, 300, 300), (false, 0, 300)]);
    }
}
