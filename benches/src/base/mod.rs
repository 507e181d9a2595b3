//! What every benchmark shares: the records that it writes, the disk under the servers, and the
//! formatting of results. Nothing here starts a server or imports another folder.

pub(crate) mod disk;
pub(crate) mod records;
pub(crate) mod report;
