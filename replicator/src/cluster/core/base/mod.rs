//! The state and the types that a member of a cluster uses in both of its phases: as a standby, and
//! as the coordinator (the leader).
//!
//! - `io`: the inputs and actions that pass between the member and the runtime or simulator.
//! - `env`: the time and the settings ([`Env`]), which are read-only.
//! - `effects`: the queue of actions that the member has asked for ([`Effects`]).
//! - `disk`: what its journal has synced and its database has applied ([`DiskState`]).
//! - `role_log`: its view of the external log that holds the lease ([`RoleLogClient`]).
//! - `storage`: the disk jobs, and the code that runs them. No other file here does I/O.
//!
//! Each part of the member is passed only the values that it uses, and by `&mut` only those that it
//! changes. This folder imports neither `standby` nor `coordinator`.

mod disk;
mod effects;
mod env;
mod io;
mod keys;
mod role_log;
mod storage;
#[cfg(test)]
pub(super) mod testing;

pub(super) use self::disk::{DiskState, SnapshotPlace};
pub(super) use self::effects::Effects;
pub(super) use self::env::Env;
pub use self::io::{Action, EndReason, Input, NewKey, Request};
pub use self::keys::KnownKeys;
pub(super) use self::role_log::{AppendAnswer, ReadAnswer, RoleLogClient, SentPage, WonClaim};
pub(super) use self::storage::READ_BYTES;
pub use self::storage::{
    CheckJob, CheckResult, JobResult, JournalJob, MemberStorage, SnapshotRead, StorageState,
    StoreJob, first_log_id,
};
