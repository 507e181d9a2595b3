//! What several commands share: flags, prompts, signals, files, and requests that more than one of
//! them makes. Nothing here imports a command, so every command's folder may import from here.

pub(super) mod cells;
pub(super) mod files;
pub(super) mod flags;
pub(super) mod follow;
pub(super) mod interruption;
pub(super) mod prompt;
pub(super) mod records;
pub(super) mod status;
pub(super) mod verification;
pub(super) mod writes;
