//! The parts of an answer that many routes share: errors, JSON bodies, entity tags and the headers
//! for browsers. This is the lowest folder of the API, and knows no handler and no open server.

pub(crate) mod browser;
pub(crate) mod etag;
pub(crate) mod json;
pub(crate) mod problem;
