//! Simulator tests of what an operator takes away after a backup: a peer, a grant, a key or records.
//! A restore must not bring it back, as long as one peer that had heard of it survives.
//!
//! North is restored, south keeps its record of revocations, and east is the one that loses access.

use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Event, Settings};
use tidepost_sim::{Sim, Snapshot, append, patterns};
use tidepost_wire::{Records, SecretKey, ServerName};

use crate::{SECOND, count, numbered, one_by_one, outcome, stranded, trio};

/// North's disk and settings at one moment.
struct Backup(Snapshot, Settings);

impl Backup {
    fn take(sim: &Sim) -> Self {
        Self(sim.snapshot("north"), sim.core("north").settings().clone())
    }

    fn restore(&self, sim: &mut Sim) {
        sim.restore("north", &self.0);
        sim.configure("north", |settings| settings.peers = self.1.peers.clone());
        sim.start("north");
    }
}

fn east() -> ServerName {
    "east".parse().unwrap()
}

fn recover(sim: &mut Sim) {
    sim.run_until("north has recovered", |sim| sim.status("north").recovering.is_none());
    sim.run_for(40 * SECOND);
}

fn remove_east(sim: &mut Sim) {
    sim.configure("north", |settings| drop(settings.peers.remove(&east())));
    sim.run_for(SECOND);
}

fn reports(sim: &Sim) -> usize {
    count(sim, "north", |event| matches!(event, Event::Revoked { .. }))
}

#[test]
fn a_removed_peer_gets_nothing_new_although_it_connects_first_and_has_rotated_its_key() {
    let mut sim = trio();
    let backup = Backup::take(&sim);
    remove_east(&mut sim);
    sim.kill("south");
    backup.restore(&mut sim);
    sim.append("north", "secret@north", ["new"]);
    sim.run_for(60 * SECOND);
    sim.rotate("east");
    sim.run_for(60 * SECOND);
    sim.start("south");
    recover(&mut sim);
    assert!(!sim.core("north").settings().peers.contains_key(&east()));
    assert_eq!(reports(&sim), 1);
    assert_eq!(sim.committed("south", "secret@north"), ["new"]);
    assert_eq!(sim.version("east", "secret@north"), 0);

    // The operator can let it in again, and a second restore does not undo that.
    sim.configure("north", |settings| settings.peers = backup.1.peers.clone());
    sim.heal_and_settle();
    backup.restore(&mut sim);
    sim.heal_and_settle();
    assert_eq!(sim.committed("east", "secret@north"), ["new"]);
}

#[test]
fn a_grant_that_was_narrowed_stays_so_and_one_that_was_widened_does_not_grow() {
    let mut sim = trio();
    sim.configure_peer("north", "east", |peer| peer.grants.write = patterns(&["a"]));
    sim.run_for(SECOND);
    let backup = Backup::take(&sim);
    sim.configure_peer("north", "east", |peer| {
        peer.grants.read = patterns(&["logs/*"]);
        peer.grants.write = patterns(&["*"]);
    });
    sim.run_for(SECOND);
    backup.restore(&mut sim);
    for stream in ["secret@north", "logs/1@north"] {
        sim.append("north", stream, ["new"]);
    }
    recover(&mut sim);
    assert_eq!(sim.core("north").settings().peers[&east()].grants.write, patterns(&["a"]));
    assert_eq!(sim.version("east", "logs/1@north"), 1);
    assert_eq!(sim.version("east", "secret@north"), 0);
}

#[test]
fn an_older_entry_that_comes_back_first_does_not_cancel_a_removal() {
    let mut sim = trio();
    let backup = Backup::take(&sim);
    sim.configure_peer("north", "east", |peer| peer.grants.read.clear());
    sim.run_for(40 * SECOND);
    remove_east(&mut sim);
    sim.kill("south");
    backup.restore(&mut sim);
    sim.run_until("east has given its copy back", |sim| reports(sim) == 1);
    sim.configure_peer("north", "east", |peer| peer.grants.write.clear());
    sim.start("south");
    recover(&mut sim);
    assert!(!sim.core("north").settings().peers.contains_key(&east()));
}

#[test]
fn a_removal_that_was_undone_does_not_outrank_settings_that_have_outlived_the_data() {
    let mut sim = trio();
    let peers = sim.core("north").settings().peers.clone();
    remove_east(&mut sim);
    sim.kill("south");
    sim.configure("north", |settings| settings.peers = peers);
    sim.run_for(SECOND);
    sim.kill("east");
    sim.wipe("north");
    for server in ["north", "south"] {
        sim.start(server);
    }
    sim.run_for(60 * SECOND);
    assert_eq!(sim.status("north").recovering.unwrap().awaited, [east()]);
}

#[test]
fn a_trim_stays_after_a_rollback_that_a_peer_has_to_show() {
    let mut sim = trio();
    let snapshot = sim.snapshot("north");
    one_by_one(&mut sim, "north", "a@north", numbered(0..5));
    sim.heal_and_settle();
    sim.trim("north", "a@north", 3, false);
    sim.run_for(5 * SECOND);
    sim.roll_back("north", &snapshot);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), numbered(3..5));
}

#[test]
fn a_key_that_was_rotated_and_then_replaced_is_refused_again() {
    let mut sim = trio();
    let backup = Backup::take(&sim);
    sim.rotate("east");
    sim.run_for(60 * SECOND);
    let successor = SecretKey::from_seed([77; 32]).public();
    sim.configure_peer("north", "east", |peer| peer.key = successor);
    sim.run_for(SECOND);
    sim.kill("east");
    backup.restore(&mut sim);
    sim.run_for(60 * SECOND);
    assert_eq!(sim.core("north").settings().peers[&east()].key, successor);
}

#[test]
fn a_site_that_was_replaced_by_an_invite_keeps_its_new_key() {
    let mut sim = trio();
    let backup = Backup::take(&sim);
    assert!(sim.replace_site("east"));
    sim.heal_and_settle();
    backup.restore(&mut sim);
    sim.heal_and_settle();
    assert_eq!(sim.core("north").settings().peers[&east()].key, sim.key("east").public());
}

#[test]
fn a_peer_that_was_away_gets_the_record_later_and_a_restored_server_does_not_overwrite_it() {
    let mut sim = trio();
    let backup = Backup::take(&sim);
    sim.kill("south");
    remove_east(&mut sim);
    sim.start("south");
    sim.run_for(60 * SECOND);
    for _ in 0..2 {
        backup.restore(&mut sim);
        recover(&mut sim);
        assert!(!sim.core("north").settings().peers.contains_key(&east()));
    }
}

#[test]
fn a_change_after_the_restore_outranks_one_that_comes_back() {
    let mut sim = trio();
    let backup = Backup::take(&sim);
    sim.configure_peer("north", "east", |peer| peer.grants.read.clear());
    sim.run_for(SECOND);
    sim.kill("south");
    sim.kill("east");
    backup.restore(&mut sim);
    sim.configure_peer("north", "east", |peer| peer.grants.read = patterns(&["a"]));
    sim.heal_and_settle();
    assert_eq!(sim.core("north").settings().peers[&east()].grants.read, patterns(&["a"]));
    assert_eq!(reports(&sim), 0);
}

#[test]
fn trimmed_records_come_back_neither_from_the_backup_nor_from_a_follower_nor_from_a_host() {
    let mut sim = trio();
    let streams = [("north", "a@north"), ("south", "a@south")];
    let mut backup = None;
    for numbers in [0..3, 3..2000] {
        backup = Some(Backup::take(&sim));
        for (host, stream) in streams {
            one_by_one(&mut sim, host, stream, numbered(numbers.clone()));
        }
        sim.heal_and_settle();
    }
    for (_, stream) in streams {
        sim.trim("north", stream, 1990, false);
    }
    sim.run_for(5 * SECOND);
    backup.unwrap().restore(&mut sim);
    sim.heal_and_settle();
    for (_, stream) in streams {
        assert_eq!(sim.committed("north", stream), numbered(1990..2000), "{stream}");
    }
}

#[test]
fn a_returned_trim_spares_the_records_that_have_moved_into_its_versions() {
    let mut sim = trio();
    for peer in ["south", "east"] {
        sim.configure_peer(peer, "north", |north| north.follow.clear());
    }
    sim.append("north", "a@north", ["in the backup"]);
    sim.heal_and_settle();
    let backup = Backup::take(&sim);
    one_by_one(&mut sim, "north", "a@north", numbered(0..5));
    sim.append("south", "a@north", ["not trimmed"]);
    sim.heal_and_settle();
    sim.trim("north", "a@north", 6, false);
    sim.run_for(5 * SECOND);
    backup.restore(&mut sim);
    assert!(matches!(sim.submit("north", append("a@north", "new")), Reply::Receipt(_)));
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["not trimmed", "new"]);
}

#[test]
fn trimmed_records_that_their_origin_has_not_erased_are_in_no_dead_letter() {
    let mut sim = trio();
    sim.offer("south", None);
    sim.kill("south");
    sim.heal_and_settle();
    for records in [r#"["a"]"#, r#"["b", "c"]"#, r#"["d"]"#] {
        let mut submission = append("a@north", "");
        submission.records = Records::json(records.into()).unwrap();
        outcome(&mut sim, "south", submission);
    }
    sim.heal_and_settle();
    sim.trim("north", "a@north", 2, false);
    for follower in ["south", "east"] {
        sim.trim(follower, "a@north", 3, false);
    }
    sim.run_for(5 * SECOND);
    sim.wipe("north");
    sim.start("north");
    recover(&mut sim);
    assert_eq!(stranded(&sim, "north"), 1);
    let rows = sim.core("north").rows();
    let letters = rows.dead_letters(&"north".parse().unwrap(), 0..u64::MAX, 1).unwrap();
    assert_eq!(rows.read_dead_letter(&letters[0]).unwrap().records().body(), r#"["c"]"#);
}
