//! The frames that two peers exchange on a link, which is the one TLS connection between them, and
//! the optional capabilities that they negotiate. Frames carry the types of `data` and `mesh`. No
//! other folder imports from here.

pub(crate) mod capability;
pub(crate) mod frame;
