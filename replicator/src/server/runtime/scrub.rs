//! The *scrub*: a background task that reads and checks all that a server stores, about weekly, so
//! that damage is found while a sound copy still exists.
//!
//! A *pass* checks the index against the checkpoint, then each stream's history, and then the
//! queues and receipts. Damaged history is fetched from a peer that has a link. Whatever is left
//! shows in the status, and is checked again until it has gone. The scrub never resolves a fork,
//! and never gives anything up: those are an operator's decisions.
//!
//! Its progress is saved in a small file, so that a pass goes on after a restart. Losing that file
//! only begins a new pass.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_queues::{CheckCursor, Fault, ScrubCursor, Verified, filesystem};
use tidepost_wire::{ServerName, StreamRef, Timestamp, decode, encode};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::clock::wall_time;
use super::threads::blocking;
use super::{Inner, Node};
use crate::api::{DiskStatus, Error, Head, LinkState};
use crate::server::core::{Input, Reply};

/// The name of the file of progress, in the data directory.
const FILE: &str = "scrub";
/// After each step the scrub rests for this many times as long as the step took.
const REST: u32 = 19;
/// The longest rest after one step. A step that a suspended machine has stretched earns no more.
const LONGEST_REST: Duration = Duration::from_secs(60);
/// How often the scrub sees whether a pass is due, and checks known damage again. It also waits
/// this long after a start, while the queues drain.
const LOOK_EVERY: Duration = Duration::from_secs(10 * 60);
/// The most damaged streams that are remembered.
const DAMAGED_STREAMS: usize = 100;

/// What the scrub has done and found. This is what its file holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Progress {
    /// When the last pass ended.
    finished_at: Option<Timestamp>,
    /// The last stream that an unfinished pass has checked.
    reached: Option<StreamRef>,
    damaged_streams: BTreeSet<StreamRef>,
    damaged_others: u64,
}

#[derive(Default)]
struct State {
    progress: Progress,
    /// How many times a stream was mended from a peer since the start, and the last in words.
    mended: (u64, Option<String>),
}

/// What the scrub shares with the node's handle.
#[derive(Default)]
pub(super) struct ScrubResults {
    state: Mutex<State>,
    /// Makes the scrub look again at once.
    wake: Notify,
}

impl ScrubResults {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has known damage checked again, because it may have been mended or removed.
    pub(super) fn look_again(&self) {
        let State { progress, .. } = &*self.state();
        if !progress.damaged_streams.is_empty() || progress.damaged_others > 0 {
            self.wake.notify_one();
        }
    }

    pub(super) fn add_to(&self, disk: &mut DiskStatus) {
        let State { progress, mended: (mended, last_mended) } = &*self.state();
        disk.scrubbed_at = progress.finished_at;
        disk.damaged_streams = progress.damaged_streams.iter().cloned().collect();
        disk.damaged_others = progress.damaged_others;
        disk.mended += mended;
        disk.last_mended = last_mended.clone().or(disk.last_mended.take());
    }
}

/// The scrub's task. It holds the node only during a step, so it never keeps one running.
pub(super) struct Scrub {
    node: Weak<Inner>,
    results: Arc<ScrubResults>,
    file: PathBuf,
    /// What the file holds, and when that was written.
    saved: (Progress, Instant),
    /// The peers that have been asked for a stream since the last pass began. Asking ends links.
    asked: BTreeSet<(StreamRef, ServerName)>,
}

impl Scrub {
    /// Starts the scrub of a node that serves from `data`, with passes that are `every` apart.
    pub(super) async fn start(node: &Node, data: PathBuf, every: Duration) {
        let file = data.join(FILE);
        let bytes = tokio::fs::read(&file).await.unwrap_or_default();
        let progress: Progress = decode(&bytes).unwrap_or_default();
        let results = node.0.scrub.clone();
        results.state().progress = progress.clone();
        results.look_again();
        let saved = (progress, Instant::now());
        let scrub = Self { node: Arc::downgrade(&node.0), results, file, saved, asked: [].into() };
        tokio::spawn(scrub.run(every));
    }

    async fn run(mut self, mut every: Duration) {
        loop {
            let is_woken =
                timeout(every.min(LOOK_EVERY), self.results.wake.notified()).await.is_ok();
            if let Ok(settings) = self.step(async |node| node.settings().await).await {
                every = settings.scrub_every;
            }
            let Progress { finished_at, reached, .. } = self.results.state().progress.clone();
            let now = wall_time();
            // A time in the future means that the clock has been set back.
            let age = finished_at.and_then(|then| now.0.checked_sub(then.0));
            let is_due = reached.is_some() || age.is_none_or(|age| age >= every.as_millis() as u64);
            let result = if is_due && !is_woken { self.pass().await } else { self.recheck().await };
            // Any other error is that of a disk which has failed, and the status shows that.
            if matches!(result, Err(Error::Stopped)) {
                return;
            }
            self.save().await;
        }
    }

    /// Runs one bounded piece of work on the node, and then rests.
    async fn step<T>(&self, work: impl AsyncFnOnce(Node) -> Result<T, Error>) -> Result<T, Error> {
        let began = Instant::now();
        let result = work(Node(self.node.upgrade().ok_or(Error::Stopped)?)).await;
        sleep((began.elapsed() * REST).min(LONGEST_REST)).await;
        result
    }

    async fn pass(&mut self) -> Result<(), Error> {
        self.asked.clear();
        let mut cursor = CheckCursor::default();
        while !cursor.is_done() {
            let check = async |node: Node| {
                let disk = node.read_unsynced(|data| Ok(data.disk.clone())).await?;
                blocking(move || disk.storage().check_some(&mut cursor).map(|_| cursor)).await
            };
            cursor = self.step(check).await?;
        }
        loop {
            let reached = self.results.state().progress.reached.clone();
            let heads = self.step(async |node| node.streams(reached).await).await?;
            if heads.is_empty() {
                break;
            }
            for head in heads {
                self.check_stream(&head.stream).await?;
                self.results.state().progress.reached = Some(head.stream);
                if self.saved.1.elapsed() >= LOOK_EVERY {
                    self.save().await;
                }
            }
        }
        self.check_others().await?;
        let progress = &mut self.results.state().progress;
        progress.reached = None;
        progress.finished_at = Some(wall_time());
        Ok(())
    }

    /// Checks again only what is known to be damaged.
    async fn recheck(&mut self) -> Result<(), Error> {
        let known = self.results.state().progress.clone();
        for stream in &known.damaged_streams {
            self.check_stream(stream).await?;
        }
        if known.damaged_others > 0 {
            self.check_others().await?;
        }
        Ok(())
    }

    /// Checks a stream, mends what it can, and records whether damage is left.
    async fn check_stream(&mut self, stream: &StreamRef) -> Result<(), Error> {
        let mut faults = self.faults_of(stream).await?;
        if let Some(first) = faults.first().map(|fault| fault.what.clone()) {
            for peer in self.step(async |node| node.linked_sources(stream).await).await? {
                if faults.is_empty() || !self.asked.insert((stream.clone(), peer.clone())) {
                    continue;
                }
                self.step(async |node| node.mend(stream, &peer, faults).await).await?;
                faults = self.faults_of(stream).await?;
                if faults.is_empty() {
                    let mended = &mut self.results.state().mended;
                    *mended =
                        (mended.0 + 1, Some(format!("{first}; {stream} was mended from {peer}")));
                }
            }
        }
        let damaged = &mut self.results.state().progress.damaged_streams;
        if faults.is_empty() {
            damaged.remove(stream);
        } else if damaged.len() < DAMAGED_STREAMS {
            damaged.insert(stream.clone());
        }
        Ok(())
    }

    /// The damaged ranges of a stream. One that is deleted meanwhile has none.
    async fn faults_of(&self, stream: &StreamRef) -> Result<Vec<Fault>, Error> {
        let head: Head = self.step(async |node| node.head(stream.clone(), false).await).await?;
        let mut verified = Verified::default();
        while !verified.is_done {
            verified = match self.step(async |node| node.verify_some(&head, verified).await).await {
                Err(Error::Forgotten(_)) => return Ok(Vec::new()),
                result => result?,
            };
        }
        Ok(verified.faults)
    }

    /// Checks the queues, the dead letters and the receipts.
    async fn check_others(&self) -> Result<(), Error> {
        let mut damaged = 0;
        let mut cursor = Some(ScrubCursor::default());
        while let Some(from) = cursor {
            let flaws;
            (flaws, cursor) = self.step(async |node| node.scrub(from).await).await?;
            damaged += flaws.len() as u64;
        }
        self.results.state().progress.damaged_others = damaged;
        Ok(())
    }

    /// Writes the progress if it has changed. A failure only costs some work after a restart.
    async fn save(&mut self) {
        let progress = self.results.state().progress.clone();
        if progress != self.saved.0 {
            let (file, bytes) = (self.file.clone(), encode(&progress));
            let write = move || filesystem::replace(&file, &bytes, filesystem::PRIVATE);
            let _ = tokio::task::spawn_blocking(write).await;
        }
        self.saved = (progress, Instant::now());
    }
}

impl Node {
    /// The peers with a link that may have a copy of a stream: its host, or at the host those that
    /// may read it. No other peer may learn the stream's name.
    async fn linked_sources(&self, stream: &StreamRef) -> Result<Vec<ServerName>, Error> {
        let settings = self.settings().await?;
        let may_have_it = |peer: &ServerName| {
            if stream.host == settings.name {
                settings.peers.get(peer).is_some_and(|peer| peer.grants.may_read(&stream.name))
            } else {
                *peer == stream.host
            }
        };
        let linked =
            self.status().await?.peers.into_iter().filter(|peer| peer.link == LinkState::Up);
        Ok(linked.map(|peer| peer.name).filter(may_have_it).collect())
    }

    /// Replaces damaged history with a peer's, as far as that has the same. It is no error if the
    /// peer cannot help.
    async fn mend(
        &self,
        stream: &StreamRef,
        peer: &ServerName,
        faults: Vec<Fault>,
    ) -> Result<(), Error> {
        self.check_writable().await?;
        let (stream, from) = (stream.clone(), peer.clone());
        let _: Reply = self.request(|ticket| Input::Mend { ticket, stream, from, faults }).await?;
        Ok(())
    }
}
