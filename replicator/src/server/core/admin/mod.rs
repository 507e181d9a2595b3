//! What an operator asks of a server.

mod amend;
mod former;
mod inspect;
mod invites;
mod listing;
mod locate;
mod recovery;
mod repair;
mod trust;

pub use self::listing::QueueCursor;
pub(crate) use self::trust::Trust;
