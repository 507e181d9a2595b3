//! Times the leases of the roles under `/v1/roles`, and decides each heartbeat.
//!
//! A role is a named lock for an application's workers. Its durable state is a page (a snapshot of
//! the holder and the workers) in a stream, which `role_stream` reads and appends to. The
//! replicator's `Election` has the rules. The requests for one role are decided one at a time, and
//! a decision counts only once its page has committed.
//!
//! The timers are only in memory, and may be lost at any time. That is safe, because a lease that
//! this server is not yet timing counts as having just been renewed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tidepost_replicator::{Election, Progress, Role};
use tidepost_wire::{DeltaId, RoleName};

use super::role_stream::{Appended, RoleStream};
use super::server::Server;
use crate::http::response::problem::Problem;

/// The most roles that are timed at once, which bounds the memory for them.
const MOST_ROLES: usize = 4096;
/// A role that has had no request for this long is forgotten when room is needed.
const IDLE: Duration = Duration::from_secs(60);
/// The most times that one request decides and tries to write a page, if something else keeps
/// writing to the stream.
const TRIES: usize = 3;

/// The roles whose leases this server is timing.
pub(crate) struct Elections {
    /// The zero of the monotonic time that the elections are given.
    began: Instant,
    roles: Mutex<BTreeMap<RoleName, Entry>>,
}

/// One role in [`Elections`].
#[derive(Default)]
struct Entry {
    /// The time of the role's last request.
    used_at: Duration,
    shared: Shared,
}

/// A role's state, whose lock makes its requests take turns.
type Shared = Arc<tokio::sync::Mutex<TimedRole>>;

/// What this server remembers of one role.
#[derive(Default)]
struct TimedRole {
    /// `None` until the role's stream has been read for a decision.
    election: Option<Election>,
    /// The write of a page that had no outcome in time. No other page is written until it has one.
    undecided: Option<DeltaId>,
}

impl Default for Elections {
    fn default() -> Self {
        Self { began: Instant::now(), roles: Mutex::default() }
    }
}

impl Elections {
    /// The time on the clock that the elections use.
    pub(crate) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    fn roles(&self) -> MutexGuard<'_, BTreeMap<RoleName, Entry>> {
        self.roles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Finds or adds a role, and notes that it is in use. Fails if too many other roles are.
    fn enter(&self, role: &RoleName, now: Duration) -> Result<Shared, Problem> {
        let mut roles = self.roles();
        if roles.len() >= MOST_ROLES && !roles.contains_key(role) {
            roles.retain(|_, entry| {
                now.saturating_sub(entry.used_at) < IDLE || Arc::strong_count(&entry.shared) > 1
            });
            if roles.len() >= MOST_ROLES {
                return Err(Problem::too_busy(&format!(
                    "{MOST_ROLES} roles have been used here within {IDLE:?}, which is the limit; use fewer, or another server"
                )));
            }
        }
        let entry = roles.entry(role.clone()).or_default();
        entry.used_at = now;
        Ok(entry.shared.clone())
    }

    /// A copy of the role's election, brought up to date with `role`, if the role is being timed.
    pub(crate) async fn peek(&self, role: Role) -> Option<Election> {
        let shared = self.roles().get(role.name())?.shared.clone();
        let mut election = shared.lock().await.election.clone()?;
        election.observe(self.now(), role);
        Some(election)
    }
}

/// Asks `change` for the role's next state, writes that if there is one, and returns the election
/// as it is afterwards. `change` is called again if another writer got in first.
pub(crate) async fn decide(
    server: &Arc<Server>,
    stream: RoleStream,
    change: impl Fn(&mut Election, Duration) -> Result<Option<Role>, Problem> + Send + 'static,
) -> Result<Election, Problem> {
    let mut timed =
        server.elections.enter(&stream.role, server.elections.now())?.lock_owned().await;
    let server = server.clone();
    // The work runs on a task of its own, so that a page's outcome is noted even if its client has
    // gone.
    let decided = tokio::spawn(async move { timed.decide(&server, &stream, change).await });
    decided.await.map_err(|_| Problem::from(tidepost_replicator::Error::Stopped))?
}

impl TimedRole {
    async fn decide(
        &mut self,
        server: &Server,
        stream: &RoleStream,
        change: impl Fn(&mut Election, Duration) -> Result<Option<Role>, Problem>,
    ) -> Result<Election, Problem> {
        let unavailable = |why: &str| {
            let detail = format!("nothing was decided on {}, since {why}", stream.name);
            Problem::try_again(detail)
        };
        let stalled =
            || unavailable("this server is not committing; see `tidepost status`, and ask again");
        if let Some(id) = self.undecided {
            let receipt = server.node.receipt(id, Duration::ZERO).await?;
            if receipt.is_some_and(|receipt| {
                matches!(receipt.progress, Progress::Queued | Progress::Acked)
            }) {
                return Err(stalled());
            }
            self.undecided = None;
        }
        for _ in 0..TRIES {
            let (tail, role) = stream.read().await?;
            let now = server.elections.now();
            let election = self.election.get_or_insert_with(|| Election::new(now, role.clone()));
            election.observe(now, role);
            let Some(next) = change(election, now)? else { return Ok(election.clone()) };
            match stream.append(tail, &next).await? {
                Appended::Committed => {
                    election.observe(server.elections.now(), next);
                    return Ok(election.clone());
                }
                Appended::Overtaken => {}
                Appended::Undecided(id) => {
                    assert!(self.undecided.is_none(), "no page is written behind an undecided one");
                    self.undecided = Some(id);
                    return Err(stalled());
                }
            }
        }
        Err(unavailable("something else keeps writing to it; stop that, and ask again"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_role_that_is_idle_makes_room_for_another() {
        let elections = Elections::default();
        let role = |n: usize| format!("r{n}").parse::<RoleName>().unwrap();
        let in_use = elections.enter(&role(0), Duration::ZERO).unwrap();
        for n in 1..MOST_ROLES {
            elections.enter(&role(n), Duration::ZERO).unwrap();
        }
        assert!(elections.enter(&role(MOST_ROLES), IDLE / 2).is_err());
        assert!(elections.enter(&role(1), IDLE / 2).is_ok());

        assert!(elections.enter(&role(MOST_ROLES), IDLE).is_ok());
        assert!(elections.roles().keys().eq(&[role(0), role(1), role(MOST_ROLES)]));
        assert!(Arc::ptr_eq(&in_use, &elections.enter(&role(0), IDLE).unwrap()));
    }
}
