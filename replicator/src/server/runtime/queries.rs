//! The node's calls that only read: the status, streams, feeds, queues and checks of the history.
//!
//! A short query runs in the engine, between two inputs of the protocol's state machine.
//! `read_synced` holds its answer back until all that it saw is on disk, so a caller is never shown
//! records that a crash could undo. `read_unsynced` does not wait, so what it returns may still be
//! undone. A long read runs on tokio's blocking pool, and does not delay the protocol. It stops at
//! a `Head`, a snapshot of where a stream ends that is known to be on disk.
//!
//! Records are stored in *deltas* (atomic writes), and a *run* is consecutive deltas of one stream.
//! `Node::renew` is the one call here that has an effect: it puts off a stream's expiry.

use std::time::Duration;

use tidepost_queues::{Flaw, IncarnationUnknown, Rows, ScrubCursor, StoreError, Verified};
use tidepost_wire::{ContentType, DeltaId, Expiry, Hash, Life, Producer, StreamRef, Tail};
use tokio::sync::oneshot;

use super::Node;
use super::engine::OpenData;
use super::lamport::LamportMerge;
use super::mailbox::{Barrier, Message, ReplyTo};
use super::threads::blocking;
use crate::api::{
    Enough, Error, FeedCursor, FeedPage, Head, LamportPage, OpenedDelta, QueuedDelta, Selection,
    Status, StoredDelta, feed, reading,
};
use crate::server::core::{Core, Input, QueueCursor, Ticket};

/// How long a status waits for the disk. A status must come even when the disk hangs.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// The most streams that one call to [`Node::streams`] returns.
const STREAMS_IN_PAGE: usize = 500;

impl Node {
    /// The node's health, queues and links. It answers even while the disk has failed or hangs. See
    /// [`Status::is_current`].
    pub async fn status(&self) -> Result<Status, Error> {
        if let Some(last_known) = self.0.reopening.borrow().clone() {
            return Ok(last_known);
        }
        let (sender, seen) = oneshot::channel();
        let (reply_to, synced) = oneshot::channel();
        self.0.mailbox.post(Message::Status(sender, self.new_barrier(reply_to)));
        let mut reopening = self.0.reopening.clone();
        let last_known = async { reopening.wait_for(Option::is_some).await.ok()?.clone() };
        let mut status = tokio::select! {
            biased;
            status = seen => status.map_err(|_| Error::Stopped)?,
            Some(status) = last_known => return Ok(status),
        };
        // If the disk fails before it has synced, what the status counts as done may be lost.
        if let Ok(reply) = tokio::time::timeout(STATUS_TIMEOUT, synced).await
            && !matches!(reply, Ok(Ok(_)))
        {
            status.is_current = false;
        }
        self.0.scrub.add_to(&mut status.disk);
        Ok(status)
    }

    /// The status just after the data was opened, with the queues as the last process left them. It
    /// is `None` if the disk was too full for the data to be opened.
    pub fn status_at_start(&self) -> Option<&Status> {
        self.0.first_status.as_ref()
    }

    /// Where a stream stands on this server, with or without its tentative deltas, which the
    /// stream's host is not yet known to have committed.
    pub async fn head(&self, stream: StreamRef, tentative: bool) -> Result<Head, Error> {
        if tentative {
            return self.read_synced(move |core| core.head(&stream, tentative)).await;
        }
        let reservation = match self.0.read_cache.head(&stream) {
            Ok(head) => return Ok(Head::clone(&head)),
            Err(reservation) => reservation,
        };
        let head = self.read_synced(move |core| core.head(&stream, tentative)).await?;
        self.0.read_cache.fill(reservation, &head);
        Ok(head)
    }

    /// Returns the deltas that hold the records after version `after`, up to `head` or until there
    /// are `enough`. The first delta may hold earlier records too.
    pub async fn read(
        &self,
        head: &Head,
        after: u64,
        enough: Enough,
    ) -> Result<Vec<StoredDelta>, Error> {
        if let Some(deltas) = reading::read_cached(head, after, enough) {
            return Ok(deltas);
        }
        let read = move |rows: &Rows, head: &Head| {
            let deltas = reading::read(rows, head, after, enough);
            if deltas.is_err() {
                // A trim may have passed the reader since it took its head. That is the better
                // error.
                rows.missing(&head.stream)?.readable_through(&head.stream, after)?;
            }
            deltas
        };
        let deltas = self.read_history(head, read).await?;
        self.0.read_cache.keep_newest(head, &deltas);
        Ok(deltas)
    }

    /// The history hash after the run that holds the version `at`. Two histories that agree on it
    /// have the same records through that version. It is `None` if the stream is broken here (it
    /// has two conflicting histories), or this server does not have that part of it.
    pub async fn history_hash(&self, stream: StreamRef, at: Tail) -> Result<Option<Hash>, Error> {
        let named = stream.clone();
        let query = move |data: &OpenData| {
            let rows = data.core.rows();
            Ok((rows.stream_state(&named)?, rows.broken(&named)?.is_some(), rows.view()))
        };
        let (state, is_broken, rows) = self.read_unsynced(query).await?;
        let has_it = |end: &Tail| {
            !is_broken && end.incarnation == at.incarnation && end.version >= at.version
        };
        let Some(end) = state.tail().filter(has_it) else { return Ok(None) };
        match reading::hash_at_end(&state).filter(|_| end.version == at.version) {
            Some(hash) => Ok(Some(hash)),
            None => {
                blocking(move || {
                    reading::history_hash(&rows, &stream, state.mark.place.since, at.version)
                })
                .await
            }
        }
    }

    /// The content type with which a delta that is queued here will create the stream, if its host
    /// has no such stream yet.
    pub async fn queued_type(&self, stream: StreamRef) -> Result<Option<ContentType>, Error> {
        self.read_unsynced(move |data| {
            let Some(IncarnationUnknown::UntilSettled(id)) =
                data.core.rows().incarnation_unknown(&stream)?
            else {
                return Ok(None);
            };
            let delta = data.core.open_queued(id)?.and_then(|queued| queued.delta.ok());
            Ok(delta.and_then(|delta| delta.change().creates().cloned()))
        })
        .await
    }

    /// Whether this write of a producer meets a gap in its sequence because an earlier write, which
    /// was accepted here, has failed.
    pub async fn follows_dead_letter(
        &self,
        stream: StreamRef,
        write: Producer,
    ) -> Result<bool, Error> {
        self.read_unsynced(move |data| data.core.follows_dead_letter(&stream, write)).await
    }

    /// Tells the stream's host that the stream is being read, if it expires when idle. Reading
    /// alone does not keep it alive.
    pub fn renew(&self, head: &Head) {
        if matches!(head.committed.life, Some(Life { expiry: Some(Expiry::Idle { .. }), .. })) {
            self.0.mailbox.post_input(Input::Renew(head.stream.clone()));
        }
    }

    /// The next committed records of the streams that are `wanted`, in the order in which they
    /// committed here. It fails with [`Error::VoidCursor`] rather than skip records.
    pub async fn feed(
        &self,
        after: FeedCursor,
        wanted: impl Fn(&StreamRef) -> bool + Send + 'static,
        enough: Enough,
    ) -> Result<FeedPage, Error> {
        let (rows, end) =
            self.read_unsynced(|data| Ok((data.core.rows().view(), data.core.committed()))).await?;
        blocking(move || feed::read(&rows, after, end, &wanted, enough))
            .await?
            .ok_or(Error::VoidCursor)
    }

    /// The first committed records of the streams that are `wanted`, by Lamport stamp, host, name
    /// and version. Servers that hold the same records give the same page.
    pub async fn feed_by_lamport(
        &self,
        wanted: impl Fn(&StreamRef) -> bool,
        enough: Enough,
    ) -> Result<LamportPage, Error> {
        LamportMerge::begin(self, wanted, enough.records).await?.next_page(enough).await
    }

    /// Starts to read the order of [`Node::feed_by_lamport`] with no limit, a page at a time. Each
    /// stream counts as far as it had come when this was called.
    pub async fn merge_by_lamport(
        &self,
        wanted: impl Fn(&StreamRef) -> bool,
    ) -> Result<LamportMerge, Error> {
        LamportMerge::of_all(self, wanted).await
    }

    /// The next page of the streams that have a history here, deleted ones included. Pass the last
    /// stream of one page to get the next. An empty page is the last.
    pub async fn streams(&self, after: Option<StreamRef>) -> Result<Vec<Head>, Error> {
        self.read_synced(move |core| {
            let rows = core.rows().streams_after(after.as_ref(), STREAMS_IN_PAGE)?;
            rows.iter().map(|row| core.head(&row.stream, false)).collect()
        })
        .await
    }

    /// The next page of the queued deltas that `selection` chooses, and the cursor for the page
    /// after it, if there may be one.
    pub async fn list_queues(
        &self,
        selection: &Selection,
        cursor: Option<QueueCursor>,
    ) -> Result<(Vec<QueuedDelta>, Option<QueueCursor>), Error> {
        let selection = selection.clone();
        self.read_synced(move |core| core.list_queues(&selection, cursor)).await
    }

    /// A delta that is in some queue here, with its records, or `None` if it is in none.
    pub async fn open_queued(&self, id: DeltaId) -> Result<Option<OpenedDelta>, Error> {
        self.read_synced(move |core| core.open_queued(id)).await
    }

    /// Checks every checksum, hash and signature of a stream's committed history, up to `head`.
    pub async fn verify(&self, head: &Head) -> Result<Verified, Error> {
        let mut verified = Verified::default();
        while !verified.is_done {
            verified = self.verify_some(head, verified).await?;
        }
        Ok(verified)
    }

    /// Does one bounded step of [`Node::verify`], going on from `so_far`. Start with the default.
    pub async fn verify_some(&self, head: &Head, mut so_far: Verified) -> Result<Verified, Error> {
        let keys = self.read_unsynced(|data| Ok(data.core.keys().clone())).await?;
        let faults = so_far.faults.len();
        let step = move |rows: &Rows, head: &Head| {
            rows.verify_some(&head.stream, &head.committed, &keys, &mut so_far)?;
            Ok(so_far)
        };
        let verified = self.read_history(head, step).await?;
        // History that was deleted during the check looks damaged, and must not be reported so.
        if verified.faults.len() > faults {
            self.check_still_there(head).await?;
        }
        Ok(verified)
    }

    /// Does the first step of [`Node::verify`] for as many of `heads` as one step has room for,
    /// which is much quicker for small streams. It stops before the first that is not sound. The
    /// last result may be unfinished.
    #[doc(hidden)]
    pub async fn verify_while_sound(&self, heads: &[Head]) -> Result<Vec<Verified>, Error> {
        let keys = self.read_unsynced(|data| Ok(data.core.keys().clone())).await?;
        let rows = self.view().await?;
        let heads = heads.to_vec();
        blocking(move || {
            let heads = heads.iter().map(|head| (&head.stream, &head.committed));
            Ok(rows.verify_while_sound(heads, &keys))
        })
        .await
    }

    /// Does one bounded step of checking all that is stored besides the streams' histories. It
    /// returns the flaws that it found, and the cursor for the next step if there is more.
    pub async fn scrub(
        &self,
        from: ScrubCursor,
    ) -> Result<(Vec<Flaw>, Option<ScrubCursor>), Error> {
        let rows = self.view().await?;
        blocking(move || rows.scrub(from)).await
    }

    /// A handle through which another thread can read the disk.
    pub(super) async fn view(&self) -> Result<Rows, Error> {
        match self.0.read_cache.view() {
            Some(view) => Ok(view),
            None => self.read_unsynced(|data| Ok(data.core.rows().view())).await,
        }
    }

    /// Runs `read` on the blocking pool. If the history is removed meanwhile, the error says so,
    /// and does not call it damaged.
    async fn read_history<T: Send + 'static>(
        &self,
        head: &Head,
        read: impl FnOnce(&Rows, &Head) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let rows = self.view().await?;
        let then = head.clone();
        let result = blocking(move || read(&rows, &then)).await;
        if result.is_err() {
            self.check_still_there(head).await?;
        }
        result
    }

    /// Fails if the stream's history no longer leads through `then`.
    async fn check_still_there(&self, then: &Head) -> Result<(), Error> {
        let now = self.head(then.stream.clone(), false).await?;
        let old = then.committed.mark.place;
        let new = now.committed.mark.place;
        if new.index < old.index || new.since != old.since {
            Err(Error::Forgotten(now.stream))
        } else {
            Ok(())
        }
    }

    /// Runs `query` in the engine, and returns its result once all that it saw is on disk.
    pub(super) async fn read_synced<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Core) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply_to, synced) = oneshot::channel();
        let result = self.query(|data| query(&data.core), Some(self.new_barrier(reply_to))).await?;
        synced.await.map_err(|_| Error::Stopped)??;
        Ok(result)
    }

    /// Runs `query` in the engine, and returns at once. It may see writes that a crash would undo.
    pub(super) async fn read_unsynced<T: Send + 'static>(
        &self,
        query: impl FnOnce(&OpenData) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        self.query(query, None).await
    }

    async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&OpenData) -> Result<T, StoreError> + Send + 'static,
        barrier: Option<Barrier>,
    ) -> Result<T, Error> {
        let (sender, result) = oneshot::channel();
        let answer = Box::new(move |data: Result<&OpenData, Error>| {
            let _ = sender.send(data.and_then(|data| Ok(query(data)?)));
        });
        self.0.mailbox.post(Message::Query(answer, barrier));
        result.await.map_err(|_| Error::Stopped)?
    }

    fn new_barrier(&self, reply_to: ReplyTo) -> Barrier {
        Barrier { ticket: Ticket(self.take_tickets(1).start), reply_to }
    }
}
