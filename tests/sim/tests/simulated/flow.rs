//! Simulator tests of flow control on a link: the window of unacknowledged messages, stalls, the
//! receiver's credit, rate caps and fairness. Speeds are measured in virtual time, so they are
//! exact and do not depend on the machine. A link must be filled without a long queue, and one
//! backlog must not starve other traffic.

use std::time::Duration;

use tidepost_replicator::protocol::Input;
use tidepost_replicator::{Event, LinkState};
use tidepost_sim::{PathState, Sim, append, noise};
use tidepost_wire::{Ack, Frame};

use crate::{MS, SECOND, count, line, numbered, pair, times_of};

/// A pair on a line of this speed and round trip, with no compression and no history flowing back.
fn bare_pair(bits_per_s: u64, round_trip: Duration) -> Sim {
    let mut sim = pair(1);
    line(&mut sim, bits_per_s, round_trip);
    for (server, peer) in [("north", "south"), ("south", "north")] {
        sim.configure_peer(server, peer, |peer| {
            (peer.follow, peer.link.compress) = (Vec::new(), false)
        });
    }
    sim.run_for(5 * SECOND);
    sim
}

fn queue(sim: &mut Sim, server: &str, stream: &str, bytes: u64) {
    let text = noise(1, 50_000);
    sim.submit_all(server, (0..bytes / 50_000).map(|_| append(stream, &text)));
}

/// Runs for `time`. Returns the bits a second that the server sent, and the longest queueing delay
/// that it caused.
fn measure(sim: &mut Sim, server: &str, time: Duration) -> (f64, Duration) {
    let (before, end, mut longest) =
        (sim.data_bytes_sent(server), sim.now() + time, Duration::ZERO);
    while sim.now() < end {
        sim.run_for(10 * MS);
        longest = longest.max(sim.queueing(server));
    }
    ((sim.data_bytes_sent(server) - before) as f64 * 8.0 / time.as_secs_f64(), longest)
}

#[test]
fn the_window_fills_a_long_fat_link_and_a_thin_one_with_a_short_queue() {
    for (rate, round_trip, time) in
        [(100e6, 100 * MS, 3 * SECOND), (1e6, 600 * MS, 200 * SECOND), (64e3, SECOND, 200 * SECOND)]
    {
        let mut sim = bare_pair(rate as u64, round_trip);
        queue(
            &mut sim,
            "south",
            "a@north",
            (rate / 8.0 * (time + 20 * round_trip).as_secs_f64()) as u64,
        );
        let (_, at_the_start) = measure(&mut sim, "south", 12 * round_trip);
        let (used, queued) = measure(&mut sim, "south", time);
        assert!(used > 0.9 * rate, "{used} of {rate} bits a second");
        assert!(
            queued < round_trip.max(at_the_start / 2) && (at_the_start < round_trip || rate < 1e6),
            "{at_the_start:?}, {queued:?}"
        );
    }
}

#[test]
fn both_directions_fill_at_once() {
    let mut sim = bare_pair(4_000_000, 200 * MS);
    queue(&mut sim, "north", "a@south", 40_000_000);
    sim.run_for(10 * SECOND);
    queue(&mut sim, "south", "a@north", 30_000_000);
    sim.run_for(20 * SECOND);
    let used = ["north", "south"].map(|server| measure(&mut sim, server, 15 * SECOND).0);
    assert!(used.iter().all(|used| *used > 0.8 * 4e6), "{used:?}");
}

#[test]
fn the_window_shrinks_when_the_link_slows_and_grows_when_it_recovers() {
    let mut sim = bare_pair(20_000_000, 100 * MS);
    queue(&mut sim, "south", "a@north", 40_000_000);
    let window_after = |sim: &mut Sim, bits_per_s, round_trip, time| {
        line(sim, bits_per_s, round_trip);
        sim.run_for(time);
        sim.peer_status("south", "north").window_bytes
    };
    let [fast, slow, again] = [20_000_000, 1_000_000, 20_000_000]
        .map(|rate| window_after(&mut sim, rate, 100 * MS, 5 * SECOND));
    assert!(slow * 10 < fast && again * 10 > fast * 8, "{fast}, {slow}, {again}");
    // A longer route looks like a queue at first.
    assert!(window_after(&mut sim, 2_000_000, 600 * MS, 20 * SECOND) > 140_000);
    assert_eq!(count(&sim, "south", |event| matches!(event, Event::Retransmitted { .. })), 0);
}

#[test]
fn the_window_backs_off_from_a_slow_disk_and_not_from_one_that_is_only_late() {
    let mut sim = bare_pair(1_000_000_000, MS);
    sim.set_disk_speed("north", 1_000_000);
    queue(&mut sim, "south", "a@north", 60_000_000);
    sim.run_for(10 * SECOND);
    let status = sim.peer_status("south", "north");
    assert!(status.window_bytes < 3_000_000 && status.link == LinkState::Up, "{status:?}");
    assert!(sim.data_bytes_sent("south") > 7_000_000, "it keeps the disk busy");

    sim.set_disk_speed("north", u64::MAX);
    sim.set_sync_time("north", 60 * MS);
    sim.run_for(10 * SECOND);
    assert_eq!(sim.peer_status("south", "north").outbound.deltas, 0);
}

#[test]
fn a_rate_cap_holds_for_its_peer_alone() {
    let mut sim = Sim::seeded(1, &["north", "south", "east"]);
    sim.configure_peer("north", "south", |peer| {
        (peer.link.rate, peer.link.compress) = (Some(100_000), false)
    });
    (0..40).for_each(|n| sim.append("north", "a@north", [noise(n, 50_000)]));
    sim.run_for(10 * SECOND);
    assert!(
        (17..=20).contains(&sim.version("south", "a@north")),
        "{}",
        sim.version("south", "a@north")
    );
    assert_eq!(sim.version("east", "a@north"), 40);
}

#[test]
fn messages_are_compressed_where_that_pays() {
    let sent = |compress, text: &str| {
        let mut sim = bare_pair(1_000_000, 100 * MS);
        sim.configure_peer("south", "north", |peer| peer.link.compress = compress);
        sim.append("south", "a@north", [text]);
        sim.heal_and_settle();
        assert_eq!(sim.committed("north", "a@north"), [text]);
        sim.data_bytes_sent("south")
    };
    let text = "a line that repeats itself. ".repeat(2000);
    assert!(sent(true, &text) < 1000 && sent(false, &text) > 56_000);
}

#[test]
fn acks_and_outcomes_are_not_held_behind_a_large_delta() {
    let mut sim = bare_pair(1_000_000, 100 * MS);
    sim.append("north", "large@south", [noise(1, 5_000_000)]);
    sim.run_for(5 * SECOND);
    sim.append("south", "small@north", ["a"]);
    sim.run_for(400 * MS);
    let (at_north, at_south) =
        (sim.peer_status("north", "south"), sim.peer_status("south", "north"));
    assert_eq!(
        (at_north.outbound.deltas, at_south.outbound.deltas, at_south.unsettled.deltas),
        (1, 0, 0)
    );
}

#[test]
fn a_link_that_never_stays_up_for_a_whole_delta_still_carries_it() {
    let (mut sim, text) = (pair(1), noise(1, 1_000_000));
    line(&mut sim, 500_000, 100 * MS);
    sim.append("south", "a@north", [&text]);
    for _ in 0..12 {
        sim.run_for(4 * SECOND);
        sim.cut("north", "south", PathState::Open);
    }
    assert!(sim.committed("south", "a@north") == [text]);
    assert!(sim.data_bytes_sent("south") < 1_000_000);
}

#[test]
fn a_stall_of_30_days_costs_a_few_dozen_resends_and_ends_with_the_first_ack() {
    const DAY: Duration = Duration::from_secs(86_400);
    let mut sim = bare_pair(100_000_000, 20 * MS);
    sim.withhold_acks("north");
    sim.input("north", Input::Pause(true));
    let began = sim.now();
    queue(&mut sim, "south", "a@north", 2_000_000);
    sim.run_for(30 * DAY);

    let resends = times_of(&sim, "south", |event| matches!(event, Event::Retransmitted { .. }));
    assert!((36..60).contains(&resends.len()), "{} resends", resends.len());
    let moments = [&[began], &resends[..], &[sim.now()]].concat();
    assert!(moments.windows(2).all(|pair| pair[1] - pair[0] <= DAY));
    assert_eq!(sim.peer_status("south", "north").link, LinkState::Stalled);

    sim.meddle("north", |frame| vec![frame]);
    sim.run_until("an ack", |sim| sim.peer_status("south", "north").link == LinkState::Up);
    sim.run_for(SECOND);
    assert_eq!(sim.peer_status("south", "north").outbound.deltas, 0);
    sim.heal_and_settle();
    assert_eq!(sim.version("north", "a@north"), 40);
}

#[test]
fn peer_retry_ends_the_wait_for_a_resend_and_for_a_dial() {
    let mut sim = bare_pair(100_000_000, 20 * MS);
    sim.withhold_acks("north");
    sim.input("north", Input::Pause(true));
    sim.append("south", "a@north", ["a"]);
    sim.run_for(3600 * SECOND);
    let resends =
        |sim: &Sim| count(sim, "south", |event| matches!(event, Event::Retransmitted { .. }));
    let before = resends(&sim);
    sim.input("south", Input::Retry(None));
    assert_eq!(resends(&sim), before + 1);

    sim.cut("north", "south", PathState::Refusing);
    sim.run_until("long waits", |sim| {
        [("north", "south"), ("south", "north")].iter().all(|(a, b)| {
            sim.peer_status(a, b).retry_in > Some(10 * SECOND)
                && sim.peer_status(a, b).link == LinkState::Down
        })
    });
    sim.path("north", "south").state = PathState::Open;
    sim.input("south", Input::Retry(Some("north".parse().unwrap())));
    sim.run_for(200 * MS);
    assert_eq!(sim.peer_status("south", "north").link, LinkState::Up);
}

#[test]
fn two_servers_with_full_fifos_that_send_to_each_other_both_drain() {
    let (mut sim, text) = (pair(1), "x".repeat(2 << 20));
    for (server, stream) in [("north", "a@south"), ("south", "a@north")] {
        sim.input(server, Input::Pause(true));
        sim.append(server, stream, [&text; 40]);
    }
    sim.run_for(60 * SECOND);
    for (server, peer) in [("north", "south"), ("south", "north")] {
        let status = sim.peer_status(server, peer);
        assert_eq!(
            (sim.status(server).inbound.deltas, status.outbound.deltas),
            (32, 8),
            "a share is 64 MiB"
        );
        assert!(
            status.link == LinkState::Up && status.last_error.unwrap().contains("takes no more")
        );
    }
    let links = count(&sim, "south", |event| matches!(event, Event::LinkUp { .. }));
    ["north", "south"].into_iter().for_each(|server| sim.input(server, Input::Pause(false)));
    sim.heal_and_settle();
    assert_eq!([sim.version("north", "a@south"), sim.version("south", "a@north")], [40, 40]);
    assert_eq!(count(&sim, "south", |event| matches!(event, Event::LinkUp { .. })), links);
}

#[test]
fn a_follower_that_gives_credit_and_never_acks_a_notice_is_sent_only_its_share() {
    let (mut sim, text) = (pair(1), "x".repeat(2 << 20));
    sim.meddle("south", |frame| match frame {
        Frame::Ack(ack) => vec![Frame::Ack(Ack { committed: 0, ..ack })],
        other => vec![other],
    });
    sim.append("north", "a@north", [&text; 34]);
    sim.run_for(60 * SECOND);
    assert_eq!(
        sim.version("south", "a@north"),
        32,
        "the host remembers each message until its notices are acked"
    );
    sim.meddle("south", |frame| vec![frame]);
    sim.run_for(60 * SECOND);
    assert_eq!(sim.version("south", "a@north"), 34);
}

#[test]
fn one_peers_backlog_does_not_starve_anothers_fresh_appends() {
    let mut sim = Sim::seeded(1, &["north", "south", "east"]);
    sim.set_disk_speed("north", 2_000_000);
    sim.configure_peer("north", "east", |peer| peer.grants.read.clear());
    queue(&mut sim, "south", "bulk@north", 40_000_000);
    sim.run_for(5 * SECOND);
    sim.append("east", "fresh@north", ["a"]);
    sim.run_for(3 * SECOND);
    assert!(sim.version("north", "fresh@north") == 1 && sim.version("north", "bulk@north") < 400);
}

#[test]
fn one_streams_backlog_does_not_hold_up_another_on_its_way_to_a_follower() {
    for is_new_follower in [false, true] {
        let mut sim = pair(1);
        line(&mut sim, 1_000_000, 100 * MS);
        (0..200).for_each(|n| sim.append("north", "bulk@north", [noise(n, 20_000)]));
        if is_new_follower {
            sim.wipe("south");
            sim.start("south");
        }
        sim.run_for(5 * SECOND);
        sim.append("north", "quiet@north", ["a"]);
        sim.run_for(SECOND);
        assert!(
            sim.version("south", "quiet@north") == 1 && sim.version("south", "bulk@north") < 100
        );
        sim.cut("north", "south", PathState::Open);
        sim.heal_and_settle();
        assert_eq!(sim.version("south", "bulk@north"), 200);
    }
}

#[test]
fn simultaneous_dials_settle_on_one_connection() {
    for seed in 0..20 {
        let mut sim = pair(seed);
        sim.path("north", "south").delay = 40 * seed as u32 * MS;
        sim.cut("north", "south", PathState::Open);
        sim.run_for(20 * SECOND);
        let links = count(&sim, "north", |event| matches!(event, Event::LinkUp { .. }));
        sim.run_for(100 * SECOND);
        assert!(sim.queues_are_empty() && links <= 4, "{links} links at seed {seed}");
        assert_eq!(count(&sim, "north", |event| matches!(event, Event::LinkUp { .. })), links);
    }
}

#[test]
fn a_flapping_link_carries_large_deltas_and_large_history_together() {
    let mut sim = pair(1);
    line(&mut sim, 1_000_000, 20 * MS);
    sim.append("south", "a@north", [noise(1, 4_000_000)]);
    sim.run_for(15 * SECOND);
    sim.cut("north", "south", PathState::Open);
    sim.append("south", "own@south", [noise(2, 1_000_000)]);
    for _ in 0..10 {
        sim.run_for(3 * SECOND);
        sim.cut("north", "south", PathState::Open);
    }
    assert_eq!([sim.version("north", "a@north"), sim.version("north", "own@south")], [1, 1]);
}

#[test]
fn a_host_signs_no_more_for_many_followers_than_for_one() {
    let signatures = |servers: &[&str]| {
        let mut sim = Sim::seeded(1, servers);
        sim.heal_and_settle();
        for text in numbered(0..10) {
            sim.append("north", "a@north", [text]);
            sim.run_for(SECOND);
        }
        servers
            .iter()
            .for_each(|server| assert_eq!(sim.committed(server, "a@north"), numbered(0..10)));
        sim.status("north").signatures
    };
    assert_eq!(
        signatures(&["north", "south", "east", "west", "up", "down"]),
        signatures(&["north", "south"])
    );
}
