//! The replicated data, whichever way it travels.
//!
//! A delta is one atomic write to a stream. The server where it was submitted (its origin) groups
//! deltas into runs and signs them as a batch. The one server that orders the stream (its host)
//! gives each run a placement in the history, and signs commit notices and outcomes. Links, relays
//! and bundles all carry these same types. This folder imports only from `base`.

pub(crate) mod applied;
pub(crate) mod batch;
pub(crate) mod condition;
pub(crate) mod content_type;
pub(crate) mod delta;
pub(crate) mod grant;
pub(crate) mod message;
pub(crate) mod outcome;
pub(crate) mod proof;
pub(crate) mod question;
pub(crate) mod records;
pub(crate) mod run;
pub(crate) mod stream;
