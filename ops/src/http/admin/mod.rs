//! The handlers under `/v1/admin`, which the operator's commands call.
//!
//! - `status`, `streams` and `verify` report on the server; `streams` also deletes a local copy.
//! - `peers`, `invites`, `join`, `tokens` and `key` change whom the server trusts and its own key,
//!   and so write `tidepost.toml` or `server.key`.
//! - `links` and `queue` control the connections to other servers and the writes that are queued.
//! - `backup` and `bundles` stream data out as files, and `bundles` takes such a file in.
//! - `recovery` repairs lost or damaged data, and `retention` frees space.
//! - `cluster` changes the membership of a cluster.
//!
//! From the network, `routing` lets only the admin token reach them, so no handler here checks a
//! permission. A route that discards something that the operator names takes `dry_run`, and long
//! listings come in bounded pages. The doc comments of the handlers and of their parameters are
//! published in `/v1/openapi.json`.

pub(crate) mod backup;
pub(crate) mod bundles;
pub(crate) mod cluster;
pub(crate) mod invites;
pub(crate) mod join;
pub(crate) mod key;
pub(crate) mod links;
pub(crate) mod peers;
pub(crate) mod queue;
pub(crate) mod recovery;
pub(crate) mod retention;
pub(crate) mod status;
pub(crate) mod streams;
pub(crate) mod tokens;
pub(crate) mod verify;
