//! What every part of the protocol builds on: inputs and actions, the time, effects and errors.

mod clock;
mod effect;
mod effects;
mod env;
mod immediate;
mod io;
mod mode;
mod peer_error;
mod random;
mod rate;
mod space;
#[cfg(test)]
pub(crate) mod testing;

pub use self::clock::UPTIME_AGE;
pub(crate) use self::effect::{AckMarks, DeferredTask, Effect, Milestone, SentLogMarks};
pub(crate) use self::effects::{Effects, FlowControl, Notices, Released, Synced};
pub(crate) use self::env::Env;
pub(crate) use self::immediate::ImmediateFrame;
pub use self::io::{Action, Changed, Connected, ConnectionId, Input, Now, Reply, Ticket};
pub use self::mode::Mode;
pub(crate) use self::peer_error::{PeerError, ensure};
pub(crate) use self::random::Random;
pub(crate) use self::rate::Rate;
pub use self::space::LEAST_RESERVE;
