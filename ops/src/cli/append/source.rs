//! The input of `tidepost append`: its arguments, a regular file, or a pipe.
//!
//! What matters about an input is whether it can be read twice. Arguments and files can, so they
//! are checked before anything is appended. A file may be growing, so both readings cover only the
//! bytes that it had when it was opened. The input is only ever read.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::Encoding;

use super::item::ItemSink;
use super::split::{Format, split};
use crate::base::blocking::Blocking;
use crate::base::failure::WrongUsage;
use crate::base::progress::Progress;
use crate::base::user::as_invoker;

/// The unit of the check's progress line, and how much is checked between its updates.
const MEGABYTE: u64 = 1_000_000;

/// An open input. Each `name` is what messages call it.
pub(super) enum Source {
    Arguments(Vec<String>),
    /// A regular file, of which the input is the `length` bytes from the offset `start`.
    File {
        name: String,
        file: File,
        start: u64,
        length: u64,
    },
    /// Anything that can be read only once.
    Pipe {
        name: String,
        pipe: File,
    },
}

impl Source {
    /// Opens the file at `path`, or else takes `records`, or else standard input.
    pub(super) fn open(records: Vec<String>, path: Option<PathBuf>) -> Result<Self> {
        let (name, file) = match path {
            None if !records.is_empty() => return Ok(Self::Arguments(records)),
            None if io::stdin().is_terminal() => {
                let usage = "give the records as arguments, with --file, or through a pipe";
                return Err(WrongUsage(usage.into()).into());
            }
            Some(path) if path.as_os_str() != "-" => {
                (path.display().to_string(), as_invoker(|| File::open(path)))
            }
            _ => {
                ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
            }
        };
        let mut file = file.with_context(|| format!("could not open {name}"))?;
        let metadata = file.metadata().with_context(|| format!("could not read {name}"))?;
        if metadata.is_dir() {
            bail!("{name} is a directory; give a file");
        }
        // A file under /proc has the size 0 whatever it holds, so it is read like a pipe.
        if !metadata.is_file() || metadata.len() == 0 {
            return Ok(Self::Pipe { name, pipe: file });
        }
        let start = file.stream_position()?;
        Ok(Self::File { name, file, start, length: metadata.len().saturating_sub(start) })
    }

    /// Whether the input can be read only once, so that ending early would lose the rest of it.
    pub(super) fn is_pipe(&self) -> bool {
        matches!(self, Self::Pipe { .. })
    }

    /// Reads the whole input, and fails at its first flaw. Gives the number of records, or `None`
    /// for a pipe, which is not read.
    pub(super) fn check(
        &self,
        format: Format,
        encoding: Option<&'static Encoding>,
    ) -> Result<Option<u64>> {
        if self.is_pipe() {
            return Ok(None);
        }
        let mut records = 0;
        let mut bytes_since_shown = 0;
        let mut progress = Progress::new("checking", "megabyte");
        self.read(format, encoding, &mut |item| {
            bytes_since_shown += item.into_record()?.len() as u64;
            records += 1;
            if bytes_since_shown >= MEGABYTE
                && let Self::File { name, file, start, length } = self
            {
                // The handle that is being read shares its position with this one.
                let mut handle: &File = file;
                let left = (start + length).saturating_sub(handle.stream_position()?);
                let detail = format!("all of {name} is checked before any of it is appended");
                progress.show(left / MEGABYTE, &detail);
                bytes_since_shown = 0;
            }
            Ok(())
        })?;
        Ok(Some(records))
    }

    /// Gives each record and each flawed line to `sink`, from the start of the input.
    pub(super) fn read(
        &self,
        format: Format,
        encoding: Option<&'static Encoding>,
        sink: ItemSink,
    ) -> Result<()> {
        match self {
            Self::Arguments(records) => {
                for (number, record) in (1..).zip(records) {
                    // In a text stream an empty argument is an empty line.
                    let text =
                        if format == Format::Lines && record.is_empty() { "\n" } else { record };
                    ensure!(
                        format == Format::Lines || !text.trim().is_empty(),
                        "record {number} is empty"
                    );
                    split(text.as_bytes(), format, None, sink)
                        .with_context(|| format!("record {number}"))?;
                }
                Ok(())
            }
            Self::File { name, file, start, length } => {
                let mut file = file.try_clone()?;
                file.seek(io::SeekFrom::Start(*start))?;
                split(file.take(*length), format, encoding, sink).context(name.clone())
            }
            Self::Pipe { name, pipe } => {
                split(Blocking(pipe), format, encoding, sink).context(name.clone())
            }
        }
    }
}
