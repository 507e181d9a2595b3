//! Reading and checking the parts of a request.

pub(crate) mod access;
pub(crate) mod body;
pub(crate) mod encoding;
pub(crate) mod parts;
pub(crate) mod terms;
