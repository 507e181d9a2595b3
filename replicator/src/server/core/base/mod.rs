//! What every part of the protocol builds on: inputs and actions, the time, effects and errors.

mod clock;
mod context;
mod effect;
mod io;
mod peer_error;
mod rate;

pub use self::clock::UPTIME_AGE;
pub(crate) use self::context::{Context, DeferredTask};
pub(crate) use self::effect::Effect;
pub use self::io::{Action, Changed, Connected, ConnectionId, Input, Now, Reply, Ticket};
pub(crate) use self::peer_error::{PeerError, ensure};
pub(crate) use self::rate::Rate;
