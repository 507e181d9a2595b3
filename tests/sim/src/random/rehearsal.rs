//! The moves of a *rehearsal*, a random scenario in which one server, the *victim*, is backed up
//! and loses its data, any number of times. Its operator does whatever a finding advises.
//!
//! Each rehearsal also draws which [`Troubles`] it has. Some of those excuse a loss or a fork, so
//! the rehearsals without them hold the servers to more.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_replicator::findings::{Cause, Remedy};
use tidepost_replicator::{PeerSettings, RetentionRule};
use tidepost_wire::{Grants, ServerName};

use super::federation::Scenario;
use crate::base::submissions::name;
use crate::base::trace::trace;
use crate::checker::promise;
use crate::control::Snapshot;

/// The free space on a small disk. It is a little more than the least reserve.
const SMALL_DISK: u64 = (2 << 20) + (400 << 10);
/// How often the operator goes round all servers at the end, to mend what is broken or damaged.
const MENDING_ROUNDS: usize = 12;

/// What may go wrong in a rehearsal, besides the losses and the faults of every scenario.
#[derive(Debug, Clone, Copy)]
struct Troubles {
    /// The victim recovers on a disk that is too small for more than its retention rule keeps.
    small_disk: bool,
    /// Bits flip in the committed history of any server.
    damage: bool,
    /// The operator removes peers of the victim, and ends its recovery without those that are away.
    lost_peers: bool,
}

/// The server that loses its data.
pub(super) struct Victim {
    name: &'static str,
    /// Its last backup, which is an empty disk until one is taken.
    backup: Snapshot,
    /// The grants of its peers at that backup, which a restore brings back.
    grants: BTreeMap<ServerName, Grants>,
    /// The settings of the peers that it has ever removed. A restore may bring such a removal back.
    removed: BTreeMap<ServerName, PeerSettings>,
    troubles: Troubles,
}

impl Victim {
    /// `trims` says whether the scenario allows records to be missing.
    pub(super) fn new(name: &'static str, rng: &mut fastrand::Rng, trims: bool) -> Self {
        let troubles = Troubles {
            small_disk: trims && rng.bool(),
            damage: trims && rng.u8(..3) == 0,
            lost_peers: rng.u8(..4) == 0,
        };
        trace!("{troubles:?}");
        let backup = Snapshot::default();
        Self { name, backup, grants: BTreeMap::new(), removed: BTreeMap::new(), troubles }
    }

    pub(super) fn has_removed_a_peer(&self) -> bool {
        !self.removed.is_empty()
    }
}

impl Scenario {
    fn victim(&mut self) -> &mut Victim {
        self.victim.as_mut().expect("it is a rehearsal")
    }

    /// Makes one move of a rehearsal.
    pub(super) fn rehearse(&mut self) {
        let troubles = self.victim().troubles;
        match self.rng.u8(..20) {
            0..3 => self.back_up(),
            3 | 4 => self.lose_data(),
            5 | 6 if troubles.damage => {
                let server = self.pick(self.servers);
                self.sim.damage_history(server);
                self.excuse_damage();
            }
            7 if troubles.lost_peers => self.go_without_a_peer(),
            8..13 if troubles.small_disk => self.write_much(),
            _ => self.take_advice(),
        }
    }

    fn back_up(&mut self) {
        let victim = self.victim().name;
        self.victim().backup = self.sim.snapshot(victim);
        let peers = self.sim.world.server(&name(victim)).settings.peers.clone();
        self.victim().grants.extend(peers.into_iter().map(|(name, peer)| (name, peer.grants)));
    }

    /// Restores, wipes or replaces the victim.
    fn lose_data(&mut self) {
        let Some(Victim { name: victim, backup, grants, removed, troubles }) = &mut self.victim
        else {
            return;
        };
        if self.rng.bool() {
            self.sim.restore(victim, backup);
            self.sim.configure(victim, |settings| {
                for (name, peer) in &mut settings.peers {
                    peer.grants = grants.get(name).unwrap_or(&peer.grants).clone();
                }
            });
        } else {
            *backup = Snapshot::default();
            grants.clear();
            // A server that is no peer just now would not be told the new key.
            let peers = &self.sim.world.server(&name(victim)).settings.peers;
            let has_all_peers = removed.keys().all(|peer| peers.contains_key(peer));
            if self.rng.u8(..3) > 0 || !has_all_peers || !self.sim.replace_site(victim) {
                self.sim.wipe(victim);
            }
        }
        // A removal can come back from a peer, and the recovery then ends without the removed one.
        if !removed.is_empty() {
            self.sim.world.checker.going_on_without_a_peer(&name(victim));
        }
        if troubles.small_disk {
            let mut rule = RetentionRule::new("*".parse().unwrap());
            rule.max_bytes = Some(40_000);
            self.sim.configure(victim, |settings| {
                settings.retention = vec![rule];
                settings.untrimmed_bytes = 100_000;
            });
            self.sim.fill_disk(victim, Some(SMALL_DISK));
        }
        self.excuse_damage();
    }

    /// Lets the victim go on without a run that another server holds and cannot read.
    fn excuse_damage(&mut self) {
        let victim = name(self.victim().name);
        if self.sim.world.servers.values().any(|server| server.disk.is_damaged()) {
            self.sim.world.checker.going_on_without_a_peer(&victim);
        }
    }

    /// Appends enough to one of the victim's streams to matter on a small disk.
    fn write_much(&mut self) {
        let victim = self.victim().name;
        let origin = self.pick(self.servers);
        for _ in 0..6 {
            if self.sim.is_running(origin) {
                // No other move deletes this stream.
                let append = self.workload.long_append(&format!("bulk@{victim}"));
                self.sim.submit_all(origin, [append]);
                self.sim.run_for(Duration::from_millis(self.rng.u64(..100)));
            }
        }
    }

    /// Removes one of the victim's peers for a while, in which the victim may lose its data.
    fn go_without_a_peer(&mut self) {
        let victim = self.victim().name;
        let peer = name(self.pick(&self.servers[1..]));
        let mut removed = None;
        self.sim.configure(victim, |settings| removed = settings.peers.remove_entry(&peer));
        self.victim().removed.extend(removed);
        self.sim.world.checker.going_on_without_a_peer(&name(victim));
        self.sim.run_for(Duration::from_millis(self.rng.u64(..500)));
        if self.rng.bool() {
            self.lose_data();
            self.sim.start(victim);
        }
        self.take_advice();
        self.sim.run_for(Duration::from_millis(self.rng.u64(..2_000)));
    }

    /// Adds each peer again that the victim has removed.
    pub(super) fn add_missing_peers(&mut self) {
        let Some(Victim { name: victim, removed, .. }) = &self.victim else { return };
        for (peer, settings) in removed {
            if !self.sim.world.server(&name(victim)).settings.peers.contains_key(peer) {
                self.sim.world.checker.going_on_without_a_peer(&name(victim));
                let mut settings = settings.clone();
                settings.key = self.sim.key(peer.as_str()).public();
                self.sim.configure(victim, |all| drop(all.peers.insert(peer.clone(), settings)));
            }
        }
    }

    /// Carries out some of the remedies of one finding at one server.
    fn take_advice(&mut self) {
        let victim = self.victim().name;
        let any = self.pick(self.servers);
        let server = self.pick(&[victim, any]);
        if !self.sim.is_running(server) {
            return;
        }
        let Some(finding) = self.rng.choice(self.sim.findings(server)) else { return };
        for remedy in &finding.remedies {
            let is_allowed = match remedy {
                // This is advised only "if a peer will not come".
                Remedy::FinishRecovery => self.victim().troubles.lost_peers,
                Remedy::ForceTrim { .. } | Remedy::TrimPastGaps { .. } => self.trims,
                _ => true,
            };
            if is_allowed && self.rng.u8(..3) > 0 {
                self.sim.follow(server, remedy);
            }
        }
    }

    /// Ends all faults of a rehearsal, and follows the advice on forks and damage until none is
    /// left.
    pub(super) fn end_rehearsal(&mut self) {
        let Some(Victim { troubles, .. }) = self.victim else { return };
        if !troubles.damage && !troubles.lost_peers {
            return;
        }
        self.sim.heal();
        let mut calm_rounds = 0;
        for round in 0.. {
            promise!(7, round < MENDING_ROUNDS, "following the advice does not mend everything");
            self.add_missing_peers();
            self.sim.run_for(Duration::from_secs(90));
            calm_rounds += 1;
            for server in self.servers {
                // The loss of what is damaged is accepted only once no peer has helped.
                if self.mend(server, round > 1) {
                    calm_rounds = 0;
                }
            }
            match calm_rounds {
                // A fork may show only once a backlog has passed a full relay.
                2 => self.sim.heal_and_settle(),
                3 => return,
                _ => {}
            }
        }
    }

    /// Repairs a server's broken and damaged streams. Returns whether it had any.
    fn mend(&mut self, server: &str, accepts_loss: bool) -> bool {
        let mut has_trouble = !self.sim.damaged_streams(server).is_empty();
        self.sim.follow(server, &Remedy::RepairDamage);
        if accepts_loss {
            for stream in self.sim.damaged_streams(server) {
                self.sim.try_repair(server, &stream, None);
            }
        }
        for finding in self.sim.findings(server) {
            if let Cause::BrokenStream { stream } = &finding.cause {
                let may_fork = self.sim.world.checker.may_have_forked(&stream.host);
                promise!(3, may_fork, "{stream} is broken at {server}");
                has_trouble = true;
                for remedy in &finding.remedies {
                    if accepts_loss || self.rng.bool() {
                        self.sim.follow(server, remedy);
                    }
                }
            }
        }
        has_trouble
    }
}
