//! The backup format: a whole server as one stream of bytes, independent of the database that
//! stores it.
//!
//! A header is followed by frames: the server's configuration, key and token, the rows of its
//! database by rising key, its live payloads (the bulk bytes to which rows refer) by rising
//! address, and an end.
//!
//! - `frame` encodes the header and the frames, and chains their hashes.
//! - `write` produces the stream from a running server, and only reads its disk.
//! - `read` validates a stream, and `restore` makes a new data directory from one.
//! - `outline` tells whether one backup continues the history of another.
//! - `shared_files` keeps the same three files in a row, for a cluster's members.
//!
//! Nothing in a frame is used before its hash has been checked. A backup holds the server's secret
//! key.

mod frame;
mod outline;
mod read;
mod restore;
mod shared_files;
mod write;

use std::{fmt, io};

use bytes::Bytes;

pub use self::outline::BackupOutline;
pub use self::read::{BackupReader, BackupRest, BackupSummary};
pub use self::write::Backup;
use crate::base::error::StoreError;

/// The number of files in a backup. They are known by their order, so a backup cannot name a path
/// to write to.
const FILES: usize = 3;

/// The contents of the files that a server has besides its data.
#[derive(Clone, PartialEq, Eq)]
pub struct ServerFiles {
    /// `tidepost.toml`
    pub config: Bytes,
    /// `server.key`
    pub key: Bytes,
    /// `admin.token`
    pub token: Bytes,
}

impl From<ServerFiles> for [Bytes; FILES] {
    fn from(ServerFiles { config, key, token }: ServerFiles) -> Self {
        [config, key, token]
    }
}

impl From<[Bytes; FILES]> for ServerFiles {
    fn from([config, key, token]: [Bytes; FILES]) -> Self {
        Self { config, key, token }
    }
}

/// Shows none of the contents, which hold secrets.
impl fmt::Debug for ServerFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerFiles").finish_non_exhaustive()
    }
}

/// Why a backup cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackupError {
    #[error(
        "it is not a Tidepost backup; give a file that `tidepost backup` wrote, unpacked if it was compressed"
    )]
    Foreign,
    #[error(
        "it has {what} {found}, and this release reads {known}; run a newer release of tidepost"
    )]
    Newer { what: &'static str, found: u32, known: u32 },
    #[error("it is cut short at byte {0}; copy it again, or use another backup")]
    Cut(u64),
    #[error(
        "it is damaged or was altered: the part at byte {at} {how}; copy it again, or use another backup"
    )]
    Altered { at: u64, how: &'static str },
    #[error(
        "other bytes follow its end, at byte {0}; give one backup, exactly as `tidepost backup` wrote it"
    )]
    Trailing(u64),
    #[error("the server could not finish it: {0}")]
    Unfinished(String),
    #[error("{0}")]
    Unreadable(io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}
