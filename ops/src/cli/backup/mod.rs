//! `tidepost backup` and the three forms of `tidepost restore`.
//!
//! A backup is one file with all that a server needs: its key, configuration, tokens, queues and
//! history. [`save`](mod@save) writes one, and [`restore`](mod@restore) makes a directory from one
//! or only rehearses that. A restored server may be behind, so it first *recovers* the rest from
//! its peers, and [`finish`] ends that recovery's wait for peers that will not come.

mod finish;
mod restore;
mod save;
mod staging;

pub(super) use self::finish::run as finish_recovery;
pub(super) use self::restore::{RestoreArgs, run as restore};
pub(super) use self::save::{BackupArgs, run as save};

/// What every backup holds, in the words of the commands' reports.
const CONTENTS: &str = "the key, the configuration, the tokens, the queues and all history";
