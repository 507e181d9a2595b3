//! [`Reader`]: one client's position in one stream, for every route that reads a single stream.
//!
//! A reader keeps no records, so a slow client costs one chunk of memory and delays nobody. It
//! never gives records that do not follow from those that its client already has. If the stream was
//! deleted and made anew, or a restore or a repair has replaced its history, the read fails with
//! 410.
//!
//! The stream's host orders its writes; any other server has a copy, which may be behind. A stream
//! is broken when two histories of it conflict, until it is repaired. Records are stored in deltas,
//! each one atomic write, and a record's version is its number in the stream. An incarnation is one
//! lifetime of a stream's name, from a create to a delete. A gap is a range of versions that this
//! server will never have.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use bytes::Bytes;
use tidepost_replicator::{Changes, Enough, Error, Head, StoreError, StoredDelta};
use tidepost_wire::{Expiry, Life, StreamRef};
use tokio::time::{Instant, sleep, timeout_at};

use super::chunk::{Chunk, Size, framed, last_that_fits, size_of};
use crate::http::request::access::Access;
use crate::http::request::parts;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::offset::Offset;

/// A waiting reader renews a stream that expires when idle this many times within its time to live.
const RENEWALS_IN_TTL: u32 = 3;
/// The least time between two renewals.
const SHORTEST_RENEWAL: Duration = Duration::from_millis(100);
/// An answer that has begun cannot be refused. While others have all the memory for reads, it tries
/// again at this interval.
const BUSY_PAUSE: Duration = Duration::from_millis(100);

/// Reads one incarnation of one stream, forwards.
pub(super) struct Reader {
    server: Arc<Server>,
    access: Access,
    /// The state of the stream when the reader last looked.
    head: Head,
    /// The stream's incarnation, content type and expiry in `head`. The incarnation never changes.
    life: Life,
    /// The end of the stream in `head`.
    end: Offset,
    /// How far the client has read. At a copy that is behind, this may lie beyond `end`.
    position: Offset,
    /// Wakes the reader when the stream changes. Only a live reader has this.
    changes: Option<Changes>,
    /// Whether chunks are to have [`Chunk::before`], for a client that decodes each chunk of a text
    /// alone. That can cost more reads.
    pub(super) looks_back: bool,
}

/// Which records a reader sees.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum View {
    /// What has committed so far.
    Committed,
    /// What has committed so far, and what commits while the reader waits.
    Live,
    /// What has committed so far, and what the host has applied and is not yet known to have
    /// committed.
    Tentative,
}

/// Where a read begins.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    /// At the first record that is kept.
    First,
    /// At the present end.
    Now,
    At(Offset),
}

impl Start {
    /// Parses the `offset` of a request.
    pub(super) fn parse(text: &str) -> Result<Self, Problem> {
        match (text, Offset::parse(text)) {
            ("-1", _) | (_, Some(Offset::START)) => Ok(Self::First),
            ("now", _) => Ok(Self::Now),
            (_, Some(offset)) => Ok(Self::At(offset)),
            (_, None) => Err(Problem::bad_request(
                "that is no offset; send -1, now, or a Stream-Next-Offset",
            )),
        }
    }
}

impl Reader {
    /// Starts to read a stream that exists here. The caller has checked the grant; `access` is kept
    /// to check it again during a long read.
    pub(super) async fn open(
        server: Arc<Server>,
        access: Access,
        stream: StreamRef,
        start: Start,
        view: View,
    ) -> Result<Self, Problem> {
        // The subscription comes before the head is read, so that no change is missed between them.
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
            Start::At(offset) if offset.version > end.version && has_all => {
                return Err(beyond_the_end(&server).await);
            }
            Start::At(offset) => offset,
        };
        // A read counts as a use of a stream that expires when idle.
        server.node.renew(&head);
        let reader = Self { server, access, head, life, end, position, changes, looks_back: false };
        reader.check_position(reader.end)?;
        Ok(reader)
    }

    /// Moves to just after `version`, in whichever history the stream has now.
    pub(super) fn skip_to(&mut self, version: u64) {
        self.position = Offset::new(self.life.incarnation, version, None);
    }

    /// A second reader at the same position and with the same end, which sees no further changes.
    pub(super) fn snapshot(&self) -> Self {
        Self {
            server: self.server.clone(),
            access: self.access.clone(),
            head: self.head.clone(),
            life: self.life.clone(),
            changes: None,
            ..*self
        }
    }

    pub(super) fn life(&self) -> &Life {
        &self.life
    }

    /// The end of the stream when the reader last looked.
    pub(super) fn end(&self) -> Offset {
        self.end
    }

    /// Whether `end` can be trusted as the stream's end. A repair may replace that of a broken
    /// stream.
    fn knows_the_end(&self) -> bool {
        self.head.broken.is_none()
    }

    /// Whether the client has read all of a closed stream.
    pub(super) fn is_finished(&self) -> bool {
        self.knows_the_end() && self.life.closed && self.position.version >= self.end.version
    }

    /// Refuses to read through to the end of a broken stream, or across a gap. Some clients never
    /// ask for a second page, and would take the part that they get for the whole.
    pub(super) fn check_can_reach_the_end(&self) -> Result<(), Problem> {
        if let Some(reason) = &self.head.broken {
            let stream = &self.head.stream;
            return Err(Problem::conflict(format!(
                "{stream} is broken here, and a repair may replace its records: {reason}; add ?max_bytes= to read them in pages"
            )));
        }
        let gaps = self.head.gaps();
        let next_gap = gaps.iter().find(|gap| *gap.end() > self.position.version);
        // If the gap begins right at the position, the read itself fails and names the offset after
        // it.
        let Some(gap) = next_gap.filter(|gap| *gap.start() > self.position.version + 1) else {
            return Ok(());
        };
        let detail = format!(
            "versions {} to {} of {} are a gap here, so it cannot be read through to its end; add ?max_bytes= to read up to the gap in pages",
            gap.start(),
            gap.end(),
            self.head.stream
        );
        Err(Problem::new(StatusCode::GONE, detail))
    }

    /// Fails if `known`, an offset in this server's history, shows that the client has read another
    /// history. Only an offset at the reader's own version can show that.
    fn check_position(&self, known: Offset) -> Result<(), Problem> {
        if known.version == self.position.version && known.contradicts(&self.position) {
            return Err(other_history());
        }
        Ok(())
    }

    /// Whether there are records to read, or the end of the stream to tell of.
    pub(super) fn has_news(&self) -> bool {
        self.position.version < self.end.version || self.life.closed
    }

    /// Waits until there is news or the deadline has passed, and keeps the stream from expiring as
    /// idle meanwhile. A reader that is not live returns at once. Fails if the token has lost its
    /// grant.
    pub(super) async fn wait(&mut self, deadline: Instant) -> Result<(), Problem> {
        let renew_after = match self.life.expiry {
            Some(Expiry::Idle { seconds }) => {
                (Duration::from_secs(seconds) / RENEWALS_IN_TTL).max(SHORTEST_RENEWAL)
            }
            _ => Duration::MAX,
        };
        while !self.has_news()
            && let Some(changes) = &mut self.changes
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            if let Ok(changed) =
                timeout_at(Instant::now() + left.min(renew_after), changes.next()).await
            {
                changed?;
                let with_tentative = false;
                let head = match changes.head() {
                    Some(head) => head,
                    None => self.server.node.head(self.head.stream.clone(), with_tentative).await?,
                };
                self.move_to(head).await?;
            }
            self.server.node.renew(&self.head);
        }
        self.access.check_still_reads(&self.head.stream)
    }

    /// Takes a newer state of the stream. Fails if the client's position is no longer part of it.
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
    pub(super) async fn refresh(&mut self, tentative: bool) -> Result<(), Problem> {
        let head = self.server.node.head(self.head.stream.clone(), tentative).await?;
        self.move_to(head).await
    }

    pub(super) fn head(&self) -> &Head {
        &self.head
    }

    pub(super) fn position(&self) -> Offset {
        self.position
    }

    /// Reads the next deltas, and checks that they continue the client's history. The position
    /// stays.
    pub(super) async fn deltas(&self, enough: Enough) -> Result<Vec<StoredDelta>, Problem> {
        let start = self.position.version;
        let deltas = self
            .server
            .node
            .read(&self.head, start, enough)
            .await
            .map_err(|error| self.problem(error))?;
        self.check_position(self.offset_in(&deltas, start))?;
        Ok(deltas)
    }

    /// Reads the next chunk and moves past it, no further than the stream went when the reader last
    /// looked. `wrap` makes the bytes to send from the framed records. On failure the position
    /// stays.
    pub(super) async fn read(
        &mut self,
        size: Size,
        wrap: impl Fn(&Chunk, Vec<u8>) -> Vec<u8>,
    ) -> Result<(Chunk, Bytes), Problem> {
        let start = self.position.version;
        let is_json = self.life.content_type.is_json();
        if let Some(reason) = self.head.broken.as_ref().filter(|_| start >= self.end.version) {
            let detail = format!(
                "{} is broken here, and goes on only after `tidepost repair`: {reason}",
                self.head.stream
            );
            return Err(Problem::try_again(detail));
        }
        let permit = self.server.read_budget.begin_read().await;
        let mut deltas = Vec::new();
        let mut next = self.position;
        if start < self.end.version {
            let (Size::About(bytes) | Size::AtMost(bytes)) = size;
            deltas = self.deltas(permit.enough(Enough { records: u64::MAX, bytes })).await?;
            let version = match size {
                Size::About(_) => deltas.last().map_or(start, StoredDelta::last_version),
                Size::AtMost(bytes) => last_that_fits(&deltas, start, bytes)?,
            };
            // A repair has replaced the history if the records stop short of the end, or reach it
            // with another hash.
            next = self.offset_in(&deltas, version);
            if version == start || (version == self.end.version && next.contradicts(&self.end)) {
                return Err(other_history());
            }
        }
        let is_up_to_date = next.version >= self.end.version && self.knows_the_end();
        let before = self.text_before(&deltas).await?;
        let chunk = Chunk {
            start,
            next,
            is_up_to_date,
            is_last: self.life.closed && is_up_to_date,
            before,
        };
        let body = permit
            .encode(size_of(&deltas), || Ok(wrap(&chunk, framed(&deltas, &chunk, is_json)?)))
            .await?;
        self.position = next;
        Ok((chunk, body))
    }

    /// Reads a later chunk of an answer that has begun. Unlike [`Self::read`], this checks the
    /// token's grant again, keeps the stream from expiring as idle, and waits if the server is too
    /// busy.
    pub(super) async fn read_on(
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
    pub(super) fn offset_in(&self, deltas: &[StoredDelta], version: u64) -> Offset {
        let delta = deltas.get(deltas.partition_point(|delta| delta.last_version() < version));
        Offset::new(
            self.life.incarnation,
            version,
            delta.and_then(|delta| delta.history_hash(version)),
        )
    }

    /// Turns a failed read into a problem. If the next records were trimmed or are in a gap, the
    /// detail gives the offset after them, which a client cannot work out.
    fn problem(&self, error: Error) -> Problem {
        let Error::Store(StoreError::Gone { through, .. }) = error else { return error.into() };
        let next = Offset::new(self.life.incarnation, through, None);
        Problem::from(error).and(&format!("that is the offset {next}"))
    }

    /// The last bytes of a text before `deltas`, if those may continue a character or a CRLF.
    async fn text_before(&self, deltas: &[StoredDelta]) -> Result<Vec<u8>, Problem> {
        let after = self.position.version;
        let first = deltas.first().filter(|first| self.looks_back && first.version == after + 1);
        let mut before = Vec::new();
        // 0x80..0xc0 are the continuation bytes of UTF-8. At most three bytes of a character
        // precede one.
        if let Some(b'\n' | 0x80..0xc0) = first.and_then(|first| first.records.body().first()) {
            let gaps =
                self.head.gaps().into_iter().map(|gap| *gap.end()).filter(|end| *end <= after);
            for version in (gaps.fold(self.head.floor(), u64::max)..after).rev().take(3) {
                let one = self
                    .server
                    .node
                    .read(&self.head, version, Enough { records: 1, bytes: 1 })
                    .await?;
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
pub(super) async fn end_of(server: &Server, head: &Head) -> Result<Offset, Problem> {
    let tail = head.state.tail().unwrap_or_default();
    let hash = match head.hash_at_end() {
        Some(hash) => Some(hash),
        None => server.node.history_hash(head.stream.clone(), tail).await?,
    };
    Ok(Offset::of(tail, hash))
}

/// The problem for an offset beyond the end of a stream that should be complete here. A host that
/// is recovering may still get those records back from its peers, so its client is told to wait.
async fn beyond_the_end(server: &Server) -> Problem {
    match server.node.status().await {
        Ok(status) if status.recovering.is_some() => {
            let detail = "this server is recovering, and does not have the stream as far as that offset; ask again";
            Problem::try_again(detail)
        }
        _ => other_history(),
    }
}

/// The problem for an offset whose records a restore or a repair has replaced.
fn other_history() -> Problem {
    let detail = "the reader's offset is of a history that this server does not have, as after a restore from an older backup or a \
                  repair; read the stream anew, from -1";
    Problem::new(StatusCode::GONE, detail)
}

/// The problem for an offset of an earlier incarnation of the stream.
fn replaced() -> Problem {
    Problem::new(
        StatusCode::GONE,
        "the reader's offset is of another stream of this name, which was deleted; read the stream anew, from -1",
    )
}
