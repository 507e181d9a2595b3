//! The interface to a role log: the external, ordered log in which a cluster keeps its lease, its
//! roster and its in-sync set (the members that have every acknowledged write). Each append is a
//! *page*, which restates all three, so only the newest is ever read.
//!
//! The embedding program implements it, and the cluster's runtime calls it. The cluster's safety
//! rests on two properties: an append succeeds only at the tail that it names, and no confirmed
//! page is replaced by an older one.

use std::pin::Pin;

use tidepost_wire::RolePage;

/// Where a log ended when it was read, as a token that only that log understands. The default
/// stands for a log that does not exist.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LogTail(pub String);

/// The log could not be reached or understood. The text gives the cause and the remedy. An append
/// that ends with this error may have been made, or may still be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RoleLogError(pub String);

/// The future answer of a [`RoleLog`]. It may be dropped at any moment.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T, RoleLogError>> + Send + 'a>>;

/// A log that orders appends and loses none that it has confirmed.
pub trait RoleLog: Send + Sync {
    /// Returns the tail and the newest page, which is no older than any that was confirmed before
    /// the call. An empty log returns the defaults.
    fn read(&self) -> Pending<'_, (LogTail, RolePage)>;

    /// Appends `page` if the log still ends at `tail`, and returns the new tail. It returns `None`,
    /// and appends nothing, if the log ends elsewhere.
    fn append<'a>(&'a self, tail: &'a LogTail, page: &'a RolePage) -> Pending<'a, Option<LogTail>>;
}
