//! Simulator tests of servers that have no link to each other, and communicate through relays:
//! servers that store and forward for them. Writes, their outcomes (committed, duplicate or
//! rejected) and streams' history must arrive once and in order, even if the two ends are never up
//! together.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tidepost_replicator::findings::Cause;
use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Amended, Amendment, Event, Obstacle, Progress, Queue};
use tidepost_sim::{Identity, PathState, Sim, append, append_only, change, noise, patterns};
use tidepost_wire::{
    AnnouncementBody, Change, ContentType, Expiry, Frame, Outcome, Rejection, Timestamp, Topic,
    limits,
};

use crate::{SECOND, count, dead_letters, has_finding, numbered, one_by_one, outcome, progress};

/// Three servers in a line: a ship, a port office that relays, and a home server.
pub(crate) fn line() -> Sim {
    Sim::line(1, &["ship", "port", "home"])
}

/// Runs one end alone with the relay for a while.
pub(crate) fn visit(sim: &mut Sim, end: &str) {
    sim.start(end);
    sim.run_for(40 * SECOND);
    sim.stop(end);
}

/// Records the frames that these servers send from now on.
fn listen(sim: &mut Sim, servers: &[String]) -> Rc<RefCell<Vec<Frame>>> {
    let frames = Rc::new(RefCell::new(Vec::new()));
    for server in servers {
        let frames = frames.clone();
        sim.meddle(server, move |frame| {
            frames.borrow_mut().push(frame.clone());
            vec![frame]
        });
    }
    frames
}

pub(crate) fn assert_only_beats_pass(sim: &mut Sim) {
    let servers = sim.servers();
    let frames = listen(sim, &servers);
    sim.run_for(120 * SECOND);
    for frame in frames.borrow().iter() {
        let is_a_beat = match frame {
            Frame::Gossip(_, gossip) => {
                let topics: Vec<_> = gossip
                    .announcements
                    .iter()
                    .map(|(each, _)| each.body().unwrap().topic())
                    .collect();
                gossip.holdings.is_empty()
                    && !topics.is_empty()
                    && topics.iter().all(|topic| *topic == Topic::Heartbeat)
            }
            frame => matches!(frame, Frame::Ack(_) | Frame::GossipAck(_)),
        };
        assert!(is_a_beat, "a quiet mesh sent {frame:?}");
    }
}

#[test]
fn two_ends_that_are_never_up_together_commit_and_hear_of_it() {
    for relay_follows in [false, true] {
        let mut sim = line();
        sim.configure_peer("port", "home", |home| {
            home.follow = patterns(if relay_follows { &["*"] } else { &[] })
        });
        sim.stop("home");
        sim.append("ship", "log@home", numbered(0..500));
        let first = sim.ids_in("ship", Queue::Outbound)[0];
        sim.run_until("the relay's word", |sim| sim.peer_status("ship", "home").relayed == 500);
        assert_eq!(sim.shelved_through("port", "ship"), 500);
        assert_eq!(progress(&mut sim, "ship", first), Progress::Relayed);
        assert_eq!(sim.peer_status("ship", "home").outbound.deltas, 500);
        assert_eq!(
            sim.amend("ship", Amendment::Drop, &[first]),
            [Amended::Left(Obstacle::MayHaveBeenSent)]
        );
        sim.stop("ship");
        sim.power_cut("port");
        sim.start("port");
        visit(&mut sim, "home");
        sim.start("ship");
        sim.run_until("the history", |sim| sim.version("ship", "log@home") == 500);
        sim.run_until("the end of the queues", |sim| sim.status("ship").is_drained());
        assert!(matches!(
            progress(&mut sim, "ship", first),
            Progress::Settled(Outcome::Committed(_))
        ));
        assert_eq!(sim.committed("ship", "log@home"), numbered(0..500));
        assert_eq!(sim.version("port", "log@home"), if relay_follows { 500 } else { 0 });
        sim.run_until("an empty relay", |sim| sim.status("port").relay.bytes == 0);
        assert!(sim.traffic().crossings.values().all(|times| *times == 1));
        sim.heal_and_settle();
        assert_only_beats_pass(&mut sim);
    }
}

#[test]
fn relays_that_only_one_end_has_named_find_each_other() {
    let mut sim = Sim::line(2, &["ship", "buoy", "port", "home"]);
    sim.configure("ship", |settings| drop(settings.peers.remove(&"port".parse().unwrap())));
    sim.configure("home", |settings| drop(settings.peers.remove(&"buoy".parse().unwrap())));
    ["buoy", "port"].into_iter().for_each(|relay| sim.wipe(relay));
    ["buoy", "port"].into_iter().for_each(|relay| sim.start(relay));
    sim.append("ship", "log@home", ["a"]);
    sim.run_until("the outcome", |sim| sim.peer_status("ship", "home").waiting().deltas == 0);
    assert_eq!(sim.committed("home", "log@home"), ["a"]);
    // The host has not let the first relay read.
    assert_eq!(sim.version("ship", "log@home"), 0);
}

#[test]
fn a_write_waits_for_its_outcome_only_while_a_relay_has_a_path() {
    let mut sim = Sim::line(3, &["ship", "buoy", "port", "home"]);
    assert!(matches!(outcome(&mut sim, "ship", append("log@home", "a")), Outcome::Committed(_)));
    assert_eq!(sim.committed("ship", "log@home"), ["a"]);
    sim.stop("home");
    sim.run_for(SECOND);
    let began = sim.now();
    let Reply::Receipt(receipt) = sim.submit("ship", append("log@home", "b").waiting(60 * SECOND))
    else {
        panic!()
    };
    assert_eq!((receipt.progress, sim.now() - began < SECOND), (Progress::Queued, true));
}

#[test]
fn a_link_and_a_relay_are_used_at_once_and_either_will_do() {
    let mut sim = line();
    sim.link("ship", "home");
    sim.path("ship", "home").delay = SECOND;
    sim.heal_and_settle();
    for (round, (a, b)) in
        [("ship", "home"), ("ship", "port"), ("port", "home")].into_iter().enumerate()
    {
        one_by_one(
            &mut sim,
            "ship",
            "log@home",
            numbered(round as u32 * 20..round as u32 * 20 + 10),
        );
        sim.cut(a, b, PathState::Refusing);
        one_by_one(
            &mut sim,
            "ship",
            "log@home",
            numbered(round as u32 * 20 + 10..round as u32 * 20 + 20),
        );
        sim.run_until("the history", |sim| {
            sim.version("ship", "log@home") == round as u64 * 20 + 20
        });
        sim.heal_and_settle();
    }
    assert_eq!(sim.committed("ship", "log@home"), numbered(0..60));
    assert!(sim.status("ship").refused.is_empty() && sim.status("home").refused.is_empty());
}

#[test]
fn a_rejection_comes_back_as_a_dead_letter() {
    let mut sim = line();
    sim.stop("home");
    sim.submit("ship", append_only("nowhere@home", "a"));
    sim.append("ship", "log@home", ["b"]);
    sim.heal_and_settle();
    assert_eq!(
        (dead_letters(&sim, "ship"), sim.committed("ship", "log@home")),
        (vec![Rejection::NoStream], vec!["b".into()])
    );
}

#[test]
fn a_relay_that_loses_its_disk_loses_nobodys_data_and_one_that_keeps_it_saves_an_origins() {
    let mut sim = line();
    sim.stop("home");
    sim.append("ship", "log@home", ["a"]);
    sim.run_for(SECOND);
    sim.wipe("port");
    sim.start("port");
    sim.run_until("the relay to have it again", |sim| sim.shelved_through("port", "ship") == 1);
    sim.wipe("ship");
    sim.start("ship");
    sim.append("ship", "log@home", ["b"]);
    sim.run_for(5 * SECOND);
    sim.heal_and_settle();
    assert_eq!(sim.committed("ship", "log@home"), ["a", "b"]);
}

#[test]
fn a_full_relay_evicts_history_first_and_a_dead_destination_keeps_out_no_other() {
    let mut sim = Sim::apart(4, &["ship", "port", "home", "gone"]);
    ["ship", "home", "gone"].into_iter().for_each(|end| sim.link(end, "port"));
    ["home", "gone"].into_iter().for_each(|host| sim.route(&["ship", "port", host]));
    sim.configure("port", |settings| settings.relay_bytes = 400_000);
    sim.heal_and_settle();
    sim.stop("gone");
    let long = |n| noise(n, 10_000);
    one_by_one(&mut sim, "ship", "news@ship", (0..60).map(long));
    sim.run_for(60 * SECOND);
    assert!(sim.peer_status("port", "ship").relay.bytes > 350_000);
    assert_eq!(sim.version("home", "news@ship"), 60);
    one_by_one(&mut sim, "ship", "log@gone", (0..60).map(long));
    sim.run_for(60 * SECOND);
    let (history, envelopes) =
        (sim.peer_status("port", "ship").relay.bytes, sim.peer_status("port", "gone").relay.bytes);
    assert!(
        envelopes > 330_000 && history + envelopes <= 400_000,
        "{envelopes} bytes of parcels, and {history} of history"
    );
    one_by_one(&mut sim, "ship", "log@home", (0..60).map(long));
    sim.run_for(10 * SECOND);
    assert_eq!(sim.version("home", "log@home"), 60);
    sim.run_until("the history", |sim| sim.version("ship", "log@home") == 60);
    sim.heal_and_settle();
    assert_eq!(sim.version("gone", "log@gone"), 60);
}

#[test]
fn an_item_larger_than_the_quota_is_named_and_gets_through_once_the_quota_holds_it() {
    let mut sim = line();
    sim.configure("port", |settings| settings.relay_bytes = 100_000);
    one_by_one(&mut sim, "ship", "log@home", (0..5).map(|n| noise(n, 300_000)));
    sim.run_for(10 * SECOND);
    assert_eq!((sim.status("port").relay.bytes, sim.version("home", "log@home")), (0, 0));
    assert!(has_finding(&sim, "port", |cause| matches!(cause, Cause::TooLargeToRelay { .. })));
    sim.configure("port", |settings| settings.relay_bytes = 310_000);
    sim.run_for(60 * SECOND);
    assert_eq!(sim.version("ship", "log@home"), 5);
}

#[test]
fn a_routes_only_envelope_gives_way_once_it_is_stuck_and_the_quota_holds() {
    let mut sim = Sim::apart(4, &["ship", "port", "home", "gone"]);
    ["ship", "home", "gone"].into_iter().for_each(|end| sim.link(end, "port"));
    ["home", "gone"].into_iter().for_each(|host| sim.route(&["ship", "port", host]));
    sim.configure("port", |settings| settings.relay_bytes = 15_000);
    sim.heal_and_settle();
    sim.stop("gone");
    one_by_one(&mut sim, "ship", "log@gone", [noise(1, 12_000)]);
    sim.run_until("the parcel", |sim| sim.peer_status("port", "gone").relay.deltas == 1);
    one_by_one(&mut sim, "ship", "log@home", [noise(2, 6_000)]);
    sim.run_for(30 * SECOND);
    assert_eq!(sim.peer_status("port", "gone").relay.deltas, 1);
    assert_eq!(sim.version("home", "log@home"), 0);
    sim.run_until("the commit", |sim| {
        assert!(sim.status("port").relay.bytes <= 15_000);
        sim.version("home", "log@home") == 1
    });
    sim.heal_and_settle();
}

#[test]
fn a_long_backlog_of_one_stream_does_not_hold_up_another() {
    let mut sim = line();
    sim.path("port", "ship").bytes_per_s = 100_000;
    sim.stop("ship");
    one_by_one(&mut sim, "home", "bulk@home", (0..200).map(|n| noise(n, 20_000)));
    sim.append("home", "urgent@home", ["a"]);
    sim.run_for(10 * SECOND);
    sim.start("ship");
    sim.run_until("the short stream", |sim| sim.version("ship", "urgent@home") == 1);
    assert!(sim.version("ship", "bulk@home") < 20);
}

#[test]
fn a_relay_whose_own_copy_is_trimmed_or_damaged_makes_no_gap_for_others() {
    for damages in [false, true] {
        let mut sim = line();
        sim.configure_peer("port", "home", |home| home.follow = patterns(&["*"]));
        sim.stop("ship");
        let texts: Vec<_> = (0..5).map(|n| noise(n, 70_000)).collect();
        one_by_one(&mut sim, "home", "log@home", texts.clone());
        sim.run_for(40 * SECOND);
        if damages {
            sim.damage("port", &texts[1])
        } else {
            drop(sim.trim("port", "log@home", 3, false))
        }
        sim.start("ship");
        sim.run_until("the history", |sim| sim.version("ship", "log@home") == 5);
        assert_eq!(sim.committed("ship", "log@home"), texts);
    }
}

#[test]
fn a_follower_behind_a_relay_holds_back_a_trim_and_shows_a_forced_one_as_a_gap() {
    let mut sim = line();
    one_by_one(&mut sim, "home", "log@home", numbered(0..3));
    sim.heal_and_settle();
    assert_eq!(sim.trim("home", "log@home", 1, false).needed_by, []);
    sim.cut("port", "home", PathState::Refusing);
    sim.run_for(SECOND);
    one_by_one(&mut sim, "home", "log@home", numbered(3..9));
    assert_eq!(sim.trim("home", "log@home", 6, false).needed_by, ["ship".parse().unwrap()]);
    sim.trim("home", "log@home", 6, true);
    sim.heal_and_settle();
    assert_eq!(
        (sim.head("ship", "log@home").gaps(), sim.version("ship", "log@home")),
        (vec![4..=6], 9)
    );
}

#[test]
fn a_restored_host_takes_its_history_back_through_a_relay() {
    let mut sim = line();
    sim.append("ship", "log@home", numbered(0..10));
    sim.heal_and_settle();
    let backup = sim.snapshot("home");
    sim.append("ship", "log@home", numbered(10..20));
    sim.heal_and_settle();
    for is_told in [true, false] {
        if is_told {
            sim.restore("home", &backup)
        } else {
            sim.roll_back("home", &backup)
        }
        sim.heal_and_settle();
        assert_eq!(sim.committed("home", "log@home"), numbered(0..20));
    }
    sim.append("ship", "log@home", numbered(20..30));
    sim.heal_and_settle();
    assert_eq!(sim.committed("ship", "log@home"), numbered(0..30));
}

#[test]
fn a_host_that_wrote_after_a_rollback_breaks_the_stream_by_name_at_both_ends() {
    let mut sim = line();
    sim.append("home", "log@home", ["a"]);
    sim.heal_and_settle();
    let copy = sim.snapshot("home");
    sim.append("home", "log@home", ["b"]);
    sim.heal_and_settle();
    sim.cut("port", "home", PathState::Refusing);
    sim.roll_back("home", &copy);
    sim.start("home");
    one_by_one(&mut sim, "home", "log@home", ["c", "d"].map(String::from));
    sim.heal_and_settle();
    assert!(["ship", "home"].iter().all(|end| sim.head(end, "log@home").broken.is_some()));
    assert_eq!(sim.committed("ship", "log@home"), ["a", "b"]);
    sim.repair("home", "log@home", None).unwrap();
    sim.forget("ship", "log@home");
    sim.heal_and_settle();
    assert_eq!(sim.committed("ship", "log@home"), ["a", "c", "d"]);
}

#[test]
fn an_origin_that_is_put_back_unawares_begins_another_series() {
    let mut sim = line();
    sim.append("ship", "log@home", ["a"]);
    sim.heal_and_settle();
    let copy = sim.snapshot("ship");
    one_by_one(&mut sim, "ship", "log@home", ["b", "c"].map(String::from));
    sim.heal_and_settle();
    sim.roll_back("ship", &copy);
    sim.start("ship");
    sim.append("ship", "log@home", ["d", "e", "f"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("ship", "log@home"), ["a", "b", "c", "d", "e", "f"]);
}

#[test]
fn a_server_that_is_wiped_with_its_clock_set_back_is_heard_again() {
    let mut sim = line();
    sim.set_wall_clock("ship", Timestamp(0).after(60 * tidepost_sim::YEAR));
    sim.append("ship", "log@home", ["a"]);
    sim.heal_and_settle();
    sim.wipe("ship");
    sim.set_wall_clock("ship", Timestamp(0));
    sim.start("ship");
    sim.append("ship", "log@home", ["b"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("ship", "log@home"), ["a", "b"]);
    assert!(sim.peer_status("home", "ship").live);
}

#[test]
fn a_server_behind_a_relay_is_live_by_its_beats_and_not_after_a_restart_until_it_is_heard() {
    let mut sim = Sim::line(5, &["ship", "buoy", "port", "home"]);
    let heard = |sim: &Sim| sim.peer_status("ship", "home");
    assert!(
        heard(&sim).live
            && heard(&sim).heard < Some(16 * SECOND)
            && sim.peer_status("ship", "port").live
    );
    sim.power_cut("home");
    sim.run_for(30 * SECOND);
    assert!(heard(&sim).live && heard(&sim).heard >= Some(30 * SECOND));
    sim.stop("ship");
    sim.start("ship");
    sim.run_for(10 * SECOND);
    assert_eq!((heard(&sim).live, heard(&sim).heard), (false, None));
    sim.start("home");
    sim.run_until("a beat", |sim| heard(sim).live);
    sim.power_cut("home");
    sim.run_for(61 * SECOND);
    assert_eq!((heard(&sim).live, heard(&sim).heard), (false, Some(60 * SECOND)));
}

#[test]
fn reads_behind_a_relay_keep_an_idle_stream_alive() {
    let mut sim = line();
    let expiry = Some(Expiry::Idle { seconds: 20 });
    outcome(
        &mut sim,
        "ship",
        change(
            "tmp@home",
            Change::Create { content_type: ContentType::json(), close: false, expiry, apply: None },
        ),
    );
    for _ in 0..6 {
        sim.input("ship", Input::Renew("tmp@home".parse().unwrap()));
        sim.run_for(10 * SECOND);
    }
    assert!(sim.head("home", "tmp@home").committed.life.is_some());
    sim.run_for(30 * SECOND);
    assert!(sim.head("ship", "tmp@home").committed.life.is_none());
}

#[test]
fn a_hold_stops_what_goes_through_relays_too() {
    let mut sim = line();
    sim.hold("ship", "home", true);
    sim.append("ship", "log@home", ["a"]);
    sim.append("home", "news@home", ["b"]);
    sim.run_for(60 * SECOND);
    assert_eq!((sim.version("home", "log@home"), sim.version("ship", "news@home")), (0, 0));
    sim.hold("ship", "home", false);
    sim.run_for(SECOND);
    assert_eq!((sim.version("home", "log@home"), sim.version("ship", "news@home")), (1, 1));
}

/// The first half of the restarts happen while the host is away. Each start opens a new lane of
/// deltas, so those lanes all wait at once.
#[test]
fn an_origin_that_restarts_ten_thousand_times_is_never_locked_out_and_its_marks_stay_small() {
    let mut sim = line();
    sim.link("home", "port");
    let largest = Rc::new(RefCell::new(0));
    for server in ["ship", "port", "home"] {
        let largest = largest.clone();
        sim.meddle(server, move |frame| {
            let mut bytes = Vec::new();
            if matches!(frame, Frame::Hello(_) | Frame::Welcome { .. } | Frame::Gossip(..)) {
                frame.write_to(&mut bytes);
            }
            largest.replace_with(|largest| bytes.len().max(*largest));
            vec![frame]
        });
    }
    sim.stop("home");
    for number in 0..10_000 {
        if number == 5_000 {
            sim.start("home");
        }
        sim.kill("ship");
        sim.start("ship");
        assert!(matches!(
            sim.submit("ship", append("log@home", &number.to_string())),
            Reply::Receipt(_)
        ));
        sim.run_for(Duration::from_millis(if number % 50 == 0 { 500 } else { 0 }));
    }
    sim.run_until("the history", |sim| {
        sim.version("ship", "log@home") == 10_000 && sim.queues_are_empty()
    });
    assert_eq!(sim.committed("ship", "log@home"), numbered(0..10_000));
    assert!(*largest.borrow() < 2048, "a frame of marks took {} bytes", largest.borrow());
    let standings = sim.traffic().announcements.iter().filter_map(|each| {
        if let Ok(AnnouncementBody::PairStatus(_, standing)) = each.body() {
            Some(standing)
        } else {
            None
        }
    });
    assert_eq!(standings.map(|standing| standing.admitted.len()).max(), Some(1));
    assert_eq!(
        count(&sim, "home", |event| matches!(event, Event::Refused { .. } | Event::LaneGap { .. })),
        0
    );
}

#[test]
fn after_ten_thousand_restarts_a_hello_lists_only_the_lanes_that_are_unsettled() {
    let mut sim = crate::parted(7);
    let lanes = Rc::new(RefCell::new(Vec::new()));
    let listed = lanes.clone();
    sim.meddle("south", move |frame| {
        listed.borrow_mut().extend(if let Frame::Hello(hello) = &frame {
            Some(hello.lanes.len())
        } else {
            None
        });
        vec![frame]
    });
    for number in 0..10_000 {
        if number == 5_000 {
            sim.path("north", "south").state = PathState::Open;
        }
        sim.kill("south");
        sim.start("south");
        sim.append("south", "log@north", [number.to_string()]);
        if number >= 5_000 && number % 100 == 0 {
            sim.run_until("the outcomes", |sim| {
                sim.peer_status("south", "north").waiting().deltas == 0
            });
        }
    }
    sim.run_until("the history", |sim| {
        sim.version("south", "log@north") == 10_000 && sim.queues_are_empty()
    });
    sim.cut("north", "south", PathState::Open);
    sim.run_for(SECOND);
    assert_eq!(sim.committed("south", "log@north"), numbered(0..10_000));
    assert_eq!(
        (lanes.borrow().iter().max(), lanes.borrow().last()),
        (Some(&limits::HELLO_LANES), Some(&1))
    );
}

#[test]
fn a_series_that_has_ended_is_told_of_only_while_a_neighbour_has_held_it() {
    let mut sim = line();
    sim.append("ship", "log@home", ["a"]);
    sim.heal_and_settle();
    sim.stop("home");
    sim.append("ship", "log@home", ["b"]);
    sim.run_for(SECOND);
    let stale_relay = sim.snapshot("port");
    sim.heal_and_settle();
    sim.wipe("ship");
    sim.start("ship");
    sim.append("ship", "log@home", ["c"]);
    sim.heal_and_settle();
    let series_told = |sim: &Sim| {
        let all = sim.traffic().announcements.iter().filter(|each| each.author.as_str() == "home");
        let standings = all.filter_map(|each| match each.body() {
            Ok(AnnouncementBody::PairStatus(_, standing)) => {
                Some((each.serial, standing.admitted.len()))
            }
            _ => None,
        });
        standings.max().map(|(_, series)| series)
    };
    sim.stop("home");
    sim.heal_and_settle();
    assert_eq!(series_told(&sim), Some(1));
    sim.roll_back("port", &stale_relay);
    sim.heal_and_settle();
    assert_eq!(
        (series_told(&sim), sim.committed("home", "log@home")),
        (Some(2), ["a", "b", "c"].map(String::from).into())
    );
}

#[test]
fn a_relay_is_never_sent_history_that_its_grant_does_not_cover() {
    let mut sim = Sim::apart(6, &["ship", "near", "far", "nosy", "home"]);
    [("ship", "far"), ("far", "near"), ("near", "home"), ("nosy", "near"), ("nosy", "far")]
        .into_iter()
        .for_each(|(a, b)| sim.link(a, b));
    sim.route(&["ship", "far", "near", "home"]);
    sim.configure_peer("home", "far", |far| far.grants.read = patterns(&["open/*"]));
    // This server configures itself as a relay, as far as its own settings allow.
    sim.configure("nosy", |settings| {
        for (name, peer) in &mut settings.peers {
            (peer.relay, peer.follow, peer.via) = (
                true,
                patterns(&["*"]),
                vec![(if name.as_str() == "near" { "far" } else { "near" }).parse().unwrap()],
            );
        }
    });
    sim.append("home", "open/a@home", ["for all"]);
    sim.append("home", "secret@home", ["for some"]);
    sim.append("ship", "open/a@home", ["from the ship"]);
    sim.run_for(120 * SECOND);
    assert_eq!((sim.version("ship", "open/a@home"), sim.version("ship", "secret@home")), (2, 0));
    sim.configure_peer("home", "near", |near| near.grants.read = patterns(&["open/*"]));
    sim.append("home", "open/a@home", ["behind the secret"]);
    sim.run_for(SECOND);
    assert_eq!(sim.trim("home", "open/a@home", 3, false).needed_by, []);
    assert_eq!(sim.peer_status("home", "ship").uncarried, Some("secret".parse().unwrap()));
    sim.bundle("home", "ship");
    sim.wipe("home");
    sim.start("home");
    sim.run_for(120 * SECOND);
    for (_, to, identity) in sim.traffic().crossings.keys() {
        match (to.as_str(), identity) {
            ("far", Identity::Run(stream, _)) => assert_eq!(stream.name.as_str(), "open/a"),
            ("nosy", Identity::Envelope(route, _)) => assert_eq!(route.to.as_str(), "nosy"),
            ("nosy", Identity::Run(..)) => {
                panic!("{identity:?} went to a server that nobody named")
            }
            _ => {}
        }
    }
    let has_secret = |item: &&bytes::Bytes| item.windows(8).any(|text| text == b"for some");
    assert_eq!(
        sim.traffic().items.iter().filter(has_secret).count(),
        1,
        "only the near relay may have had it"
    );
}

#[test]
fn what_a_relay_drops_with_a_peer_is_sent_again_when_that_is_added_again() {
    for (away, there, stream) in [("home", "ship", "log@home"), ("ship", "home", "news@home")] {
        let mut sim = line();
        sim.stop(away);
        sim.append(there, stream, ["a"]);
        sim.run_for(SECOND);
        let mut removed = None;
        sim.configure("port", |settings| {
            removed = settings.peers.remove_entry(&away.parse().unwrap())
        });
        sim.run_for(SECOND);
        sim.configure("port", |settings| settings.peers.extend(removed));
        sim.heal_and_settle();
        assert_eq!(sim.committed(away, stream), ["a"]);
    }
}

#[test]
fn a_server_that_leaves_its_mesh_while_a_envelope_waits_comes_to_rest() {
    let mut sim = line();
    sim.input("home", Input::Hold("ship".parse().unwrap(), true));
    sim.append("ship", "log@home", ["a"]);
    sim.run_until("the parcel", |sim| sim.status("home").relay.deltas == 1);
    sim.run_for(SECOND);
    sim.configure("home", |settings| settings.peers.clear());
    sim.run_for(10 * SECOND);
    assert_eq!(sim.status("home").relay.deltas, 0);
}

#[test]
fn a_relay_is_not_drained_until_the_peers_that_it_reaches_have_what_it_holds() {
    let mut sim = line();
    sim.stop("home");
    sim.append("ship", "log@home", numbered(0..20));
    sim.run_for(SECOND);
    ["ship", "port"].into_iter().for_each(|server| sim.stop(server));
    ["home", "port"].into_iter().for_each(|server| sim.start(server));
    sim.run_until("the drain", |sim| sim.status("port").is_drained());
    assert_eq!(sim.version("home", "log@home"), 20);
}

#[test]
fn the_rest_of_a_series_that_its_origin_has_lost_reaches_the_host_over_several_relays() {
    let mut sim = Sim::line(1, &["south", "r1", "r2", "r3", "north"]);
    sim.input("north", Input::Pause(true));
    sim.append("south", "a@north", ["0"]);
    sim.run_for(60 * SECOND);
    // The second delta leaves before the first has its outcome, and stays at the first relay.
    sim.configure("r2", |settings| settings.relay_bytes = 0);
    sim.append("south", "a@north", ["1"]);
    sim.run_for(60 * SECOND);
    sim.wipe("south");
    sim.start("south");
    sim.input("south", Input::FinishRecovery);
    sim.run_for(60 * SECOND);
    sim.kill("north");
    sim.start("north");
    sim.run_for(60 * SECOND);
    sim.configure("r2", |settings| settings.relay_bytes = 1 << 30);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["0", "1"]);
}
