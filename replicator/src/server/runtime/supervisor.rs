//! Keeps a server going when its disk fails or fills.
//!
//! After a failed write or sync, nobody knows what the disk holds. So all that is in memory is
//! dropped, nothing is acknowledged, and the data is opened again as it would be after a crash.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tidepost_queues::{JournalFiles, LocalDisk, Opening, Result, StoreError, Writer};
use tidepost_wire::SecretKey;
use tokio::sync::watch;

use super::changes::Watchers;
use super::clock::Clock;
use super::engine::{Ending, Engine, Opened, STUCK_COMMIT, Seat};
use super::mailbox::{Mailbox, Message};
use super::network::Network;
use super::writer::{WriterThread, start_tidying};
use super::{Error, Observer};
use crate::server::core::{Core, Input, LEAST_RESERVE};
use crate::{Applies, Event, Health, LinkState, Mode, Refusals, Settings, Status, Term};

/// The waits before the data is opened again. They double, until it has worked for the last of these.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PROVEN_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Supervisor {
    pub(super) network: Network,
    pub(super) clock: Clock,
    pub(super) openings: u64,
    pub(super) watchers: Watchers,
    data: PathBuf,
    data_was_made: bool,
    key: SecretKey,
    settings: Settings,
    applies: Applies,
    mode: Mode,
    observer: Observer,
    pub(super) mailbox: Mailbox,
    pub(super) inbox: Receiver<Message>,
    /// From the first opening, and from the end of the last.
    pub(super) first_status: Option<Status>,
    last_status: Option<Status>,
    /// What went wrong, until a commit has succeeded again.
    failure: Option<String>,
    is_stopping: bool,
    /// Of connections that never reached the protocol.
    refusals: Vec<Refusals>,
    /// The status while the data is being opened again, which can take long on a sick disk.
    pub(super) reopening: watch::Sender<Option<Status>>,
    /// In a cluster, that opens the data, and opens it again after a failure.
    pub(super) term: Option<Term>,
}

impl Supervisor {
    pub(super) fn new(
        options: super::Options,
        network: Network,
        (mailbox, inbox): (Mailbox, Receiver<Message>),
    ) -> Self {
        let super::Options { data, data_was_made, key, settings, applies, mode, observer, term, .. } = options;
        let (first_status, last_status, failure, clock) = (None, None, None, Clock::start());
        Self {
            network,
            clock,
            openings: 0,
            watchers: Watchers::default(),
            data,
            data_was_made,
            key,
            settings,
            applies,
            mode,
            observer,
            mailbox,
            inbox,
            first_status,
            last_status,
            failure,
            is_stopping: false,
            refusals: Vec::new(),
            reopening: watch::Sender::default(),
            term,
        }
    }

    fn free_bytes(&self) -> u64 {
        LocalDisk::free_bytes(&self.data).unwrap_or(u64::MAX)
    }

    fn is_full(&self) -> bool {
        self.free_bytes() < LEAST_RESERVE
    }

    /// The first opening. Only a full disk is waited out: any other failure is for the operator.
    pub(super) fn open_first(&mut self) -> Result<Result<Opened>> {
        match self.open() {
            Err(error @ StoreError::Io { .. }) if self.mode == Mode::Serve && self.is_full() => Ok(Err(error)),
            opened => opened.map(Ok),
        }
    }

    fn open(&mut self) -> Result<Opened> {
        let (mut seed, awaits_space) = ([0; 32], self.mode == Mode::Serve && self.is_full());
        getrandom::fill(&mut seed).map_err(|error| StoreError::io("get random bytes", error))?;
        let disk = self.term.as_ref().map_or_else(|| self.open_disk(), |term| Ok(term.disk()))?;
        self.data_was_made = true;
        let mode = if awaits_space { Mode::Inspect } else { self.mode };
        let (key, settings, applies) = (self.key.clone(), self.settings.clone(), self.applies.clone());
        let mut core = Core::open(disk.clone(), key, settings, applies, mode, seed, self.clock.now())?;
        core.set_epoch(self.term.as_ref().map_or(0, Term::epoch));
        core.handle(self.clock.now(), Input::DiskFree(self.free_bytes()))?;
        if self.first_status.is_none() {
            self.first_status = Some(core.status()?);
        }
        if mode == Mode::Serve && self.term.is_none() {
            start_tidying(Arc::downgrade(&disk))?;
        }
        Ok(Opened { core, disk, awaits_space })
    }

    fn open_disk(&self) -> Result<Arc<LocalDisk>> {
        if self.mode != Mode::Inspect && JournalFiles::exist(&self.data) {
            return Err(StoreError::Clustered(self.data.clone()));
        }
        let (serves, has_peers) = (self.mode == Mode::Serve, !self.settings.peers.is_empty());
        LocalDisk::open_as(&self.data, Opening { was_made: self.data_was_made, serves, has_peers }).map(Arc::new)
    }

    /// Runs until it is stopped, or meets what opening again cannot mend.
    pub(super) fn run(mut self, mut opened: Result<Opened>) -> Result<(), Error> {
        let mut wait = FIRST_WAIT;
        loop {
            let began = Instant::now();
            let ending;
            (self, ending) = match opened {
                Ok(opened) => self.run_engine(opened),
                Err(error) => (self, Err(error)),
            };
            match ending {
                Ok(Ending::Stuck) => {
                    return Err(StoreError::io("write", format!("the disk gave no answer in {STUCK_COMMIT:?}")).into());
                }
                Ok(Ending::Stopped) => return Ok(()),
                Ok(Ending::Deposed) => return Err(Error::Deposed),
                Ok(Ending::SpaceReturned) if self.is_stopping => return Ok(()),
                Ok(Ending::SpaceReturned) => self.report(&Event::DiskFull(false)),
                Err(error @ (StoreError::Io { .. } | StoreError::Removed(_))) if let Some(term) = &self.term => {
                    term.fail(error.clone());
                    return Err(error.into());
                }
                // Opening again, or exiting and being restarted, would make an empty directory in the missing one's place.
                Err(error @ StoreError::Removed(_)) if self.mode == Mode::Serve => {
                    self.failure = Some(error.to_string());
                    self.report(&Event::Failed { cause: error.to_string() });
                    while !self.is_stopping {
                        self.stand_in(LONGEST_WAIT);
                    }
                    return Err(error.into());
                }
                // It is locked while one of our own readers is still at work on it.
                Err(error @ (StoreError::Io { .. } | StoreError::Locked(_))) if self.mode == Mode::Serve => {
                    if !matches!(error, StoreError::Locked(_)) && self.failure.replace(error.to_string()).is_none() {
                        self.report(&Event::Failed { cause: error.to_string() });
                    }
                    wait = if began.elapsed() > PROVEN_AFTER { FIRST_WAIT } else { LONGEST_WAIT.min(wait * 2) };
                    self.stand_in(wait);
                    if self.is_stopping {
                        return Err(error.into());
                    }
                }
                Err(error) => return Err(error.into()),
            }
            self.reopening.send_replace(Some(self.last_known_status()));
            opened = self.open();
            self.reopening.send_replace(None);
        }
    }

    fn run_engine(mut self, opened: Opened) -> (Self, Result<Ending>) {
        self.openings += 1;
        // A commit whose sync failed may be there after all.
        self.watchers.wake_all();
        let (seat, post) = (Arc::<Seat>::default(), (self.openings, self.mailbox.clone()));
        let writer = match WriterThread::start(
            (Writer::beside(opened.core.rows()), self.term.as_ref().map(Term::replication)),
            self.data.clone(),
            post,
            Arc::downgrade(&seat),
        ) {
            Ok(writer) => writer,
            Err(error) => return (self, Err(error)),
        };
        let (engine, ending) = seat.run(Engine::new(opened, writer, self));
        let Engine { opened, writer, replies, mut supervisor, .. } = { engine };
        if supervisor.term.is_none() {
            opened.disk.end_backups();
        }
        let interruption = match &ending {
            Err(error) => Some(Error::Interrupted(error.to_string())),
            Ok(ending) => matches!(ending, Ending::Deposed).then_some(Error::Deposed),
        };
        if let Some(error) = interruption {
            replies.into_values().for_each(|waiting| drop(waiting.send(Err(error.clone()))));
        }
        supervisor.last_status = opened.core.status().ok().or(supervisor.last_status.take());
        if !matches!(ending, Ok(Ending::Stuck)) {
            writer.finish();
        }
        if matches!(ending, Ok(Ending::Stopped)) && supervisor.mode != Mode::Inspect && supervisor.term.is_none() {
            // If this fails, the next start only has more to read.
            let _ = opened.disk.close();
        }
        (supervisor, ending)
    }

    /// Answers for the protocol while there is none, for this long.
    fn stand_in(&mut self, time: Duration) {
        let until = Instant::now() + time;
        let (cause, disk_full) = (self.failure.clone().unwrap_or("it is being opened again".into()), self.is_full());
        let error = Error::Unavailable { cause, disk_full };
        while !self.is_stopping
            && let Some(left) = until.checked_duration_since(Instant::now())
            && let Ok(message) = self.inbox.recv_timeout(left)
        {
            match message {
                Message::Input(input) => self.note(&input),
                Message::Request(_, replies) => {
                    replies.into_iter().for_each(|(_, waiting)| drop(waiting.send(Err(error.clone()))))
                }
                Message::Look(look, _) => look(Err(error.clone())),
                Message::Status(reply, _) => drop(reply.send(self.last_known_status())),
                Message::Report(event) => self.report_for_network(&event),
                // Dropping a connection closes it.
                Message::Connected(..) | Message::Received(..) | Message::Writer { .. } => {}
            }
        }
    }

    fn last_known_status(&self) -> Status {
        let unknown = || Status::unknown(self.settings.name.clone(), self.clock.now().wall);
        let mut status = self.last_status.clone().unwrap_or_else(unknown);
        status.peers.iter_mut().for_each(|peer| (peer.link, peer.in_flight) = (LinkState::Down, 0));
        status.free_bytes = LocalDisk::free_bytes(&self.data).ok();
        // With no failure, it is on its way back from a disk that was too full for any write.
        status.health = self.failure.clone().filter(|_| !self.is_full()).map_or(Health::DiskFull, Health::Failed);
        Status { is_current: false, ..self.completed(status) }
    }

    /// Keeps what an input says that must outlive this opening.
    pub(super) fn note(&mut self, input: &Input) {
        match input {
            Input::Configure(settings) => {
                self.settings = Settings { name: self.settings.name.clone(), ..Settings::clone(settings) };
            }
            Input::Rekey(key) => {
                self.key = SecretKey::clone(key);
                self.network.rekey(key);
            }
            Input::Stop => self.is_stopping = true,
            _ => {}
        }
    }

    /// Adds to the protocol's status what it cannot know: it may itself have been started again.
    pub(super) fn completed(&self, mut status: Status) -> Status {
        if let Some(first) = self.first_status.as_ref().filter(|_| self.openings > 1) {
            (status.started_at, status.last_exit) = (first.started_at, first.last_exit);
        }
        self.refusals.iter().for_each(|each| Refusals::add(&mut status.refused, each.reason, each.count, &each.last));
        if let (Health::Ready | Health::Recovering | Health::Twin, Some(cause)) = (&status.health, &self.failure) {
            status.health = Health::Failed(cause.clone());
        }
        status
    }

    pub(super) fn synced(&mut self, took: Duration) {
        self.report(&Event::Synced(took));
        if self.failure.take().is_some() {
            self.report(&Event::Recovered);
        }
    }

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
