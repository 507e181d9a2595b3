//! Drives each machine's storage as its runtime would: steps of background work after every write,
//! and a new opening after every crash.
//!
//! A crash may fall in the middle of such a step. A single server's storage must then open with
//! exactly what it held before, with or without the one commit that it was writing.

use std::time::Duration;

use tidepost_queues::{StoreError, Transaction};
use tidepost_wire::ServerName;

use super::{Crash, Task, World, expect_sound};
use crate::base::contents::Contents;
use crate::checker::promise;

/// The pause between two steps while the storage only waits for time to pass.
const TICK: Duration = Duration::from_millis(500);
/// The longest pause between two steps while there is work.
const MOST_PAUSE_US: u64 = 2000;

/// Whether a server's whole contents are compared across this crash of it. A test with thousands of
/// crashes would otherwise spend all its time on that.
pub(super) fn is_compared(crash: u64) -> bool {
    crash < 256 || crash.is_multiple_of(256)
}

impl World {
    /// Schedules a step of the storage's background work, because something has been written.
    pub(crate) fn wake_storage(&mut self, name: &ServerName) {
        let pause = self.servers[name].disk.random(|rng| rng.u64(..MOST_PAUSE_US));
        self.schedule_maintenance(name, Duration::from_micros(pause));
    }

    /// Schedules the step that a real storage takes a few times a second, if it would find work.
    pub(crate) fn tick_storage(&mut self, name: &ServerName) {
        if self.servers[name].disk.space().is_cleaning {
            self.schedule_maintenance(name, TICK);
        }
    }

    /// Schedules a step, unless one comes sooner.
    fn schedule_maintenance(&mut self, name: &ServerName, after: Duration) {
        let at = self.now + after;
        let server = self.server(name);
        if server.maintain_at.is_none_or(|earlier| at < earlier) {
            server.maintain_at = Some(at);
            self.schedule(at, name, Task::Maintain(at));
        }
    }

    /// Takes the step that was scheduled for `at`, unless another has taken its place.
    pub(super) fn maintain(&mut self, name: &ServerName, at: Duration) {
        let now = self.now;
        let server = self.server(name);
        if server.maintain_at.take_if(|scheduled| *scheduled == at).is_none() || !server.is_up() {
            return;
        }
        let storage = server.disk.storage();
        let space_before = server.disk.space();
        let stepped = storage.maintain(now);
        if server.disk.files().writes_left() == Some(0) {
            server.disk.files().fail_after_writes(None);
            return self.crash(name, Crash::Power);
        }
        if server.is_limited() && storage.failed_write().is_some() {
            // The real runtime opens its data again, as after a commit that has failed.
            return self.crash(name, Crash::Process);
        }
        let has_space_changed = server.disk.space() != space_before;
        match stepped {
            Ok(true) => self.wake_storage(name),
            Ok(false) if !storage.has_timed_work() => {}
            Ok(false) => self.schedule_maintenance(name, TICK),
            Err(StoreError::Io { .. }) if server.is_limited() => {
                self.schedule_maintenance(name, TICK)
            }
            Err(error) => expect_sound(name, Err(error)),
        }
        if has_space_changed && self.servers[name].is_limited() {
            self.measure(name);
        }
    }

    /// Ends a machine's use of its storage, and opens that again. `before` is what a single
    /// server's held before it began to write `unfinished`, if that is to be compared.
    pub(super) fn restart_storage(
        &mut self,
        name: &ServerName,
        crash: Crash,
        before: Option<Contents>,
        unfinished: Option<&Transaction>,
    ) {
        let now = self.now;
        let server = self.server(name);
        let disk = &server.disk;
        let files = disk.files();
        let writes_left = files.writes_left();
        if server.is_up() {
            // The step may fail at any point, which is what the crash is meant to cause.
            files.fail_after_writes(Some(disk.random(|rng| rng.u32(..16))));
            let _ = disk.storage().maintain(now);
        }
        files.fail_after_writes(writes_left);
        if crash == Crash::Power {
            disk.random(|rng| files.cut_power(rng));
        }
        disk.reopen();
        let Some(mut expected) = before.filter(|_| files.sabotage().is_none()) else { return };
        let found = disk.contents();
        if let Some(unfinished) = unfinished.filter(|_| found != expected) {
            expected.apply(unfinished);
        }
        promise!(1, found == expected, "{name} has started with other data than it had synced");
    }
}
