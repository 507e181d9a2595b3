//! The routes under `/v1/admin`.

pub(crate) mod backup;
pub(crate) mod bundles;
pub(crate) mod cluster;
pub(crate) mod invites;
pub(crate) mod key;
pub(crate) mod peers;
pub(crate) mod queue;
pub(crate) mod recovery;
pub(crate) mod retention;
pub(crate) mod status;
pub(crate) mod tokens;
pub(crate) mod verify;
