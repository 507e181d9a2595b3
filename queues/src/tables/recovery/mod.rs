//! What a server stores while it gets lost data back from its peers, so that a restart resumes the
//! recovery. These tables are written through `RecoveryTables`.

pub(crate) mod progress;
