//! A random scenario for the storage alone, with no server on top: transactions, background work,
//! crashes in the middle of either, a full disk, and flipped bits.
//!
//! The storage is compared with a plain model. It must keep every synced transaction, wipe erased
//! records from every file in time, take little more space than is live, and let one flipped bit
//! harm at most the payloads that lie there.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tidepost_queues::{
    Address, Arena, CheckCursor, Disk, Effort, FileName, Files, Payload, Purpose, Released,
    Rollback, Snapshot, Storage, StoreError, Transaction, unless_damaged,
};

use crate::base::contents::Contents;
use crate::base::disk::{SIZES, parts};
use crate::base::files::SimFiles;
use crate::base::sabotage::Sabotage;
use crate::checker::promise;

/// The size of the random mark with which each payload begins.
const MARK_BYTES: usize = 12;
/// The purpose of each arena's payloads.
const PURPOSES: [Purpose; 3] = [Purpose::History, Purpose::Sent, Purpose::Relayed];
/// The time within which an erasure must be complete. The protocol needs the rest of 30 s.
const ERASED_WITHIN: Duration = Duration::from_secs(20);
/// The time between two steps of background work.
const TICK: Duration = Duration::from_millis(500);

struct Scenario {
    rng: Rng,
    files: SimFiles,
    storage: Arc<Storage>,
    now: Duration,
    /// All that has been committed.
    model: Contents,
    /// The address of each arena's next payload.
    next: [Address; PURPOSES.len()],
    /// The marks of the payloads that have been released since an erasure was last asked for.
    released: Vec<Bytes>,
    /// The marks of the payloads that an erasure has been asked for.
    erased: Vec<Bytes>,
    /// A snapshot that is being read, and what it must show.
    snapshot: Option<(Snapshot, Contents)>,
}

/// Runs the scenario with this seed, and panics at the first broken promise.
pub fn random_storage(seed: u64, sabotage: Option<Sabotage>) {
    let mut rng = Rng::with_seed(seed);
    let files = SimFiles::default();
    files.set_lacks_holes(rng.u8(..4) == 0);
    let storage = Arc::new(Storage::create(parts(&files, false, rng.u64(..))).unwrap());
    files.set_sabotage(sabotage);
    let mut scenario = Scenario {
        rng,
        files,
        storage,
        now: Duration::ZERO,
        model: Contents::default(),
        next: [1, 2, 3].map(|arena| Address { arena: Arena(arena), offset: 0 }),
        released: Vec::new(),
        erased: Vec::new(),
        snapshot: None,
    };
    for _ in 0..scenario.rng.usize(100..600) {
        scenario.step();
    }
    scenario.check_erasure();
    scenario.check_level();
    scenario.restart(true, None);
}

/// Unwraps a result that no fault of the moment can explain.
fn sound<T>(result: tidepost_queues::Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("promise 4 is broken: the storage fails: {error}"))
}

impl Scenario {
    fn step(&mut self) {
        match self.rng.u8(..100) {
            0..55 => {
                let transaction = self.transaction();
                self.commit(&transaction);
            }
            55..60 => self.commit_many_small(),
            60..80 => {
                self.now += Duration::from_millis(self.rng.u64(..3000));
                sound(self.storage.maintain(self.now));
            }
            80..88 => self.crash(),
            88..90 => self.fill(),
            90..92 => self.flip_a_bit(),
            92 => self.files.rot_index(&mut self.rng),
            93 => self.rot_checkpoint(),
            94..96 => self.take_or_check_snapshot(),
            96 => self.check_erasure(),
            97 => sound(self.storage.settle(Effort::Compress)),
            _ => self.check_reads(),
        }
    }

    /// A payload that begins with a unique mark, and is either random or repetitive.
    fn payload(&mut self, most_bytes: usize) -> Bytes {
        let mut bytes = vec![0; MARK_BYTES + self.rng.usize(..most_bytes)];
        self.rng.fill(&mut bytes);
        if self.rng.bool() {
            for (at, byte) in bytes.iter_mut().enumerate().skip(MARK_BYTES) {
                *byte = b'a' + (at % 7) as u8;
            }
        }
        bytes.into()
    }

    fn add_payload(&mut self, transaction: &mut Transaction, most_bytes: usize) {
        let arena = self.rng.usize(..PURPOSES.len());
        let bytes = self.payload(most_bytes);
        let start = self.next[arena];
        self.next[arena] = start.plus(bytes.len() as u64);
        transaction.payloads.insert(start, Payload { purpose: PURPOSES[arena], bytes });
    }

    /// Releases some live payloads that are next to each other.
    fn add_releases(&mut self, transaction: &mut Transaction, most: usize) {
        let skipped = self.rng.usize(..=self.model.payloads.len());
        for (start, bytes) in self.model.payloads.iter().skip(skipped).take(self.rng.usize(..=most))
        {
            let length = bytes.len() as u64;
            transaction.release(Released { start: *start, length, has_records: true });
        }
    }

    fn transaction(&mut self) -> Transaction {
        let mut transaction = Transaction::default();
        for _ in 0..self.rng.usize(..12) {
            let key = vec![self.rng.u8(1..4), self.rng.u8(..60)];
            let value = (self.rng.u8(..3) > 0).then(|| self.payload(300));
            transaction.rows.insert(key, value);
        }
        let most_bytes = [100, 100, 3000, 40_000][self.rng.usize(..4)];
        for _ in 0..self.rng.usize(..4) {
            self.add_payload(&mut transaction, most_bytes);
        }
        let most = if self.model.payloads.len() > 300 { 40 } else { 3 };
        self.add_releases(&mut transaction, most);
        transaction.erases = self.rng.u8(..25) == 0;
        transaction
    }

    /// Commits enough small transactions for the log to ask for a file of zeros.
    fn commit_many_small(&mut self) {
        for _ in 0..self.rng.usize(..100) {
            let mut transaction = Transaction::default();
            self.add_payload(&mut transaction, 50);
            self.add_releases(&mut transaction, 1);
            self.commit(&transaction);
        }
    }

    fn commit(&mut self, transaction: &Transaction) {
        sound(self.storage.commit(transaction));
        self.note_committed(transaction);
    }

    fn note_committed(&mut self, transaction: &Transaction) {
        for released in &transaction.released {
            let payloads = self.model.payloads.range(released.start.range(released.length));
            self.released.extend(payloads.map(|(_, bytes)| bytes.slice(..MARK_BYTES)));
        }
        if transaction.erases {
            self.erased.append(&mut self.released);
        }
        self.model.apply(transaction);
    }

    /// Ends the process in the middle of a commit or of some background work.
    fn crash(&mut self) {
        let transaction = self.transaction();
        let is_committing = self.rng.bool();
        let most_writes = if is_committing { 6 } else { 40 };
        self.files.fail_after_writes(Some(self.rng.u32(..most_writes)));
        let mut unfinished = None;
        if !is_committing {
            let effort = [Effort::Erase, Effort::Reclaim, Effort::Compress][self.rng.usize(..3)];
            let _ = self.storage.settle(effort);
        } else if self.storage.commit(&transaction).is_ok() {
            self.note_committed(&transaction);
        } else {
            unfinished = Some(&transaction);
        }
        let is_power_cut = self.rng.u8(..4) > 0;
        self.restart(is_power_cut, unfinished);
    }

    /// Opens the storage again, and requires that it has all that was committed, with or without
    /// the `unfinished` transaction. Some openings crash too.
    fn restart(&mut self, is_power_cut: bool, unfinished: Option<&Transaction>) {
        self.snapshot = None;
        let refuse =
            |rollback: &Rollback| panic!("promise 1 is broken: a start finds {rollback:?}");
        if is_power_cut {
            self.files.cut_power(&mut self.rng);
        }
        if self.rng.u8(..4) == 0 {
            self.files.fail_after_writes(Some(self.rng.u32(..4)));
            let _ = Storage::open(parts(&self.files, false, self.rng.u64(..)), &refuse);
        }
        self.files.fail_after_writes(None);
        let opened = Storage::open(parts(&self.files, false, self.rng.u64(..)), &refuse);
        self.storage = Arc::new(sound(opened));
        let found = sound(Contents::of(&self.storage));
        if let Some(unfinished) = unfinished.filter(|_| found != self.model) {
            self.note_committed(unfinished);
        }
        promise!(1, found == self.model, "the storage has started with other data than was synced");
    }

    /// Lets another program take every free byte. Releasing payloads must then work and free their
    /// space, and a transaction that finds no room must lose nothing.
    fn fill(&mut self) {
        self.snapshot = None;
        // The storage gets the time to make its reserve, and to mend its index.
        sound(Contents::of(&self.storage));
        sound(self.storage.maintain(self.now));
        self.files.set_free_bytes(Some(0));
        for _ in 0..self.rng.usize(..20) {
            let mut transaction = Transaction { erases: true, ..Transaction::default() };
            self.add_releases(&mut transaction, 30);
            self.commit(&transaction);
            sound(self.storage.maintain(self.now));
        }
        let mut unfinished = None;
        for _ in 0..self.rng.usize(..30) {
            let transaction = self.transaction();
            if self.rng.bool() {
                // The other program also takes what the reserve has given up.
                self.files.set_free_bytes(Some(0));
                let _ = self.storage.flush();
            }
            let _ = self.storage.maintain(self.now);
            if self.storage.commit(&transaction).is_err() {
                unfinished = Some(transaction);
                break;
            }
            self.note_committed(&transaction);
        }
        if unfinished.is_some() {
            // The storage must open although nothing can be written.
            self.files.set_free_bytes(Some(0));
            self.restart(false, unfinished.as_ref());
        }
        if self.rng.bool() {
            // A damaged index must be rebuilt too.
            self.files.rot_index(&mut self.rng);
            self.files.set_free_bytes(Some(0));
            self.check_reads();
        }
        self.files.set_free_bytes(None);
    }

    /// Flips one bit of a file that `is_wanted`, if there is one.
    fn flip_in(&mut self, is_wanted: impl Fn(FileName) -> bool) {
        let mut files = self.files.list().unwrap();
        files.retain(|(name, size)| is_wanted(*name) && size.length > 0);
        let Some((name, size)) = self.rng.choice(files) else { return };
        let at = self.rng.usize(..size.length as usize);
        let bit = 1 << self.rng.u8(..8);
        self.files.alter(name, |bytes| bytes[at] ^= bit);
    }

    /// Flips a bit in the log or in a segment while the process is down. No row may be lost, and no
    /// bytes of payloads but those in one block.
    fn flip_a_bit(&mut self) {
        /// One byte in this many of a harmed payload is read alone.
        const SAMPLE_BYTES: usize = 64;
        self.snapshot = None;
        // Only a later record shows that the last one was acknowledged and not torn.
        self.commit(&Transaction::default());
        self.flip_in(|name| matches!(name, FileName::Log(_) | FileName::Segment(_)));
        let refuse =
            |rollback: &Rollback| panic!("promise 1 is broken: one bit costs {rollback:?}");
        let opened = Storage::open(parts(&self.files, false, self.rng.u64(..)), &refuse);
        self.storage = Arc::new(sound(opened));
        let mut harmed = Transaction::default();
        let mut unreadable = Vec::new();
        for (start, bytes) in &self.model.payloads {
            let is_sound = |range: Range<usize>| {
                let read = self.storage.read(start.plus(range.start as u64), range.len() as u64);
                sound(unless_damaged(read)).is_some_and(|read| read == bytes[range])
            };
            if !is_sound(0..bytes.len()) {
                let length = bytes.len() as u64;
                harmed.release(Released { start: *start, length, has_records: true });
                // Cleaning may put parts of many payloads in one block, so only those parts count.
                let samples = (0..bytes.len()).step_by(SAMPLE_BYTES);
                let bad = samples.filter(|at| !is_sound(*at..at + 1)).count();
                unreadable.push((bad.saturating_sub(1) * SAMPLE_BYTES) as u64);
            }
        }
        let total: u64 = unreadable.iter().sum();
        promise!(4, total <= SIZES.file_bytes / 4, "one bit has harmed {unreadable:?}");
        self.commit(&harmed);
        sound(self.storage.flush());
        self.restart(false, None);
    }

    /// Flips a bit in the checkpoint, and has a scrub find it. The index must then be rebuildable.
    fn rot_checkpoint(&mut self) {
        // The index must be sound meanwhile, since each is mended from the other.
        sound(Contents::of(&self.storage));
        self.files.end_index_rot();
        // A full disk may have left a save unfinished, which only a later scrub would read.
        sound(self.storage.maintain(self.now));
        self.flip_in(|name| matches!(name, FileName::Checkpoint(_)));
        let mut cursor = CheckCursor::default();
        while !cursor.is_done() {
            sound(self.storage.check_some(&mut cursor));
        }
        sound(self.storage.settle(Effort::Routine));
        self.files.rot_index(&mut self.rng);
        self.check_reads();
    }

    fn take_or_check_snapshot(&mut self) {
        let Some((mut snapshot, expected)) = self.snapshot.take() else {
            let snapshot = sound(Snapshot::of(self.storage.clone()));
            self.snapshot = Some((snapshot, self.model.clone()));
            return;
        };
        match Contents::read(&mut snapshot) {
            // The index has rotted, or has been rebuilt, since the snapshot began.
            Err(StoreError::Closed | StoreError::Damaged(_)) => {}
            found => promise!(4, sound(found) == expected, "a snapshot shows another moment"),
        }
    }

    /// Requires that lookups, scans and reads of parts of payloads agree with the model.
    fn check_reads(&mut self) {
        for table in 1..4 {
            let from = [table, self.rng.u8(..60)];
            let limit = self.rng.usize(1..70);
            let found = sound(self.storage.scan(&from[..]..&[table + 1][..], limit));
            let expected = self.model.rows.range(from.to_vec()..vec![table + 1]).take(limit);
            promise!(
                4,
                found.iter().map(|(key, value)| (key, value)).eq(expected),
                "a scan is wrong"
            );
            let row = sound(self.storage.get(&from));
            promise!(4, row.as_ref() == self.model.rows.get(&from[..]), "a lookup is wrong");
        }
        for (start, bytes) in &self.model.payloads {
            let skip = self.rng.usize(..bytes.len());
            let length = (bytes.len() - skip) as u64;
            let found = sound(self.storage.read(start.plus(skip as u64), length));
            promise!(4, found == bytes[skip..], "a payload is wrong");
        }
    }

    /// Requires that erased records leave every file in time, while writes go on.
    fn check_erasure(&mut self) {
        self.snapshot = None;
        let deadline = self.now + ERASED_WITHIN;
        while self.now < deadline {
            self.now += TICK;
            while sound(self.storage.maintain(self.now)) {}
            let mut transaction = Transaction::default();
            self.add_payload(&mut transaction, 20);
            self.commit(&transaction);
        }
        let step = self.erased.len() / 16 + 1;
        let first = self.rng.usize(..step);
        for mark in std::mem::take(&mut self.erased).iter().skip(first).step_by(step) {
            let file = self.files.find(mark);
            promise!(4, file.is_none(), "an erased record is still in {file:?}");
        }
    }

    /// Requires that a storage at rest takes little more than what is live, and accounts for it.
    fn check_level(&mut self) {
        self.now += ERASED_WITHIN;
        sound(self.storage.settle(Effort::Compress));
        let account = sound(self.storage.account());
        let live = account.history + account.sent + account.relayed;
        let used = self.files.used_bytes();
        let total = live + account.index + account.reserve + account.cleanable;
        promise!(4, total == used, "{account:?} is not the {used} bytes in use");
        promise!(4, live <= self.model.bytes(), "{account:?} counts what is released");
        let files = self.files.list().unwrap().len() as u64;
        let allowed = live / 7 + files * (SIZES.file_bytes / 4 + 4096);
        promise!(4, account.cleanable <= allowed, "{account:?} is not level");
    }
}
