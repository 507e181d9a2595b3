//! The committed records of all streams, in the one order on which all servers agree: by Lamport stamp,
//! then by host, stream name and version.
//!
//! Where a page ends depends only on the records, never on how they are stored here.

use std::collections::{BTreeMap, VecDeque};

use tidepost_queues::StoreError;
use tidepost_wire::{ServerName, StreamName, StreamRef};

use super::feed::{FeedCursor, FeedRun, gap_before};
use crate::{Enough, Error, Head, Node, StoredDelta};

/// What is read of one stream at a time, and how much of that all streams together may keep for later.
const STEP: Enough = Enough { records: 4096, bytes: 256 << 10 };
const AHEAD_BYTES: usize = 32 << 20;
/// A merge keeps the head of each of its streams in memory.
const MOST_STREAMS: u64 = 250_000;

/// Part of the merged order. A late arrival may sort anywhere in it, so it has no cursors.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LamportPage {
    pub runs: Vec<FeedRun>,
    /// False if more records follow it.
    pub is_whole: bool,
}

/// The place of a stream's next delta in the order.
type Rank = (u64, ServerName, StreamName);

/// A stream that is being merged.
struct Source {
    head: Head,
    /// The version through which it has been taken, or is missing.
    after: u64,
    ahead: VecDeque<StoredDelta>,
    /// What `ahead` weighed when it was read.
    weight: usize,
}

impl Source {
    fn new(head: Head, after: u64) -> Self {
        Self { head, after, ahead: VecDeque::new(), weight: 0 }
    }

    /// The same, with nothing at hand.
    fn lightened(self) -> Self {
        Self::new(self.head, self.after)
    }

    /// Reads on if nothing is at hand, past trims and gaps. A stream that has been deleted meanwhile just ends.
    async fn rank(&mut self, node: &Node, step: Enough) -> Result<Option<Rank>, Error> {
        while self.ahead.is_empty() && self.after < self.head.committed.mark.place.version {
            match node.read(&self.head, self.after, step).await {
                Ok(deltas) if deltas.is_empty() => break,
                Ok(deltas) => {
                    self.weight = deltas.iter().map(|delta| delta.records.body().len() + size_of_val(delta)).sum();
                    self.ahead = deltas.into();
                }
                Err(Error::Store(StoreError::Gone { through, .. })) if through > self.after => self.after = through,
                Err(Error::Forgotten(_)) => break,
                Err(error) => return Err(error),
            }
        }
        let StreamRef { host, name } = &self.head.stream;
        Ok(self.ahead.front().map(|delta| (delta.lamport, host.clone(), name.clone())))
    }

    /// Takes the deltas at hand that rank before `rival`, as far as there is room `left`.
    fn take(&mut self, rival: Option<&Rank>, left: &mut Enough) -> Option<FeedRun> {
        let (stream, life) = (&self.head.stream, self.head.committed.life.as_ref()?);
        let (after, mut deltas) = (self.after, Vec::new());
        let leads = |delta: &&StoredDelta| {
            rival.is_none_or(|(stamp, host, name)| (delta.lamport, &stream.host, &stream.name) < (*stamp, host, name))
        };
        while let Some(delta) = self.ahead.front().filter(leads).filter(|_| left.records > 0 && left.bytes > 0) {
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

/// A merge of streams that is under way. It keeps its node running, as a clone of that would.
pub struct LamportMerge {
    node: Node,
    /// The streams that have records left, each under the rank of its next delta.
    sources: BTreeMap<Rank, Source>,
    /// False if streams were left out, since they start too late to reach the one page that is wanted.
    has_all_streams: bool,
    /// The sum of the sources' weights.
    bytes_ahead: usize,
}

impl LamportMerge {
    /// Takes the `most` wanted streams that start lowest.
    pub(crate) async fn begin(node: &Node, wanted: impl Fn(&StreamRef) -> bool, most: u64) -> Result<Self, Error> {
        let mut merge = Self { node: node.clone(), sources: BTreeMap::new(), has_all_streams: true, bytes_ahead: 0 };
        let mut heads = node.streams(None).await?;
        while let Some(last) = heads.last().map(|head| head.stream.clone()) {
            heads.retain(|head| head.committed.life.is_some() && wanted(&head.stream));
            for head in heads {
                let mut source = Source::new(head, 0);
                if let Some(rank) = source.rank(node, Enough { records: 1, bytes: 1 }).await? {
                    merge.sources.insert(rank, source.lightened());
                }
                if merge.sources.len() as u64 > most {
                    merge.sources.pop_last();
                    merge.has_all_streams = false;
                }
            }
            heads = node.streams(Some(last)).await?;
        }
        Ok(merge)
    }

    pub(crate) async fn of_all(node: &Node, wanted: impl Fn(&StreamRef) -> bool) -> Result<Self, Error> {
        let merge = Self::begin(node, wanted, MOST_STREAMS).await?;
        if !merge.has_all_streams {
            let why = format!("at most {MOST_STREAMS} streams can be merged at once; choose fewer with a pattern");
            return Err(Error::Declined(why));
        }
        Ok(merge)
    }

    /// The next records of the order. The page that [is whole](LamportPage::is_whole) is the last. After an error the
    /// merge must not be used again.
    pub async fn next_page(&mut self, mut left: Enough) -> Result<LamportPage, Error> {
        let mut runs = Vec::new();
        while left.records > 0
            && left.bytes > 0
            && let Some((_, mut source)) = self.sources.pop_first()
        {
            let step = Enough { records: left.records.min(STEP.records), ..STEP };
            self.bytes_ahead -= source.weight;
            source.rank(&self.node, step).await?;
            runs.extend(source.take(self.sources.keys().next(), &mut left));
            if let Some(rank) = source.rank(&self.node, step).await? {
                let source = if self.bytes_ahead + source.weight > AHEAD_BYTES { source.lightened() } else { source };
                self.bytes_ahead += source.weight;
                self.sources.insert(rank, source);
            }
        }
        Ok(LamportPage { runs, is_whole: self.has_all_streams && self.sources.is_empty() })
    }
}
