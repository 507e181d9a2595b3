//! Simulator tests of how a server uses its disk: quotas, the reserve of free space, damaged data,
//! and kept deltas. A kept delta is a write that already has its outcome, and that the server which
//! accepted it keeps for a time, in case the server that orders the stream loses it. Kept deltas
//! must give way when space is short, and damage must be reported.

use std::time::Duration;

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{DeadCause, Event, Health, LinkState};
use tidepost_sim::{Sim, append, change, noise};
use tidepost_wire::{Change, Outcome, Rejection};

use crate::{SECOND, count, numbered, outcome, pair};

/// A pair in which south keeps 10 MB of settled deltas, and has no copy of their stream.
fn pair_with_kept_deltas(keep_sent: Duration) -> Sim {
    let mut sim = pair(1);
    sim.configure("south", |settings| settings.keep_sent = keep_sent);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    (0..50).for_each(|n| sim.append("south", "a@north", [noise(n, 200_000)]));
    sim.heal_and_settle();
    sim
}

#[test]
fn kept_deltas_go_after_their_time_across_a_restart_and_receipts_stay() {
    let mut sim = pair_with_kept_deltas(86_400 * SECOND);
    sim.run_for(80_000 * SECOND);
    sim.power_cut("south");
    sim.start("south");
    assert_eq!(sim.peer_status("south", "north").kept.deltas, 50);
    sim.run_for(6500 * SECOND);
    assert_eq!(sim.peer_status("south", "north").kept.deltas, 0);
    assert!(sim.disk_bytes("south") < 20_000);
    sim.append("south", "a@north", ["more"]);
    sim.heal_and_settle();
}

#[test]
fn with_keep_sent_at_zero_nothing_is_kept() {
    assert!(pair_with_kept_deltas(Duration::ZERO).disk_bytes("south") < 20_000);
}

#[test]
fn kept_deltas_go_first_when_space_is_short() {
    let mut sim = pair_with_kept_deltas(86_400 * SECOND);
    sim.configure("south", |settings| settings.min_free_disk = 4 << 20);
    sim.fill_disk("south", Some(1 << 20));
    sim.run_for(10 * SECOND);
    // They make up the 3 MiB that the reserve lacks, and leave a quarter of the rest free.
    assert!(sim.peer_status("south", "north").kept.deltas < 30);
    assert_eq!(sim.status("south").health, Health::Ready);
    assert!(matches!(sim.submit("south", append("a@north", "more")), Reply::Receipt(_)));
}

#[test]
fn a_peer_may_make_only_its_quota_of_streams_and_a_delete_gives_one_back() {
    let mut sim = pair(1);
    sim.configure("north", |settings| settings.max_streams = 2);
    let create = |sim: &mut Sim, server, stream| outcome(sim, server, append(stream, "a"));
    for (server, stream) in
        [("south", "a@north"), ("south", "b@north"), ("south", "a@north"), ("north", "own@north")]
    {
        assert!(matches!(create(&mut sim, server, stream), Outcome::Committed(_)));
    }
    assert_eq!(
        create(&mut sim, "south", "c@north"),
        Outcome::Rejected(Rejection::TooManyStreams { limit: 2 })
    );
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    assert!(matches!(create(&mut sim, "south", "c@north"), Outcome::Committed(_)));
}

#[test]
fn damage_in_one_streams_history_is_named_and_holds_back_no_other() {
    let mut sim = pair(1);
    sim.kill("south");
    for (stream, text) in [
        ("a@north", "a".into()),
        ("b@north", "b".into()),
        ("b@north", "doomed".repeat(20_000)),
        ("b@north", "c".into()),
        ("z@north", "z".into()),
    ] {
        sim.append("north", stream, [text]);
    }
    sim.run_for(SECOND);
    sim.damage("north", "doomed");
    sim.start("south");
    assert!(matches!(
        outcome(&mut sim, "south", append("z@north", "later")),
        Outcome::Committed(_)
    ));
    sim.run_for(60 * SECOND);

    assert_eq!(
        ["a@north", "b@north", "z@north"].map(|stream| sim.version("south", stream)),
        [1, 1, 2]
    );
    let status = sim.peer_status("north", "south");
    assert!(status.link == LinkState::Up && !status.is_drained());
    assert!(status.last_error.unwrap().starts_with("b@north cannot be sent beyond version 1"));
}

#[test]
fn damage_in_the_outbound_queue_is_named_and_nothing_overtakes_it() {
    let mut sim = pair(1);
    sim.kill("north");
    for text in ["a".into(), "doomed".repeat(20_000), "c".into()] {
        sim.append("south", "a@north", [text]);
    }
    sim.damage("south", "doomed");
    sim.start("north");
    sim.append("south", "own@south", ["still flows"]);
    sim.run_for(60 * SECOND);
    assert_eq!(
        (sim.committed("south", "a@north"), sim.version("north", "own@south")),
        (vec!["a".into()], 1)
    );
    assert!(sim.peer_status("south", "north").last_error.unwrap().contains("is stuck"));
    assert_eq!(count(&sim, "south", |event| matches!(event, Event::Unsendable { .. })), 1);
}

#[test]
fn a_former_peers_queue_stays_in_view_until_it_is_given_up() {
    let mut sim = pair(1);
    sim.input("north", Input::Pause(true));
    sim.append("south", "a@north", ["acked"]);
    sim.run_for(SECOND);
    sim.kill("north");
    numbered(0..600).into_iter().for_each(|text| sim.append("south", "a@north", [text]));
    let mut removed = None;
    sim.configure("south", |settings| removed = settings.peers.pop_first());
    assert_eq!(
        (sim.status("south").former_peers[0].deltas(), sim.queued("south").len()),
        (601, 601)
    );
    assert!(!sim.status("south").is_drained());

    sim.abandon("south", "north");
    assert!(sim.status("south").is_drained());
    assert_eq!(
        sim.queued("south")
            .iter()
            .filter(|delta| matches!(delta.cause, Some(DeadCause::Abandoned { .. })))
            .count(),
        601
    );

    sim.configure("south", |settings| settings.peers.extend(removed));
    sim.append("south", "a@north", ["afterwards"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "a@north"), ["acked", "afterwards"]);
}

#[test]
fn kept_deltas_make_room_for_the_largest_delta_however_small_the_reserve() {
    let mut sim = pair_with_kept_deltas(86_400 * SECOND);
    sim.configure("south", |settings| settings.min_free_disk = 4 << 20);
    sim.fill_disk("south", Some(11 << 20));
    sim.run_for(SECOND);
    assert!(matches!(
        sim.submit("south", append("a@north", &"x".repeat(10 << 20))),
        Reply::Receipt(_)
    ));
}

#[test]
fn a_message_that_the_disk_has_no_room_for_is_named_and_waits() {
    let mut sim = pair(1);
    sim.configure("south", |settings| settings.min_free_disk = 4 << 20);
    sim.fill_disk("south", Some(6 << 20));
    sim.append("north", "a@north", ["x".repeat(10 << 20)]);
    sim.run_for(300 * SECOND);
    assert!(sim.peer_status("south", "north").last_error.unwrap().contains("no room for"));
    assert_eq!(
        count(&sim, "south", |event| matches!(event, Event::Refused { reason: "disk_full", .. })),
        1
    );
    sim.heal_and_settle();
    assert_eq!(sim.version("south", "a@north"), 1);
}

#[test]
fn a_former_peers_kept_deltas_expire_too() {
    let mut sim = pair_with_kept_deltas(3600 * SECOND);
    sim.configure("south", |settings| settings.peers.clear());
    sim.power_cut("south");
    sim.start("south");
    assert!(sim.disk_bytes("south") > 10_000_000);
    sim.run_for(3700 * SECOND);
    assert!(sim.disk_bytes("south") < 20_000);
}
