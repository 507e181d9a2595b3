//! What travels between servers that have no direct link: through relays, which store and forward,
//! or in bundles, which are files. Announcements and items are signed by their authors, so a
//! carrier can delay or drop them but cannot forge them. This folder imports from `base` and
//! `data`.

pub(crate) mod announcement;
pub(crate) mod bundle;
pub(crate) mod gossip;
pub(crate) mod item;
pub(crate) mod ranges;
