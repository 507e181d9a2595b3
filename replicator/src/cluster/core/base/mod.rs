//! What a member has both as a standby and as the coordinator.
//!
//! Each part of the member is passed only those of these that it uses, and by `&mut` only those
//! that it changes: the time and settings ([`Env`]), the view of its own disk ([`DiskState`]), the
//! view of the role log ([`RoleLogClient`]) and the queue of its actions ([`Effects`]).

mod disk;
mod effects;
mod env;
mod io;
mod role_log;
mod storage;
#[cfg(test)]
pub(super) mod testing;

pub(super) use self::disk::DiskState;
pub(super) use self::effects::Effects;
pub(super) use self::env::Env;
pub use self::io::{Action, EndReason, Input, Request};
pub(super) use self::role_log::{AppendAnswer, ReadAnswer, RoleLogClient, SentPage, WonClaim};
pub(super) use self::storage::READ_BYTES;
pub use self::storage::{JobResult, JournalJob, MemberStorage, SnapshotRead, StorageState, StoreJob, first_log_id};
