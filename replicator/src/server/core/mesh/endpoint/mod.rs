//! This server's progress with each endpoint: a peer that it replicates with through relays
//! (servers that store and forward) or bundles (files).
//!
//! Two such servers may never share a connection. So in place of a handshake and acks, each signs
//! announcements of its settings and progress. This folder applies an endpoint's announcements to
//! the queues for that peer, and composes the status that this server announces in return.
//!
//! - `state` has [`Endpoint`], the stored and in-memory state for one such peer.
//! - `review` applies the endpoint's status, and composes ours.
//! - `comparison` detects that this server has lost data which the endpoint has, and gets it back.
//! - `repairs` mends damaged or broken streams with the endpoint's history.
//! - `erasures` has the origin of trimmed or deleted deltas erase the copies that it keeps.
//! - `lag` measures how far the endpoint's copies of our streams are behind.
//! - `starts` lets new copies go without old records.
//! - `reads` keeps streams from expiring as idle while they are read at an endpoint.
//!
//! The folder writes the store's open transaction and sends nothing. The caller must have verified
//! the announcements, and must send ours only after that transaction is synced, because they serve
//! as acks. Of the mesh, the folder imports `routing` and `storage`.

mod comparison;
mod erasures;
mod lag;
mod reads;
mod repairs;
mod review;
mod starts;
mod state;

pub(crate) use self::lag::{has_lagging_copy, lagging_streams};
pub(crate) use self::reads::apply_announced_reads;
pub(crate) use self::review::ReviewChanges;
pub(crate) use self::state::Endpoint;
