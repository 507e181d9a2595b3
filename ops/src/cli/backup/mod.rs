//! `tidepost backup` and the three forms of `tidepost restore`.
//!
//! A backup is one file with all that a server needs: its key, configuration, tokens, queues and
//! history. A restored server may be behind its peers, so it first *recovers* the rest from them.
//!
//! - [`save`](mod@save) writes a backup, and never replaces an older one with a doubtful one.
//! - [`restore`](mod@restore) makes a server's directory from a backup, or with `--check` only
//!   rehearses that. It never writes over an existing server.
//! - `staging` has the temporary directory in which a restore is unpacked and verified.
//! - [`finish`] ends a recovery's wait for peers that will not come.

mod finish;
mod restore;
mod save;
mod staging;

pub(super) use self::finish::run as finish_recovery;
pub(super) use self::restore::{RestoreArgs, run as restore};
pub(super) use self::save::{BackupArgs, run as save};

/// What every backup holds, in the words of the commands' reports.
const CONTENTS: &str = "the key, the configuration, the tokens, the queues and all history";
