//! The names of the files that a member of a cluster (one server on several machines) has in its
//! directory, beside those of any server. `cluster::files` reads and writes them. They are named
//! here so that `home` can keep them private, and can stop a command from writing over them.

/// The private key with which the members prove to each other that they are members.
pub(crate) const KEY: &str = "cluster.key";
/// The keys that have replaced that one, each after a member was removed.
pub(crate) const LATER_KEYS: &str = "cluster.keys";
/// A random number that tells this directory from another that joins under the same name.
pub(crate) const SEAT: &str = "cluster.seat";
/// A hash of each file that the members share (the server's key, admin token and configuration) as
/// the cluster last wrote it, which reveals a local edit.
pub(crate) const WRITTEN: &str = "cluster.written";
/// The credential for the role log, the external store that elects the coordinator.
pub(crate) const ROLES_TOKEN: &str = "roles.token";
/// The certificate authority that is trusted for the role log.
pub(crate) const ROLES_CA: &str = "roles-ca.pem";
/// All of a member's own files.
pub(crate) const NAMES: [&str; 6] = [KEY, LATER_KEYS, SEAT, WRITTEN, ROLES_TOKEN, ROLES_CA];
/// The member's files that no other user may read.
pub(crate) const SECRETS: [&str; 3] = [KEY, LATER_KEYS, ROLES_TOKEN];
