//! The replicated data, which is the same on a direct connection, through a relay or in a file.
//!
//! A delta is one atomic write to a stream. The server where it was submitted, its origin, sends it
//! to the one server that orders the stream, its host. Other servers copy the host's history.
//!
//! - `delta`, `records`, `condition` and `content_type` define one write.
//! - `run` groups consecutive deltas for one stream, and `batch` puts runs under the origin's
//!   signature.
//! - `applied` and `stream` give a run its place in a stream's history, and compute the hash chain.
//! - `outcome` has the host's decision on each delta, and `proof` its signatures.
//! - `erasure` tells an origin which of its deltas have been trimmed or deleted.
//! - `grant` says what a peer may read and write.
//! - `revocation` records the access and the records that an operator has taken away.
//! - `message` is the unit that is sent and acked, and `question` has the requests for lost data.
//!
//! Every server must compute the same hashes from the same deltas, so what is hashed or signed
//! never changes. The folder does no I/O, and imports only from `base`.

pub(crate) mod applied;
pub(crate) mod batch;
pub(crate) mod condition;
pub(crate) mod content_type;
pub(crate) mod delta;
pub(crate) mod erasure;
pub(crate) mod grant;
pub(crate) mod message;
pub(crate) mod outcome;
pub(crate) mod proof;
pub(crate) mod question;
pub(crate) mod records;
pub(crate) mod revocation;
pub(crate) mod run;
pub(crate) mod stream;
