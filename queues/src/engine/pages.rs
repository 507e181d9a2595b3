//! Sorted sets of small entries that are stored many to a row, so that they share the cost of the
//! row's key. Such a row is a *page*, as a leaf of a B-tree is.
//!
//! A page's key is the set's prefix and then its *bound*, above which none of its entries' keys
//! lies. An entry belongs to the first page whose bound is not below its key, so a lookup reads one
//! row. A page that grows too long is split, and one that becomes empty is deleted. To add one
//! entry rewrites its page, so sets are filled in the background and not on the path of a write.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::rows::{Rows, decode_row};
use super::store::Store;
use crate::base::error::{Result, StoreError};
use crate::base::table::Key;

/// The most entries in one page.
const PAGE_ENTRIES: usize = 64;

/// Entries by their keys, which have `N` bytes.
pub(crate) type Entries<P, const N: usize> = BTreeMap<[u8; N], <P as Page<N>>::Value>;

/// The stored form of a page whose entries have keys of `N` bytes.
pub(crate) trait Page<const N: usize>: Serialize + DeserializeOwned {
    type Value;

    /// Packs entries, which are in the order of their keys.
    fn pack(entries: Vec<([u8; N], Self::Value)>) -> Self;

    /// The entries in the order of their keys, or `None` if the page is damaged.
    fn unpack(self) -> Option<Vec<([u8; N], Self::Value)>>;
}

/// One set, which is all the rows under one prefix.
pub(crate) struct Pages<P, const N: usize> {
    prefix: Vec<u8>,
    page: PhantomData<P>,
}

/// A page as it was read.
struct Loaded<V, const N: usize> {
    bound: [u8; N],
    entries: Vec<([u8; N], V)>,
}

impl<P: Page<N>, const N: usize> Pages<P, N> {
    /// The bound of the page that takes the keys above all other pages.
    const LAST_BOUND: [u8; N] = [u8::MAX; N];

    pub(crate) fn under(prefix: Key<P>) -> Self {
        Self { prefix: prefix.into_bytes(), page: PhantomData }
    }

    pub(crate) fn get(&self, rows: &Rows, key: &[u8; N]) -> Result<Option<P::Value>> {
        let page = self.load(rows, key)?;
        Ok(page.entries.into_iter().find(|(found, _)| found == key).map(|(_, value)| value))
    }

    /// Adds entries, in the place of any with the same keys. Each page is rewritten once.
    pub(crate) fn insert(&self, store: &mut Store, mut new: Entries<P, N>) -> Result<()> {
        while let Some((first, _)) = new.first_key_value() {
            let Loaded { bound, entries } = self.load(store, first)?;
            let mut merged: BTreeMap<_, _> = entries.into_iter().collect();
            while let Some(entry) = new.first_entry().filter(|entry| *entry.key() <= bound) {
                let (key, value) = entry.remove_entry();
                merged.insert(key, value);
            }
            self.save(store, bound, merged.into_iter().collect());
        }
        Ok(())
    }

    /// Removes the entries for which `keeps` is false from the page to which `key` belongs. Returns
    /// a key that belongs to the next page, if there can be one.
    pub(crate) fn retain(
        &self,
        store: &mut Store,
        key: &[u8; N],
        mut keeps: impl FnMut(&[u8; N], &P::Value) -> bool,
    ) -> Result<Option<[u8; N]>> {
        let Loaded { bound, mut entries } = self.load(store, key)?;
        let count = entries.len();
        entries.retain(|(key, value)| keeps(key, value));
        if entries.len() < count {
            self.save(store, bound, entries);
        }
        Ok(successor(bound))
    }

    fn row_key(&self, bound: &[u8; N]) -> Key<P> {
        Key::raw(self.prefix.clone()).bytes(bound)
    }

    /// The page to which `key` belongs. Above all stored pages lies an empty one.
    fn load(&self, rows: &Rows, key: &[u8; N]) -> Result<Loaded<P::Value, N>> {
        let keys = self.row_key(key)..Key::raw(self.prefix.clone()).end();
        let mut found = rows.scan_with(keys, 1, |row_key, value| {
            let entries = decode_row::<P>(row_key, value)?.unpack();
            let bound = row_key[self.prefix.len()..].try_into().ok();
            let damaged =
                || StoreError::damaged(format_args!("a page of table {:#04x}", row_key[0]));
            bound.zip(entries).map(|(bound, entries)| Loaded { bound, entries }).ok_or_else(damaged)
        })?;
        Ok(found.pop().unwrap_or(Loaded { bound: Self::LAST_BOUND, entries: Vec::new() }))
    }

    /// Stores the entries of the page with this bound, in several pages of equal length if need be.
    fn save(&self, store: &mut Store, bound: [u8; N], mut entries: Vec<([u8; N], P::Value)>) {
        if entries.is_empty() {
            store.delete(self.row_key(&bound));
            return;
        }
        for pages_left in (2..=entries.len().div_ceil(PAGE_ENTRIES)).rev() {
            let lower: Vec<_> = entries.drain(..entries.len() / pages_left).collect();
            let (last_key, _) = &lower[lower.len() - 1];
            store.put(self.row_key(last_key), &P::pack(lower));
        }
        assert!(entries.len() <= PAGE_ENTRIES, "a page that is too long is split");
        store.put(self.row_key(&bound), &P::pack(entries));
    }
}

/// The next key in order, unless this is the highest.
fn successor<const N: usize>(mut key: [u8; N]) -> Option<[u8; N]> {
    let last_below_max = key.iter().rposition(|byte| *byte < u8::MAX)?;
    key[last_below_max] += 1;
    key[last_below_max + 1..].fill(0);
    Some(key)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde::Deserialize;

    use super::*;
    use crate::base::table::Table;
    use crate::engine::testing::NullDisk;

    #[derive(Serialize, Deserialize)]
    struct Numbers(Vec<([u8; 2], u32)>);

    impl Page<2> for Numbers {
        type Value = u32;

        fn pack(entries: Vec<([u8; 2], u32)>) -> Self {
            assert!(entries.len() <= PAGE_ENTRIES && entries.is_sorted());
            Self(entries)
        }

        fn unpack(self) -> Option<Vec<([u8; 2], u32)>> {
            Some(self.0)
        }
    }

    #[test]
    fn a_set_agrees_with_a_map_after_random_inserts_and_removals() {
        for seed in 0..8 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut store = Store::open(Arc::new(NullDisk), &"north".parse().unwrap()).unwrap();
            let set =
                |number| Pages::<Numbers, 2>::under(Key::new(Table::PackedKeys).number(number));
            let neighbour = BTreeMap::from([([0, 0], 1)]);
            set(2).insert(&mut store, neighbour).unwrap();
            // The keys lie at both ends of their range, where the bounds carry and overflow.
            let key_of = |number: i16| number.to_be_bytes();
            let mut model = BTreeMap::new();
            for _ in 0..10 {
                let new: BTreeMap<_, _> = (0..rng.u32(..300))
                    .map(|_| (key_of(rng.i16(-300..300)), rng.u32(..100)))
                    .collect();
                model.extend(new.clone());
                set(1).insert(&mut store, new).unwrap();

                let lowest_kept = rng.u32(..130);
                model.retain(|_, value| *value >= lowest_kept);
                let mut next = Some([0; 2]);
                while let Some(key) = next {
                    next =
                        set(1).retain(&mut store, &key, |_, value| *value >= lowest_kept).unwrap();
                }
                for key in (-300..300).step_by(7).map(key_of) {
                    assert_eq!(set(1).get(&store, &key).unwrap(), model.get(&key).copied());
                }
            }
            assert_eq!(set(2).get(&store, &[0, 0]).unwrap(), Some(1));
        }
    }
}
