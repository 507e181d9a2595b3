//! The parts of a response that all routes share.

pub(crate) mod browser;
pub(crate) mod etag;
pub(crate) mod json;
pub(crate) mod problem;
