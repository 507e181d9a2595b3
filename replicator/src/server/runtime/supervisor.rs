//! Keeps a server going when its disk fails or fills, and owns what outlives one opening of the
//! data.
//!
//! After a failed write or sync, nobody knows what the disk holds. So the *engine*, which runs the
//! protocol's state machine, is dropped with all its state, nothing is acknowledged, and the data
//! is opened again as it would be after a crash. Meanwhile the supervisor itself answers the
//! *mailbox*, the queue of callers' requests, with errors and the last known status. It runs on the
//! protocol thread. In a cluster it does not reopen, because the cluster's member owns the disk,
//! and lends it to the server for a *term* as leader.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tidepost_queues::{LocalDisk, Opening, Result, StoreError, Writer, member_mark};
use tidepost_wire::SecretKey;
use tokio::sync::watch;

use super::changes::Watchers;
use super::clock::Clock;
use super::engine::{Ending, Engine, OpenData, STUCK_COMMIT, SharedEngine};
use super::mailbox::{Mailbox, Message};
use super::network::Network;
use super::options::Options;
use super::read_cache::ReadCache;
use super::term::Term;
use super::threads::start_maintenance;
use super::writer::{WriterState, WriterThread};
use crate::api::{Applies, Error, Event, Health, LinkState, Observer, Refusals, Settings, Status};
use crate::server::core::{Core, Input, LEAST_RESERVE, Mode};

/// The shortest wait before the data is opened again. The wait doubles with each failure.
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// The longest wait before the data is opened again.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// An opening that has worked for this long resets the wait.
const PROVEN_AFTER: Duration = Duration::from_secs(10);

/// The part of a running server that survives a failure of the disk.
pub(super) struct Supervisor {
    pub(super) network: Network,
    pub(super) clock: Clock,
    pub(super) watchers: Watchers,
    pub(super) read_cache: ReadCache,
    pub(super) mailbox: Mailbox,
    pub(super) inbox: Receiver<Message>,
    /// How many engines have been started. The present one has this number.
    pub(super) openings: u64,
    /// The status just after the data was first opened.
    pub(super) first_status: Option<Status>,
    /// Publishes the last known status while the data is being opened again. That can take long on
    /// a failing disk, and nobody answers the mailbox meanwhile.
    pub(super) reopening: watch::Sender<Option<Status>>,
    /// The term, if the server is a cluster's coordinator. The cluster then owns the disk.
    pub(super) term: Option<Term>,
    data: PathBuf,
    data_was_made: bool,
    /// The newest key that the node was given, for the next opening.
    key: SecretKey,
    /// The newest settings that the node was given, for the next opening.
    settings: Settings,
    applies: Applies,
    mode: Mode,
    observer: Observer,
    /// The status at the end of the last engine.
    last_status: Option<Status>,
    /// Why the disk failed, until a commit has succeeded again.
    failure: Option<String>,
    is_stopping: bool,
    /// The counts of connections that the network layer refused, which the protocol never sees.
    refusals: Vec<Refusals>,
}

impl Supervisor {
    pub(super) fn new(
        options: Options,
        network: Network,
        mailbox: Mailbox,
        inbox: Receiver<Message>,
    ) -> Self {
        Self {
            network,
            clock: Clock::start(),
            watchers: Watchers::default(),
            read_cache: ReadCache::default(),
            mailbox,
            inbox,
            openings: 0,
            first_status: None,
            reopening: watch::Sender::default(),
            term: options.term,
            data: options.data,
            data_was_made: options.data_was_made,
            key: options.key,
            settings: options.settings,
            applies: options.applies,
            mode: options.mode,
            observer: options.observer,
            last_status: None,
            failure: None,
            is_stopping: false,
            refusals: Vec::new(),
        }
    }

    /// The disk's free space. A disk that cannot be measured is not taken for full.
    fn free_bytes(&self) -> u64 {
        LocalDisk::free_bytes(&self.data).unwrap_or(u64::MAX)
    }

    /// Whether the disk is too full for any write.
    fn is_full(&self) -> bool {
        self.free_bytes() < LEAST_RESERVE
    }

    /// Opens the data for the first time. The outer error fails the start, and is for the operator.
    /// The inner one is that of a full disk, which [`Self::run`] waits out.
    pub(super) fn open_first(&mut self) -> Result<Result<OpenData>> {
        match self.open() {
            Err(error @ StoreError::Io { .. }) if self.mode == Mode::Serve && self.is_full() => {
                Ok(Err(error))
            }
            opened => opened.map(Ok),
        }
    }

    fn open(&mut self) -> Result<OpenData> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|error| StoreError::io("get random bytes", error))?;
        let disk = match &self.term {
            Some(term) => term.disk(),
            None => self.open_disk()?,
        };
        self.data_was_made = true;
        let storage = disk.storage();
        let awaits_space = self.mode == Mode::Serve && !storage.can_write()?;
        storage.account()?;
        if let Some((file, bytes)) = storage.report().torn.filter(|_| self.term.is_none()) {
            self.report(&Event::TailCut { segment: file.to_string(), bytes });
        }
        // A disk that is too full for any write is opened only for reading, until it has space.
        let mode = if awaits_space { Mode::Inspect } else { self.mode };
        let settings = self.settings.clone();
        let applies = self.applies.clone();
        let mut core = Core::open(
            disk.clone(),
            self.key.clone(),
            settings,
            applies,
            mode,
            seed,
            self.clock.now(),
        )?;
        core.set_epoch(self.term.as_ref().map_or(0, Term::epoch));
        core.handle(self.clock.now(), Input::Disk(storage.space()?))?;
        if self.first_status.is_none() {
            self.first_status = Some(core.status()?);
        }
        if self.mode == Mode::Serve && self.term.is_none() {
            start_maintenance(&disk)?;
        }
        Ok(OpenData { core, disk, awaits_space })
    }

    /// Opens the disk of a single server. A cluster member's may only be inspected, because a write
    /// that bypassed its cluster would reach no other member.
    fn open_disk(&self) -> Result<Arc<LocalDisk>> {
        if self.mode != Mode::Inspect && member_mark::exists(&self.data) {
            return Err(StoreError::Clustered(self.data.clone()));
        }
        let opening = Opening {
            was_made: self.data_was_made,
            serves: self.mode == Mode::Serve,
            has_peers: !self.settings.peers.is_empty(),
        };
        LocalDisk::open_as(&self.data, opening).map(Arc::new)
    }

    /// Runs one engine after another, until the node is stopped or meets a failure that opening the
    /// data again cannot mend.
    pub(super) fn run(mut self, mut opened: Result<OpenData>) -> Result<(), Error> {
        let mut wait = FIRST_WAIT;
        loop {
            let began = Instant::now();
            let ending;
            (self, ending) = match opened {
                Ok(data) => self.run_engine(data),
                Err(error) => (self, Err(error)),
            };
            match ending {
                Ok(Ending::Stuck) => {
                    return Err(StoreError::io(
                        "write",
                        format!("the disk gave no answer in {STUCK_COMMIT:?}"),
                    )
                    .into());
                }
                Ok(Ending::Stopped) => return Ok(()),
                Ok(Ending::Deposed) => return Err(Error::Deposed),
                Ok(Ending::SpaceReturned) if self.is_stopping => return Ok(()),
                Ok(Ending::SpaceReturned) => self.report(&Event::DiskFull(false)),
                Err(error) => {
                    wait = if began.elapsed() > PROVEN_AFTER {
                        FIRST_WAIT
                    } else {
                        LONGEST_WAIT.min(wait * 2)
                    };
                    self.wait_out(error, wait)?;
                }
            }
            self.reopening.send_replace(Some(self.last_known_status()));
            opened = self.open();
            self.reopening.send_replace(None);
        }
    }

    /// Deals with a failure of the store. It returns `Ok` after `wait` if the data should be opened
    /// again, and otherwise returns the failure.
    fn wait_out(&mut self, error: StoreError, wait: Duration) -> Result<()> {
        match (&error, &self.term) {
            (StoreError::Io { .. } | StoreError::Removed(_), Some(term)) => {
                term.coordinator().disk_failed(error.clone());
                Err(error)
            }
            _ if self.mode != Mode::Serve => Err(error),
            // Opening again, or exiting and being restarted, would make an empty directory in place
            // of the missing one. So the node stays up, and only reports the failure.
            (StoreError::Removed(_), _) => {
                self.failure = Some(error.to_string());
                self.report(&Event::Failed { cause: error.to_string() });
                while !self.is_stopping {
                    self.answer_while_closed(LONGEST_WAIT);
                }
                Err(error)
            }
            // The directory stays locked while one of this node's own readers still uses the old
            // disk.
            (StoreError::Io { .. } | StoreError::Locked(_), _) => {
                if !matches!(error, StoreError::Locked(_)) {
                    let is_new = self.failure.is_none();
                    self.failure = Some(error.to_string());
                    if is_new {
                        self.report(&Event::Failed { cause: error.to_string() });
                    }
                }
                self.answer_while_closed(wait);
                if self.is_stopping { Err(error) } else { Ok(()) }
            }
            _ => Err(error),
        }
    }

    /// Runs an engine on `data` to its end, fails the callers that it left waiting, and lets go of
    /// the disk. The engine owns the supervisor meanwhile.
    fn run_engine(mut self, data: OpenData) -> (Self, Result<Ending>) {
        self.openings += 1;
        // A commit whose sync failed may be on the disk after all, so any stream may have changed.
        self.watchers.wake_all();
        let shared = Arc::<SharedEngine>::default();
        let writer = WriterThread::start(WriterState {
            writer: Writer::sharing_latch_with(data.core.rows()),
            coordinator: self.term.as_ref().map(Term::coordinator),
            disk: data.disk.clone(),
            opening: self.openings,
            mailbox: self.mailbox.clone(),
            engine: Arc::downgrade(&shared),
        });
        let writer = match writer {
            Ok(writer) => writer,
            Err(error) => return (self, Err(error)),
        };
        let read_cache = self.read_cache.open(data.core.rows());
        let (engine, ending) = shared.run(Engine::new(data, writer, self));
        drop(read_cache);
        // The braces move the engine, so that its other fields, the connections too, are dropped
        // here.
        let Engine { data, writer, waiting, mut supervisor, .. } = { engine };
        let owns_disk = supervisor.term.is_none();
        if owns_disk {
            data.disk.storage().end();
        }
        let interruption = match &ending {
            Err(error) => Some(Error::Interrupted(error.to_string())),
            Ok(Ending::Deposed) => Some(Error::Deposed),
            Ok(_) => None,
        };
        if let Some(error) = interruption {
            for reply_to in waiting.into_values() {
                let _ = reply_to.send(Err(error.clone()));
            }
        }
        // A failed disk may not give a status, and the one before then stays.
        if let Ok(status) = data.core.status() {
            supervisor.last_status = Some(status);
        }
        // A writer that is stuck in a commit may never end.
        if !matches!(ending, Ok(Ending::Stuck)) {
            writer.join();
        }
        if matches!(ending, Ok(Ending::Stopped)) && supervisor.mode != Mode::Inspect && owns_disk {
            // If this fails, the next start only has more to read.
            let _ = data.disk.storage().close();
        }
        (supervisor, ending)
    }

    /// Answers the mailbox for `time`, or until the node is stopped, while the data is not open.
    fn answer_while_closed(&mut self, time: Duration) {
        let until = Instant::now() + time;
        let cause = self.failure.clone().unwrap_or("it is being opened again".into());
        let error = Error::Unavailable { cause, disk_full: self.is_full() };
        while !self.is_stopping
            && let Some(left) = until.checked_duration_since(Instant::now())
            && let Ok(message) = self.inbox.recv_timeout(left)
        {
            match message {
                Message::Input(input) => self.remember(&input),
                Message::Request(_, waiting) => {
                    for (_, reply_to) in waiting {
                        let _ = reply_to.send(Err(error.clone()));
                    }
                }
                Message::Query(query, _) => query(Err(error.clone())),
                Message::Status(reply_to, _) => {
                    let _ = reply_to.send(self.last_known_status());
                }
                Message::Report(event) => self.report_for_network(&event),
                // Dropping the message of a new connection closes that.
                Message::Connected(..) | Message::Received(..) | Message::Writer { .. } => {}
            }
        }
    }

    /// The status while the data is not open: the last one that was known, with every link down.
    fn last_known_status(&self) -> Status {
        let unknown = || Status::unknown(self.settings.name.clone(), self.clock.now().wall);
        let mut status = self.last_status.clone().unwrap_or_else(unknown);
        status.is_current = false;
        for peer in &mut status.peers {
            peer.link = LinkState::Down;
            peer.in_flight = 0;
        }
        status.free_bytes = LocalDisk::free_bytes(&self.data).ok();
        status.health = match &self.failure {
            Some(cause) if !self.is_full() => Health::Failed(cause.clone()),
            // With no failure, the node is on its way back from a disk that was too full for any
            // write.
            _ => Health::DiskFull,
        };
        self.complete_status(status)
    }

    /// Keeps the part of an input that must outlive this opening of the data.
    pub(super) fn remember(&mut self, input: &Input) {
        match input {
            Input::Configure(settings) => {
                self.settings =
                    Settings { name: self.settings.name.clone(), ..Settings::clone(settings) };
            }
            Input::Rekey(key) => {
                self.key = SecretKey::clone(key);
                self.network.rekey(key);
            }
            Input::Stop => self.is_stopping = true,
            _ => {}
        }
    }

    /// Adds to the protocol's status what that cannot know: when the node first started, what the
    /// network layer has refused, and that the disk has not worked since it failed.
    pub(super) fn complete_status(&self, mut status: Status) -> Status {
        if let Some(first) = &self.first_status
            && self.openings > 1
        {
            status.started_at = first.started_at;
            status.last_exit = first.last_exit;
        }
        for refusals in &self.refusals {
            Refusals::add(&mut status.refused, refusals.reason, refusals.count, &refusals.last);
        }
        if let (Health::Ready | Health::Recovering | Health::Twin, Some(cause)) =
            (&status.health, &self.failure)
        {
            status.health = Health::Failed(cause.clone());
        }
        status
    }

    /// Reports a commit that has succeeded, which also ends a failure.
    pub(super) fn commit_synced(&mut self, took: Duration) {
        self.report(&Event::Synced(took));
        if self.failure.is_some() {
            self.failure = None;
            self.report(&Event::Recovered);
        }
    }

    /// Reports an event that the protocol has not seen, and counts it if it is a refusal.
    pub(super) fn report_for_network(&mut self, event: &Event) {
        if let Event::Refused { reason, detail, .. } = event {
            Refusals::add(&mut self.refusals, reason, 1, detail);
        }
        self.report(event);
    }

    pub(super) fn report(&self, event: &Event) {
        (self.observer)(event);
    }
}
