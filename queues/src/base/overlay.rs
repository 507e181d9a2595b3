//! Merges pending changes into a sorted sequence of rows.
//!
//! Scans use this to show writes that have not reached the disk or the database yet. It is a pure
//! iterator adapter, and reads only as far into its inputs as its output is read.

use std::iter;

use super::error::Result;

/// The `rows` as they are after `changes`. Both inputs must be sorted by key, with no key twice.
///
/// A change with no value deletes its row. An error among the rows is returned before any change
/// that could lie beyond it, because the key of the unreadable row is unknown.
pub(crate) fn overlay<K: Ord, V>(
    rows: impl Iterator<Item = Result<(K, V)>>,
    changes: impl IntoIterator<Item = (K, Option<V>)>,
) -> impl Iterator<Item = Result<(K, V)>> {
    let mut rows = rows.peekable();
    let mut changes = changes.into_iter().peekable();
    iter::from_fn(move || {
        loop {
            let change = changes.next_if(|(key, _)| match rows.peek() {
                None => true,
                Some(Ok((row_key, _))) => key <= row_key,
                Some(Err(_)) => false,
            });
            let Some((key, value)) = change else { return rows.next() };
            // The change replaces or deletes the row with the same key.
            rows.next_if(|row| row.as_ref().is_ok_and(|(row_key, _)| *row_key == key));
            if let Some(value) = value {
                return Some(Ok((key, value)));
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::StoreError;

    fn merged(rows: &[(u8, char)], changes: &[(u8, Option<char>)]) -> Vec<(u8, char)> {
        let rows = rows.iter().copied().map(Ok);
        overlay(rows, changes.iter().copied()).map(Result::unwrap).collect()
    }

    #[test]
    fn changes_insert_replace_and_delete_in_key_order() {
        let rows = [(2, 'a'), (4, 'b'), (6, 'c'), (7, 'd')];
        let changes =
            [(1, Some('w')), (2, None), (4, Some('x')), (5, Some('y')), (6, None), (9, Some('z'))];
        assert_eq!(merged(&rows, &changes), [(1, 'w'), (4, 'x'), (5, 'y'), (7, 'd'), (9, 'z')]);
    }

    #[test]
    fn deleting_an_absent_row_leaves_its_neighbours() {
        assert_eq!(merged(&[(2, 'a')], &[(1, None), (3, None)]), [(2, 'a')]);
        assert_eq!(merged(&[], &[(1, None), (3, Some('x'))]), [(3, 'x')]);
    }

    #[test]
    fn an_unreadable_row_is_reported_before_later_changes() {
        let rows = [Ok((2, 'a')), Err(StoreError::damaged("a row"))];
        let all = overlay(rows.into_iter(), [(1, Some('x')), (3, Some('y'))]);
        let all: Vec<_> = all.map(Result::ok).collect();
        assert_eq!(all, [Some((1, 'x')), Some((2, 'a')), None, Some((3, 'y'))]);
    }
}
