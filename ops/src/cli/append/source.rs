//! Where records come from, and gathering them into batches as they arrive.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use encoding_rs::Encoding;

use super::item::{Each, Item, tell_left_out};
use super::split::{Format, split};
use crate::base::blocking::Blocking;
use crate::base::failure::WrongUsage;
use crate::base::output::tell;
use crate::base::progress::Progress;
use crate::base::user::as_invoker;

/// Records that have been read and wait for a batch. Each may be large, so they are few.
const READ_AHEAD: usize = 16;
/// A pipe that gives nothing for this long has its batch sent as it is.
const LULL: Duration = Duration::from_millis(5);

const MEGABYTE: u64 = 1_000_000;

pub(super) enum Source {
    Arguments(Vec<String>),
    /// A regular file, and the stretch of it that is the input. It may go on growing.
    File {
        name: String,
        file: File,
        start: u64,
        length: u64,
    },
    Pipe {
        name: String,
        pipe: File,
    },
}

impl Source {
    pub(super) fn open(records: Vec<String>, path: Option<PathBuf>) -> Result<Self> {
        let (name, file) = match path {
            None if !records.is_empty() => return Ok(Self::Arguments(records)),
            None if io::stdin().is_terminal() => {
                return Err(WrongUsage("give the records as arguments, with --file, or through a pipe".into()).into());
            }
            Some(path) if path.as_os_str() != "-" => (path.display().to_string(), as_invoker(|| File::open(path))),
            _ => ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        };
        let mut file = file.with_context(|| format!("could not open {name}"))?;
        let about = file.metadata().with_context(|| format!("could not read {name}"))?;
        if about.is_dir() {
            bail!("{name} is a directory; give a file");
        } else if !about.is_file() || about.len() == 0 {
            return Ok(Self::Pipe { name, pipe: file });
        }
        let start = file.stream_position()?;
        Ok(Self::File { name, file, start, length: about.len().saturating_sub(start) })
    }

    /// Whether it can be read only once, so that ending early would lose the rest.
    pub(super) fn is_pipe(&self) -> bool {
        matches!(self, Self::Pipe { .. })
    }

    /// Reads what can be read twice, so that a bad line appends nothing. Gives the number of records.
    pub(super) fn check(&self, format: Format, encoding: Option<&'static Encoding>) -> Result<Option<u64>> {
        if self.is_pipe() {
            return Ok(None);
        }
        let (mut records, mut unshown) = (0, 0);
        let mut progress = Progress::new("checking", "megabyte");
        self.read(format, encoding, &mut |item| {
            (records, unshown) = (records + 1, unshown + item.into_record()?.len() as u64);
            if let (Self::File { name, file, start, length }, MEGABYTE..) = (self, unshown) {
                let left = (start + length).saturating_sub(<&File>::stream_position(&mut &*file)?);
                progress.show(left / MEGABYTE, &format!("all of {name} is checked before any of it is appended"));
                unshown = 0;
            }
            Ok(())
        })?;
        Ok(Some(records))
    }

    fn read(&self, format: Format, encoding: Option<&'static Encoding>, each: Each) -> Result<()> {
        match self {
            Self::Arguments(records) => (1..).zip(records).try_for_each(|(number, record)| {
                let text = if format == Format::Lines && record.is_empty() { "\n" } else { record };
                anyhow::ensure!(format == Format::Lines || !text.trim().is_empty(), "record {number} is empty");
                split(text.as_bytes(), format, None, each).with_context(|| format!("record {number}"))
            }),
            Self::File { name, file, start, length } => {
                let mut file = file.try_clone()?;
                file.seek(io::SeekFrom::Start(*start))?;
                split(file.take(*length), format, encoding, each).context(name.clone())
            }
            Self::Pipe { name, pipe } => split(Blocking(pipe), format, encoding, each).context(name.clone()),
        }
    }

    /// Starts reading on a thread of its own. A pipe goes on after a flawed line, which is shown.
    pub(super) fn start(self, format: Format, encoding: Option<&'static Encoding>) -> Batcher {
        let (sender, records) = sync_channel(READ_AHEAD);
        let lull = self.is_pipe().then_some(LULL);
        let reader = std::thread::spawn(move || {
            let (mut left_out, mut has_met_other_text) = (0, false);
            let result = self.read(format, encoding, &mut |item| {
                match item {
                    Item::Unusable(flaw, text) if self.is_pipe() => {
                        tell_left_out(flaw, &text);
                        left_out += 1;
                    }
                    Item::NotText(flaw) if self.is_pipe() => {
                        if !std::mem::replace(&mut has_met_other_text, true) {
                            tell!("note: such lines are appended with their bytes unchanged: {flaw}");
                        }
                    }
                    item => sender.send(Ok(item.into_record()?)).map_err(|_| anyhow!("stopped"))?,
                }
                Ok(())
            });
            // If nobody listens, the command has already failed for another cause.
            let _ = result.map_err(|error| sender.send(Err(error)));
            left_out
        });
        Batcher { records, reader, lull, next: None }
    }
}

pub(super) enum Next {
    Batch(Vec<Vec<u8>>),
    /// Nothing came in the time given.
    Idle,
    End,
}

pub(super) struct Batcher {
    records: Receiver<Result<Vec<u8>>>,
    /// It gives the number of lines that it has left out.
    reader: JoinHandle<u64>,
    lull: Option<Duration>,
    /// What did not fit the last batch, or ended it.
    next: Option<Result<Vec<u8>>>,
}

impl Batcher {
    /// After [`Next::End`]: the number of lines that were left out.
    pub(super) fn finish(self) -> Result<u64> {
        self.reader.join().map_err(|_| anyhow!("the input could not be read to its end"))
    }

    /// Blocks until there is a batch within these limits, or one record that is larger.
    pub(super) fn next(&mut self, most_records: usize, most_bytes: usize, patience: Duration) -> Result<Next> {
        let first = match self.next.take().map_or_else(|| self.records.recv_timeout(patience), Ok) {
            Ok(record) => record?,
            Err(RecvTimeoutError::Timeout) => return Ok(Next::Idle),
            Err(RecvTimeoutError::Disconnected) => return Ok(Next::End),
        };
        let (began, mut bytes, mut batch) = (std::time::Instant::now(), first.len(), vec![first]);
        // A steady trickle never has a lull, and must not wait for a whole batch either.
        while batch.len() < most_records && self.lull.is_none_or(|lull| began.elapsed() < lull * 20) {
            match self.lull.map_or_else(|| self.records.recv().ok(), |lull| self.records.recv_timeout(lull).ok()) {
                Some(Ok(record)) if bytes + record.len() <= most_bytes => {
                    bytes += record.len();
                    batch.push(record);
                }
                other => {
                    self.next = other;
                    break;
                }
            }
        }
        Ok(Next::Batch(batch))
    }
}
