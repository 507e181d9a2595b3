//! Rows as they are once some changes have been made to them.

use std::iter;

use super::error::Result;

/// Both must rise by key. A change with no value deletes its row. An error among the rows comes before any change
/// that could lie beyond it.
pub(crate) fn overlay<K: Ord, V>(
    rows: impl Iterator<Item = Result<(K, V)>>,
    changes: impl IntoIterator<Item = (K, Option<V>)>,
) -> impl Iterator<Item = Result<(K, V)>> {
    let (mut rows, mut changes) = (rows.peekable(), changes.into_iter().peekable());
    iter::from_fn(move || {
        while let Some((key, value)) =
            changes.next_if(|(key, _)| rows.peek().is_none_or(|row| row.as_ref().is_ok_and(|(next, _)| key <= next)))
        {
            rows.next_if(|row| row.as_ref().is_ok_and(|(next, _)| *next == key));
            if let Some(value) = value {
                return Some(Ok((key, value)));
            }
        }
        rows.next()
    })
}
