//! Tests of leader election among an application's workers, in virtual time.
//!
//! Each test sends heartbeats to an `Election`, as a server would, with an in-memory log that
//! accepts every *page* (an append that restates the roster and the lease). No two workers may
//! believe at once that they hold the lease, and each new holder has a higher epoch, the fencing
//! number of its claim.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use tidepost_replicator::{Election, Role, RosterFull, Worker};

/// The lease that every worker asks for.
const LEASE_MS: u64 = 4000;
const LEASE: Duration = Duration::from_millis(LEASE_MS);

fn worker(name: &str, run: u64) -> Worker {
    Worker { member: name.parse().unwrap(), run }
}

fn empty() -> Role {
    Role::fold("job".parse().unwrap(), [])
}

/// A server whose log accepts every page. Times are in milliseconds.
struct Server(Election);

impl Server {
    /// Starts a server to which these workers have each sent a heartbeat at time 0, so the first
    /// holds the role.
    fn with<const N: usize>(names: [&str; N]) -> (Self, [Worker; N]) {
        let mut server = Self(Election::new(Duration::ZERO, empty()));
        let workers = names.map(|name| worker(name, 1));
        for worker in &workers {
            server.heartbeat(0, worker);
        }
        (server, workers)
    }

    /// Sends a heartbeat, and returns the worker's epoch if it then holds the role.
    fn heartbeat(&mut self, at: u64, worker: &Worker) -> Option<u64> {
        let page = self.0.heartbeat(Duration::from_millis(at), worker, LEASE).unwrap()?;
        self.0.observe(Duration::from_millis(at), page.clone());
        page.lease().filter(|_| worker.holds(&page)).map(|lease| lease.tenure.epoch)
    }

    fn leave(&mut self, at: u64, worker: &Worker) {
        if let Some(page) = self.0.leave(worker) {
            self.0.observe(Duration::from_millis(at), page);
        }
    }

    fn restart(&mut self, at: u64) {
        self.0 = Election::new(Duration::from_millis(at), self.0.role().clone());
    }

    fn roster(&self) -> Vec<&str> {
        self.0.role().roster().into_iter().map(|name| name.as_str()).collect()
    }
}

#[test]
fn a_renewal_keeps_the_epoch_and_a_claim_waits_for_all_of_the_lease() {
    let (mut server, [a, b]) = Server::with(["a", "b"]);
    assert_eq!(server.heartbeat(3000, &a), Some(1));
    assert_eq!(server.heartbeat(6999, &b), None);
    assert_eq!(
        server.0.next_heartbeat_in(Duration::from_millis(6999), &b),
        Duration::from_millis(1)
    );
    assert_eq!(server.heartbeat(7000, &b), Some(4), "the position of the claim");
    assert_eq!(server.heartbeat(7001, &a), None);
    assert_eq!(server.roster(), ["b", "a"]);
}

#[test]
fn the_holder_of_an_expired_lease_is_still_the_holder() {
    let (mut server, [a]) = Server::with(["a"]);
    assert_eq!(server.0.expires_in(LEASE * 100), Some(Duration::ZERO));
    assert_eq!(server.heartbeat(100 * LEASE_MS, &a), Some(1));
}

#[test]
fn claims_are_staggered_by_rank_and_those_passed_over_are_dropped() {
    let (mut server, [_, _, _, d, _]) = Server::with(["a", "b", "c", "d", "e"]);
    assert_eq!(server.heartbeat(LEASE_MS + 1999, &d), None);
    assert!(server.heartbeat(LEASE_MS + 2000, &d).is_some());
    assert_eq!(server.roster(), ["d", "e"]);
}

#[test]
fn a_released_role_goes_to_the_first_standby_at_once() {
    let (mut server, [a, b, c]) = Server::with(["a", "b", "c"]);
    server.leave(10, &a);
    assert_eq!((server.heartbeat(10, &c), server.heartbeat(10, &b)), (None, Some(5)));
}

#[test]
fn a_second_process_of_the_holders_name_neither_shares_nor_releases_the_role() {
    let (mut server, [a]) = Server::with(["a"]);
    let twin = worker("a", 2);
    server.leave(10, &twin);
    assert_eq!((server.heartbeat(LEASE_MS - 1, &twin), server.roster()), (None, vec!["a"]));
    assert_eq!(
        (server.heartbeat(LEASE_MS, &twin), server.heartbeat(LEASE_MS, &a)),
        (Some(2), None)
    );
}

#[test]
fn after_a_restart_all_of_the_lease_is_waited_out_again() {
    let (mut server, [_, b]) = Server::with(["a", "b"]);
    server.restart(9000);
    assert_eq!(
        (server.heartbeat(9000 + LEASE_MS - 1, &b), server.heartbeat(9000 + LEASE_MS, &b)),
        (None, Some(3))
    );
}

#[test]
fn a_renewal_cannot_shorten_the_lease() {
    let (mut server, [a]) = Server::with(["a"]);
    let page = server.0.heartbeat(Duration::ZERO, &a, LEASE / 4).unwrap().unwrap();
    assert_eq!(page.lease().unwrap().millis, LEASE_MS);
}

#[test]
fn a_log_that_was_taken_away_frees_nothing() {
    let (mut server, [a, b]) = Server::with(["a", "b"]);
    server.0.observe(Duration::from_millis(10), empty());
    server.0.observe(Duration::from_millis(10), empty().advanced_to(2));
    assert_eq!((server.heartbeat(20, &b), server.heartbeat(30, &a)), (None, Some(1)));
}

#[test]
fn a_full_roster_refuses_until_the_silent_are_dropped() {
    let (mut server, [a, b]) = Server::with(["a", "b"]);
    for n in 2..64 {
        server.heartbeat(0, &worker(&format!("m{n}"), 1));
    }
    assert_eq!(server.0.heartbeat(Duration::ZERO, &worker("late", 1), LEASE), Err(RosterFull));
    assert_eq!((server.heartbeat(59_999, &a), server.heartbeat(59_999, &b)), (Some(1), None));
    assert_eq!(server.roster().len(), 64);
    server.heartbeat(60_000, &worker("late", 1));
    assert_eq!(server.roster(), ["a", "b", "late"]);
}

proptest! {
    /// Six processes share three names. Each believes in its lease from when it sent the heartbeat.
    #[test]
    fn no_two_workers_believe_at_once_and_each_new_tenure_has_a_higher_epoch(
        steps in vec((0..6usize, 0..10u8, 0..2500u64, 0..500u64), 0..200),
    ) {
        let (mut server, []) = Server::with([]);
        let mut now = 0;
        let mut believes_until = [0; 6];
        let mut last = (0, 0);
        for (who, what, pause, delay) in steps {
            let worker = worker(&format!("m{}", who % 3), who as u64);
            let sent = now + pause;
            now = sent + delay;
            match what {
                0 => server.restart(now),
                1 => {
                    believes_until[who] = 0;
                    server.leave(now, &worker);
                }
                _ => if let Some(epoch) = server.heartbeat(now, &worker) {
                    believes_until[who] = sent + LEASE_MS;
                    prop_assert_eq!(believes_until.iter().filter(|until| **until > now).count(), 1);
                    prop_assert!((epoch, who) == last || epoch > last.0);
                    last = (epoch, who);
                },
            }
        }
    }
}
