//! One client's way through one incarnation of a stream. It holds its place and nothing else, so a
//! slow reader costs one chunk of memory and delays nobody.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use bytes::Bytes;
use tidepost_replicator::{Changes, Enough, Error, Head, StoreError, StoredDelta};
use tidepost_wire::{Expiry, Framing, Life, StreamRef, Tail};
use tokio::time::{Instant, timeout_at};

use super::access::Access;
use super::offset::Offset;
use super::records::{each_record, size_of};
use super::{Problem, request};
use crate::server::Server;

/// A reader that waits renews the stream this often within its time to live, but no sooner than this.
const RENEWALS_IN_TTL: u32 = 3;
const SHORTEST_RENEWAL: Duration = Duration::from_millis(100);

/// Live cursors count intervals of this length from 2024-10-09, and jump by up to this many.
const CURSOR_EPOCH_S: u64 = 1_728_432_000;
const CURSOR_INTERVAL_S: u64 = 20;
const CURSOR_JUMP: u32 = 180;

pub(super) struct Reader {
    server: Arc<Server>,
    access: Access,
    head: Head,
    life: Life,
    /// The version that it has read through.
    after: u64,
    changes: Option<Changes>,
    /// Whether its client decodes each chunk of a text alone. That can cost more reads.
    pub(super) looks_back: bool,
}

/// The place of the records after version `start`.
pub(super) struct Chunk {
    pub(super) start: u64,
    /// It is closed only if the chunk reaches the end of a closed stream.
    pub(super) tail: Tail,
    pub(super) is_up_to_date: bool,
    /// The last bytes before it, if its reader [looks back](Reader::looks_back) and it may start within a character or a CRLF.
    pub(super) before: Vec<u8>,
}

impl Reader {
    pub(super) async fn open(
        server: Arc<Server>,
        access: Access,
        stream: StreamRef,
        offset: &str,
        is_live: bool,
    ) -> Result<Self, Problem> {
        let bad = || Problem::bad_request("that is no offset; send -1, now, or a Stream-Next-Offset");
        let given = (!["-1", "now"].contains(&offset)).then(|| Offset::parse(offset).ok_or_else(bad));
        let changes = is_live.then(|| server.node.changes(Some(stream.clone())));
        let head = server.node.head(stream, false).await?;
        let (life, end) = (request::life(&server, &head)?.clone(), head.state.mark.place.version);
        let after = match given.transpose()? {
            None if offset == "now" => end,
            None => head.floor(),
            Some(offset) if offset.incarnation != life.incarnation => return Err(replaced()),
            // A copy may not have come as far as an offset that its host gave out. The host always has.
            Some(offset) if offset.version > end && head.stream.host == server.config().node.name => {
                return Err(beyond_the_end(&server).await);
            }
            Some(offset) => offset.version,
        };
        server.node.renew(&head);
        Ok(Self { server, access, head, life, after, changes, looks_back: false })
    }

    /// Starts after a version of the stream as it is now, or else at the first record that is kept.
    pub(super) async fn after(
        server: Arc<Server>,
        access: Access,
        stream: StreamRef,
        after: Option<u64>,
    ) -> Result<Self, Problem> {
        let reader = Self::open(server, access, stream, "-1", true).await?;
        Ok(Self { after: after.unwrap_or(reader.after), ..reader })
    }

    pub(super) fn life(&self) -> &Life {
        &self.life
    }

    pub(super) fn closed_tail(&self) -> Option<Tail> {
        self.head.state.tail().filter(|tail| tail.closed)
    }

    fn end(&self) -> u64 {
        self.head.state.mark.place.version
    }

    /// Whether there are records to read, or the end of the stream to tell of.
    fn has_news(&self) -> bool {
        self.after < self.end() || self.life.closed
    }

    /// Waits for news, and keeps the stream from expiring as idle meanwhile.
    pub(super) async fn wait(&mut self, deadline: Instant) -> Result<(), Problem> {
        let renew_after = match self.life.expiry {
            Some(Expiry::Idle { seconds }) => (Duration::from_secs(seconds) / RENEWALS_IN_TTL).max(SHORTEST_RENEWAL),
            _ => Duration::MAX,
        };
        while let (false, Some(changes)) = (self.has_news(), &mut self.changes)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            if let Ok(changed) = timeout_at(Instant::now() + left.min(renew_after), changes.next()).await {
                changed?;
                self.head = match changes.head() {
                    Some(head) => head,
                    None => self.server.node.head(self.head.stream.clone(), false).await?,
                };
                let life = request::life(&self.server, &self.head)?;
                self.life =
                    Some(life.clone()).filter(|life| life.incarnation == self.life.incarnation).ok_or_else(replaced)?;
            }
            self.renew();
        }
        self.access.check_still_reads(&self.head.stream)
    }

    /// The same, and gives the head that brought the news. If none came, what it has may be out of date.
    pub(super) async fn head_with_news(mut self, deadline: Instant) -> Result<Option<Head>, Problem> {
        self.wait(deadline).await?;
        Ok(self.has_news().then_some(self.head))
    }

    /// Reads on to the delta that takes it past `bytes`, or as far as the stream was when it last looked.
    /// `wrap` makes the answer of the records, which are framed as the protocol says.
    pub(super) async fn read(
        &mut self,
        bytes: usize,
        wrap: impl FnOnce(&Chunk, Vec<u8>) -> Vec<u8>,
    ) -> Result<(Chunk, Bytes), Problem> {
        let (start, turn) = (self.after, self.server.answers.turn().await);
        let deltas = match start < self.end() {
            true => {
                let read = self.server.node.read(&self.head, start, turn.enough(Enough { records: u64::MAX, bytes }));
                read.await.map_err(|error| self.problem(error))?
            }
            false => Vec::new(),
        };
        let version = deltas.last().map_or(start, StoredDelta::last_version);
        let is_up_to_date = version >= self.end();
        let tail = Tail { incarnation: self.life.incarnation, version, closed: self.life.closed && is_up_to_date };
        let chunk = Chunk { start, tail, is_up_to_date, before: self.text_before(&deltas).await? };
        let framed = if self.life.content_type.is_json() { json_array } else { concatenation };
        let body = turn.encode(size_of(&deltas), || Ok(wrap(&chunk, framed(&deltas, start)?))).await?;
        self.after = version;
        Ok((chunk, body))
    }

    /// An offset is opaque, so a client that meets missing records is given the one after them.
    fn problem(&self, error: Error) -> Problem {
        let Error::Store(StoreError::Gone { through, .. }) = error else { return error.into() };
        let next = Offset { incarnation: self.life.incarnation, version: through };
        Problem::from(error).and(&format!("that is the offset {next}"))
    }

    /// The last bytes of a text before `deltas`, if those may go on with a character or a CRLF that began there.
    async fn text_before(&self, deltas: &[StoredDelta]) -> Result<Vec<u8>, Problem> {
        let first = deltas.first().filter(|first| self.looks_back && first.version == self.after + 1);
        let mut before = Vec::new();
        if let Some(b'\n' | 0x80..0xc0) = first.and_then(|first| first.records.body().first()) {
            let gaps = self.head.gaps().into_iter().map(|gap| *gap.end()).filter(|end| *end <= self.after);
            for version in (gaps.fold(self.head.floor(), u64::max)..self.after).rev().take(3) {
                let one = self.server.node.read(&self.head, version, Enough { records: 1, bytes: 1 }).await?;
                let body = one.first().map_or(&[][..], |delta| delta.records.body());
                before.splice(..0, body[body.len().saturating_sub(3)..].iter().copied());
                if before.len() >= 3 || body.is_ascii() {
                    break;
                }
            }
        }
        Ok(before)
    }

    /// Keeps the stream from expiring as idle while a long catch-up goes on.
    pub(super) fn renew(&self) {
        self.server.node.renew(&self.head);
    }
}

/// A host that is recovering may yet take back what it had given out.
async fn beyond_the_end(server: &Server) -> Problem {
    match server.node.status().await {
        Ok(status) if status.recovering.is_some() => {
            let detail = "this server is recovering, and does not have the stream as far as that offset; ask again";
            Problem::try_again(detail)
        }
        _ => Problem::bad_request("that offset lies beyond the end of the stream; send one that was given out"),
    }
}

fn replaced() -> Problem {
    Problem::new(
        StatusCode::GONE,
        "that offset is of another stream of this name, which was deleted; start again from -1",
    )
}

/// What a live reader sends back with its next request, so that a cache cannot answer it with the last one's.
pub(super) fn live_cursor(sent: Option<&str>) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let interval = now.as_secs().saturating_sub(CURSOR_EPOCH_S) / CURSOR_INTERVAL_S;
    let sent = sent.and_then(|sent| sent.parse::<u64>().ok()).filter(|sent| *sent >= interval);
    sent.map_or(interval, |sent| sent.saturating_add(u64::from(1 + now.subsec_micros() % CURSOR_JUMP)))
}

fn room_for(deltas: &[StoredDelta]) -> Vec<u8> {
    Vec::with_capacity(size_of(deltas).bytes + 2)
}

fn json_array(deltas: &[StoredDelta], after: u64) -> Result<Vec<u8>, Problem> {
    let mut body = room_for(deltas);
    body.push(b'[');
    each_record(deltas, after, |_, version, record| {
        if version > after + 1 {
            body.push(b',');
        }
        body.extend_from_slice(record);
    })?;
    body.push(b']');
    Ok(body)
}

fn concatenation(deltas: &[StoredDelta], after: u64) -> Result<Vec<u8>, Problem> {
    let mut body = room_for(deltas);
    each_record(deltas, after, |delta, _, record| {
        body.extend_from_slice(record);
        if delta.records.framing() == Framing::Lines {
            body.push(b'\n');
        }
    })?;
    Ok(body)
}
