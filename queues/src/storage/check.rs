//! Reads the index and the checkpoint from end to end, in bounded steps, so that damage to one is
//! found and mended while the other is still sound. Payloads have checksums in the rows that refer
//! to them, and are checked from there.

use super::checkpoint::{Position, next_frame};
use super::saver::{Saver, rows_from};
use super::shared::Shared;
use crate::base::error::Result;

/// A step reads about this many bytes.
const STEP_BYTES: u64 = 1 << 20;

/// How far a check has come. The default is its start.
#[derive(Debug, Clone, Default)]
pub struct CheckCursor(Stage);

#[derive(Debug, Clone)]
enum Stage {
    /// The index is read next, from this key.
    Index(Vec<u8>),
    /// The checkpoint is read next, after this point or from its start.
    Checkpoint(Option<Position>),
    Done,
}

impl Default for Stage {
    fn default() -> Self {
        Self::Index(Vec::new())
    }
}

impl CheckCursor {
    /// Whether the check has read everything.
    pub fn is_done(&self) -> bool {
        matches!(self.0, Stage::Done)
    }

    /// Whether the check has read all of the index.
    pub(super) fn has_passed_index(&self) -> bool {
        !matches!(self.0, Stage::Index(_))
    }
}

/// What one step has found.
pub(super) struct Checked {
    pub(super) bytes: u64,
    /// Whether the checkpoint is damaged. It is then renewed.
    pub(super) is_checkpoint_damaged: bool,
}

/// Takes one step. Damage to the index is returned as an error, and leaves the cursor as it was.
pub(super) fn check_some(
    shared: &Shared,
    saver: &mut Saver,
    cursor: &mut CheckCursor,
) -> Result<Checked> {
    let mut checked = Checked { bytes: 0, is_checkpoint_damaged: false };
    match &cursor.0 {
        Stage::Index(from) => {
            let (_, rest) = rows_from(&*shared.view.index(), from, STEP_BYTES)?;
            checked.bytes = STEP_BYTES;
            cursor.0 = rest.map_or(Stage::Checkpoint(None), Stage::Index);
        }
        Stage::Checkpoint(reached) => {
            let saved = saver.saved();
            let first = saved.marker.first_file;
            let last = saved.position();
            let reached = reached.filter(|reached| reached.file >= first);
            let mut position = reached.unwrap_or(Position::start_of(first));
            while position != last && checked.bytes < STEP_BYTES {
                let Some(frame) = next_frame(&*shared.files, position)? else {
                    checked.is_checkpoint_damaged = true;
                    saver.distrust_checkpoint();
                    position = last;
                    break;
                };
                checked.bytes += frame.body.len() as u64;
                position = frame.end;
            }
            cursor.0 =
                if position == last { Stage::Done } else { Stage::Checkpoint(Some(position)) };
        }
        Stage::Done => {}
    }
    Ok(checked)
}
