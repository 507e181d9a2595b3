//! The names of the files that a member of a cluster has beside those of a server.

pub(crate) const KEY: &str = "cluster.key";
pub(crate) const SEAT: &str = "cluster.seat";
pub(crate) const WRITTEN: &str = "cluster.written";
pub(crate) const ROLES_TOKEN: &str = "roles.token";
pub(crate) const ROLES_CA: &str = "roles-ca.pem";
pub(crate) const NAMES: [&str; 5] = [KEY, SEAT, WRITTEN, ROLES_TOKEN, ROLES_CA];
pub(crate) const SECRETS: [&str; 2] = [KEY, ROLES_TOKEN];
