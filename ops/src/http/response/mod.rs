//! The parts of an HTTP answer that many routes share.
//!
//! - `problem` has the error of every handler, and maps each failure to a status.
//! - `json` builds JSON answers, and `etag` the entity tag of a read.
//! - `browser` has the CORS and protective headers.
//!
//! These only build values, and do no I/O. Clients act on the statuses and headers, so they are
//! part of the API and must stay as docs/http.md gives them. This folder imports no other folder of
//! `http`.

pub(crate) mod browser;
pub(crate) mod etag;
pub(crate) mod json;
pub(crate) mod problem;
