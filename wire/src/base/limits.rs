//! The size limits of the protocol, which every server enforces on what it receives.
//!
//! They bound the memory that decoding a peer's bytes can take. They are frozen: raising one would
//! let this release send what an older one refuses. Each container has room for the largest thing
//! that it holds. A delta is one write, a run is consecutive deltas for one stream, a batch is runs
//! under one signature, and a message is batches or runs on a connection between two servers.

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The most bytes of records in one delta.
pub const DELTA_BYTES: usize = 16 * MIB;
/// The most bytes in a delta's body: its records as they were posted, with their separators.
pub const BODY_BYTES: usize = DELTA_BYTES + MIB;
/// The most records in one delta.
pub const DELTA_RECORDS: usize = 100_000;
/// The deepest nesting of arrays and objects in one JSON record.
pub const JSON_DEPTH: usize = 128;
/// The most bytes in a delta's encoded head, which is all of it but the records.
pub const DELTA_HEAD_BYTES: usize = 4 * KIB;
/// The most bytes in a delta's sequence condition.
pub const SEQUENCE_BYTES: usize = 256;
/// The most bytes in the reason that an `Apply` gives for declining a delta.
pub const REASON_BYTES: usize = 256;
/// The most deltas in one batch.
pub const BATCH_DELTAS: usize = 2048;
/// The most runs in one batch, and the most batches or runs in one message.
pub const BATCH_RUNS: usize = 256;
/// The most bytes in one batch.
pub const BATCH_BYTES: usize = BODY_BYTES + 512 * KIB;
/// The most bytes in one run on its way to a follower. This exceeds the limit for a batch because a
/// rejected delta is replaced by its hash, which can be longer than the delta was.
pub const RUN_BYTES: usize = BATCH_BYTES + 128 * KIB;
/// The most bytes in one message, also after decompression.
pub const MESSAGE_BYTES: usize = BATCH_BYTES + 512 * KIB;
/// The most bytes in one frame on a link. Messages are cut into pieces that fit.
pub const FRAME_BYTES: usize = 2 * MIB;
/// The most lanes that a handshake, or one answer to a recovering server, lists. A lane is one
/// server's deltas for another between a start and a stop.
pub const HELLO_LANES: usize = 1024;
/// The most streams in one page of marks (the ends of copies), or in another list of streams in a
/// frame.
pub const PAGE_MARKS: usize = 1024;
/// The most runs of one stream in an answer to a recovering server.
pub const ANSWER_RUNS: usize = 4096;
/// The most patterns in one list of grants or of streams to follow.
pub const PATTERNS: usize = 1024;
/// The most former keys that a server's lineage of key rotations names.
pub const FORMER_KEYS: usize = 256;
/// The most other servers that an invite to replace a server names.
pub const INVITE_SERVERS: usize = 256;
/// The most bytes in one item that relays carry: the largest run, with its proofs.
pub const ITEM_BYTES: usize = RUN_BYTES + 128 * KIB;
/// The most bytes in the body of one announcement, a signed status that relays pass on.
pub const ANNOUNCEMENT_BYTES: usize = MIB;
/// The most entries in each list of one gossip frame, and the most lineages in a bundle.
pub const GOSSIP_ENTRIES: usize = 1024;
/// The most ranges that a server reports for one sequence of items that it stores for relaying.
pub const RANGES: usize = 64;
/// The exclusive upper bound on a Lamport stamp. No honest stamp comes near it, and counting on
/// from below it cannot overflow.
pub const LAMPORT: u64 = 1 << 62;

const _: () = assert!(ITEM_BYTES < MESSAGE_BYTES, "the largest item must fit in a message");
/// The number of pages in a server's record of revocations.
pub const REVOCATION_PAGES: usize = 64;
/// The most bytes in one of those pages, once it is encrypted.
pub const DEPOSIT_BYTES: usize = 16 * KIB;
