//! One client's way through one history of a stream. It holds its place and nothing else, so a
//! slow reader costs one chunk of memory and delays nobody.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use bytes::Bytes;
use tidepost_replicator::{Changes, Enough, Error, Head, StoreError, StoredDelta};
use tidepost_wire::{Expiry, Framing, Life, StreamRef};
use tokio::time::{Instant, sleep, timeout_at};

use super::records::{each_record, size_of};
use crate::http::request::access::Access;
use crate::http::request::parts;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::offset::Offset;

/// A reader that waits renews the stream this often within its time to live, but no sooner than this.
const RENEWALS_IN_TTL: u32 = 3;
const SHORTEST_RENEWAL: Duration = Duration::from_millis(100);
/// An answer that has begun cannot be refused, so it waits this long and tries again while others hold all the memory.
const BUSY_PAUSE: Duration = Duration::from_millis(100);

/// Live cursors count intervals of this length from 2024-10-09, and jump by up to this many.
const CURSOR_EPOCH_S: u64 = 1_728_432_000;
const CURSOR_INTERVAL_S: u64 = 20;
const CURSOR_JUMP: u32 = 180;

pub(crate) struct Reader {
    server: Arc<Server>,
    access: Access,
    head: Head,
    life: Life,
    /// The end of the stream in `head`.
    end: Offset,
    /// How far it has read. At a copy that is behind, this may lie beyond `end`.
    position: Offset,
    changes: Option<Changes>,
    /// Whether its client decodes each chunk of a text alone. That can cost more reads.
    pub(crate) looks_back: bool,
}

/// What a reader looks at.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum View {
    /// What has committed so far.
    Committed,
    /// That, and what commits while it waits.
    Live,
    /// What has committed so far, and what the host has applied beyond that.
    Tentative,
}

/// Where a read begins.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    /// At the first record that is kept.
    First,
    Now,
    At(Offset),
}

impl Start {
    pub(crate) fn parse(text: &str) -> Result<Self, Problem> {
        match (text, Offset::parse(text)) {
            ("-1", _) | (_, Some(Offset::START)) => Ok(Self::First),
            ("now", _) => Ok(Self::Now),
            (_, Some(offset)) => Ok(Self::At(offset)),
            (_, None) => Err(Problem::bad_request("that is no offset; send -1, now, or a Stream-Next-Offset")),
        }
    }
}

/// How long a chunk is.
#[derive(Clone, Copy)]
pub(crate) enum Size {
    /// It ends with the delta that takes it past this many bytes.
    About(usize),
    /// It has as many records as fit in this many bytes, and at least one.
    AtMost(usize),
}

/// The place of the records after version `start`.
pub(crate) struct Chunk {
    pub(crate) start: u64,
    pub(crate) next: Offset,
    pub(crate) is_up_to_date: bool,
    /// Whether it reaches the end of a closed stream.
    pub(crate) is_last: bool,
    /// The last bytes before it, if its reader [looks back](Reader::looks_back) and it may start within a character or a CRLF.
    pub(crate) before: Vec<u8>,
}

impl Chunk {
    pub(crate) fn is_empty(&self) -> bool {
        self.next.version == self.start
    }
}

impl Reader {
    pub(crate) async fn open(
        server: Arc<Server>,
        access: Access,
        stream: StreamRef,
        start: Start,
        view: View,
    ) -> Result<Self, Problem> {
        let changes = (view == View::Live).then(|| server.node.changes(Some(stream.clone())));
        let head = server.node.head(stream, view == View::Tentative).await?;
        let life = parts::life(&server, &head)?.clone();
        let end = end_of(&server, &head).await?;
        // A copy may not have come as far as an offset that its host gave out. The host always has.
        let has_all = head.stream.host == server.config().node.name || life.closed;
        let position = match start {
            Start::Now => end,
            Start::First if head.floor() == end.version => end,
            Start::First => Offset::new(life.incarnation, head.floor(), None),
            Start::At(offset) if offset.incarnation != life.incarnation => return Err(replaced()),
            Start::At(offset) if offset.version > end.version && has_all => return Err(beyond_the_end(&server).await),
            Start::At(offset) => offset,
        };
        server.node.renew(&head);
        let reader = Self { server, access, head, life, end, position, changes, looks_back: false };
        reader.check_position(reader.end).map(|()| reader)
    }

    /// Moves on to just after a version of the stream as it is now.
    pub(crate) fn skip_to(&mut self, version: u64) {
        self.position = Offset::new(self.life.incarnation, version, None);
    }

    /// Another reader at the same place, which is not live.
    pub(crate) fn twin(&self) -> Self {
        let (server, access, head) = (self.server.clone(), self.access.clone(), self.head.clone());
        Self { server, access, head, life: self.life.clone(), changes: None, ..*self }
    }

    pub(crate) fn life(&self) -> &Life {
        &self.life
    }

    /// The end of the stream when the reader last looked.
    pub(crate) fn end(&self) -> Offset {
        self.end
    }

    /// Whether its end is the stream's. That of a broken stream may be of a history that loses.
    fn knows_the_end(&self) -> bool {
        self.head.broken.is_none()
    }

    /// Whether it has read all of a closed stream.
    pub(crate) fn is_finished(&self) -> bool {
        self.knows_the_end() && self.life.closed && self.position.version >= self.end.version
    }

    /// Refuses to read through to the end across a gap, or of a broken stream. Some clients never ask for a second page,
    /// and would take what they get for all.
    pub(crate) fn check_can_reach_the_end(&self) -> Result<(), Problem> {
        if let Some(reason) = &self.head.broken {
            let stream = &self.head.stream;
            return Err(Problem::conflict(format!(
                "{stream} is broken here, and a repair may replace its records: {reason}; add ?max_bytes= to read them in pages"
            )));
        }
        let gaps = self.head.gaps();
        let next_gap = gaps.iter().find(|gap| *gap.end() > self.position.version);
        // A gap that comes next is named by the read itself.
        let Some(gap) = next_gap.filter(|gap| *gap.start() > self.position.version + 1) else { return Ok(()) };
        let detail = format!(
            "versions {} to {} of {} are a gap here, so it cannot be read through to its end; add ?max_bytes= to read up to the gap in pages",
            gap.start(),
            gap.end(),
            self.head.stream
        );
        Err(Problem::new(StatusCode::GONE, detail))
    }

    /// Fails if `known`, a place in the history here, shows that the reader has come by another history.
    fn check_position(&self, known: Offset) -> Result<(), Problem> {
        if known.version == self.position.version && known.contradicts(&self.position) {
            return Err(other_history());
        }
        Ok(())
    }

    /// Whether there are records to read, or the end of the stream to tell of.
    pub(crate) fn has_news(&self) -> bool {
        self.position.version < self.end.version || self.life.closed
    }

    /// Waits for news, and keeps the stream from expiring as idle meanwhile.
    pub(crate) async fn wait(&mut self, deadline: Instant) -> Result<(), Problem> {
        let renew_after = match self.life.expiry {
            Some(Expiry::Idle { seconds }) => (Duration::from_secs(seconds) / RENEWALS_IN_TTL).max(SHORTEST_RENEWAL),
            _ => Duration::MAX,
        };
        while let (false, Some(changes)) = (self.has_news(), &mut self.changes)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            if let Ok(changed) = timeout_at(Instant::now() + left.min(renew_after), changes.next()).await {
                changed?;
                let head = match changes.head() {
                    Some(head) => head,
                    None => self.server.node.head(self.head.stream.clone(), false).await?,
                };
                self.move_to(head).await?;
            }
            self.server.node.renew(&self.head);
        }
        self.access.check_still_reads(&self.head.stream)
    }

    async fn move_to(&mut self, head: Head) -> Result<(), Problem> {
        let life = parts::life(&self.server, &head)?;
        if life.incarnation != self.life.incarnation {
            return Err(replaced());
        }
        self.life = life.clone();
        self.end = end_of(&self.server, &head).await?;
        self.head = head;
        self.check_position(self.end)
    }

    /// Looks again where the stream stands, with or without its tentative deltas.
    pub(crate) async fn refresh(&mut self, tentative: bool) -> Result<(), Problem> {
        let head = self.server.node.head(self.head.stream.clone(), tentative).await?;
        self.move_to(head).await
    }

    pub(crate) fn head(&self) -> &Head {
        &self.head
    }

    pub(crate) fn position(&self) -> Offset {
        self.position
    }

    /// The next deltas, which are known to go on from the reader's own history. It does not move on.
    pub(crate) async fn deltas(&self, enough: Enough) -> Result<Vec<StoredDelta>, Problem> {
        let start = self.position.version;
        let deltas = self.server.node.read(&self.head, start, enough).await.map_err(|error| self.problem(error))?;
        self.check_position(self.offset_in(&deltas, start)).map(|()| deltas)
    }

    /// Reads the next chunk, no further than the stream was when the reader last looked.
    /// `wrap` makes the answer of the records, which are framed as the protocol says.
    pub(crate) async fn read(
        &mut self,
        size: Size,
        wrap: impl Fn(&Chunk, Vec<u8>) -> Vec<u8>,
    ) -> Result<(Chunk, Bytes), Problem> {
        let (start, is_json) = (self.position.version, self.life.content_type.is_json());
        if let Some(reason) = self.head.broken.as_ref().filter(|_| start >= self.end.version) {
            let detail =
                format!("{} is broken here, and goes on only after `tidepost repair`: {reason}", self.head.stream);
            return Err(Problem::try_again(detail));
        }
        let turn = self.server.answers.turn().await;
        let mut deltas = Vec::new();
        let mut next = self.position;
        if start < self.end.version {
            let (Size::About(bytes) | Size::AtMost(bytes)) = size;
            deltas = self.deltas(turn.enough(Enough { records: u64::MAX, bytes })).await?;
            let version = match size {
                Size::About(_) => deltas.last().map_or(start, StoredDelta::last_version),
                Size::AtMost(bytes) => last_that_fits(&deltas, start, bytes)?,
            };
            // A repair has replaced the history if the records stop short of the end, or reach it with another hash.
            next = self.offset_in(&deltas, version);
            if version == start || (version == self.end.version && next.contradicts(&self.end)) {
                return Err(other_history());
            }
        }
        let is_up_to_date = next.version >= self.end.version && self.knows_the_end();
        let before = self.text_before(&deltas).await?;
        let chunk = Chunk { start, next, is_up_to_date, is_last: self.life.closed && is_up_to_date, before };
        let body = turn.encode(size_of(&deltas), || Ok(wrap(&chunk, framed(&deltas, &chunk, is_json)?))).await?;
        self.position = next;
        Ok((chunk, body))
    }

    /// The same for an answer that has begun. It keeps the stream from expiring as idle, and ends with its token's grant.
    pub(crate) async fn read_on(
        &mut self,
        size: Size,
        wrap: impl Fn(&Chunk, Vec<u8>) -> Vec<u8>,
    ) -> Result<(Chunk, Bytes), Problem> {
        loop {
            self.access.check_still_reads(&self.head.stream)?;
            self.server.node.renew(&self.head);
            match self.read(size, &wrap).await {
                Err(problem) if problem.is_too_busy() => sleep(BUSY_PAUSE).await,
                result => return result,
            }
        }
    }

    /// The offset after `version`, which is in `deltas` or just before them.
    pub(crate) fn offset_in(&self, deltas: &[StoredDelta], version: u64) -> Offset {
        let delta = deltas.get(deltas.partition_point(|delta| delta.last_version() < version));
        Offset::new(self.life.incarnation, version, delta.and_then(|delta| delta.history_hash(version)))
    }

    /// An offset is opaque, so a client that meets missing records is given the one after them.
    fn problem(&self, error: Error) -> Problem {
        let Error::Store(StoreError::Gone { through, .. }) = error else { return error.into() };
        let next = Offset::new(self.life.incarnation, through, None);
        Problem::from(error).and(&format!("that is the offset {next}"))
    }

    /// The last bytes of a text before `deltas`, if those may go on with a character or a CRLF that began there.
    async fn text_before(&self, deltas: &[StoredDelta]) -> Result<Vec<u8>, Problem> {
        let after = self.position.version;
        let first = deltas.first().filter(|first| self.looks_back && first.version == after + 1);
        let mut before = Vec::new();
        if let Some(b'\n' | 0x80..0xc0) = first.and_then(|first| first.records.body().first()) {
            let gaps = self.head.gaps().into_iter().map(|gap| *gap.end()).filter(|end| *end <= after);
            for version in (gaps.fold(self.head.floor(), u64::max)..after).rev().take(3) {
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
}

/// The offset at the end of a stream that exists.
pub(crate) async fn end_of(server: &Server, head: &Head) -> Result<Offset, Problem> {
    let tail = head.state.tail().unwrap_or_default();
    let hash = match head.hash_at_end() {
        Some(hash) => Some(hash),
        None => server.node.history_hash(head.stream.clone(), tail).await?,
    };
    Ok(Offset::of(tail, hash))
}

/// A host that is recovering may yet take back what it had given out.
async fn beyond_the_end(server: &Server) -> Problem {
    match server.node.status().await {
        Ok(status) if status.recovering.is_some() => {
            let detail = "this server is recovering, and does not have the stream as far as that offset; ask again";
            Problem::try_again(detail)
        }
        _ => other_history(),
    }
}

fn other_history() -> Problem {
    let detail = "the reader's offset is of a history that this server does not have, as after a restore from an older backup or a \
                  repair; read the stream anew, from -1";
    Problem::new(StatusCode::GONE, detail)
}

fn replaced() -> Problem {
    Problem::new(
        StatusCode::GONE,
        "the reader's offset is of another stream of this name, which was deleted; read the stream anew, from -1",
    )
}

/// What a live reader sends back with its next request, so that a cache cannot answer it with the last one's.
pub(crate) fn live_cursor(sent: Option<&str>) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let interval = now.as_secs().saturating_sub(CURSOR_EPOCH_S) / CURSOR_INTERVAL_S;
    let sent = sent.and_then(|sent| sent.parse::<u64>().ok()).filter(|sent| *sent >= interval);
    sent.map_or(interval, |sent| sent.saturating_add(u64::from(1 + now.subsec_micros() % CURSOR_JUMP)))
}

/// The version through which the records after `after` fit in `bytes` once they are framed. The first always does.
fn last_that_fits(deltas: &[StoredDelta], after: u64, bytes: usize) -> Result<u64, Problem> {
    let is_array = deltas.first().is_some_and(|first| first.records.framing() == Framing::JsonArray);
    let (mut length, mut last) = (usize::from(is_array), after);
    each_record(deltas, after, |delta, version, record| {
        let separator = usize::from(delta.records.framing() != Framing::Whole);
        length += record.len() + separator;
        if length <= bytes || version == after + 1 {
            last = version;
        }
    })?;
    Ok(last)
}

/// The records of a chunk: as an array in a JSON stream, and else end to end.
fn framed(deltas: &[StoredDelta], chunk: &Chunk, is_json: bool) -> Result<Vec<u8>, Problem> {
    let mut body = Vec::with_capacity(size_of(deltas).bytes + 2);
    if is_json {
        body.push(b'[');
    }
    each_record(deltas, chunk.start, |delta, version, record| {
        if version > chunk.next.version {
            return;
        }
        if is_json && version > chunk.start + 1 {
            body.push(b',');
        }
        body.extend_from_slice(record);
        if delta.records.framing() == Framing::Lines {
            body.push(b'\n');
        }
    })?;
    if is_json {
        body.push(b']');
    }
    Ok(body)
}
