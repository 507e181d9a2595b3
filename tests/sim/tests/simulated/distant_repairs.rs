//! Simulator tests of repairing a stream from a peer that is reached only through a relay or by
//! bundle. The repair must outlast restarts, and end as one over a link does: the damage is mended,
//! or the losing branch of a fork is kept as dead letters.

use tidepost_replicator::findings::Cause;
use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{DeadCause, RepairError};
use tidepost_sim::{PathState, Sim, change, patterns};
use tidepost_wire::Change;

use crate::{SECOND, has_finding, numbered, one_by_one, outcome};

const STREAM: &str = "a@north";

/// How north and south reach each other.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Relay,
    Bundle,
}

impl Way {
    fn set_up(self, seed: u64) -> Sim {
        if self == Self::Relay {
            return Sim::line(seed, &["north", "relay", "south"]);
        }
        let mut sim = Sim::apart(seed, &["north", "south"]);
        sim.befriend("north", "south");
        sim
    }

    /// Lets the two exchange all that they have. Bundles are carried between power cuts.
    fn exchange(self, sim: &mut Sim) {
        if self == Self::Relay {
            sim.path("north", "relay").state = PathState::Open;
            sim.run_for(120 * SECOND);
            return;
        }
        for (from, to) in [("north", "south"), ("south", "north")].repeat(6) {
            sim.bundle(from, to);
            sim.run_for(SECOND);
            sim.power_cut(to);
            sim.start(to);
        }
    }

    /// Stops the exchange until the next call of [`Self::exchange`].
    fn part(self, sim: &mut Sim) {
        if self == Self::Relay {
            sim.cut("north", "relay", PathState::Refusing);
        }
    }

    /// south has 0 to 19. north was put back to 9, and wrote 100 and 101 before it heard of that.
    fn forked(self, seed: u64) -> Sim {
        let mut sim = self.set_up(seed);
        if self == Self::Relay {
            sim.configure_peer("relay", "north", |peer| peer.follow.clear());
        }
        one_by_one(&mut sim, "north", STREAM, numbered(0..10));
        self.exchange(&mut sim);
        let copy = sim.snapshot("north");
        one_by_one(&mut sim, "north", STREAM, numbered(10..20));
        self.exchange(&mut sim);
        self.part(&mut sim);
        sim.roll_back("north", &copy);
        sim.start("north");
        one_by_one(&mut sim, "north", STREAM, numbered(100..102));
        self.exchange(&mut sim);
        assert!(["north", "south"].iter().all(|server| sim.status(server).broken_count == 1));
        sim
    }
}

fn begin(sim: &mut Sim, server: &str, stream: &str, from: &str) {
    let pending = Reply::Repaired(Err(RepairError::Pending(from.parse().unwrap())));
    assert_eq!(sim.begin_repair(server, stream, from), Some(pending));
}

fn forked_letters(sim: &Sim, server: &str) -> usize {
    sim.queued(server).iter().filter(|delta| delta.cause == Some(DeadCause::Forked)).count()
}

fn is_waiting(sim: &Sim, server: &str) -> bool {
    has_finding(sim, server, |cause| matches!(cause, Cause::RepairsAwaitPeer { .. }))
}

/// Requires that the stream takes another write, and is then `records` and that at both ends.
fn assert_goes_on(sim: &mut Sim, way: Way, records: &[String]) {
    sim.append("south", STREAM, ["next"]);
    way.exchange(sim);
    for server in ["north", "south"] {
        assert_eq!(sim.committed(server, STREAM), [records, &["next".into()]].concat(), "{server}");
        assert!(sim.status(server).broken.is_empty() && !is_waiting(sim, server));
    }
}

#[test]
fn a_follower_takes_its_hosts_branch() {
    for way in [Way::Relay, Way::Bundle] {
        let mut sim = way.forked(1);
        sim.repair("north", STREAM, None).unwrap();
        begin(&mut sim, "south", STREAM, "north");
        assert!(is_waiting(&sim, "south"));
        way.exchange(&mut sim);
        assert_eq!(forked_letters(&sim, "south"), 10);
        assert_goes_on(&mut sim, way, &[numbered(0..10), numbered(100..102)].concat());
    }
}

#[test]
fn a_host_takes_its_followers_branch() {
    for way in [Way::Relay, Way::Bundle] {
        let mut sim = way.forked(1);
        begin(&mut sim, "north", STREAM, "south");
        way.exchange(&mut sim);
        begin(&mut sim, "south", STREAM, "north");
        way.exchange(&mut sim);
        assert_eq!((forked_letters(&sim, "north"), forked_letters(&sim, "south")), (2, 0));
        assert_goes_on(&mut sim, way, &numbered(0..20));
    }
}

#[test]
fn a_repair_survives_power_cuts_at_any_moment() {
    for seed in 0..20 {
        let mut sim = Way::Relay.forked(seed);
        begin(&mut sim, "north", STREAM, "south");
        for cut in 0..8 {
            sim.run_for(SECOND * (1 + seed as u32 * 7 + cut * 31) / 1000);
            sim.power_cut("north");
            sim.start("north");
        }
        Way::Relay.exchange(&mut sim);
        assert_eq!(sim.committed("north", STREAM), numbered(0..20));
        assert_eq!((forked_letters(&sim, "north"), sim.status("north").broken_count), (2, 0));
    }
}

#[test]
fn damage_in_several_streams_is_mended_at_either_end() {
    for way in [Way::Relay, Way::Bundle] {
        for (server, from) in [("north", "south"), ("south", "north")] {
            let mut sim = way.set_up(1);
            let streams = [("a@north", "first-marked"), ("b@north", "second-marked")];
            for (stream, text) in streams {
                one_by_one(&mut sim, "north", stream, ["0", text, "2"].map(String::from));
            }
            way.exchange(&mut sim);
            way.part(&mut sim);
            for (stream, text) in streams {
                sim.damage(server, text);
                assert_eq!(sim.faults(server, stream).len(), 1);
                begin(&mut sim, server, stream, from);
            }
            way.exchange(&mut sim);
            for (stream, text) in streams {
                assert_eq!(sim.committed(server, stream), ["0", text, "2"]);
            }
            assert_eq!(sim.peer_status(server, from).repairs, []);
        }
    }
}

#[test]
fn an_answer_that_comes_after_another_decision_cuts_nothing() {
    let mut sim = Way::Bundle.forked(1);
    begin(&mut sim, "north", STREAM, "south");
    sim.bundle("north", "south");
    let answer = sim.export("south", "north");
    sim.repair("north", STREAM, None).unwrap();
    sim.import("north", &answer).1.unwrap();
    Way::Bundle.exchange(&mut sim);
    assert_eq!(sim.committed("north", STREAM), [numbered(0..10), numbered(100..102)].concat());
    assert!(forked_letters(&sim, "north") == 0 && !is_waiting(&sim, "north"));
}

#[test]
fn a_repair_gets_nothing_that_the_follower_or_the_relay_may_not_read() {
    let mut sim = Way::Relay.forked(1);
    sim.repair("north", STREAM, None).unwrap();
    sim.configure_peer("north", "relay", |peer| peer.grants.read.clear());
    Way::Relay.exchange(&mut sim);
    begin(&mut sim, "south", STREAM, "north");
    Way::Relay.exchange(&mut sim);
    assert!(is_waiting(&sim, "south") && forked_letters(&sim, "south") == 0);

    sim.configure_peer("north", "south", |peer| peer.grants.read.clear());
    Way::Relay.exchange(&mut sim);
    sim.power_cut("south");
    sim.start("south");
    let has_failed =
        |sim: &Sim| has_finding(sim, "south", |it| matches!(it, Cause::RepairFailed { .. }));
    assert!(has_failed(&sim) && forked_letters(&sim, "south") == 0);

    for peer in ["relay", "south"] {
        sim.configure_peer("north", peer, |peer| peer.grants.read = patterns(&["*"]));
    }
    begin(&mut sim, "south", STREAM, "north");
    Way::Relay.exchange(&mut sim);
    assert!(!has_failed(&sim) && forked_letters(&sim, "south") == 10);
}

#[test]
fn a_repair_that_waits_for_a_bundle_is_run_again_over_a_link_that_has_come_up() {
    let mut sim = Way::Bundle.forked(1);
    begin(&mut sim, "south", STREAM, "north");
    sim.link("north", "south");
    sim.run_until_linked();
    sim.repair("south", STREAM, Some("north")).unwrap();
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", STREAM), [numbered(0..10), numbered(100..102)].concat());
    assert!(sim.peer_status("south", "north").repairs.is_empty());
}

#[test]
fn a_follower_behind_a_relay_does_not_lag_by_a_last_record_whose_loss_has_been_accepted() {
    let mut sim = Way::Relay.set_up(1);
    Way::Relay.part(&mut sim);
    one_by_one(&mut sim, "north", STREAM, ["damaged".into()]);
    sim.run_for(SECOND);
    sim.damage("north", "damaged");
    Way::Relay.exchange(&mut sim);
    sim.repair("north", STREAM, None).unwrap();
    Way::Relay.exchange(&mut sim);
    assert_eq!(sim.peer_status("north", "south").follower_lag.deltas, 0);
}

#[test]
fn a_relays_old_copy_of_an_abandoned_branch_does_not_undo_a_followers_repair() {
    let way = Way::Relay;
    let mut sim = way.set_up(1);
    let copy = sim.snapshot("north");
    sim.configure_peer("relay", "north", |peer| peer.follow = patterns(&["*"]));
    one_by_one(&mut sim, "north", STREAM, numbered(0..5));
    way.exchange(&mut sim);
    sim.configure_peer("relay", "north", |peer| peer.follow.clear());
    way.part(&mut sim);
    sim.roll_back("north", &copy);
    sim.start("north");
    one_by_one(&mut sim, "north", STREAM, numbered(100..102));
    way.exchange(&mut sim);
    sim.repair("north", STREAM, None).unwrap();
    way.exchange(&mut sim);
    begin(&mut sim, "south", STREAM, "north");
    way.exchange(&mut sim);
    assert_goes_on(&mut sim, way, &numbered(100..102));
}

#[test]
fn a_copy_that_is_longer_than_a_deleted_branch_at_its_host_is_found_to_have_forked() {
    // south's copy ends at the index of the delete, of the new stream's first write, and beyond.
    for (way, length) in
        [Way::Relay, Way::Bundle].into_iter().flat_map(|way| [3, 4, 9].map(|n| (way, n)))
    {
        let mut sim = way.set_up(1);
        if way == Way::Relay {
            sim.configure_peer("relay", "north", |peer| peer.follow.clear());
        }
        one_by_one(&mut sim, "north", STREAM, numbered(0..2));
        let copy = sim.snapshot("north");
        one_by_one(&mut sim, "north", STREAM, numbered(2..length));
        way.exchange(&mut sim);
        way.part(&mut sim);
        sim.roll_back("north", &copy);
        sim.start("north");
        outcome(&mut sim, "north", change(STREAM, Change::Delete));
        one_by_one(&mut sim, "north", STREAM, numbered(100..102));
        way.exchange(&mut sim);
        assert_eq!(sim.status("south").broken_count, 1, "{length}");
    }
}
