//! Reading from a node. Each answer is held back until all that it shows is on disk.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::{Rows, StoreError, Verified};
use tidepost_wire::StreamRef;
use tokio::sync::oneshot;

use super::engine::Message;
use super::{Error, Node, blocking};
use crate::protocol::Core;
use crate::{Enough, Head, QueueCursor, QueuedDelta, Status, StoredDelta, reading};

/// A status waits this long for the disk. It must come also when the disk hangs.
const STATUS_PATIENCE: Duration = Duration::from_secs(1);
const STREAMS_IN_PAGE: usize = 500;

impl Node {
    pub async fn status(&self) -> Result<Status, Error> {
        let status = self.glance(Core::status).await?;
        tokio::time::timeout(STATUS_PATIENCE, self.barrier()).await.unwrap_or(Ok(()))?;
        Ok(status)
    }

    /// Where a stream stands, with or without its tentative deltas.
    pub async fn head(&self, stream: StreamRef, tentative: bool) -> Result<Head, Error> {
        self.inspect(move |core| core.head(&stream, tentative)).await
    }

    /// The deltas that hold the records after version `after`, up to `head`.
    pub async fn read(&self, head: &Head, after: u64, enough: Enough) -> Result<Vec<StoredDelta>, Error> {
        let (rows, head) = (Rows::new(self.0.disk.clone()), head.clone());
        blocking(move || reading::read(&rows, &head, after, enough)).await
    }

    /// The next streams that have a history here, deleted ones too. An empty page is the last.
    pub async fn streams(&self, after: Option<StreamRef>) -> Result<Vec<Head>, Error> {
        self.inspect(move |core| {
            let rows = core.rows().streams_after(after.as_ref(), STREAMS_IN_PAGE)?;
            rows.iter().map(|row| core.head(&row.stream, false)).collect()
        })
        .await
    }

    /// The next queued deltas, and where to go on from if there may be more.
    pub async fn list_queues(&self, cursor: QueueCursor) -> Result<(Vec<QueuedDelta>, Option<QueueCursor>), Error> {
        self.inspect(move |core| core.list_queues(cursor)).await
    }

    /// Checks every checksum, hash and signature of a stream's committed history, up to `head`.
    pub async fn verify(&self, head: &Head) -> Result<Verified, Error> {
        let keys = self.glance(|core| {
            let names = core.settings().peers.keys().chain([&core.settings().name]);
            Ok(names.filter_map(|name| Some((name.clone(), core.key_of(name)?))).collect::<BTreeMap<_, _>>())
        });
        let (keys, rows, head) = (keys.await?, Rows::new(self.0.disk.clone()), head.clone());
        blocking(move || rows.verify_stream(&head.stream, &head.committed, |name| keys.get(name).copied())).await
    }

    /// The free bytes on the file system that holds the data.
    pub async fn free_bytes(&self) -> Result<u64, Error> {
        let disk = self.0.disk.clone();
        blocking(move || disk.free_bytes()).await
    }

    async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Core) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let seen = self.glance(look).await?;
        self.barrier().await.map(|()| seen)
    }

    async fn glance<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Core) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let (sender, receiver) = oneshot::channel();
        self.0.mailbox.post(Message::Inspect(Box::new(move |core| drop(sender.send(look(core))))));
        Ok(receiver.await.map_err(|_| Error::Stopped)??)
    }
}
