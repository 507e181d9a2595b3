//! Prints a listing on standard output a page at a time, as a table or with `--json` as one array.
//!
//! A listing may have millions of rows, so no more than a page is ever kept in memory. Cells are
//! escaped, because other servers choose some of their text.

use anyhow::Result;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::output::{line, plain_line, records, tell};

/// A listing that is printed a page at a time, as a table of `N` columns or as one JSON array.
pub(crate) struct Listing<const N: usize> {
    header: [&'static str; N],
    json: bool,
    /// The number of items printed so far.
    rows: usize,
    /// The width of each column. Widths only grow, so that pages line up as far as they can. A
    /// table crate would need all rows at once.
    widths: [usize; N],
}

impl<const N: usize> Listing<N> {
    pub(crate) fn new(header: [&'static str; N], json: bool) -> Self {
        Self { header, json, rows: 0, widths: header.map(str::len) }
    }

    /// Prints the next items. `row` gives an item's cells, and is not called for JSON.
    pub(crate) fn page<T: Serialize>(
        &mut self,
        items: &[T],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        let text = if self.json { self.as_json(items)? } else { self.as_table(items, row) };
        self.rows += items.len();
        records(&text)
    }

    /// The next elements of the array, which the first of all opens.
    fn as_json<T: Serialize>(&self, items: &[T]) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        for (n, item) in (self.rows..).zip(items) {
            text.extend_from_slice(if n == 0 { b"[" } else { b",\n" });
            serde_json::to_writer(&mut text, item)?;
        }
        Ok(text)
    }

    /// The next lines of the table, with the header before the first of all.
    fn as_table<T>(&mut self, items: &[T], row: impl Fn(&T) -> [String; N]) -> Vec<u8> {
        let mut text = Vec::new();
        if items.is_empty() {
            return text;
        }
        let header = (self.rows == 0).then(|| self.header.map(String::from));
        let rows: Vec<_> = header.into_iter().chain(items.iter().map(row)).collect();
        let rows: Vec<_> =
            rows.iter().map(|row| row.each_ref().map(|cell| plain_line(cell))).collect();
        for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            self.widths[column] = self.widths[column].max(cell.width());
        }
        for row in &rows {
            for (cell, width) in row.iter().zip(self.widths) {
                text.extend_from_slice(cell.as_bytes());
                text.resize(text.len() + width - cell.width() + 2, b' ');
            }
            text.truncate(text.trim_ascii_end().len());
            text.push(b'\n');
        }
        text
    }

    /// Closes the JSON array, or writes the message `if_empty` in place of a table with no rows.
    pub(crate) fn finish(self, if_empty: &str) -> Result<()> {
        if self.json {
            return line(if self.rows == 0 { "[]" } else { "]" });
        }
        if self.rows == 0 {
            tell!("{if_empty}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_aligns_its_columns_by_their_width_on_screen() {
        let mut listing = Listing::new(["NAME", "N"], false);
        let table = listing.as_table(&["東京都", "a"], |name| [name.to_string(), "1".into()]);
        assert_eq!(str::from_utf8(&table).unwrap(), "NAME    N\n東京都  1\na       1\n");
    }
}
