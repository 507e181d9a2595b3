//! Simulator tests of following from "now" through a relay or by bundle. Such a follower must get
//! every record that is written after its host has heard of the setting, none from before, and show
//! no gap. Another follower behind the same relay must still get everything.

use tidepost_sim::{PathState, Sim, append};
use tidepost_wire::{Announcement, AnnouncementBody, Frame};

use crate::{SECOND, numbered, one_by_one};

const STREAM: &str = "a@north";

fn follow_from_now(sim: &mut Sim, is_on: bool) {
    sim.configure_peer("south", "north", |peer| peer.follow_from_now = is_on);
}

/// north and a relay, with 0 to 9 in one stream and a single run in another. south is stopped.
fn relayed(relay_follows: bool) -> Sim {
    let mut sim = Sim::apart(1, &["north", "relay", "south", "east"]);
    for end in ["north", "south", "east"] {
        sim.link(end, "relay");
    }
    for follower in ["south", "east"] {
        sim.route(&["north", "relay", follower]);
    }
    if relay_follows {
        sim.befriend("north", "relay");
    }
    sim.heal_and_settle();
    sim.kill("south");
    sim.kill("east");
    one_by_one(&mut sim, "north", STREAM, numbered(0..10));
    sim.append("north", "single@north", ["old"]);
    sim.run_for(10 * SECOND);
    follow_from_now(&mut sim, true);
    sim
}

#[test]
fn a_follower_behind_a_relay_skips_old_records_and_another_gets_them_all() {
    for relay_follows in [false, true] {
        let mut sim = relayed(relay_follows);
        sim.start("south");
        sim.run_for(60 * SECOND);
        assert_eq!((sim.version("south", STREAM), sim.committed("south", STREAM).len()), (10, 0));
        assert_eq!(sim.peer_status("north", "south").follower_lag.deltas, 0);

        sim.power_cut("south");
        one_by_one(&mut sim, "north", STREAM, numbered(10..15));
        sim.append("north", "single@north", ["new"]);
        sim.append("north", "later@north", ["new"]);
        sim.power_cut("north");
        sim.heal_and_settle();
        assert_eq!(sim.committed("south", STREAM), numbered(10..15));
        for stream in ["single@north", "later@north"] {
            assert_eq!(sim.committed("south", stream), ["new"]);
        }
        assert!(sim.status("south").streams_with_gaps.is_empty());
        assert_eq!(sim.committed("east", STREAM), numbered(0..15));

        follow_from_now(&mut sim, false);
        sim.power_cut("south");
        sim.start("south");
        sim.forget("south", STREAM);
        sim.heal_and_settle();
        assert_eq!(sim.committed("south", STREAM), numbered(0..15));
    }
}

#[test]
fn the_cut_off_outlasts_a_restart_of_the_host_and_an_outage_before_any_copy_has_begun() {
    let mut sim = relayed(false);
    sim.cut("north", "relay", PathState::Refusing);
    sim.start("south");
    sim.run_for(60 * SECOND);
    assert_eq!(sim.version("south", STREAM), 0, "the relay has the old records, and is refused");
    sim.kill("south");
    sim.path("north", "relay").state = PathState::Open;
    sim.run_for(60 * SECOND);
    one_by_one(&mut sim, "north", STREAM, numbered(10..15));
    sim.power_cut("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", STREAM), numbered(10..15));
}

fn bundled() -> Sim {
    let mut sim = Sim::apart(1, &["north", "south"]);
    sim.befriend("north", "south");
    follow_from_now(&mut sim, true);
    sim
}

#[test]
fn old_records_are_left_out_of_bundles_and_are_not_taken_from_an_early_one() {
    let mut sim = bundled();
    one_by_one(&mut sim, "north", STREAM, numbered(0..10));
    assert_eq!(sim.bundle("north", "south").history, 0);
    sim.bundle("south", "north");
    one_by_one(&mut sim, "north", STREAM, numbered(10..15));
    sim.run_for(SECOND);
    let all = false;
    let (file, exported) = sim.try_export("north", "south", all, u64::MAX).unwrap();
    assert_eq!(exported.history, 6, "the new records, and the run that the copy begins with");
    sim.import("south", &file).1.unwrap();
    sim.run_for(SECOND);
    assert_eq!(sim.committed("south", STREAM), numbered(10..15));
    assert!(sim.head("south", STREAM).gaps().is_empty());
}

#[test]
fn more_streams_than_one_announcement_holds_begin_in_turn() {
    let mut sim = bundled();
    let streams: Vec<_> = (0..16_500).map(|number| format!("s{number}@north")).collect();
    sim.submit_all("north", streams.iter().map(|stream| append(stream, "old")));
    sim.run_for(60 * SECOND);
    let begun = |sim: &Sim| streams.iter().filter(|it| sim.version("south", it) == 1).count();
    for expected in [16_384, 16_500] {
        sim.bundle("south", "north");
        sim.bundle("north", "south");
        sim.run_for(10 * SECOND);
        assert_eq!(begun(&sim), expected);
    }
    assert!(streams.iter().all(|stream| sim.committed("south", stream).is_empty()));
}

#[test]
fn behind_a_relay_of_the_first_release_all_history_is_copied() {
    let mut sim = relayed(false);
    let key = sim.key("relay");
    // Such a relay says that it speaks version 1, and cannot read the follower's wish.
    sim.meddle("relay", move |mut frame| {
        if let Frame::Gossip(_, gossip) = &mut frame {
            for (own, _) in gossip.announcements.iter_mut() {
                if own.author.as_str() == "relay" {
                    let body = own.body().unwrap();
                    *own = Announcement::sign_speaking(1, &own.author, own.serial, &body, &key);
                }
            }
        }
        vec![frame]
    });
    sim.meddle("south", |mut frame| {
        if let Frame::Gossip(_, gossip) = &mut frame {
            let is_wish =
                |it: &Announcement| matches!(it.body(), Ok(AnnouncementBody::FromNow(..)));
            gossip.announcements.retain(|(announcement, _)| !is_wish(announcement));
        }
        vec![frame]
    });
    sim.power_cut("relay");
    sim.start("relay");
    sim.start("south");
    sim.run_for(120 * SECOND);
    assert_eq!(sim.committed("south", STREAM), numbered(0..10));
}
