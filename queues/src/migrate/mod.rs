//! Converts what release 0.1.0 stored, which is format 1, to the present format. No other folder
//! knows format 1, and a running server never calls this one.
//!
//! Format 1 kept small payloads in rows of fjall, and large ones in *segment* files. The rows and
//! the small payloads are written to the new log. The segment files stay where they are, and are
//! only entered in the index, so most of the data is not copied.
//!
//! - `format1` reads an old directory, and is the only code that reads fjall's private files.
//! - `convert` turns old rows into transactions.
//! - `directory` and `backup` feed it from an old directory and from an old backup.

mod backup;
mod convert;
mod directory;
mod format1;

pub(crate) use self::backup::OldBackup;
pub(crate) use self::directory::{convert_directory, remove_old_files};
pub(crate) use self::format1::SegmentPiece;
