//! Which servers replicate through which relays, and which of them are alive.
//!
//! A relay is a server that stores and forwards the traffic between two others, called a pair.
//! Everything here follows from this server's settings and from announcements: statements that a
//! server signs about itself, and that relays pass on but cannot forge.
//!
//! - `announcements` keeps each server's newest announcement on each topic, and signs our own.
//! - `pairs` computes the pairs and their relays from the announcements.
//! - `forwarding` decides what each directly connected server may be given.
//! - `heartbeats` works out how long ago each server was known to be running.
//!
//! The caller must verify an announcement's signature before it passes it in. The folder writes
//! announcements and their serial numbers to the store's open transaction, and sends nothing. It
//! imports no other folder of the mesh.

mod announcements;
mod forwarding;
mod heartbeats;
mod pairs;

pub(crate) use self::announcements::{AnnouncementKey, Announcements, CopyStart};
pub(crate) use self::forwarding::{Medium, Routing};
pub(crate) use self::heartbeats::Heartbeats;
