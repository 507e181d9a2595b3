//! Reading from a node. Each answer is held back until all that it shows is on disk.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tidepost_queues::{Rows, StoreError, Verified};
use tidepost_wire::{DeltaId, Expiry, Life, StreamRef};
use tokio::sync::oneshot;

use super::engine::Opened;
use super::mailbox::{Message, ReplyTo};
use super::{Error, Node, blocking};
use crate::protocol::{Core, Input, Ticket};
use crate::{
    Enough, FeedCursor, FeedPage, Head, OpenedDelta, QueueCursor, QueuedDelta, Selection, Status, StoredDelta, feed,
    reading,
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
            None => self.read_history(head, move |rows, head| reading::read(rows, head, after, enough)).await,
        }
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
        let (rows, end) = self.glance(|opened| Ok((Rows::new(opened.disk.clone()), opened.core.committed()))).await?;
        blocking(move || feed::read(&rows, (after, end), &wanted, enough)).await?.ok_or(Error::VoidCursor)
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
        let keys = self.glance(|opened| Ok(opened.core.keys().clone())).await?;
        self.read_history(head, move |rows, head| rows.verify_stream(&head.stream, &head.committed, &keys)).await
    }

    /// Reads away from the protocol's thread. A copy that is forgotten meanwhile is not called damaged.
    async fn read_history<T: Send + 'static>(
        &self,
        head: &Head,
        read: impl FnOnce(&Rows, &Head) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let (rows, then) = (self.glance(|opened| Ok(Rows::new(opened.disk.clone()))).await?, head.clone());
        let result = blocking(move || read(&rows, &then)).await;
        let index = |head: &Head| head.committed.mark.place.index;
        if result.is_err() && index(&self.head(head.stream.clone(), false).await?) < index(head) {
            return Err(Error::Forgotten(head.stream.clone()));
        }
        result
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
