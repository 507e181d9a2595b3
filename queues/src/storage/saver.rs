//! Makes changes to the rows durable outside the log, so that the log before them can be cleaned.
//!
//! Each *save* is first synced in the checkpoint, and then given to the index. A *flush* saves the
//! changes of the log's newest entries, and cleaning saves the new places of payloads. A save that
//! has begun may be on disk whatever error follows, so it is retried as it is until it succeeds,
//! and nothing else is saved, wiped or removed meanwhile.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;

use super::catalog::{Edit, Edited};
use super::checkpoint::{Frame, Marker};
use super::pieces::{Piece, Pieces, covered_bytes, cut_out, stored_pieces};
use super::rebuild::{MARKER_KEY, Saved, last_sound_save, rebuild};
use super::reserve::Claim;
use super::shared::Shared;
use super::unflushed::Unflushed;
use crate::base::address::Address;
use crate::base::error::{Result, unless_damaged};
use crate::base::files::FileName;
use crate::base::index::{Compaction, Index};
use crate::base::transaction::RowChanges;
use crate::log::cursor::Cursor;

/// The pieces that a flush reads from the index at a time.
const PAGE_PIECES: usize = 16;

/// One save.
struct Save {
    marker: Marker,
    clears: bool,
    /// Rows that are copied to renew the checkpoint.
    copied: RowChanges,
    edited: Edited,
    /// The entries' changes, if this is a flush.
    flushed: Option<Arc<Unflushed>>,
    /// The end of the save's frame, once that is synced.
    end: Option<u64>,
}

/// The owner of the checkpoint, and the only writer of the index.
pub(super) struct Saver {
    /// The last save that is complete.
    saved: Saved,
    /// The save that has begun and is not complete.
    unfinished: Option<Save>,
    /// The point of the log at which the changes in `Recent::flushing` end.
    flushing_through: Cursor,
    /// Whether the checkpoint is damaged, so that the next save must begin to renew it.
    must_renew: bool,
    /// If an erasure is unfinished, the last log file that may hold what it must wipe.
    pub(super) erase_through: Option<u64>,
}

impl Saver {
    pub(super) fn new(saved: Saved, must_renew: bool) -> Self {
        let Marker { replay_from, erase_through, .. } = saved.marker;
        Self { saved, unfinished: None, flushing_through: replay_from, must_renew, erase_through }
    }

    pub(super) fn saved(&self) -> &Saved {
        &self.saved
    }

    /// The marker of the next save, if that changes nothing else.
    fn next_marker(&mut self, shared: &Shared) -> Marker {
        let mut marker = self.saved.marker.clone();
        marker.saves += 1;
        marker.first_kept_file = shared.view.recent().entries.first_file();
        marker.erase_through = self.erase_through;
        if std::mem::take(&mut self.must_renew) {
            marker.file += 1;
            marker.renew_from = Some(Vec::new());
        }
        marker
    }

    /// Completes the save and the flush that have begun, if there are any.
    pub(super) fn finish(&mut self, shared: &Shared) -> Result<()> {
        self.finish_save(shared)?;
        let Some(flushed) = shared.view.recent().flushing.clone() else { return Ok(()) };
        let edited = {
            let catalog = shared.catalog();
            let mut edit = Edit::new(&catalog);
            place_payloads(&flushed, &*shared.view.index(), &mut edit)?;
            edit.finish()
        };
        let marker = Marker { replay_from: self.flushing_through, ..self.next_marker(shared) };
        self.save(shared, Save { flushed: Some(flushed), ..Save::of(marker, edited) })
    }

    /// Saves the changes of all applied entries. Returns whether there was anything to save.
    pub(super) fn flush(&mut self, shared: &Shared) -> Result<bool> {
        self.finish(shared)?;
        {
            let mut recent = shared.view.recent_mut();
            let through = recent.entries.unapplied_from();
            if through == self.saved.marker.replay_from {
                return Ok(false);
            }
            if recent.unflushed.erases {
                self.erase_through = Some(recent.entries.end().file);
            }
            self.flushing_through = through;
            recent.flushing = Some(Arc::new(std::mem::take(&mut recent.unflushed)));
        }
        self.finish(shared)?;
        Ok(true)
    }

    /// Saves changes to the places of payloads.
    pub(super) fn save_edit(&mut self, shared: &Shared, edited: Edited) -> Result<()> {
        let marker = self.next_marker(shared);
        self.save(shared, Save::of(marker, edited))
    }

    /// Removes every row and every payload. No entry may be applied meanwhile.
    pub(super) fn clear(&mut self, shared: &Shared) -> Result<()> {
        self.finish(shared)?;
        let replay_from = shared.view.recent().entries.unapplied_from();
        let file = self.saved.marker.file + 1;
        self.must_renew = false;
        let marker = Marker {
            replay_from,
            first_file: file,
            file,
            renew_from: None,
            renewed_bytes: 0,
            ..self.next_marker(shared)
        };
        self.save(shared, Save { clears: true, ..Save::of(marker, Edited::default()) })
    }

    /// Has the next save begin a new checkpoint, because the present one is damaged.
    pub(super) fn distrust_checkpoint(&mut self) {
        self.must_renew = true;
    }

    /// Copies some rows to a new checkpoint, if the old one is damaged or much larger than a new
    /// one would be. Returns whether it did.
    pub(super) fn renew_some(&mut self, shared: &Shared, compaction: Compaction) -> Result<bool> {
        let last = &self.saved.marker;
        let index_bytes = shared.view.index().bytes();
        if last.renew_from.is_none() && !self.must_renew {
            // A new checkpoint would be smaller than the last if the index has shrunk since.
            let share = index_bytes as f64 / last.renewed_index_bytes.max(1) as f64;
            let expected = (last.renewed_bytes as f64 * share.min(1.0)) as u64;
            let allowance = match compaction {
                Compaction::Complete => expected / 32 + shared.sizes.block(),
                Compaction::Routine | Compaction::Tidy => expected + shared.sizes.worth_tidying(),
            };
            let is_long = self.saved.end > expected + allowance;
            if !is_long || shared.files.free_bytes()? < self.saved.end.min(index_bytes) {
                return Ok(false);
            }
            self.must_renew = true;
        }
        let is_beginning = self.must_renew;
        let from = last.renew_from.clone().filter(|_| !is_beginning).unwrap_or_default();
        let (copied, rest) = rows_from(&*shared.view.index(), &from, shared.sizes.flush_rows())?;
        let marker = Marker { renew_from: rest, ..self.next_marker(shared) };
        let mut save = Save { copied, ..Save::of(marker, Edit::new(&shared.catalog()).finish()) };
        if save.marker.renew_from.is_none() {
            let before = if is_beginning { 0 } else { self.saved.end };
            save.marker.renewed_bytes = before + save.frame().encode()?.len() as u64;
            save.marker.renewed_index_bytes = index_bytes;
            save.marker.first_file = save.marker.file;
        }
        self.save(shared, save)?;
        Ok(true)
    }

    /// Rebuilds the index, in which `cause` is damaged.
    pub(super) fn rebuild_index(&mut self, shared: &Shared, cause: &str) -> Result<()> {
        // The checkpoint may also have the unfinished save, which the index can take twice.
        let last = last_sound_save(&*shared.files, self.saved.marker.saves, cause)?;
        shared.view.replace_index(|index| {
            index.fill(&shared.reserve, |index| rebuild(&*shared.files, index, &last))
        })
    }

    fn save(&mut self, shared: &Shared, save: Save) -> Result<()> {
        assert!(self.unfinished.is_none(), "one save is finished before the next begins");
        self.unfinished = Some(save);
        self.finish_save(shared)
    }

    fn finish_save(&mut self, shared: &Shared) -> Result<()> {
        let Some(save) = &mut self.unfinished else { return Ok(()) };
        let end = match save.end {
            Some(end) => end,
            None => save.write_frame(shared, &self.saved)?,
        };
        save.end = Some(end);
        // A crash from here on leaves an index that the next start gives this save.
        let saved = Saved { marker: save.marker.clone(), end };
        let ingest = |index: &dyn Index| {
            let frame = save.frame();
            let marker = saved.as_rows();
            shared
                .reserve
                .retry(Claim::Cleaning, || index.ingest(&[&marker, &frame.own, &frame.rows]))
        };
        if save.clears {
            shared.view.replace_index(|index| index.clear().and_then(|()| ingest(index)))?;
            shared.view.recent_mut().unflushed = Unflushed::default();
            shared.catalog_mut().clear();
        } else {
            ingest(&*shared.view.index())?;
        }
        if save.flushed.is_some() {
            shared.view.recent_mut().flushing = None;
        }
        shared.view.invalidate_reads();
        shared.catalog_mut().apply(&save.edited.files);
        let before = std::mem::replace(&mut self.saved, saved);
        self.unfinished = None;
        self.note_saved(shared, &before.marker)
    }

    /// Measures the log files that the last save has passed, and removes old checkpoint files.
    fn note_saved(&self, shared: &Shared, before: &Marker) -> Result<()> {
        let marker = &self.saved.marker;
        shared.set_first_replayed_file(marker.replay_from.file);
        for number in before.replay_from.file..marker.replay_from.file {
            let name = FileName::Log(number);
            let file = unless_damaged(shared.files.open(name))?;
            let size = file.as_ref().map(|file| file.size()).transpose()?;
            shared.catalog_mut().set_size(name, size.unwrap_or_default());
        }
        for number in before.first_file..marker.first_file {
            shared.files.remove(FileName::Checkpoint(number))?;
        }
        shared.high_water.update(|mark| mark.saves = marker.saves)
    }
}

impl Save {
    fn of(marker: Marker, edited: Edited) -> Self {
        Self { marker, clears: false, copied: RowChanges::new(), edited, flushed: None, end: None }
    }

    fn frame(&self) -> Frame<'_> {
        let rows = self.flushed.as_ref().map(|flushed| Cow::Borrowed(&flushed.rows));
        Frame {
            marker: self.marker.clone(),
            clears: self.clears,
            copied: Cow::Borrowed(&self.copied),
            own: Cow::Borrowed(&self.edited.rows),
            rows: rows.unwrap_or_default(),
        }
    }

    /// Writes and syncs the save's frame after `last`, and returns the offset of its end.
    fn write_frame(&self, shared: &Shared, last: &Saved) -> Result<u64> {
        let name = FileName::Checkpoint(self.marker.file);
        let at = if self.marker.file == last.marker.file { last.end } else { 0 };
        let bytes = self.frame().encode()?;
        shared.reserve.retry(Claim::Cleaning, || {
            // A file that has gone missing is begun again, and the scrub then has it renewed.
            let existing = if at > 0 { unless_damaged(shared.files.open(name))? } else { None };
            let file = existing.map_or_else(|| shared.files.create(name), Ok)?;
            file.write(at, &[&bytes])?;
            file.sync()?;
            file.uncache();
            Ok(())
        })?;
        Ok(at + bytes.len() as u64)
    }
}

/// About `bytes` of the index's rows from the key `from`, and the key of the next if there is one.
pub(super) fn rows_from(
    index: &dyn Index,
    from: &[u8],
    bytes: u64,
) -> Result<(RowChanges, Option<Vec<u8>>)> {
    let after_marker = [&MARKER_KEY[..], &[0]].concat();
    let mut rows = RowChanges::new();
    let mut total = 0;
    for row in index.range(from.max(&after_marker)..&[u8::MAX][..]) {
        let (key, value) = row?;
        if total >= bytes {
            return Ok((rows, Some(key)));
        }
        total += (key.len() + value.len()) as u64;
        rows.insert(key, Some(value));
    }
    Ok((rows, None))
}

/// Adds to `edit` the pieces of the new payloads in `flushed`, and cuts out all that it released.
fn place_payloads(flushed: &Unflushed, index: &dyn Index, edit: &mut Edit<'_>) -> Result<()> {
    let mut released: Vec<_> = flushed.released.iter().collect();
    released.sort_by_key(|released| released.start);
    // The new pieces, and those of the index that a release overlaps.
    let mut pieces: Pieces = flushed.pieces.clone();
    // The index's next pieces, and the address after those that have been taken from it.
    let mut page = VecDeque::new();
    let mut taken_through = Address::default();
    for released in released {
        let range = released.range();
        while covered_bytes(&pieces, &range) < released.length {
            let is_passed =
                |(start, piece): &mut (Address, Piece)| start.plus(piece.length) <= range.start;
            while page.pop_front_if(is_passed).is_some() {}
            if page.is_empty() {
                let next = stored_pieces(index, range.start.max(taken_through));
                page = next.take(PAGE_PIECES).collect::<Result<_>>()?;
            }
            let Some((start, piece)) = page.pop_front_if(|(start, _)| *start < range.end) else {
                break;
            };
            taken_through = start.plus(piece.length);
            edit.remove(start, &piece);
            pieces.insert(start, piece);
        }
        cut_out(&mut pieces, &range, |file| {
            edit.file(file).has_dead_records |= released.has_records;
        });
    }
    for (start, piece) in &pieces {
        edit.add(*start, piece);
    }
    for file in &flushed.voided_in {
        edit.file(FileName::Log(*file)).has_dead_records = true;
    }
    Ok(())
}
