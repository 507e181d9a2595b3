//! Simulator tests of the basic behaviour of streams between two or three servers, with at most one
//! fault at a time: creating, appending, closing and deleting, the grants (permissions) that allow
//! each, the outcomes that a writer gets, and what followers copy. Each accepted write must commit
//! once at the host, the server that orders its stream, or be visibly rejected.

use std::time::Duration;

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Event, LinkState, Progress, Refusal, Submission};
use tidepost_sim::{PathState, Sim, append, append_only, change, patterns};
use tidepost_wire::{Change, ContentType, Grants, IdempotencyKey, Outcome, Rejection};

use crate::{dead_letters, numbered, outcome, pair};

#[test]
fn a_follower_reads_its_own_write_once_it_has_the_outcome() {
    let mut sim = pair(1);
    for n in 1..20 {
        assert!(
            matches!(outcome(&mut sim, "south", append("notes@north", "a")), Outcome::Committed(tail) if tail.version == n)
        );
        assert_eq!(sim.committed("south", "notes@north").len() as u64, n);
    }
}

#[test]
fn a_write_does_not_wait_for_a_host_that_is_away() {
    let mut sim = pair(1);
    sim.cut("north", "south", PathState::Refusing);
    let (mut submission, began) = (append("notes@north", "a"), sim.now());
    submission.wait = Duration::from_secs(60);
    assert!(
        matches!(sim.submit("south", submission), Reply::Receipt(receipt) if receipt.progress == Progress::Queued)
    );
    assert!(sim.now() < began + Duration::from_secs(1));
}

#[test]
fn grants_default_to_nothing_and_append_does_not_cover_close() {
    let mut sim = pair(1);
    sim.configure_peer("north", "south", |peer| peer.grants = Grants::default());
    sim.append("north", "notes@north", ["private"]);
    sim.heal_and_settle();
    assert!(sim.with_tentative("south", "notes@north").is_empty());
    let refused = Reply::Refused(Refusal::NotGranted("notes@north".parse().unwrap()));
    assert_eq!(sim.submit("south", append("notes@north", "a")), refused);

    sim.configure_peer("north", "south", |peer| peer.grants.append = patterns(&["notes"]));
    sim.heal_and_settle();
    assert!(
        matches!(outcome(&mut sim, "south", append("notes@north", "a")), Outcome::Committed(_)),
        "with no right to read"
    );
    assert_eq!(sim.submit("south", change("notes@north", Change::Close)), refused);
    assert!(sim.with_tentative("south", "notes@north").is_empty());
}

#[test]
fn an_idempotency_key_commits_once_from_any_server() {
    let keyed = |text| {
        let mut submission = append("notes@north", text);
        submission.key = Some(IdempotencyKey::new(b"order 7"));
        submission
    };
    let mut sim = pair(1);
    sim.kill("north");
    let Reply::Receipt(mut first) = sim.submit("south", keyed("a")) else {
        panic!("it was refused")
    };
    sim.power_cut("south");
    sim.start("south");
    first.joined = true;
    assert_eq!(sim.submit("south", keyed("a")), Reply::Receipt(first), "a repeat joins the first");
    assert_eq!(sim.submit("south", keyed("b")), Reply::Refused(Refusal::KeyReused));
    assert_eq!(sim.peer_status("south", "north").outbound.deltas, 1);
    sim.heal_and_settle();

    for server in ["north", "south"] {
        assert!(
            matches!(outcome(&mut sim, server, keyed("a")), Outcome::Duplicate(tail) if tail.version == 1)
        );
        assert_eq!(outcome(&mut sim, server, keyed("b")), Outcome::Rejected(Rejection::KeyReused));
    }
    assert_eq!(sim.committed("north", "notes@north"), ["a"]);
}

#[test]
fn a_delta_for_a_stream_that_was_replaced_meanwhile_is_rejected() {
    let create = || Submission::create("notes@north".parse().unwrap(), ContentType::json(), None);
    let mut sim = pair(1);
    outcome(&mut sim, "south", create());
    sim.cut("north", "south", PathState::Refusing);
    sim.submit("south", append_only("notes@north", "for the old one"));
    sim.submit_all("north", [change("notes@north", Change::Delete), create()]);
    sim.heal_and_settle();
    assert_eq!(dead_letters(&sim, "south"), [Rejection::Replaced]);

    // An origin that replaces the stream itself means its later writes for the new stream.
    sim.cut("north", "south", PathState::Refusing);
    sim.submit_all(
        "south",
        [change("notes@north", Change::Delete), create(), append_only("notes@north", "new")],
    );
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "notes@north"), ["new"]);
}

#[test]
fn a_rejection_is_a_dead_letter_if_its_client_stopped_waiting() {
    let mut sim = pair(1);
    let mut submission = append_only("missing@north", "a");
    submission.wait = Duration::from_secs(60);
    let ticket = sim.submit_all("south", [submission])[0];
    sim.input("south", Input::Cancel(ticket));
    sim.heal_and_settle();
    assert_eq!(dead_letters(&sim, "south"), [Rejection::NoStream]);
}

#[test]
fn a_new_follower_is_filled_page_by_page_and_then_reconnects_at_the_cost_of_what_changed() {
    let streams: Vec<_> = (0..2500).map(|n| format!("logs/{n}@north")).collect();
    let mut sim = pair(1);
    sim.configure_peer("north", "south", |peer| peer.follow.clear());
    sim.configure_peer("south", "north", |peer| {
        peer.follow = patterns(&["*1", "*2", "*3", "*4", "*5"])
    });
    sim.submit_all("north", streams.iter().map(|stream| append(stream, "a")));
    sim.heal_and_settle();
    assert_eq!([1, 6].map(|n| sim.committed("south", &streams[n]).len()), [1, 0]);
    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&["*"]));
    sim.heal_and_settle();
    assert!(streams.iter().all(|stream| sim.committed("south", stream) == ["a"]));
    assert!(!sim.events("south").any(|(_, event)| matches!(event, Event::Duplicates { .. })));

    sim.cut("north", "south", PathState::Refusing);
    sim.append("north", &streams[7], ["b"]);
    let before = sim.rows_read("north") + sim.rows_read("south");
    sim.path("north", "south").state = PathState::Open;
    sim.run_for(Duration::from_secs(5));
    let read = sim.rows_read("north") + sim.rows_read("south") - before;
    assert!(read < 100, "{read} rows were read");
    assert_eq!(sim.committed("south", &streams[7]), ["a", "b"]);
}

#[test]
fn more_lanes_than_a_hello_lists_all_drain_in_order() {
    let mut sim = pair(1);
    sim.kill("north");
    for text in numbered(0..1100) {
        sim.kill("south");
        sim.start("south");
        sim.append("south", "notes@north", [text]);
    }
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "notes@north"), numbered(0..1100));
}

#[test]
fn a_host_that_lost_deltas_which_nobody_keeps_names_the_gap_and_goes_on() {
    let mut sim = pair(1);
    sim.configure("south", |settings| settings.keep_sent = Duration::ZERO);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.append("south", "notes@north", ["a", "b"]);
    sim.heal_and_settle();
    sim.wipe("north");
    sim.start("north");
    sim.append("south", "notes@north", ["c"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "notes@north"), ["c"]);
    assert!(sim.events("north").any(|(_, event)| matches!(event, Event::LaneGap { .. })));
}

#[test]
fn a_server_that_is_not_a_peer_is_told_so_and_keeps_its_queue() {
    let mut sim = Sim::seeded(1, &["north", "south"]);
    let mut removed = None;
    sim.configure("north", |settings| removed = settings.peers.pop_first());
    sim.append("south", "notes@north", ["a"]);
    sim.run_until("the refusal", |sim| {
        sim.peer_status("south", "north").link == LinkState::Refused
    });
    assert_eq!(
        sim.submit("south", append("notes@north", "b")),
        Reply::Refused(Refusal::Unwelcome("north".parse().unwrap()))
    );
    assert!(sim.committed("north", "notes@north").is_empty());

    sim.configure("north", |settings| settings.peers.extend(removed));
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "notes@north"), ["a"]);
}

#[test]
fn a_write_asks_a_host_that_refused_us_again() {
    let mut sim = pair(1);
    let mut removed = None;
    sim.configure_peer("north", "south", |peer| peer.addresses.clear());
    sim.configure("north", |settings| removed = settings.peers.pop_first());
    sim.run_for(Duration::from_secs(100));
    sim.run_until("a long wait", |sim| {
        sim.peer_status("south", "north").retry_in > Some(Duration::from_secs(10))
    });
    sim.configure("north", |settings| settings.peers.extend(removed));
    assert!(matches!(
        outcome(&mut sim, "south", append("notes@north", "a")),
        Outcome::Committed(_)
    ));
}

#[test]
fn a_repeat_joins_the_first_only_if_the_host_would_treat_them_alike() {
    let keyed = |mut submission: Submission| {
        submission.key = Some(IdempotencyKey::new(b"k"));
        submission
    };
    let mut sim = pair(1);
    sim.kill("north");
    sim.submit_all("south", [keyed(append_only("a@north", "x")), keyed(append("a@north", "x"))]);
    sim.submit_all(
        "south",
        [
            keyed(append("b@north", "x")),
            change("b@north", Change::Delete),
            keyed(append("b@north", "x")),
        ],
    );
    sim.heal_and_settle();
    assert_eq!(
        [sim.committed("north", "a@north"), sim.committed("north", "b@north")],
        [["x"], ["x"]]
    );

    let mut closing = keyed(append("a@north", "x"));
    closing.change =
        Change::Append { content_type: ContentType::json(), create: false, close: true };
    assert_eq!(outcome(&mut sim, "south", closing), Outcome::Rejected(Rejection::KeyReused));
}
