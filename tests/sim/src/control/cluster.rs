//! The methods by which a test builds, drives and breaks a simulated cluster: one server that runs
//! on several machines, its members, of which the coordinator (the leader) serves. Each member has
//! a journal (the replicated log) and a store (the database). The role log is the outside register
//! that records the role: who holds the lease, who is a member and who is in sync.
//!
//! Each machine is a server of the simulation under its own name, and speaks under the cluster's.
//! So a coordinator that has been replaced goes on running, as a real one would. Once the faults
//! end, every member's store must equal the coordinator's, or [`Sim::heal_cluster`] panics.

use std::time::Duration;

use tidepost_queues::{Disk, PayloadCheck, PayloadCursor, ServerFiles};
use tidepost_replicator::member::{
    EndReason, ForcedRole, Input, MemberStorage, Request, forced_role, founding_role,
};
use tidepost_replicator::protocol::Ticket;
use tidepost_replicator::{ClusterStatus, LinkState, MemberSettings, Role};
use tidepost_wire::{MemberName, RoleChange, RolePage, RosterEntry};

use super::{Sim, Snapshot};
use crate::base::clocks::Clocks;
use crate::base::disk::SimDisk;
use crate::base::sabotage::Sabotage;
use crate::base::submissions::name;
use crate::checker::promise;
use crate::world::{Machine, Server};

/// A member's disk as it was at one moment.
pub struct MachineImage(SimDisk);

impl Sim {
    /// Stops `server`, and makes it a cluster. The first member has its data, and the others have
    /// yet to be filled.
    pub fn make_cluster(
        &mut self,
        server: &str,
        members: &[&str],
        change: impl Fn(&mut MemberSettings),
    ) {
        self.stop(server);
        self.world.cluster.server = Some(name(server));
        for member in members {
            let entry = RosterEntry {
                seat: self.world.rng.u64(..),
                address: member.to_string(),
                api: String::new(),
            };
            let mut settings =
                MemberSettings::new((&name(server)).into(), member.parse().unwrap(), entry);
            change(&mut settings);
            let old = &self.world.servers[&name(server)];
            let mut own = Server::new(
                old.key.clone(),
                old.settings.clone(),
                Clocks::new(self.world.rng.u64(..)),
            );
            own.machine = Some(Machine::new(settings));
            self.world.servers.insert(name(member), own);
        }
        let first = name(members[0]);
        let store = self.world.servers[&name(server)].disk.copy();
        store.commit(&ServerFiles::from(<[_; 3]>::default()).to_transaction()).unwrap();
        store.set_member(true);
        self.world.server(&first).disk = store.clone();
        let settings = self.world.machine(&first).settings.clone();
        let (random, needs_new_disk_id) = (1, false);
        let (_, opened) = MemberStorage::open(store.storage(), random, needs_new_disk_id).unwrap();
        let cluster = &mut self.world.cluster;
        cluster.witness.put(
            founding_role(&cluster.role().unwrap(), &settings, &cluster.key.public(), &opened)
                .page(),
        );
        for member in members.iter() {
            self.start(member);
        }
    }

    /// The names of the cluster's machines.
    pub fn members(&self) -> Vec<String> {
        self.world
            .servers
            .iter()
            .filter(|(_, server)| server.machine.is_some())
            .map(|(name, _)| name.to_string())
            .collect()
    }

    /// Who holds the lease and who is a member, as the role log has it.
    pub fn role(&self) -> Role {
        self.world.cluster.role().expect("there is a cluster")
    }

    /// The members that the role log lists as in sync, without those that are seen to run on
    /// another disk than it names.
    pub fn in_sync(&self) -> Vec<String> {
        let in_sync =
            self.role().charter().map(|charter| charter.in_sync.clone()).unwrap_or_default();
        let disk = |member: &MemberName| {
            Some(
                self.world.servers[&name(member.as_str())].machine.as_ref()?.journal.as_ref()?.disk,
            )
        };
        in_sync
            .iter()
            .filter(|(member, id)| disk(member).is_none_or(|own| own == **id))
            .map(|(member, _)| member.to_string())
            .collect()
    }

    /// The holder of the role, if its server is open.
    pub fn coordinator(&self) -> Option<String> {
        self.role().holder().map(ToString::to_string).filter(|holder| self.is_running(holder))
    }

    /// Runs until there is a coordinator other than `former`.
    pub fn next_coordinator(&mut self, former: &str) -> String {
        self.run_until("a coordinator", |sim| {
            sim.coordinator().is_some_and(|holder| holder != former)
        });
        self.coordinator().unwrap()
    }

    /// A member's own view of the cluster, or `None` if it does not run.
    pub fn member_status(&self, member: &str) -> Option<ClusterStatus> {
        Some(self.world.servers[&name(member)].machine.as_ref()?.instance.as_ref()?.member.status())
    }

    /// The reasons for which the member has ended by itself, oldest first. Crashes are not listed.
    pub fn ends(&self, member: &str) -> Vec<EndReason> {
        self.world
            .cluster
            .ends
            .iter()
            .filter(|(own, _)| *own == name(member))
            .map(|(_, end)| end.clone())
            .collect()
    }

    /// How often the member has had to set its data aside, because it had entries that the
    /// coordinator lacks.
    pub fn divergences(&mut self, member: &str) -> usize {
        self.world.machine(&name(member)).divergences
    }

    /// Gives a member an operator's request, and does not wait for the answer.
    pub fn begin_asking(&mut self, member: &str, request: Request) -> Ticket {
        let ticket = self.ticket();
        self.world.member_input(&name(member), Some(Input::Request(ticket, request)));
        ticket
    }

    /// Gives a member an operator's request, and runs until it has answered.
    pub fn ask_member(
        &mut self,
        member: &str,
        request: Request,
    ) -> Result<Option<MemberName>, String> {
        let ticket = self.begin_asking(member, request);
        self.run_until("an answer", |sim| sim.world.cluster.replies.contains_key(&ticket));
        self.world.cluster.replies[&ticket].clone()
    }

    /// The request that admits this machine to the cluster.
    pub fn admission(&mut self, member: &str) -> Request {
        let settings = &self.world.machine(&name(member)).settings;
        Request::Admit(settings.member.clone(), settings.entry.clone())
    }

    /// Tells a member to stop, as SIGTERM does.
    pub fn stop_member(&mut self, member: &str) {
        self.world.machine(&name(member)).is_stopping = true;
        self.world.member_input(&name(member), Some(Input::Stop));
    }

    /// Suspends a machine as SIGSTOP does, with a SIGCONT after this time. Its clock goes on.
    pub fn freeze(&mut self, server: &str, time: Duration) {
        let until = self.world.now + time;
        self.world.server(&name(server)).frozen_until = until;
    }

    pub fn is_frozen(&self, server: &str) -> bool {
        self.world.is_frozen(&name(server))
    }

    /// Makes the member's clock run this many times as fast as it should.
    pub fn set_clock_pace(&mut self, member: &str, pace: f64) {
        let now = self.world.now;
        self.world.machine(&name(member)).clock.set_pace(now, pace);
    }

    /// Copies the member's disk, for [`Sim::put_image_back`].
    pub fn image(&mut self, member: &str) -> MachineImage {
        MachineImage(self.world.servers[&name(member)].disk.copy())
    }

    /// The machine loses its power, and an old copy of its disk is put back. Nothing tells it so.
    pub fn put_image_back(&mut self, member: &str, MachineImage(disk): &MachineImage) {
        self.power_cut(member);
        self.world.cluster.has_old_disks = true;
        self.world.server(&name(member)).disk = disk.copy();
    }

    /// The machine loses its power, and the last record of its journal goes bad.
    pub fn damage_journal(&mut self, member: &str) {
        self.power_cut(member);
        self.world.cluster.has_old_disks = true;
        self.world.server(&name(member)).disk.damage_the_end();
    }

    /// The member is killed, and a bit flips in the stored payload that holds `text`. Returns false
    /// if that is not stored as it is.
    pub fn rot_payload(&mut self, member: &str, text: &[u8]) -> bool {
        self.kill(member);
        self.world.servers[&name(member)].disk.rot(text)
    }

    /// Whether the member's store has a payload that holds `text`, with no bit of that flipped.
    pub fn has_payload_with(&self, member: &str, text: &[u8]) -> bool {
        self.world.servers[&name(member)].disk.has_payload_with(text)
    }

    /// The machine loses its power, and all its data.
    pub fn wipe_member(&mut self, member: &str) {
        self.power_cut(member);
        self.world.server(&name(member)).disk = SimDisk::default();
    }

    /// The machine loses its power, and the mark that its directory is a member's.
    pub fn unmark_member(&mut self, member: &str) {
        self.power_cut(member);
        let disk = &self.world.servers[&name(member)].disk;
        disk.set_member(false);
        disk.reopen();
    }

    /// Sets the chance that a call to the role log comes late, or that its answer is lost.
    pub fn set_log_mishaps(&mut self, chance: f64) {
        self.world.cluster.witness.fault_chance = chance;
    }

    /// Gives every call to the role log a mishap, beginning with the next page that is sent.
    pub fn fail_log_calls_from_the_next_page(&mut self) {
        self.world.cluster.witness.fails_from_next_page = true;
    }

    /// Appends to the role log what a twin, a running copy of this member's directory, would append
    /// to register at another address.
    pub fn register_twin(&mut self, member: &str) {
        let settings = &self.world.machine(&name(member)).settings;
        let entry = RosterEntry { address: "twin".into(), ..settings.entry.clone() };
        let change = RoleChange::Member { name: settings.member.clone(), entry: Some(entry) };
        let page = self.role().amended([change]).page();
        self.world.cluster.witness.put(page);
    }

    pub fn wipe_role_log(&mut self) {
        self.world.cluster.witness.put(RolePage::default());
    }

    /// The role log is restored from a backup that ends with the page `old`.
    pub fn restore_role_log(&mut self, old: &Role) {
        let cluster = &mut self.world.cluster;
        cluster.is_log_restored = true;
        cluster.restored_from = old.position();
        cluster.witness.put(old.page());
    }

    /// Whether the in-sync set may still be wrong because of [`Sim::restore_role_log`].
    pub fn is_role_log_restored(&self) -> bool {
        self.world.cluster.is_log_restored
    }

    pub(crate) fn sabotage_cluster(&mut self, sabotage: Sabotage) {
        self.world.cluster.witness.ignores_the_tail = sabotage == Sabotage::LogIgnoresTail;
        for member in self.members().iter() {
            self.world.server(&name(member)).disk.files().set_sabotage(Some(sabotage));
        }
    }

    /// Hands the cluster to a running member, and returns whether that may lose something. If so,
    /// `then` must be a snapshot of the cluster's server from when that member last had all of it.
    pub fn recover_by_force(&mut self, member: &str, then: &Snapshot) -> bool {
        let role = self.role();
        let key = self.world.cluster.key.public();
        let machine = self.world.machine(&name(member));
        let opened = machine.instance.as_ref().unwrap().member.storage_state();
        let ForcedRole { role, may_lose } = forced_role(&role, &machine.settings, &key, &opened);
        self.world.cluster.witness.put(role.page());
        if may_lose {
            self.world.cluster.cleared.retain(|_, log_id| opened.journal.outline.contains(*log_id));
            let is_unaware = false;
            self.world.checker.put_back(
                self.world.cluster.server.as_ref().unwrap(),
                then.seen(),
                is_unaware,
            );
        }
        may_lose
    }

    /// Ends all faults, and runs until every member of the roster is in sync and has the same store
    /// as the coordinator.
    pub fn heal_cluster(&mut self) {
        self.world.network.mend();
        self.set_log_mishaps(0.0);
        for member in self.members().iter() {
            self.set_clock_pace(member, 1.0);
        }
        let server = self.world.cluster.server.clone();
        let others: Vec<_> =
            self.servers().into_iter().filter(|each| Some(name(each)) != server).collect();
        let limit = self.now() + Duration::from_secs(600);
        // Twice in a row, since a member that is stopping or frozen may still look well.
        for _ in 0..2 {
            loop {
                for each in &others {
                    self.start(each);
                }
                self.run_for(Duration::from_secs(4));
                if self.is_level() && self.roster().all(|member| self.is_sound(&member)) {
                    break;
                }
                let statuses: Vec<_> =
                    self.members().iter().map(|member| self.member_status(member)).collect();
                promise!(
                    7,
                    self.now() < limit,
                    "the cluster does not settle: {statuses:#?}\n{:#?}",
                    self.statuses()
                );
            }
        }
        let rows = |member: &str| self.world.servers[&name(member)].disk.contents();
        let role = self.role();
        let coordinators = rows(&self.coordinator().unwrap());
        for member in role.roster() {
            promise!(
                4,
                rows(member.as_str()) == coordinators,
                "the store of {member} is not the coordinator's"
            );
        }
    }

    fn roster(&self) -> impl Iterator<Item = String> + use<> {
        self.role().roster().into_iter().map(ToString::to_string).collect::<Vec<_>>().into_iter()
    }

    /// Whether every payload of the member matches its checksum.
    fn is_sound(&self, member: &str) -> bool {
        let payloads = PayloadCheck(self.world.servers[&name(member)].disk.storage());
        let mut next = Some(PayloadCursor::default());
        while let Some(cursor) = next {
            let scan = payloads.scan(cursor).unwrap();
            if !scan.damaged.is_empty() {
                return false;
            }
            next = scan.next;
        }
        true
    }

    /// Whether every member is in sync and has applied all entries, every link is up, and every
    /// queue is empty.
    fn is_level(&self) -> bool {
        let Some(status) = self.coordinator().and_then(|holder| self.member_status(&holder)) else {
            return false;
        };
        let is_level =
            |member: &str| self.member_status(member).is_some_and(|own| own.applied == status.head);
        let is_linked = |status: &tidepost_replicator::Status| {
            status.peers.iter().all(|peer| peer.link == LinkState::Up)
        };
        status.members.iter().all(|member| member.in_sync && is_level(member.name.as_str()))
            && self.statuses().iter().all(|status| status.is_drained() && is_linked(status))
    }

    /// Makes a single server of the coordinator again, so that all else can be checked as for any
    /// other.
    pub fn dissolve_cluster(&mut self) {
        let holder = name(&self.coordinator().unwrap());
        let members = self.members();
        for member in members.iter() {
            self.kill(member);
        }
        let server = self.world.cluster.server.take().unwrap();
        let last = &self.world.servers[&holder];
        let disk = last.disk.clone();
        disk.set_member(false);
        disk.reopen();
        let clocks = last.clocks;
        self.world.server(&server).disk = disk;
        self.world.server(&server).clocks = clocks;
        for member in members.iter() {
            self.world.remove(&name(member));
        }
    }
}
