//! What a server stores during a *recovery*, in which it gets lost data back from the servers that
//! it replicates with, as after a restore from a backup.
//!
//! `progress` records which servers are still to be heard, and which writes have come back from
//! them. All of that is on disk, so a restart resumes the recovery, and no write that came back
//! commits twice. The server must commit no new writes to its own streams until the end of the
//! recovery is on disk. These tables are written through `RecoveryTables`, and the replicator
//! decides what to ask for. `revocations` has what an operator has taken away, which a recovery
//! must not bring back.

pub(crate) mod progress;
pub(crate) mod revocations;
mod spent_runs;
