//! The roles whose leases this server is timing. The requests for one role take turns.
//!
//! None of this need last: a role that is met anew has all of its lease waited out again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tidepost_replicator::{Election, Progress, Role};
use tidepost_wire::{DeltaId, RoleName};

use super::role_stream::{Appended, RoleStream};
use super::server::Server;
use crate::http::response::problem::Problem;

const MOST_ROLES: usize = 4096;
/// A role that has had no request for this long gives up its place, when that is needed.
const IDLE: Duration = Duration::from_secs(60);
/// How often a page is decided anew, if something else keeps writing to the stream.
const TRIES: usize = 3;

pub(crate) struct Elections {
    began: Instant,
    /// Each with the time of its last request.
    roles: Mutex<BTreeMap<RoleName, (Duration, Shared)>>,
}

type Shared = Arc<tokio::sync::Mutex<Timed>>;

#[derive(Default)]
struct Timed {
    election: Option<Election>,
    /// A page that had no outcome in time. No other is queued behind it.
    undecided: Option<DeltaId>,
}

impl Default for Elections {
    fn default() -> Self {
        Self { began: Instant::now(), roles: Mutex::default() }
    }
}

impl Elections {
    pub(crate) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    fn roles(&self) -> MutexGuard<'_, BTreeMap<RoleName, (Duration, Shared)>> {
        self.roles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enter(&self, role: &RoleName, now: Duration) -> Result<Shared, Problem> {
        let mut roles = self.roles();
        if roles.len() >= MOST_ROLES && !roles.contains_key(role) {
            roles.retain(|_, (used_at, shared)| now.saturating_sub(*used_at) < IDLE || Arc::strong_count(shared) > 1);
            if roles.len() >= MOST_ROLES {
                return Err(Problem::too_busy(&format!(
                    "{MOST_ROLES} roles have been used here within {IDLE:?}, which is the limit; use fewer, or another server"
                )));
            }
        }
        let (used_at, shared) = roles.entry(role.clone()).or_default();
        *used_at = now;
        Ok(shared.clone())
    }

    /// The election as of this page or a later one, if the role is being timed.
    pub(crate) async fn peek(&self, role: Role) -> Option<Election> {
        let shared = self.roles().get(role.name())?.1.clone();
        let mut election = shared.lock().await.election.clone()?;
        election.observe(self.now(), role);
        Some(election)
    }
}

/// Writes the page that `change` calls for, if any, and gives the election as it is then.
pub(crate) async fn decide(
    server: &Arc<Server>,
    stream: RoleStream,
    change: impl Fn(&mut Election, Duration) -> Result<Option<Role>, Problem> + Send + 'static,
) -> Result<Election, Problem> {
    let mut timed = server.elections.enter(&stream.role, server.elections.now())?.lock_owned().await;
    let server = server.clone();
    // On a task of its own, so that a page's fate is noted even if its client has gone.
    let decided = tokio::spawn(async move { timed.decide(&server, &stream, change).await });
    decided.await.map_err(|_| Problem::from(tidepost_replicator::Error::Stopped))?
}

impl Timed {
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
        let stalled = || unavailable("this server is not committing; see `tidepost status`, and ask again");
        if let Some(id) = self.undecided {
            let receipt = server.node.receipt(id, Duration::ZERO).await?;
            if receipt.is_some_and(|receipt| matches!(receipt.progress, Progress::Queued | Progress::Acked)) {
                return Err(stalled());
            }
            self.undecided = None;
        }
        for _ in 0..TRIES {
            let ((tail, role), now) = (stream.read().await?, server.elections.now());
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
        let (elections, role) = (Elections::default(), |n: usize| format!("r{n}").parse::<RoleName>().unwrap());
        let in_use = elections.enter(&role(0), Duration::ZERO).unwrap();
        (1..MOST_ROLES).for_each(|n| drop(elections.enter(&role(n), Duration::ZERO).unwrap()));
        assert!(elections.enter(&role(MOST_ROLES), IDLE / 2).is_err());
        assert!(elections.enter(&role(1), IDLE / 2).is_ok());

        assert!(elections.enter(&role(MOST_ROLES), IDLE).is_ok());
        assert!(elections.roles().keys().eq(&[role(0), role(1), role(MOST_ROLES)]));
        assert!(Arc::ptr_eq(&in_use, &elections.enter(&role(0), IDLE).unwrap()));
    }
}
