//! What several commands share.

pub(super) mod files;
pub(super) mod follow;
pub(super) mod interruption;
