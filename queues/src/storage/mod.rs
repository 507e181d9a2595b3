//! The storage: rows and payloads on one append-only log, which is all that a commit waits for.
//!
//! A transaction is one *entry* of the log. Its row changes stay in memory until a *flush* gives
//! them to the *index*, where they are looked up, and to the *checkpoint*, from which a damaged
//! index is rebuilt. Its payloads stay where they were written, until *cleaning* moves those that
//! are still live to a *segment*, or wipes the others.
//!
//! | Files | Job |
//! |---|---|
//! | `handle`, `journal`, `snapshot` | What a server, a cluster's member and a backup use |
//! | `open`, `replay`, `rebuild`, `held_back` | Recovery |
//! | `appender`, `entries`, `unflushed` | The write path |
//! | `view`, `piece_reader` | The read path |
//! | `saver`, `checkpoint`, `pieces`, `catalog` | Flushing, and the rows that locate payloads |
//! | `maintenance`, `policy`, `cleaner`, `packer` | Cleaning, erasing and compressing |
//! | `reserve`, `account`, `check`, `sizes`, `shared` | A full disk, the disk's use, and the scrub |
//!
//! All I/O goes through the `Files` and `Index` traits, and time is an argument, so the simulator
//! runs this code as it is. The folder imports `base` and `log`, and knows nothing of what rows
//! mean.

mod account;
mod appender;
mod catalog;
mod check;
mod checkpoint;
mod cleaner;
mod entries;
mod fuzzing;
mod handle;
mod held_back;
mod journal;
mod maintenance;
mod open;
mod packer;
mod piece_reader;
mod pieces;
mod policy;
mod rebuild;
mod replay;
mod reserve;
mod saver;
mod shared;
mod sizes;
mod snapshot;
mod unflushed;
mod view;

pub use self::account::Account;
pub use self::check::CheckCursor;
pub use self::fuzzing::decode_everything;
pub(crate) use self::handle::Adopted;
pub use self::handle::{Storage, StorageReport};
pub use self::journal::{Journal, JournalState, Needed};
pub use self::maintenance::Effort;
pub use self::open::Parts;
pub use self::replay::Rollback;
pub use self::sizes::Sizes;
pub use self::snapshot::Snapshot;
