//! Simulator tests of sharing a small disk. What waits for one absent peer takes at most a share of
//! it, the other peers and streams go on, and nothing that was accepted is lost. Kept deltas, which
//! are stored only in case their host loses them, use whatever space is left.

use std::time::Duration;

use tidepost_replicator::findings::Cause;
use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Health, Refusal};
use tidepost_sim::{PathState, Sim, append, noise};

use crate::{SECOND, has_finding, one_by_one, pair, trio};

const MIB: u64 = 1 << 20;
/// The size of each record with which a test fills a disk.
const RECORD: u64 = MIB / 4;

fn record(number: u64) -> String {
    noise(number, RECORD as usize)
}

/// Appends until a write is refused. Gives the number that were accepted, and the refusal.
fn write_until_refused(sim: &mut Sim, server: &str, stream: &str) -> (u64, Refusal) {
    for accepted in 0..400 {
        if let Reply::Refused(refusal) = sim.submit(server, append(stream, &record(accepted))) {
            return (accepted, refusal);
        }
    }
    panic!("{server} refuses no write to {stream}");
}

#[track_caller]
fn assert_accepts(sim: &mut Sim, server: &str, stream: &str) {
    let reply = sim.submit(server, append(stream, &record(1000)));
    assert!(matches!(reply, Reply::Receipt(_)), "{reply:?}");
}

#[test]
fn the_queue_for_an_absent_host_takes_a_quarter_of_the_disk_unless_the_operator_chose_a_limit() {
    let mut sim = trio();
    sim.kill("north");
    sim.fill_disk("south", Some(8 * MIB));
    let (accepted, refusal) = write_until_refused(&mut sim, "south", "a@north");
    assert!(matches!(refusal, Refusal::QueueFull { .. }), "{refusal}");
    // The server's own files make the disk a little larger than what was free.
    assert!((2 * MIB..=2 * MIB + 2 * RECORD).contains(&(accepted * RECORD)), "{accepted}");
    assert!(has_finding(&sim, "south", |cause| matches!(cause, Cause::QueueFull { .. })));
    assert_accepts(&mut sim, "south", "b@east");

    sim.configure("south", |settings| settings.outbound_bytes = 4 * MIB);
    let (more, _) = write_until_refused(&mut sim, "south", "a@north");
    assert_eq!((accepted + more) * RECORD, 4 * MIB);
    sim.heal_and_settle();
    assert_eq!(sim.version("north", "a@north"), accepted + more);
}

#[test]
fn many_absent_hosts_together_leave_room_for_the_rest() {
    let hosts = ["h1", "h2", "h3", "h4"];
    let mut sim = Sim::seeded(1, &[&["south"][..], &hosts].concat());
    hosts.into_iter().for_each(|host| sim.kill(host));
    sim.fill_disk("south", Some(14 * MIB));
    for host in hosts {
        let (accepted, refusal) = write_until_refused(&mut sim, "south", &format!("a@{host}"));
        assert!(accepted > 0 && matches!(refusal, Refusal::QueueFull { .. }), "{refusal}");
    }
    assert_eq!(sim.status("south").health, Health::Ready);
    assert_accepts(&mut sim, "south", "own@south");
}

#[test]
fn one_peer_fills_only_a_share_of_a_paused_hosts_disk() {
    let mut sim = trio();
    sim.fill_disk("north", Some(12 * MIB));
    sim.input("north", Input::Pause(true));
    // The present connection has the credit of an unlimited disk.
    sim.cut("north", "south", PathState::Open);
    one_by_one(&mut sim, "south", "a@north", (0..12).map(record));
    sim.run_for(10 * SECOND);
    assert!(sim.status("north").inbound.bytes <= 2 * MIB + RECORD);
    sim.append("east", "b@north", ["from another peer"]);
    sim.run_for(SECOND);
    assert_eq!(sim.peer_status("east", "north").unsettled.deltas, 1);
    sim.heal_and_settle();
}

#[test]
fn a_relay_with_a_small_disk_carries_for_others_while_a_host_is_gone() {
    let mut sim = Sim::apart(4, &["ship", "port", "home", "gone"]);
    ["ship", "home", "gone"].into_iter().for_each(|end| sim.link(end, "port"));
    ["home", "gone"].into_iter().for_each(|host| sim.route(&["ship", "port", host]));
    sim.heal_and_settle();
    sim.stop("gone");
    sim.fill_disk("port", Some(4 * MIB));
    one_by_one(&mut sim, "ship", "log@gone", (0..12).map(record));
    sim.run_for(30 * SECOND);
    let status = sim.status("port");
    assert!((MIB / 2..=MIB).contains(&status.relay.bytes), "{:?}", status.relay);
    assert!(status.refused.iter().any(|refused| refused.reason == "relay_full"));

    one_by_one(&mut sim, "ship", "log@home", (0..5).map(record));
    sim.run_for(10 * SECOND);
    assert_eq!(sim.version("home", "log@home"), 5);
    sim.heal_and_settle();
    assert_eq!(sim.version("gone", "log@gone"), 12);
}

/// Makes south keep no copy of these hosts' streams, so that only kept deltas fill its disk.
fn follow_nothing(sim: &mut Sim, hosts: &[&str]) {
    for host in hosts {
        sim.configure_peer("south", host, |peer| peer.follow.clear());
    }
    sim.run_until_linked();
}

#[test]
fn an_origin_with_under_twice_its_reserve_free_restores_a_wiped_host() {
    let mut sim = pair(1);
    follow_nothing(&mut sim, &["north"]);
    sim.configure("south", |settings| settings.min_free_disk = 16 * MIB);
    sim.fill_disk("south", Some(20 * MIB));
    let texts: Vec<_> = (0..100).map(|number| noise(number, 1000)).collect();
    one_by_one(&mut sim, "south", "a@north", texts.clone());
    sim.run_for(60 * SECOND);
    let north = sim.peer_status("south", "north");
    assert!(north.kept.oldest >= Some(50 * SECOND) && !north.is_kept_cut_short);
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), texts);
}

/// Writes one record a second at south.
fn write_slowly(sim: &mut Sim, stream: &str, records: u64) {
    for number in 0..records {
        sim.append("south", stream, [record(number)]);
        sim.run_for(SECOND);
    }
}

#[test]
fn kept_deltas_fill_what_is_free_and_the_status_says_how_far_back_they_reach() {
    let mut sim = pair(1);
    follow_nothing(&mut sim, &["north"]);
    sim.fill_disk("south", Some(10 * MIB));
    write_slowly(&mut sim, "a@north", 60);
    // Of the 8 MiB above the reserve, a quarter is left for new writes.
    let kept = sim.peer_status("south", "north").kept;
    assert!((18..=24).contains(&kept.deltas), "{kept:?}");
    assert!(kept.oldest.unwrap().as_secs().abs_diff(kept.deltas) <= 1, "{kept:?}");
    assert!(has_finding(&sim, "south", |cause| matches!(cause, Cause::KeptCutShort { .. })));

    // A write that is larger than the free space gets more of theirs, and no more than it needs.
    sim.append("south", "own@south", [noise(1, 4 * MIB as usize)]);
    sim.run_for(10 * SECOND);
    assert!((8..=12).contains(&sim.peer_status("south", "north").kept.deltas));
}

#[test]
fn kept_deltas_make_room_for_a_large_message_from_a_peer() {
    let mut sim = trio();
    follow_nothing(&mut sim, &["north"]);
    sim.fill_disk("south", Some(10 * MIB));
    write_slowly(&mut sim, "a@north", 30);
    sim.append("east", "b@east", [noise(1, 5 * MIB as usize)]);
    sim.run_for(120 * SECOND);
    assert_eq!(sim.version("south", "b@east"), 1);
    assert!(sim.peer_status("south", "north").kept.deltas > 0);
}

#[test]
fn a_busy_hosts_kept_deltas_do_not_push_out_a_quiet_hosts() {
    let mut sim = trio();
    follow_nothing(&mut sim, &["north", "east"]);
    sim.fill_disk("south", Some(10 * MIB));
    write_slowly(&mut sim, "quiet@east", 4);
    write_slowly(&mut sim, "busy@north", 50);
    assert!(sim.peer_status("south", "north").is_kept_cut_short);
    assert_eq!(sim.peer_status("south", "east").kept.deltas, 4);
}

#[test]
fn a_writer_that_outruns_cleaning_waits_for_it_and_is_not_refused() {
    let mut sim = Sim::seeded(1, &["north"]);
    sim.set_sync_time("north", Duration::ZERO);
    sim.fill_disk("north", Some(3 * MIB));
    // The records are several times the room, and take nearly none once they are compressed.
    for number in 0..24 {
        let record = noise(number, 64).repeat(RECORD as usize / 64);
        let reply = sim.submit("north", append("a@north", &record));
        assert!(matches!(reply, Reply::Receipt(_)), "record {number} got {reply:?}");
    }
    let (_, refusal) = write_until_refused(&mut sim, "north", "a@north");
    assert!(matches!(refusal, Refusal::DiskFull { .. }), "{refusal}");
}
