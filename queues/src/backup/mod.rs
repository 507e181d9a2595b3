//! A whole server as one stream of bytes: its files, its rows and its segments, whatever stores them.
//!
//! A header is followed by frames: the [`FILES`] in their order, rows by rising key, pieces of segments
//! in order, and an end. Nothing in a frame is used before its hash has been checked.

mod frame;
mod outline;
mod read;
mod restore;
mod write;

use std::{fmt, io};

use bytes::Bytes;

pub use self::outline::BackupOutline;
pub use self::read::{BackupReader, BackupSummary};
pub use self::write::Backup;
use crate::base::error::StoreError;

/// The only files in a backup. Their names are not in it.
const FILES: usize = 3;

/// What a server has besides its data.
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

/// It shows no secret.
impl fmt::Debug for ServerFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerFiles").finish_non_exhaustive()
    }
}

/// Why a backup cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackupError {
    #[error("it is not a Tidepost backup; give a file that `tidepost backup` wrote, unpacked if it was compressed")]
    Foreign,
    #[error("it has {what} {found}, and this release reads {known}; run a newer release of tidepost")]
    Newer { what: &'static str, found: u32, known: u32 },
    #[error("it is cut short at byte {0}; copy it again, or use another backup")]
    Cut(u64),
    #[error("it is damaged or was altered: the part at byte {at} {how}; copy it again, or use another backup")]
    Altered { at: u64, how: &'static str },
    #[error("other bytes follow its end, at byte {0}; give one backup, exactly as `tidepost backup` wrote it")]
    Trailing(u64),
    #[error("the server could not finish it: {0}")]
    Unfinished(String),
    #[error("{0}")]
    Unreadable(io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}
