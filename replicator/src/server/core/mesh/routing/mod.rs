//! Which servers replicate through which relays, and which of them are alive.
//!
//! All of it follows from announcements: statements that a server signs about itself, and that
//! relays pass on but cannot forge. This folder imports nothing else of the mesh.

mod announcements;
mod forwarding;
mod heartbeats;
mod pairs;

pub(crate) use self::announcements::{AnnouncementKey, Announcements, CopyMark};
pub(crate) use self::forwarding::{Medium, Routing};
pub(crate) use self::heartbeats::Heartbeats;
