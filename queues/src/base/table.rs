//! The number of every table, and the builder for keys.
//!
//! All rows live in one sorted key-value store. A key is its table's byte and then its parts,
//! encoded so that keys sort bytewise in the order of those parts. That is what makes a queue or a
//! stream's history one range scan. The numbers and the encodings are the disk format, and are
//! frozen. The `tables` folder defines what each table's rows hold.

use std::marker::PhantomData;
use std::ops::Range;

use tidepost_wire::{DeltaId, Place, ServerName, StreamRef};

use super::error::{Result, StoreError};

/// The first byte of a key. Tables whose rows change alike have numbers that are close.
///
/// These numbers, the keys and the types of the values are frozen: see `docs/disk-format.md` before
/// changing any. It also lists the numbers that earlier formats used, which are not free.
#[derive(Clone, Copy)]
pub(crate) enum Table {
    Meta = 0x01,
    Streams = 0x03,
    Broken = 0x04,
    Lanes = 0x05,
    FollowerFifo = 0x06,
    Outboxes = 0x07,
    OwnLanes = 0x08,
    Following = 0x09,
    Followers = 0x0a,
    DeadQueues = 0x0b,
    IncarnationUnknown = 0x0c,
    UnsettledKeys = 0x0d,
    HostFifo = 0x0e,
    Keys = 0x0f,
    OwnDeletes = 0x10,
    Creators = 0x11,
    StreamCounts = 0x12,
    Holds = 0x13,
    Forgetting = 0x14,
    Producers = 0x15,
    Sequences = 0x16,
    Deadlines = 0x17,
    Alarms = 0x18,
    State = 0x19,
    LaggingState = 0x1a,
    Loss = 0x1b,
    Missing = 0x1c,
    Erasing = 0x1d,
    Trims = 0x1e,
    RetirableReceipts = 0x23,
    RetiredLanes = 0x24,
    LiveSections = 0x25,
    PendingPeer = 0x26,
    Staged = 0x27,
    RecoveredStreams = 0x28,
    Doubts = 0x29,
    Ended = 0x2a,
    Announcements = 0x2b,
    MeshPeerState = 0x2c,
    BundledHoldings = 0x2d,
    RelayQueues = 0x2e,
    Invites = 0x2f,
    Guests = 0x30,
    SharedFiles = 0x31,
    KeptFloors = 0x33,
    OwedErasures = 0x34,
    KeptIndexes = 0x35,
    KeySets = 0x36,
    Clock = 0x38,
    StreamUsers = 0x39,
    OwnProducers = 0x3a,
    IgnoredCreates = 0x3b,
    Gaps = 0x3c,
    DeadReported = 0x3d,

    History = 0x41,
    HistoryIndex = 0x42,
    Receipts = 0x43,
    Aside = 0x45,
    KeptByStream = 0x46,
    KeptBlocks = 0x47,
    FoldedLanes = 0x48,
    TransientReceipts = 0x49,
    DoubtOrder = 0x4a,
    ComparedReach = 0x4b,
    BrokenCopies = 0x4c,

    ReplacingInvites = 0x50,
    ReplacedKeys = 0x51,
    AcceptedInvites = 0x52,
    PeerTerms = 0x53,
    Writers = 0x54,
    MeshRepairs = 0x55,

    Revocations = 0x58,
    KnownAccess = 0x59,
    ReturnedAccess = 0x5a,
    ReturnedTrims = 0x5b,
    Deposits = 0x5c,

    UsedKeys = 0x61,
    Branches = 0x62,
    Directories = 0x63,
    Sections = 0x64,
    RetiredReceipts = 0x65,
    RecoveredRuns = 0x66,
    UsedInvites = 0x67,
    Tombstones = 0x68,
    FoldedThrough = 0x69,
    PackedKeys = 0x6a,
    FoldedReceipts = 0x6b,

    Sent = 0xc1,
    Dead = 0xc3,
    DeadIds = 0xc4,
    RelayItems = 0xc5,
    PendingOutcomes = 0xc6,
}

/// The key of a row that holds a `V`, or a prefix of such keys. Each method appends one part.
pub(crate) struct Key<V>(Vec<u8>, PhantomData<V>);

impl<V> Key<V> {
    pub(crate) fn new(table: Table) -> Self {
        let mut bytes = Vec::with_capacity(64);
        bytes.push(table as u8);
        Self(bytes, PhantomData)
    }

    /// A key from its bytes, as a scan returned them.
    pub(crate) fn raw(bytes: Vec<u8>) -> Self {
        Self(bytes, PhantomData)
    }

    /// Appends bytes with no terminator, so they must have a fixed length or be the last part.
    pub(crate) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Appends a number, big-endian so that keys sort by it.
    pub(crate) fn number(self, number: u64) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    /// Appends a name and a zero byte. Names hold no control character, so no name's key is a
    /// prefix of another's.
    pub(crate) fn name(self, name: &str) -> Self {
        debug_assert!(!name.contains('\0'), "a name has no zero byte");
        self.bytes(name.as_bytes()).bytes(&[0])
    }

    pub(crate) fn server(self, server: &ServerName) -> Self {
        self.name(server.as_str())
    }

    /// Appends the host and then the name, so that one host's streams are adjacent.
    pub(crate) fn stream(self, stream: &StreamRef) -> Self {
        self.server(&stream.host).name(stream.name.as_str())
    }

    pub(crate) fn delta(self, id: DeltaId) -> Self {
        self.number(id.lane.0).number(id.number)
    }

    pub(crate) fn place(self, place: Place) -> Self {
        self.number(place.since).number(place.version).number(place.index)
    }

    /// The first key after this one.
    pub(crate) fn successor(self) -> Self {
        self.bytes(&[0])
    }

    /// The first key after all the keys that start with this one.
    pub(crate) fn end(mut self) -> Self {
        while self.0.pop_if(|last| *last == u8::MAX).is_some() {}
        *self.0.last_mut().expect("no table is numbered 255") += 1;
        self
    }

    /// The range of all the keys that start with this one.
    pub(crate) fn all(self) -> Range<Self> {
        Self(self.0.clone(), PhantomData)..self.end()
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

/// The stream with which a key begins, after its table's byte.
pub(crate) fn stream_in_key(key: &[u8]) -> Result<StreamRef> {
    let mut names = key[1..].split(|byte| *byte == 0).map(|name| str::from_utf8(name).ok());
    let host = names.next().flatten().and_then(|host| host.parse().ok());
    let name = names.next().flatten().and_then(|name| name.parse().ok());
    let stream = host.zip(name).map(|(host, name)| StreamRef { host, name });
    stream.ok_or_else(|| StoreError::damaged("a stream's name in the key of a row"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> Key<()> {
        Key::new(Table::Streams)
    }

    fn rises(keys: impl IntoIterator<Item = Key<()>>) -> bool {
        keys.into_iter().map(Key::into_bytes).is_sorted_by(|a, b| a < b)
    }

    #[test]
    fn keys_sort_as_their_numbers_and_places_do() {
        assert!(rises([0, 1, 255, 256, 1 << 32, u64::MAX].map(|number| key().number(number))));
        let place = |[since, version, index]: [u64; 3]| Place { since, version, index };
        let places = [[0, 0, 9], [0, 1, 0], [0, 256, 0], [1, 0, 0]].map(place);
        assert!(places.is_sorted());
        assert!(rises(places.map(|place| key().place(place))));
    }

    #[test]
    fn streams_sort_by_host_and_then_by_name_whatever_follows() {
        let streams = ["z@a", "a@a.b", "a/b@a.b", "ab@a.b", "a@b"];
        let streams = streams.map(|text| text.parse::<StreamRef>().unwrap());
        assert!(streams.is_sorted());
        assert!(rises(streams.iter().map(|stream| key().stream(stream).number(u64::MAX))));
    }

    #[test]
    fn a_prefix_range_holds_its_own_keys_and_not_those_of_a_longer_name() {
        let range = key().name("a").all();
        let inside = key().name("a").number(u64::MAX);
        assert!(rises([range.start, inside, range.end, key().name("a-b")]));
    }

    #[test]
    fn the_end_of_a_prefix_carries_past_full_bytes() {
        assert_eq!(key().bytes(&[7, 255, 255]).end().into_bytes(), [3, 8]);
        assert_eq!(key().number(u64::MAX).end().into_bytes(), [4]);
    }

    #[test]
    fn a_successor_lies_between_a_key_and_all_later_keys() {
        let five = || key().number(5);
        assert!(rises([five(), five().successor(), five().number(0), key().number(6)]));
    }
}
