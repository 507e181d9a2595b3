//! Which servers this one may talk to, beyond what its configuration says: the keys that it has
//! learned, its invites, and the links that an operator keeps closed. These tables are written
//! through `TrustTables`.

pub(crate) mod held_links;
pub(crate) mod invites;
pub(crate) mod keys;
