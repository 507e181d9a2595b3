//! The storage's files and index on the operating system.
//!
//! - `files` is a real directory, and `placement` and `watch` see that it stays where it is.
//! - `index` is fjall, and `index_checksums` guards what fjall reads without checking.
//! - `evidence` keeps copies of damaged files, and `lock` keeps other processes out.
//!
//! The folder imports only `base`, and knows nothing of what the files hold.

pub(crate) mod evidence;
pub(crate) mod files;
pub(crate) mod index;
mod index_checksums;
pub(crate) mod lock;
mod placement;
mod watch;
