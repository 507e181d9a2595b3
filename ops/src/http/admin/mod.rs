//! The routes under `/v1/admin`, one for each thing that a command can ask of a server.
//!
//! `routing` lets only the admin token reach them, so no handler here checks a grant. A route that
//! discards something takes `dry_run`, and a listing comes in bounded pages. The doc comments of
//! the handlers and of their parameters are published in `/v1/openapi.json`.

pub(crate) mod backup;
pub(crate) mod bundles;
pub(crate) mod cluster;
pub(crate) mod invites;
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
