//! The state of a running cluster member that outlives each *instance*, which is one run of its
//! state machine between two restarts from the disk. That state is its configuration, the client of
//! the *role log* (the external log that holds the lease), and the slots through which the public
//! handle and the present instance find each other.
//!
//! Every mutex here is held briefly. An instance takes them while it holds its own lock, so none
//! may be held while calling into an instance. Dropping a `Term`, the leader's right to run the
//! server, is such a call.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tidepost_queues::{Journal, LocalDisk, ServerFiles, StoreError};
use tidepost_wire::RolePage;
use tokio::sync::{Notify, watch};

use super::ClusterOptions;
use super::executor::Executor;
use super::instance::MemberInstance;
use super::joining::Invites;
use super::keyring::Keyring;
use crate::api::{
    ClusterEvent, ClusterStatus, Error, Event, MemberSettings, MemberState, Observer,
};
use crate::cluster::lease::{LogTail, Pending, RoleLog, RoleLogError};
use crate::server::runtime::Term;

/// What the handle, the supervisor, the listener and every instance of one member share.
pub(super) struct Shared {
    pub(super) data: PathBuf,
    pub(super) keys: Keyring,
    log: Arc<dyn RoleLog>,
    pub(super) observer: Observer,
    /// Runs all of the member's tasks.
    pub(super) executor: Executor,
    /// The newest settings, with which the next instance starts.
    pub(super) settings: Mutex<MemberSettings>,
    /// The running instance. There is none between two of them.
    pub(super) instance: Mutex<Option<Arc<MemberInstance>>>,
    /// The status that is shown while there is no instance.
    pub(super) last_status: Mutex<ClusterStatus>,
    /// The server's configuration, key and token, as the store last had them.
    pub(super) files: watch::Sender<Option<ServerFiles>>,
    /// A term that the program has not taken yet.
    pub(super) term: Mutex<Option<Term>>,
    pub(super) term_offered: Notify,
    pub(super) invites: Mutex<Invites>,
    pub(super) is_stopping: watch::Sender<bool>,
    /// Whether the member has stopped, and the data directory is free.
    pub(super) has_stopped: watch::Sender<bool>,
}

impl Shared {
    /// Takes all of the options but the listener.
    pub(super) fn new(options: ClusterOptions) -> Result<Self, StoreError> {
        let ClusterOptions { data, key, later_keys, settings, log, observer, .. } = options;
        Ok(Self {
            data,
            keys: Keyring::open(key, later_keys)?,
            log,
            observer,
            executor: Executor::start()?,
            last_status: Mutex::new(ClusterStatus::unknown(&settings)),
            settings: Mutex::new(settings),
            instance: Mutex::default(),
            files: watch::Sender::default(),
            term: Mutex::default(),
            term_offered: Notify::new(),
            invites: Mutex::default(),
            is_stopping: watch::Sender::default(),
            has_stopped: watch::Sender::default(),
        })
    }

    pub(super) fn report(&self, event: ClusterEvent) {
        (self.observer)(&Event::Cluster(event));
    }

    /// Begins to use the offered key with this public half, if there is one.
    pub(super) fn use_key(self: &Arc<Self>, public: &str) {
        if self.keys.activate(public) {
            self.report(ClusterEvent::KeyChanged);
            let shared = self.clone();
            self.executor
                .handle()
                .spawn_blocking(move || shared.report_unsaved(shared.keys.save()));
        }
    }

    /// Reports a failure to save the keys.
    pub(super) fn report_unsaved<T>(&self, saved: Result<T, StoreError>) -> Option<T> {
        if let Err(error) = &saved {
            self.report(ClusterEvent::KeyNotSaved(error.to_string()));
        }
        saved.ok()
    }

    /// The running instance, or an error for the operator if there is none just now.
    pub(super) fn instance(&self) -> Result<Arc<MemberInstance>, Error> {
        let instance = lock(&self.instance).clone();
        instance.ok_or_else(|| {
            Error::Declined("this member is starting, or its disk has failed; try again".into())
        })
    }

    /// Takes the term that is on offer. The lock is released before the caller can drop it.
    pub(super) fn take_term(&self) -> Option<Term> {
        lock(&self.term).take()
    }

    pub(super) fn status(&self) -> ClusterStatus {
        match self.instance() {
            Ok(instance) => instance.with_member(|member| member.status()),
            Err(_) => lock(&self.last_status).clone(),
        }
    }

    /// Shows a failure of the disk in the status, and reports it unless it repeats the last.
    pub(super) fn show_failure(&self, cause: String) {
        let failed = MemberState::Failed(cause.clone());
        let before = std::mem::replace(&mut lock(&self.last_status).state, failed.clone());
        if before != failed {
            self.report(ClusterEvent::Failed(cause));
        }
    }

    /// Tells the watchers of the server's files if a whole store now has different ones.
    pub(super) fn publish_files(&self, disk: &LocalDisk) -> Result<(), StoreError> {
        let is_whole = Journal::applied_in(disk.storage()).is_some();
        if let Some(files) = ServerFiles::shared_in(disk)?
            && is_whole
        {
            self.files.send_if_modified(|known| {
                let has_changed = known.as_ref() != Some(&files);
                *known = Some(files);
                has_changed
            });
        }
        Ok(())
    }

    /// Reads the role log's tail and newest page, in bounded time.
    pub(super) async fn read_log(&self) -> Result<(LogTail, RolePage), RoleLogError> {
        self.with_log_timeout(self.log.read()).await
    }

    /// Appends to the role log if it still ends at `tail`, in bounded time.
    pub(super) async fn append_log(
        &self,
        tail: &LogTail,
        page: &RolePage,
    ) -> Result<Option<LogTail>, RoleLogError> {
        self.with_log_timeout(self.log.append(tail, page)).await
    }

    async fn with_log_timeout<T>(&self, answer: Pending<'_, T>) -> Result<T, RoleLogError> {
        let limit =
            (lock(&self.settings).lease / 2).clamp(Duration::from_secs(2), Duration::from_secs(5));
        tokio::time::timeout(limit, answer).await.unwrap_or_else(|_| {
            let why = format!("the role log gave no answer within {limit:?}; check that it runs, and the way to it");
            Err(RoleLogError(why))
        })
    }
}

/// Locks a mutex, even if a thread has panicked while it held it.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Random bytes from the operating system.
pub(super) fn random<const BYTES: usize>() -> Result<[u8; BYTES], StoreError> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| StoreError::io("get random bytes", error))?;
    Ok(bytes)
}
