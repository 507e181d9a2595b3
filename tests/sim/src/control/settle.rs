//! The end of a simulated scenario: every fault stops, the queues must drain with no further help,
//! and then every copy of every stream must verify and have caught up with its host, the server
//! that orders the stream. A violation panics.
//!
//! This checks promise 7 (progress) of "Guarantees" in `docs/concepts.md`, and makes the last check
//! of the others. To end the faults it restarts servers, opens network paths, lifts disk limits,
//! undoes an operator's pauses and holds on links, and raises a relay's limit that is too small.

use std::time::Duration;

use tidepost_queues::{Released, Transaction, referenced_payloads};
use tidepost_replicator::ScrubCursor;
use tidepost_replicator::protocol::Input;
use tidepost_wire::{Capabilities, Pattern, ServerName, StreamRef};

use super::{PATIENCE, Sim};
use crate::checker::{promise, synced};

/// How long a relay must make do with a limit that holds only one item. Routes then take turns of a
/// minute or more, so a long backlog could outlast any patience.
const TIGHT_RELAYS_FOR: Duration = Duration::from_secs(300);
/// The limit that a relay has at least after that time.
const ROOMY_RELAY_BYTES: u64 = 4 << 20;

impl Sim {
    /// Ends all faults but damage, and starts every server.
    pub(crate) fn heal(&mut self) {
        self.world.trap = None;
        self.world.network.mend();
        for server in self.world.servers.values() {
            server.disk.files().set_free_bytes(None);
        }
        // A server that was told to stop has stopped after this, and can be started again.
        self.run_for(Duration::from_secs(1));
        let names: Vec<_> = self.world.servers.keys().cloned().collect();
        for name in &names {
            self.world.server(name).meddler = None;
            self.world.start(name);
            self.world.measure(name);
            self.world.input(name, Input::Pause(false));
            for peer in names.iter() {
                self.world.input(name, Input::Hold(peer.clone(), false));
            }
        }
    }

    /// Ends all faults, runs until every queue has drained, and checks all that must then hold.
    pub fn heal_and_settle(&mut self) {
        self.heal();
        let names: Vec<_> = self.world.servers.keys().cloned().collect();
        let limit = self.world.now + PATIENCE;
        let tight_until = self.world.now + TIGHT_RELAYS_FOR;
        let mut calm_rounds = 0;
        // Twice in a row, since a link may seem up for a while after its other end has gone.
        while calm_rounds < 2 {
            promise!(7, self.world.now < limit, "the queues do not drain: {:#?}", self.statuses());
            self.run_for(Duration::from_secs(if calm_rounds == 0 { 1 } else { 40 }));
            self.raise_relay_limits(&names, self.world.now < tight_until);
            calm_rounds = if self.queues_are_empty() { calm_rounds + 1 } else { 0 };
        }
        self.world
            .checker
            .settled(self.world.servers.iter().map(|(name, server)| (name, &server.disk)));
        for name in &names {
            self.check_copies(name);
            self.check_references(name);
            self.check_caught_up(name);
            self.check_erasure(name);
        }
    }

    /// Does as the status advises at a relay whose limit is too small. While `is_tight`, the limit
    /// rises only to the size of the item that exceeded it.
    fn raise_relay_limits(&mut self, names: &[ServerName], is_tight: bool) {
        for name in names.iter().map(ServerName::as_str) {
            if !self.is_running(name) || self.core(name).settings().relay_bytes >= ROOMY_RELAY_BYTES
            {
                continue;
            }
            let needed = if is_tight {
                self.status(name).relay_oversize_bytes
            } else {
                Some(ROOMY_RELAY_BYTES)
            };
            if let Some(bytes) = needed {
                self.configure(name, |settings| settings.relay_bytes = bytes);
            }
        }
    }

    /// Requires that each of the server's streams verifies, that all its records can be read or are
    /// known to be missing, and that a scrub (a check of stored data) finds no damage.
    fn check_copies(&self, server: &ServerName) {
        let store = synced(server, &self.world.servers[server].disk);
        for row in store.streams_after(None, usize::MAX).unwrap() {
            let verified =
                store.verify_stream(&row.stream, &row.state, self.core(server.as_str()).keys());
            let is_sound = verified.as_ref().is_ok_and(|verified| verified.faults.is_empty());
            promise!(4, is_sound, "{} does not verify at {server}: {verified:?}", row.stream);
            let missing: u64 = store
                .missing(&row.stream)
                .unwrap()
                .versions()
                .map(|range| range.through - range.after)
                .sum();
            let read = self.raw_records(server.as_str(), &row.stream, false).len() as u64;
            promise!(
                4,
                read + missing == row.state.mark.place.version,
                "{read} records of {} are read at {server}",
                row.stream
            );
        }
        let mut next = Some(ScrubCursor::default());
        while let Some(cursor) = next {
            let (flaws, after) = store.scrub(cursor).unwrap();
            promise!(4, flaws.is_empty(), "{server} cannot read {flaws:?}");
            next = after;
        }
    }

    /// Requires that every live payload byte has a row that refers to it, since no other would ever
    /// be freed or erased. A damaged payload may be left on purpose.
    fn check_references(&self, server: &ServerName) {
        let disk = &self.world.servers[server].disk;
        let mut contents = disk.contents();
        let mut referenced = Transaction::default();
        for (key, value) in &contents.rows {
            for (range, _) in referenced_payloads(key, value).unwrap() {
                let length = range.end.offset - range.start.offset;
                referenced.release(Released { start: range.start, length, has_records: true });
            }
        }
        contents.apply(&referenced);
        let leaked: Vec<_> =
            contents.payloads.iter().map(|(at, bytes)| (at, bytes.len())).collect();
        promise!(4, leaked.is_empty() || disk.is_damaged(), "{server} has leaked {leaked:?}");
    }

    /// Requires that the server has erased what was trimmed or deleted. A host can tell it to only
    /// if they are peers, and both offer that on their links.
    fn check_erasure(&self, name: &ServerName) {
        let servers = &self.world.servers;
        let erases_with = |server: &ServerName, peer: &ServerName| {
            servers.get(server).is_some_and(|server| {
                server.settings.peers.contains_key(peer)
                    && server.offer.is_some_and(|offer| offer.contains(Capabilities::ERASE))
            })
        };
        // A host cannot name the deltas of a run that it cannot read.
        let is_told_by = |host: &ServerName| {
            erases_with(name, host) && erases_with(host, name) && !servers[host].disk.is_damaged()
        };
        self.world.checker.check_erasure(name, &servers[name].disk, self.now(), is_told_by);
    }

    /// Requires that each copy which the server follows and may read has caught up with its host. A
    /// copy that is marked as broken, as after a fork, is exempt, because it waits for an operator.
    /// A follower need not hear of a deleted stream that it never had, and learns of a lost end
    /// only with the next write.
    fn check_caught_up(&self, server: &ServerName) {
        let servers = &self.world.servers;
        let store = synced(server, &servers[server].disk);
        for (host, settings) in &servers[server].settings.peers {
            let Some(granted) = servers[host].settings.peers.get(server) else { continue };
            let is_kept = |stream: &StreamRef| {
                granted.grants.may_read(&stream.name)
                    && Pattern::any_matches(&settings.follow, &stream.name)
            };
            for row in synced(host, &servers[host].disk).streams_of(host, None, usize::MAX).unwrap()
            {
                if is_kept(&row.stream) && store.broken(&row.stream).unwrap().is_none() {
                    let copy = store.stream_state(&row.stream).unwrap();
                    let never_had_deleted = row.state.life.is_none() && copy.mark.place.index == 0;
                    let end = (row.stream.clone(), row.state.mark.place);
                    let is_whole =
                        copy == row.state || never_had_deleted || self.written_off.contains(&end);
                    promise!(7, is_whole, "the copy of {} at {server} stays behind", row.stream);
                }
            }
        }
    }
}
