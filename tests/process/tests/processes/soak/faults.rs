//! The random faults of the soak test: processes are killed, stopped and frozen, and links are cut.
//! Each fault is mended after a while, and others begin meanwhile.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::Value;
use tidepost_tests::proxy::Line;

use self::Fault::{Cut, Freeze, HandOver, Kill, Retire, Swallow, Terminate};
use self::Whom::{Coordinator, Server, Standby};
use super::federation::{Federation, NORTH, Process};
use crate::clusters::NAMES;

/// The longest time between faults, and the longest that one lasts, which is more than a lease and
/// than `link.dead_after`.
const GAP_MS: u64 = 4000;
const OUTAGE_MS: u64 = 6000;
/// The timeout for a request to a process that may be waiting for another.
const TIMEOUT: Duration = Duration::from_secs(2);
/// The longest wait for a chance to make a fault. Only a failing run waits this long.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Whom {
    /// A server that is not a cluster.
    Server,
    Coordinator,
    Standby,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill(Whom),
    Terminate(Whom),
    Freeze(Whom),
    HandOver,
    /// A link's connections are broken, and new ones are refused.
    Cut,
    /// A link discards everything, and tells nobody.
    Swallow,
    Retire,
}

/// The faults to draw from. The list is shuffled and gone through again and again, so that even a
/// short run has every kind.
const DECK: [Fault; 17] = [
    Kill(Server),
    Kill(Server),
    Kill(Server),
    Kill(Coordinator),
    Kill(Standby),
    Terminate(Server),
    Terminate(Coordinator),
    Terminate(Standby),
    Freeze(Server),
    Freeze(Coordinator),
    HandOver,
    Cut,
    Cut,
    Cut,
    Swallow,
    Retire,
    Retire,
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outage {
    Down(Process),
    Frozen(Process),
    /// A link, by its index in [`Federation::links`].
    Link(usize),
}

impl Outage {
    fn mend(self, federation: &mut Federation) {
        match self {
            Self::Down(process) => federation.launch(process),
            Self::Frozen(process) => federation[process].signal(Signal::CONT),
            Self::Link(link) => {
                federation.links()[link].iter().for_each(|proxy| proxy.set(Line::default()))
            }
        }
    }
}

pub(super) struct Faults {
    rng: Rng,
    /// The processes that are never ended.
    spared: &'static [Process],
    deck: VecDeque<Fault>,
    next_at: Instant,
    /// The faults in force, each with the time at which it ends.
    outages: Vec<(Outage, Instant)>,
    made: BTreeMap<Fault, u64>,
}

impl Faults {
    pub(super) fn new(rng: Rng, spared: &'static [Process]) -> Self {
        Self {
            rng,
            spared,
            deck: VecDeque::new(),
            next_at: Instant::now(),
            outages: Vec::new(),
            made: BTreeMap::new(),
        }
    }

    pub(super) fn has_made_each_kind(&self) -> bool {
        DECK.iter().all(|fault| self.made.contains_key(fault))
    }

    /// Mends what is due, and makes the next fault if it is time. A fault that cannot be made now
    /// goes to the back of the list.
    pub(super) fn step(&mut self, federation: &mut Federation) {
        let now = Instant::now();
        self.outages
            .extract_if(.., |(_, until)| *until <= now)
            .for_each(|(outage, _)| outage.mend(federation));
        if now < self.next_at {
            return;
        }
        if self.deck.is_empty() {
            self.deck.extend(DECK);
            self.rng.shuffle(self.deck.make_contiguous());
        }
        let fault = self.deck.pop_front().unwrap();
        if self.make(fault, federation).is_some() {
            *self.made.entry(fault).or_default() += 1;
            self.next_at = Instant::now() + Duration::from_millis(self.rng.u64(..GAP_MS));
        } else {
            assert!(now < self.next_at + PATIENCE, "there is no chance for {fault:?}");
            self.deck.push_back(fault);
            // A coordinator that is spared has to make way for one that is not.
            if matches!(fault, Kill(Coordinator) | Terminate(Coordinator))
                && !self.deck.contains(&HandOver)
            {
                self.deck.push_back(HandOver);
            }
        }
    }

    pub(super) fn mend_all(&mut self, federation: &mut Federation) {
        self.outages.drain(..).for_each(|(outage, _)| outage.mend(federation));
    }

    fn make(&mut self, fault: Fault, federation: &mut Federation) -> Option<()> {
        let outage = match fault {
            Kill(whom) | Terminate(whom) => {
                let process = self.choose(whom, self.spared, federation)?;
                if fault == Kill(whom) {
                    federation[process].kill()
                } else {
                    federation[process].stop()
                }
                Outage::Down(process)
            }
            Freeze(whom) => {
                let process = self.choose(whom, &[], federation)?;
                federation[process].signal(Signal::STOP);
                Outage::Frozen(process)
            }
            Cut | Swallow => {
                let links = federation.links();
                let whole: Vec<_> =
                    (0..links.len()).filter(|link| !self.has(Outage::Link(*link))).collect();
                let link = self.rng.choice(whole)?;
                for proxy in links[link] {
                    proxy.set(Line {
                        refuses: fault == Cut,
                        swallows: fault == Swallow,
                        ..Line::default()
                    });
                    if fault == Cut {
                        proxy.cut();
                    }
                }
                Outage::Link(link)
            }
            HandOver => {
                let coordinator = self.choose(Coordinator, &[], federation)?;
                let route =
                    format!("cluster/handover?member={}", NAMES[self.rng.usize(..NORTH.len())]);
                return ask(federation, coordinator, Method::POST, &route).map(drop);
            }
            Retire => {
                let whom = if self.rng.u8(..5) == 0 { Coordinator } else { Server };
                let process = self.choose(whom, &[], federation)?;
                return ask(federation, process, Method::POST, "retire").map(drop);
            }
        };
        let lasts_ms = if self.rng.u8(..4) == 0 { 0 } else { self.rng.u64(..OUTAGE_MS) };
        self.outages.push((outage, Instant::now() + Duration::from_millis(lasts_ms)));
        Some(())
    }

    fn has(&self, outage: Outage) -> bool {
        self.outages.iter().any(|(each, _)| *each == outage)
    }

    /// Chooses a process that is neither down nor frozen.
    fn choose(&mut self, whom: Whom, but: &[Process], federation: &Federation) -> Option<Process> {
        let is_up = |process: &Process| {
            !self.has(Outage::Down(*process)) && !self.has(Outage::Frozen(*process))
        };
        let is_wanted = |process: &Process| {
            let is_in = |state| {
                ask(federation, *process, Method::GET, "cluster")
                    .is_some_and(|v| v["state"] == state)
            };
            match whom {
                Server => !NORTH.contains(process),
                Coordinator => NORTH.contains(process) && is_in("coordinator"),
                Standby => NORTH.contains(process) && is_in("standby"),
            }
        };
        let fit: Vec<_> = Process::all()
            .filter(|process| !but.contains(process))
            .filter(is_up)
            .filter(is_wanted)
            .collect();
        self.rng.choice(fit)
    }
}

/// The answer of an administrative route, if it succeeds in time.
fn ask(federation: &Federation, process: Process, method: Method, route: &str) -> Option<Value> {
    let answer = federation[process]
        .request(method, &format!("/v1/admin/{route}"))
        .timeout(TIMEOUT)
        .send()
        .ok()?;
    assert_ne!(answer.status(), 500, "{route} at {}: {:?}", process.name(), answer.text());
    answer.error_for_status().ok()?.json().ok()
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts: Vec<_> =
            self.made.iter().map(|(fault, count)| format!("{fault:?} {count}")).collect();
        write!(f, "{} faults: {}", self.made.values().sum::<u64>(), counts.join(", "))
    }
}
