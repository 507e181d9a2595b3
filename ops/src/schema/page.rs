//! The envelope of every listing under `/v1/admin`. A client reads a listing one bounded page at a
//! time, and must go on until `next` is null, because a page before the last may be empty.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One page of a listing.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Page<T> {
    pub(crate) items: Vec<T>,
    /// The value to pass as `after` for the next page. Null on the last page.
    pub(crate) next: Option<String>,
}

impl<T> FromIterator<T> for Page<T> {
    /// Makes a listing that has only this page.
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self { items: items.into_iter().collect(), next: None }
    }
}
