//! Small parts that the rest of the program shares.

pub(crate) mod blocking;
pub(crate) mod failure;
pub(crate) mod home;
pub(crate) mod member_files;
pub(crate) mod memory;
pub(crate) mod output;
pub(crate) mod progress;
pub(crate) mod random;
pub(crate) mod spool;
pub(crate) mod stderr;
pub(crate) mod text;
pub(crate) mod url;
pub(crate) mod user;
