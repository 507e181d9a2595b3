//! Reads the input of `tidepost append` on a thread of its own, and gathers its records into
//! batches in their order. A batch is the records of one request, and `sender.rs` sends it.
//!
//! A file gives full batches. A pipe's batch leaves as soon as the pipe pauses, so that a slow
//! writer's records are not held back. An error in the input comes out only after all the records
//! before it.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use encoding_rs::Encoding;

use super::item::{Item, tell_left_out};
use super::read_ahead::{Amount, ReadAhead};
use super::source::Source;
use super::split::Format;
use crate::base::output::tell;

/// A pipe's batch ends when the pipe has given nothing for this long.
const PIPE_PAUSE: Duration = Duration::from_millis(5);
/// A pipe's batch also ends at this age, since a steady trickle never pauses.
const MAX_PIPE_BATCH_AGE: Duration = Duration::from_millis(100);

/// What a wait for a batch has given.
pub(super) enum Next {
    /// At least one record.
    Batch(Vec<Vec<u8>>),
    /// Nothing came in the time given.
    Idle,
    /// The input has ended, with this many lines left out.
    End { left_out: u64 },
}

/// The receiving end of the thread that reads the input.
pub(super) struct Batcher {
    records: ReadAhead,
    /// The thread, until the input has ended. Its result is the number of lines that it left out.
    reader: Option<JoinHandle<Result<u64>>>,
    is_pipe: bool,
}

impl Batcher {
    pub(super) fn start(
        source: Source,
        format: Format,
        encoding: Option<&'static Encoding>,
    ) -> Self {
        let (sender, records) = ReadAhead::ends();
        let is_pipe = source.is_pipe();
        let reader = std::thread::spawn(move || read_records(&source, format, encoding, &sender));
        Self { records, reader: Some(reader), is_pipe }
    }

    /// Blocks until there is a batch within these limits, or a single record that is larger. It
    /// waits no longer than `idle_after` for the first record.
    pub(super) fn next(
        &mut self,
        max_records: usize,
        max_bytes: usize,
        idle_after: Duration,
    ) -> Result<Next> {
        let mut queued = self.records.wait_for(Amount::ONE_RECORD, idle_after);
        if queued.amount.records == 0 {
            return if queued.is_closed { self.finish() } else { Ok(Next::Idle) };
        }
        let full = Amount { records: max_records, bytes: max_bytes };
        let began = Instant::now();
        while !queued.amount.reaches(full) && !queued.is_closed {
            let before = queued.amount;
            queued = self.records.wait_for(full, PIPE_PAUSE);
            if self.is_pipe && (queued.amount == before || began.elapsed() >= MAX_PIPE_BATCH_AGE) {
                break;
            }
        }
        Ok(Next::Batch(self.records.take(full)))
    }

    /// Takes the result of the thread, which has ended.
    fn finish(&mut self) -> Result<Next> {
        let reader = self.reader.take().expect("the input ends once");
        let result = reader.join().map_err(|_| anyhow!("the input could not be read to its end"));
        Ok(Next::End { left_out: result?? })
    }
}

/// Gives the input's records to `records`, until an error ends the reading. A pipe goes on after a
/// flawed line, which is shown to the user. Gives the number of lines left out.
fn read_records(
    source: &Source,
    format: Format,
    encoding: Option<&'static Encoding>,
    records: &ReadAhead,
) -> Result<u64> {
    let mut left_out = 0;
    let mut has_noted_binary = false;
    source.read(format, encoding, &mut |item| {
        match item {
            Item::Unusable(flaw, text) if source.is_pipe() => {
                tell_left_out(flaw, &text);
                left_out += 1;
            }
            Item::NotText(flaw) if source.is_pipe() => {
                if !has_noted_binary {
                    tell!("note: such lines are appended with their bytes unchanged: {flaw}");
                    has_noted_binary = true;
                }
            }
            // If the taker has gone, the command has already failed for another cause.
            item => ensure!(records.push(item.into_record()?), "stopped"),
        }
        Ok(())
    })?;
    Ok(left_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batcher(records: &[&str]) -> Batcher {
        let source = Source::Arguments(records.iter().map(ToString::to_string).collect());
        Batcher::start(source, Format::Json { split_array: false }, None)
    }

    /// The next batch of at most 3 records and 4 bytes, joined by commas. It is empty at the end.
    fn next_batch(batcher: &mut Batcher) -> Result<String> {
        loop {
            match batcher.next(3, 4, Duration::from_secs(1))? {
                Next::Batch(batch) => return Ok(String::from_utf8(batch.join(&b','))?),
                Next::Idle => {}
                Next::End { .. } => return Ok(String::new()),
            }
        }
    }

    #[test]
    fn batches_keep_both_limits_and_the_order_and_a_larger_record_goes_alone() {
        let mut batcher = batcher(&["1", "2", "3", "44", "55", "666666", "7"]);
        for expected in ["1,2,3", "44,55", "666666", "7", ""] {
            assert_eq!(next_batch(&mut batcher).unwrap(), expected);
        }
    }

    #[test]
    fn the_records_before_an_error_come_out_first() {
        let mut batcher = batcher(&["1", "oops", "3"]);
        assert_eq!(next_batch(&mut batcher).unwrap(), "1");
        assert_eq!(next_batch(&mut batcher).unwrap_err().to_string(), "record 2");
    }
}
