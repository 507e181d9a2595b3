//! Where a role's records are kept.

use std::pin::Pin;

use tidepost_wire::RolePage;

/// Where a log ended when it was read, in that log's own words. The default stands for a log that does not exist.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LogTail(pub String);

/// The log could not be reached or understood. It gives the cause and the remedy. An append that ends so may have been
/// made, or may still be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RoleLogError(pub String);

/// An answer from a [`RoleLog`]. It may be dropped at any moment.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T, RoleLogError>> + Send + 'a>>;

/// A log that orders appends and loses none that it has confirmed.
pub trait RoleLog: Send + Sync {
    /// The newest page, which is no older than any that was confirmed before the call. An empty log gives the default.
    fn read(&self) -> Pending<'_, (LogTail, RolePage)>;

    /// Appends if the log still ends at `tail`, and gives its new end. `None` means that it does not end there.
    fn append<'a>(&'a self, tail: &'a LogTail, page: &'a RolePage) -> Pending<'a, Option<LogTail>>;
}
