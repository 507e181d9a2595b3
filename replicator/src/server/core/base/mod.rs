//! The types that every part of a server's protocol uses to learn what happened and to act on it.
//!
//! | Files | Contents |
//! |---|---|
//! | `io` | The inputs and actions that pass to and from the *driver*, which does all I/O |
//! | `env`, `mode` | What a part may read: the settings, keys, clocks and the server's mode |
//! | `clock`, `random`, `space` | The clock for stored ages, randomness, and the disk's shares |
//! | `full_streams` | The streams that have used up their share of the disk |
//! | `effects`, `effect`, `immediate` | How a part sends and answers, now or after a sync |
//! | `peer_error` | The errors that a peer's input can cause |
//! | `rate`, `testing` | A decaying rate for the status, and a fixture for unit tests |
//!
//! Nothing here does I/O, writes a table or imports another folder of the core. Whatever says that
//! data is on disk, such as an ack, can leave only through `effects`, and only after the sync.

mod clock;
mod effect;
mod effects;
mod env;
mod full_streams;
mod immediate;
mod io;
mod mode;
mod own_deposits;
mod peer_error;
mod random;
mod rate;
mod space;
#[cfg(test)]
pub(crate) mod testing;
mod tuning;

pub use self::clock::UPTIME_AGE;
pub(crate) use self::effect::{AckMarks, DeferredTask, Effect, Milestone, SentLogMarks};
pub(crate) use self::effects::{Effects, FlowControl, Notices, Released, Synced};
pub(crate) use self::env::{Env, Unreplayable};
pub(crate) use self::full_streams::UntrimmedGroup;
pub(crate) use self::immediate::ImmediateFrame;
pub use self::io::{Action, Changed, Connected, ConnectionId, Input, Now, Reply, Ticket};
pub use self::mode::Mode;
pub(crate) use self::peer_error::{PeerError, ensure};
pub(crate) use self::random::Random;
pub(crate) use self::rate::Rate;
pub use self::space::LEAST_RESERVE;
pub(crate) use self::space::Space;
pub use self::tuning::Tuning;
