//! Reading from a node. Each answer is held back until all that it shows is on disk.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tidepost_queues::{Flaw, Rows, ScrubCursor, StoreError, Unpinned, Verified};
use tidepost_wire::{ContentType, DeltaId, Expiry, Hash, Life, Producer, StreamRef, Tail};
use tokio::sync::oneshot;

use super::engine::Opened;
use super::mailbox::{Message, ReplyTo};
use super::{Error, Node, blocking};
use crate::server::core::{Core, Input, Ticket};
use crate::{
    Enough, FeedCursor, FeedPage, Head, LamportMerge, OpenedDelta, QueueCursor, QueuedDelta, Selection, Status,
    StoredDelta, api::feed, api::reading,
};

/// A status waits this long for the disk. It must come also when the disk hangs.
const STATUS_PATIENCE: Duration = Duration::from_secs(1);
const STREAMS_IN_PAGE: usize = 500;

impl Node {
    pub async fn status(&self) -> Result<Status, Error> {
        if let Some(last_known) = self.0.reopening.borrow().clone() {
            return Ok(last_known);
        }
        let ((sender, seen), (synced, barrier)) = (oneshot::channel(), oneshot::channel());
        self.0.mailbox.post(Message::Status(sender, (self.ticket(), synced)));
        let mut reopening = self.0.reopening.clone();
        let last_known = async { reopening.wait_for(Option::is_some).await.ok()?.clone() };
        let mut status = tokio::select! {
            biased;
            status = seen => status.map_err(|_| Error::Stopped)?,
            Some(status) = last_known => return Ok(status),
        };
        // What it counts as done may have been lost, if the disk failed meanwhile.
        status.is_current &= matches!(tokio::time::timeout(STATUS_PATIENCE, barrier).await, Ok(Ok(Ok(_))) | Err(_));
        Ok(status)
    }

    /// The queues as the last run left them, unless the disk was too full for them to be opened.
    pub fn status_at_start(&self) -> Option<&Status> {
        self.0.first_status.as_ref()
    }

    /// Where a stream stands, with or without its tentative deltas.
    pub async fn head(&self, stream: StreamRef, tentative: bool) -> Result<Head, Error> {
        self.inspect(move |core| core.head(&stream, tentative)).await
    }

    /// The deltas that hold the records after version `after`, up to `head`.
    pub async fn read(&self, head: &Head, after: u64, enough: Enough) -> Result<Vec<StoredDelta>, Error> {
        match reading::read_at_hand(head, after, enough) {
            Some(deltas) => Ok(deltas),
            None => {
                // A trim may have passed the reader since it took its head.
                let read = move |rows: &Rows, head: &Head| {
                    reading::read(rows, head, after, enough).or_else(|error| {
                        rows.missing(&head.stream)?.readable_through(&head.stream, after).and(Err(error))
                    })
                };
                self.read_history(head, read).await
            }
        }
    }

    /// The history hash after the run that holds a version. Two histories that agree on it have the same records through
    /// that version. It is `None` if the stream is broken here, or this server does not have that part of it.
    pub async fn history_hash(&self, stream: StreamRef, at: Tail) -> Result<Option<Hash>, Error> {
        let named = stream.clone();
        let look = move |opened: &Opened| {
            let rows = opened.core.rows();
            Ok((rows.stream_state(&named)?, rows.broken(&named)?.is_some(), rows.view()))
        };
        let (state, is_broken, rows) = self.glance(look).await?;
        let has_it = |end: &Tail| !is_broken && end.incarnation == at.incarnation && end.version >= at.version;
        let Some(end) = state.tail().filter(has_it) else { return Ok(None) };
        match reading::hash_at_end(&state).filter(|_| end.version == at.version) {
            Some(hash) => Ok(Some(hash)),
            None => blocking(move || reading::history_hash(&rows, &stream, state.mark.place.since, at.version)).await,
        }
    }

    /// The type of the stream that a delta in the queue here will create, if it finds none.
    pub async fn queued_type(&self, stream: StreamRef) -> Result<Option<ContentType>, Error> {
        self.glance(move |opened| {
            let Some(Unpinned::UntilSettled(id)) = opened.core.rows().unpinned(&stream)? else { return Ok(None) };
            let delta = opened.core.open_queued(id)?.and_then(|queued| queued.delta.ok());
            Ok(delta.and_then(|delta| delta.change().creates().cloned()))
        })
        .await
    }

    /// Whether this write of a producer meets a gap because an earlier one, which was accepted here, has failed.
    pub async fn follows_dead_letter(&self, stream: StreamRef, write: Producer) -> Result<bool, Error> {
        self.glance(move |opened| opened.core.follows_dead_letter(&stream, write)).await
    }

    /// Tells the stream's host that it is being read, if it expires when idle. Reading alone does not.
    pub fn renew(&self, head: &Head) {
        if matches!(head.committed.life, Some(Life { expiry: Some(Expiry::Idle { .. }), .. })) {
            self.0.mailbox.post(Message::Input(Input::Renew(head.stream.clone())));
        }
    }

    /// The next committed records of the streams that are `wanted`, in the order in which they committed here.
    pub async fn feed(
        &self,
        after: FeedCursor,
        wanted: impl Fn(&StreamRef) -> bool + Send + 'static,
        enough: Enough,
    ) -> Result<FeedPage, Error> {
        let (rows, end) = self.glance(|opened| Ok((opened.core.rows().view(), opened.core.committed()))).await?;
        blocking(move || feed::read(&rows, (after, end), &wanted, enough)).await?.ok_or(Error::VoidCursor)
    }

    /// The first committed records of the streams that are `wanted`, by Lamport stamp, host, name and version.
    /// Servers that hold the same records give the same page.
    pub async fn feed_by_lamport(
        &self,
        wanted: impl Fn(&StreamRef) -> bool,
        enough: Enough,
    ) -> Result<crate::api::lamport::LamportPage, Error> {
        LamportMerge::begin(self, wanted, enough.records).await?.next_page(enough).await
    }

    /// The same order with no limit, a page at a time. Each stream counts as far as it had come when this was called.
    pub async fn merge_by_lamport(&self, wanted: impl Fn(&StreamRef) -> bool) -> Result<LamportMerge, Error> {
        LamportMerge::of_all(self, wanted).await
    }

    /// The next streams that have a history here, deleted ones too. An empty page is the last.
    pub async fn streams(&self, after: Option<StreamRef>) -> Result<Vec<Head>, Error> {
        self.inspect(move |core| {
            let rows = core.rows().streams_after(after.as_ref(), STREAMS_IN_PAGE)?;
            rows.iter().map(|row| core.head(&row.stream, false)).collect()
        })
        .await
    }

    /// The next chosen deltas in the queues, and where to go on from if there may be more.
    pub async fn list_queues(
        &self,
        selection: &Selection,
        cursor: Option<QueueCursor>,
    ) -> Result<(Vec<QueuedDelta>, Option<QueueCursor>), Error> {
        let selection = selection.clone();
        self.inspect(move |core| core.list_queues(&selection, cursor)).await
    }

    /// A delta that is in some queue here, with its records.
    pub async fn open_queued(&self, id: DeltaId) -> Result<Option<OpenedDelta>, Error> {
        self.inspect(move |core| core.open_queued(id)).await
    }

    /// Checks every checksum, hash and signature of a stream's committed history, up to `head`.
    pub async fn verify(&self, head: &Head) -> Result<Verified, Error> {
        let mut verified = Verified::default();
        while !verified.is_done {
            verified = self.verify_some(head, verified).await?;
        }
        Ok(verified)
    }

    /// One bounded step of that, which goes on from `so_far`.
    pub async fn verify_some(&self, head: &Head, mut so_far: Verified) -> Result<Verified, Error> {
        let (keys, faults) = (self.glance(|opened| Ok(opened.core.keys().clone())).await?, so_far.faults.len());
        let step = move |rows: &Rows, head: &Head| {
            rows.verify_some(&head.stream, &head.committed, &keys, &mut so_far).map(|()| so_far)
        };
        let verified = self.read_history(head, step).await?;
        if verified.faults.len() > faults {
            self.check_still_there(head).await?;
        }
        Ok(verified)
    }

    /// One bounded step of reading all else that is stored. It gives where to go on, if there is more.
    pub async fn scrub(&self, from: ScrubCursor) -> Result<(Vec<Flaw>, Option<ScrubCursor>), Error> {
        let rows = self.view().await?;
        blocking(move || rows.scrub(from)).await
    }

    /// The disk, for another thread.
    pub(super) async fn view(&self) -> Result<Rows, Error> {
        self.glance(|opened| Ok(opened.core.rows().view())).await
    }

    /// Reads away from the protocol's thread. What is taken away meanwhile is not called damaged.
    async fn read_history<T: Send + 'static>(
        &self,
        head: &Head,
        read: impl FnOnce(&Rows, &Head) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let (rows, then) = (self.view().await?, head.clone());
        let result = blocking(move || read(&rows, &then)).await;
        if result.is_err() {
            self.check_still_there(head).await?;
        }
        result
    }

    /// Fails if the stream's history no longer leads through `then`.
    async fn check_still_there(&self, then: &Head) -> Result<(), Error> {
        let now = self.head(then.stream.clone(), false).await?;
        let (old, new) = (then.committed.mark.place, now.committed.mark.place);
        if new.index < old.index || new.since != old.since { Err(Error::Forgotten(now.stream)) } else { Ok(()) }
    }

    /// Looks, and waits until all that it saw is on disk.
    pub(super) async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Core) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let (synced, barrier) = oneshot::channel();
        let seen = self.look(|opened| look(&opened.core), Some(synced)).await?;
        barrier.await.map_err(|_| Error::Stopped)?.map(|_| seen)
    }

    /// Looks, and does not wait for the disk.
    pub(super) async fn glance<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Opened) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        self.look(look, None).await
    }

    async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Opened) -> Result<T, StoreError> + Send + 'static,
        synced: Option<ReplyTo>,
    ) -> Result<T, Error> {
        let (sender, seen) = oneshot::channel();
        let look = Box::new(move |opened: Result<&Opened, Error>| {
            drop(sender.send(opened.and_then(|opened| Ok(look(opened)?))))
        });
        self.0.mailbox.post(Message::Look(look, synced.map(|synced| (self.ticket(), synced))));
        seen.await.map_err(|_| Error::Stopped)?
    }

    fn ticket(&self) -> Ticket {
        Ticket(self.0.tickets.fetch_add(1, Ordering::Relaxed))
    }
}
