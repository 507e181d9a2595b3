//! The limits that every server holds every other to. They are part of the protocol.

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// Record bytes in one delta.
pub const DELTA_BYTES: usize = 16 * MIB;
/// A delta's records as they were posted, with the separators between them.
pub const BODY_BYTES: usize = DELTA_BYTES + MIB;
/// Records in one delta.
pub const DELTA_RECORDS: usize = 100_000;
/// Nesting of arrays and objects in one JSON record.
pub const JSON_DEPTH: usize = 128;
/// What a delta says besides its records.
pub const DELTA_HEAD_BYTES: usize = 4 * KIB;
/// The sequence among its conditions.
pub const SEQUENCE_BYTES: usize = 256;
/// The reason that an `Apply` gives for declining a delta.
pub const REASON_BYTES: usize = 256;
/// Deltas in one sealed batch.
pub const BATCH_DELTAS: usize = 2048;
/// Runs in one sealed batch, and batches or runs in one message.
pub const BATCH_RUNS: usize = 256;
/// One sealed batch: room for the largest delta.
pub const BATCH_BYTES: usize = BODY_BYTES + 512 * KIB;
/// One run on its way to a follower. A withheld delta's hash can be longer than the delta was.
pub const RUN_BYTES: usize = BATCH_BYTES + 128 * KIB;
/// One message: room for the largest batch or run.
pub const MESSAGE_BYTES: usize = BATCH_BYTES + 512 * KIB;
/// One frame. Messages are cut into pieces that fit.
pub const FRAME_BYTES: usize = 2 * MIB;
/// Lanes that a hello lists.
pub const HELLO_LANES: usize = 1024;
/// Marks in one page of them.
pub const PAGE_MARKS: usize = 1024;
/// Runs in one answer.
pub const ANSWER_RUNS: usize = 4096;
/// Patterns in one list of grants or of streams to follow.
pub const PATTERNS: usize = 1024;
/// The former keys that a lineage names.
pub const FORMER_KEYS: usize = 256;
/// One item that relays carry: room for the largest run, with its proofs.
pub const ITEM_BYTES: usize = RUN_BYTES + 128 * KIB;
/// One bulletin.
pub const ANNOUNCEMENT_BYTES: usize = MIB;
/// Bulletins, and holdings, in one frame.
pub const GOSSIP_ENTRIES: usize = 1024;
/// The stretches that a server tells of one thing that it holds.
pub const RANGES: usize = 64;
/// No honest Lamport stamp comes near this, and counting on from it cannot overflow.
pub const LAMPORT: u64 = 1 << 62;
