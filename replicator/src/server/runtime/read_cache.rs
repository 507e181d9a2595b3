//! What readers can be given without a turn of the engine, which runs the protocol.
//!
//! The cache keeps the [`Head`] (where a stream stands) of the streams that were read last, each
//! with its newest records if those are few. It also has a view of the disk for all other reads.
//!
//! A cached head is always the one that the engine would give, because the engine drops it before
//! any commit that changes it is written. A reader first *reserves* the stream's place, and then
//! asks the engine. Its answer is kept only if nothing has dropped that reservation meanwhile.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepost_queues::{Commit, Rows, head_key};
use tidepost_wire::StreamRef;

use crate::api::{Head, StoredDelta};

/// The most memory for one generation of entries. There are two.
const GENERATION_BYTES: usize = 4 << 20;
/// The most memory for the records of one stream.
const RECORDS_BYTES: usize = 32 << 10;
/// Roughly the memory of an entry without its records.
const ENTRY_BYTES: usize = size_of::<Head>() + 512;

/// The cache, which the engine and the node's handles share.
#[derive(Clone, Default)]
pub(super) struct ReadCache(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    /// It is `None` while the data is not open, and then there are no entries.
    view: Option<Rows>,
    /// The entries that have been used since the generations last changed, by `head_key`.
    young: HashMap<Vec<u8>, Entry>,
    /// The entries that go at the next change of generations. No key is also in `young`.
    old: HashMap<Vec<u8>, Entry>,
    /// The memory of all that has entered `young`, including what has been dropped since.
    young_bytes: usize,
    reservations: u64,
}

enum Entry {
    Reserved(u64),
    Known(Arc<Head>),
}

/// The right to cache the head that the engine gives to a query which is made after this.
#[derive(Debug)]
pub(super) struct Reservation {
    key: Vec<u8>,
    number: u64,
}

impl Entry {
    fn bytes(&self) -> usize {
        match self {
            Self::Reserved(_) => ENTRY_BYTES,
            Self::Known(head) => ENTRY_BYTES + bytes_of(&head.newest),
        }
    }
}

fn bytes_of(deltas: &[StoredDelta]) -> usize {
    deltas.iter().map(StoredDelta::memory_bytes).sum()
}

impl Contents {
    /// Finds an entry, and keeps it for another generation.
    fn get(&mut self, key: &[u8]) -> Option<&Entry> {
        if let Some((key, entry)) = self.old.remove_entry(key) {
            self.insert(key, entry);
        }
        self.young.get(key)
    }

    fn insert(&mut self, key: Vec<u8>, entry: Entry) {
        self.young_bytes += entry.bytes();
        if self.young_bytes > GENERATION_BYTES {
            self.young.remove(&key);
            self.old = mem::take(&mut self.young);
            self.young_bytes = entry.bytes();
        }
        self.young.insert(key, entry);
    }

    fn clear(&mut self) {
        self.young.clear();
        self.old.clear();
        self.young_bytes = 0;
    }
}

/// For readers.
impl ReadCache {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A view of the disk, unless the data is not open.
    pub(super) fn view(&self) -> Option<Rows> {
        self.contents().view.as_ref().map(Rows::view)
    }

    /// The stream's committed head, or else a reservation for it.
    pub(super) fn head(&self, stream: &StreamRef) -> Result<Arc<Head>, Reservation> {
        let key = head_key(stream);
        let mut contents = self.contents();
        let number = match contents.get(&key) {
            Some(Entry::Known(head)) => return Ok(head.clone()),
            Some(Entry::Reserved(number)) => *number,
            None => {
                contents.reservations += 1;
                let number = contents.reservations;
                if contents.view.is_some() {
                    contents.insert(key.clone(), Entry::Reserved(number));
                }
                number
            }
        };
        Err(Reservation { key, number })
    }

    /// Keeps a head that is on disk, unless its stream has changed since the reservation.
    pub(super) fn fill(&self, Reservation { key, number }: Reservation, head: &Head) {
        let mut contents = self.contents();
        if matches!(contents.get(&key), Some(Entry::Reserved(ours)) if *ours == number) {
            contents.insert(key, Entry::Known(Arc::new(head.clone())));
        }
    }

    /// Keeps `deltas`, which have been read up to `head`, if they are the newest and are few.
    pub(super) fn keep_newest(&self, head: &Head, deltas: &[StoredDelta]) {
        let end = head.committed.mark;
        if deltas.last().is_none_or(|last| last.last_version() != end.place.version)
            || !head.tentative.is_empty()
            || bytes_of(deltas) > RECORDS_BYTES
        {
            return;
        }
        let newest = deltas.iter().map(StoredDelta::copied).collect();
        let key = head_key(&head.stream);
        let mut contents = self.contents();
        if let Some(Entry::Known(known)) = contents.get(&key)
            && known.committed.mark == end
            && known.missing == head.missing
            && known.newest.len() < deltas.len()
        {
            let head = Head { newest, ..Head::clone(known) };
            contents.insert(key, Entry::Known(Arc::new(head)));
        }
    }
}

/// For the engine.
impl ReadCache {
    /// Serves data that has just been opened, until the result is dropped.
    pub(super) fn open(&self, rows: &Rows) -> Serving {
        self.contents().view = Some(rows.view());
        Serving(self.clone())
    }

    /// Drops all heads, because something has changed that any of them may show.
    pub(super) fn clear(&self) {
        self.contents().clear();
    }

    /// Drops the heads that a commit changes. This must be called before the commit is written.
    pub(super) fn drop_changed(&self, commit: &Commit) {
        let mut contents = self.contents();
        if contents.young.is_empty() && contents.old.is_empty() {
            return;
        }
        let Some(keys) = commit.changed_heads() else { return contents.clear() };
        for key in keys {
            contents.young.remove(key);
            contents.old.remove(key);
        }
    }
}

/// Empties the cache when the engine ends, even by a panic. The data must be free to be opened
/// again, and may be different then.
pub(super) struct Serving(ReadCache);

impl Drop for Serving {
    fn drop(&mut self) {
        let mut contents = self.0.contents();
        contents.view = None;
        contents.clear();
    }
}

#[cfg(test)]
mod tests {
    use tidepost_queues::{LocalDisk, Store};
    use tidepost_wire::StreamState;

    use super::*;

    /// An open cache, and the store that it is for.
    struct Fixture {
        cache: ReadCache,
        serving: Option<Serving>,
        store: Store,
        _dir: tempfile::TempDir,
    }

    impl Fixture {
        fn new() -> Self {
            let dir = tempfile::tempdir().unwrap();
            let disk = Arc::new(LocalDisk::open(&dir.path().join("data")).unwrap());
            let store = Store::open(disk, &"north".parse().unwrap()).unwrap();
            let cache = ReadCache::default();
            Self { serving: Some(cache.open(&store)), cache, store, _dir: dir }
        }

        fn reserve(&self, name: &str) -> Reservation {
            self.cache.head(&stream(name)).expect_err("the head is not cached")
        }

        fn fill(&self, reservation: Reservation, name: &str) {
            self.cache
                .fill(reservation, &Head::of(stream(name), StreamState::start(&stream(name))));
        }

        fn has(&self, name: &str) -> bool {
            self.cache.head(&stream(name)).is_ok()
        }

        fn commit_change_of(&mut self, name: &str) {
            let state = StreamState::start(&stream(name));
            self.store.history().set_stream_state(stream(name), state, 0).unwrap();
            self.cache.drop_changed(&self.store.take_commit().unwrap());
        }
    }

    fn stream(name: &str) -> StreamRef {
        format!("{name}@north").parse().unwrap()
    }

    #[test]
    fn a_commit_drops_only_the_heads_that_it_changes_and_the_end_of_the_engine_drops_all() {
        let mut fixture = Fixture::new();
        for name in ["a", "b"] {
            fixture.fill(fixture.reserve(name), name);
        }
        fixture.commit_change_of("a");
        assert_eq!([fixture.has("a"), fixture.has("b")], [false, true]);
        fixture.serving = None;
        fixture.fill(fixture.reserve("b"), "b");
        assert!(!fixture.has("b") && fixture.cache.view().is_none());
    }

    #[test]
    fn a_head_that_was_asked_for_before_a_change_is_not_kept_after_it() {
        let mut fixture = Fixture::new();
        let early = fixture.reserve("a");
        fixture.commit_change_of("a");
        let late = fixture.reserve("a");
        fixture.fill(early, "a");
        assert!(!fixture.has("a"));
        fixture.fill(late, "a");
        assert!(fixture.has("a"));
    }

    #[test]
    fn a_head_that_is_in_use_stays_while_others_make_way() {
        let fixture = Fixture::new();
        for name in ["used", "unused"] {
            fixture.fill(fixture.reserve(name), name);
        }
        for n in 0..2 * GENERATION_BYTES / ENTRY_BYTES {
            fixture.reserve(&format!("s{n}"));
            assert!(fixture.has("used"));
        }
        assert!(!fixture.has("unused"));
    }
}
