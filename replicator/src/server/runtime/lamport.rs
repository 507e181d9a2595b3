//! Merges the committed records of many streams into the one order on which all servers agree: by
//! Lamport stamp, then by host, stream name and version. A *delta*, one atomic write, gets its
//! stamp (a logical timestamp) from the stream's *host*, the server that orders its writes. A
//! *version* is a record's sequence number in its stream.
//!
//! This is a k-way merge that runs in the caller's task. It only reads, and sees each stream as it
//! was when the merge began. Where a page ends depends only on the records, never on how they are
//! stored here, so servers with the same records give the same pages.

use std::collections::{BTreeMap, VecDeque};

use tidepost_queues::{Rows, StoreError};
use tidepost_wire::{ServerName, StreamName, StreamRef};

use super::Node;
use super::threads::blocking;
use crate::api::feed::gap_before;
use crate::api::reading;
use crate::api::{Enough, Error, FeedCursor, FeedRun, Head, LamportPage, StoredDelta};

/// How much of one stream is read at a time.
const STEP: Enough = Enough { records: 4096, bytes: 256 << 10 };
/// The most that all streams together keep in memory of what has been read and not yet merged.
const AHEAD_BYTES: usize = 32 << 20;
/// How much of each stream is read when a merge begins. A short stream is then read only once.
const FIRST_STEP: Enough = Enough { records: 16, bytes: 1 << 10 };
/// The most streams in one merge, which keeps the head of each in memory.
const MOST_STREAMS: u64 = 250_000;

/// Where a delta sorts in the merged order. Within one stream, the version decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    lamport: u64,
    host: ServerName,
    name: StreamName,
}

/// A stream that is being merged.
struct Source {
    head: Head,
    /// The stream's records through this version have been merged, or are missing.
    after: u64,
    /// The deltas that have been read and not yet merged.
    ahead: VecDeque<StoredDelta>,
    /// The size of `ahead` when it was read.
    bytes_ahead: usize,
}

impl Source {
    fn new(head: Head, after: u64) -> Self {
        Self { head, after, ahead: VecDeque::new(), bytes_ahead: 0 }
    }

    fn set_ahead(&mut self, deltas: Vec<StoredDelta>) {
        self.bytes_ahead = deltas.iter().map(StoredDelta::memory_bytes).sum();
        self.ahead = deltas.into();
    }

    /// Reads the first deltas of each stream. One that fails is left for [`Self::next_rank`], as are
    /// all once the memory for reading ahead is used up.
    fn start_all(rows: &Rows, heads: Vec<Head>) -> Vec<Self> {
        let mut bytes = 0;
        let start = |head| {
            let mut source = Self::new(head, 0);
            if bytes < AHEAD_BYTES {
                let deltas = reading::read(rows, &source.head, 0, FIRST_STEP).unwrap_or_default();
                source.set_ahead(deltas.iter().map(StoredDelta::copied).collect());
                bytes += source.bytes_ahead;
            }
            source
        };
        heads.into_iter().map(start).collect()
    }

    /// Frees the deltas that were read ahead. They are read again when they are needed.
    fn without_read_ahead(self) -> Self {
        Self::new(self.head, self.after)
    }

    /// Returns the rank of the stream's next delta, or `None` at its end. It reads on if it must,
    /// and skips records that were deleted here or never came. A stream that has been deleted
    /// meanwhile just ends.
    async fn next_rank(&mut self, node: &Node, step: Enough) -> Result<Option<Rank>, Error> {
        while self.ahead.is_empty() && self.after < self.head.committed.mark.place.version {
            match node.read(&self.head, self.after, step).await {
                Ok(deltas) if deltas.is_empty() => break,
                Ok(deltas) => self.set_ahead(deltas),
                Err(Error::Store(StoreError::Gone { through, .. })) if through > self.after => {
                    self.after = through
                }
                Err(Error::Forgotten(_)) => break,
                Err(error) => return Err(error),
            }
        }
        let StreamRef { host, name } = &self.head.stream;
        Ok(self.ahead.front().map(|delta| Rank {
            lamport: delta.lamport,
            host: host.clone(),
            name: name.clone(),
        }))
    }

    /// Takes the deltas in memory that sort before `rival`, the next delta of any other stream, as
    /// far as there is room `left`.
    fn take(&mut self, rival: Option<&Rank>, left: &mut Enough) -> Option<FeedRun> {
        let stream = &self.head.stream;
        let life = self.head.committed.life.as_ref()?;
        let after = self.after;
        let mut deltas = Vec::new();
        let leads = |delta: &&StoredDelta| {
            rival.is_none_or(|rival| {
                (delta.lamport, &stream.host, &stream.name)
                    < (rival.lamport, &rival.host, &rival.name)
            })
        };
        while left.records > 0
            && left.bytes > 0
            && let Some(delta) = self.ahead.front().filter(leads)
        {
            let through = delta.last_version().min(self.after.saturating_add(left.records));
            left.records -= through - self.after;
            left.bytes = left.bytes.saturating_sub(delta.records.body().len());
            self.after = through;
            deltas.push(delta.clone());
            if through == delta.last_version() {
                self.ahead.pop_front();
            }
        }
        (!deltas.is_empty()).then(|| FeedRun {
            stream: stream.clone(),
            content_type: life.content_type.clone(),
            incarnation: life.incarnation,
            gap: gap_before(&self.head.missing, after),
            deltas,
            after,
            through: self.after,
            start: FeedCursor::default(),
        })
    }
}

/// A merge of streams by Lamport stamp, from [`Node::merge_by_lamport`]. It keeps its node running,
/// as a clone of the node would.
pub struct LamportMerge {
    node: Node,
    /// The streams that have records left, each under the rank of its next delta.
    sources: BTreeMap<Rank, Source>,
    /// False if streams were left out, because they start too late to reach the one page that is
    /// wanted.
    has_all_streams: bool,
    /// The sum of the sources' `bytes_ahead`.
    bytes_ahead: usize,
}

impl LamportMerge {
    /// Starts a merge of the `most` wanted streams whose first deltas sort lowest.
    pub(super) async fn begin(
        node: &Node,
        wanted: impl Fn(&StreamRef) -> bool,
        most: u64,
    ) -> Result<Self, Error> {
        let mut merge = Self {
            node: node.clone(),
            sources: BTreeMap::new(),
            has_all_streams: true,
            bytes_ahead: 0,
        };
        let mut heads = node.streams(None).await?;
        while let Some(last) = heads.last().map(|head| head.stream.clone()) {
            heads.retain(|head| head.committed.life.is_some() && wanted(&head.stream));
            let rows = node.view().await?;
            for mut source in blocking(move || Ok(Source::start_all(&rows, heads))).await? {
                if let Some(rank) = source.next_rank(node, FIRST_STEP).await? {
                    merge.insert(rank, source);
                }
                if merge.sources.len() as u64 > most
                    && let Some((_, last)) = merge.sources.pop_last()
                {
                    merge.bytes_ahead -= last.bytes_ahead;
                    merge.has_all_streams = false;
                }
            }
            heads = node.streams(Some(last)).await?;
        }
        Ok(merge)
    }

    /// Adds a stream, with what has been read of it if there is memory for that.
    fn insert(&mut self, rank: Rank, source: Source) {
        let has_room = self.bytes_ahead + source.bytes_ahead <= AHEAD_BYTES;
        let source = if has_room { source } else { source.without_read_ahead() };
        self.bytes_ahead += source.bytes_ahead;
        self.sources.insert(rank, source);
    }

    /// Starts a merge of all wanted streams. It fails if there are too many.
    pub(super) async fn of_all(
        node: &Node,
        wanted: impl Fn(&StreamRef) -> bool,
    ) -> Result<Self, Error> {
        let merge = Self::begin(node, wanted, MOST_STREAMS).await?;
        if !merge.has_all_streams {
            let why = format!(
                "at most {MOST_STREAMS} streams can be merged at once; choose fewer with a pattern"
            );
            return Err(Error::Declined(why));
        }
        Ok(merge)
    }

    /// The next records of the order. The page that [is whole](LamportPage::is_whole) is the last.
    /// After an error the merge must not be used again.
    pub async fn next_page(&mut self, mut left: Enough) -> Result<LamportPage, Error> {
        let mut runs = Vec::new();
        while left.records > 0
            && left.bytes > 0
            && let Some((_, mut source)) = self.sources.pop_first()
        {
            let step = Enough { records: left.records.min(STEP.records), ..STEP };
            self.bytes_ahead -= source.bytes_ahead;
            source.next_rank(&self.node, step).await?;
            runs.extend(source.take(self.sources.keys().next(), &mut left));
            if let Some(rank) = source.next_rank(&self.node, step).await? {
                self.insert(rank, source);
            }
        }
        Ok(LamportPage { runs, is_whole: self.has_all_streams && self.sources.is_empty() })
    }
}
