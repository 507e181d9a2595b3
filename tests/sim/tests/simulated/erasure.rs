//! Simulator tests of erasure: once records are deleted, trimmed or aged out, the servers concerned
//! no longer store them, and all other records still replicate and still come back after a loss.
//!
//! Each record to be erased has a mark, which is searched for in all that a server stores.

use std::time::Duration;

use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Event, RetentionRule, Submission};
use tidepost_sim::{PathState, Sim, append, change, noise, patterns};
use tidepost_wire::{
    Capabilities, Change, ContentType, Frame, IdempotencyKey, Message, Outcome, Records, Run,
};

use crate::{SECOND, count, dead_letters, numbered, one_by_one, outcome, pair, stranded, trio};

const MARK: &str = "secret";
/// The time that a server has to let go of records, once it can have heard that they are gone.
const TIME_TO_ERASE: Duration = Duration::from_secs(5);
/// The host, a follower, an origin that follows nothing, a relay, and a follower behind the relay.
const SERVERS: [&str; 5] = ["north", "south", "east", "hub", "west"];
const NOWHERE: [&str; 0] = [];

fn marked(numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers.map(|number| format!("{MARK} {number}.")).collect()
}

fn keyed(stream: &str, text: &str) -> Submission {
    let mut submission = append(stream, text);
    submission.key = Some(IdempotencyKey::new(text.as_bytes()));
    submission
}

/// The five [`SERVERS`], in which all but the relay have written marked records to `a@north`, in
/// batches that also have records for `b@north`.
fn five_with_marked_records(keep_recent: u64) -> Sim {
    let mut sim = Sim::apart(1, &SERVERS);
    for remote in ["south", "east"] {
        sim.link(remote, "north");
        sim.befriend(remote, "north");
    }
    sim.configure_peer("east", "north", |peer| peer.follow.clear());
    sim.link("north", "hub");
    sim.link("west", "hub");
    sim.route(&["north", "hub", "west"]);
    for server in SERVERS {
        sim.configure(server, |settings| settings.keep_recent = keep_recent);
    }
    sim.heal_and_settle();
    for origin in ["north", "south", "east", "west"] {
        let text = |number| format!("{MARK} {number} from {origin}");
        let batch = [
            keyed("a@north", &text(1)),
            append("b@north", origin),
            append("a@north", &text(2)),
            append("a@north", &text(3)),
        ];
        sim.submit_all(origin, batch);
        sim.run_for(SECOND);
    }
    // A client repeats a write at another server, and that duplicate lies in a run that commits.
    let repeat = keyed("a@north", &format!("{MARK} 1 from north"));
    sim.submit_all("east", [repeat, append("a@north", "plain")]);
    sim.heal_and_settle();
    assert_eq!(sim.version("west", "a@north"), 13);
    sim
}

fn holders(sim: &Sim) -> [Vec<&'static str>; 5] {
    SERVERS.map(|server| sim.holders_of(server, MARK))
}

#[test]
fn a_delete_erases_at_every_server_that_hears_of_it() {
    for keep_recent in [0, 10_000] {
        let mut sim = five_with_marked_records(keep_recent);
        // The relay stores the next records, because their follower is away.
        sim.kill("west");
        sim.append("north", "a@north", marked(0..3));
        sim.run_for(SECOND);
        let both = vec!["history", "sent"];
        assert_eq!(
            holders(&sim),
            [vec!["history"], both.clone(), vec!["sent"], vec!["relayed"], both.clone()]
        );

        sim.submit_all("east", [append("a@north", MARK), change("a@north", Change::Delete)]);
        sim.run_for(TIME_TO_ERASE);
        assert_eq!(holders(&sim), [vec![], vec![], vec![], vec![], both]);
        sim.start("west");
        sim.run_for(TIME_TO_ERASE);
        assert_eq!(holders(&sim).concat(), NOWHERE);
        sim.heal_and_settle();
        assert_eq!(sim.committed("west", "b@north"), ["north", "south", "east", "west"]);
    }
}

#[test]
fn a_hosts_trim_erases_its_copy_and_what_origins_keep_and_a_followers_only_its_copy() {
    for keep_recent in [0, 10_000] {
        let mut sim = five_with_marked_records(keep_recent);
        sim.trim("south", "a@north", 12, false);
        sim.run_for(TIME_TO_ERASE);
        let both = vec!["history", "sent"];
        assert_eq!(holders(&sim), [vec!["history"], vec!["sent"], vec!["sent"], vec![], both]);

        sim.trim("north", "a@north", 12, false);
        sim.run_for(TIME_TO_ERASE);
        assert_eq!(holders(&sim), [vec![], vec![], vec![], vec![], vec!["history"]]);
        assert_eq!(sim.holders_of("east", "plain"), ["sent"]);
        assert_eq!(sim.committed("north", "a@north"), ["plain"]);
        sim.heal_and_settle();
    }
}

#[test]
fn records_that_age_out_are_erased_to_the_last() {
    let mut sim = five_with_marked_records(10_000);
    sim.append("east", "a@north", [MARK]);
    let mut rule = RetentionRule::new("a".parse().unwrap());
    rule.max_age = Some(10 * SECOND);
    for server in SERVERS {
        sim.configure(server, |settings| settings.retention = vec![rule.clone()]);
    }
    sim.run_for(10 * SECOND + TIME_TO_ERASE);
    assert_eq!(holders(&sim).concat(), NOWHERE);
    sim.heal_and_settle();
}

#[test]
fn an_origin_that_was_away_or_crashes_still_erases() {
    let mut sim = five_with_marked_records(10_000);
    sim.power_cut("east");
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    sim.run_for(TIME_TO_ERASE);
    let is_erasing = |peer| sim.peer_status("north", peer).is_erasing;
    assert_eq!(["south", "east"].map(is_erasing), [false, true]);
    sim.power_cut("north");
    sim.start("north");
    // East's first connection ends before the list of erasures has come.
    sim.start("east");
    sim.meddle(
        "north",
        |frame| if matches!(frame, Frame::Erase(..)) { vec![] } else { vec![frame] },
    );
    sim.run_for(60 * SECOND);
    assert_eq!(sim.holders_of("east", MARK), ["sent"]);
    sim.power_cut("east");
    sim.heal_and_settle();
    assert_eq!(holders(&sim).concat(), NOWHERE);
    let owed = sim.core("north").rows().owed_erasures(&"east".parse().unwrap(), None, 1);
    assert_eq!(owed.unwrap(), []);
}

#[test]
fn a_trim_erases_whole_deltas_within_a_run_and_only_hides_one_that_it_cuts() {
    let mut sim = pair(1);
    let records = Records::json(r#"["first half", "second half"]"#.into()).unwrap();
    let both_halves =
        Change::Append { content_type: ContentType::json(), create: true, close: false };
    let halves = Submission::new("a@north".parse().unwrap(), both_halves, records);
    sim.submit_all("south", [append("a@north", MARK), halves, append("a@north", "last")]);
    sim.heal_and_settle();

    sim.trim("north", "a@north", 2, false);
    sim.run_for(TIME_TO_ERASE);
    assert_eq!(sim.committed("north", "a@north"), ["second half", "last"]);
    assert_eq!(sim.holders_of("north", MARK), NOWHERE);
    assert_eq!(sim.holders_of("south", MARK), ["history"]);
    assert_eq!(sim.holders_of("north", "first half"), ["history"]);

    sim.trim("north", "a@north", 3, false);
    sim.run_for(TIME_TO_ERASE);
    assert_eq!(sim.committed("north", "a@north"), ["last"]);
    assert_eq!(sim.holders_of("north", "half"), NOWHERE);
    assert_eq!(sim.holders_of("south", "half"), ["history"]);
    sim.heal_and_settle();
}

/// North has trimmed the first `trimmed` of ten marked records, which are one run, before the
/// `follower` has any.
fn trim_past(sim: &mut Sim, follower: &str, trimmed: u64) {
    sim.kill(follower);
    sim.append("north", "a@north", marked(0..10));
    sim.run_for(SECOND);
    sim.trim("north", "a@north", trimmed, true);
    sim.start(follower);
    sim.run_for(60 * SECOND);
}

#[test]
fn a_follower_reaches_the_end_of_a_wholly_trimmed_stream_without_its_records() {
    let by_relay = || {
        let mut sim = Sim::line(1, &["north", "hub", "south"]);
        sim.kill("hub");
        sim
    };
    for mut sim in [pair(1), by_relay()] {
        trim_past(&mut sim, "south", 10);
        sim.heal_and_settle();
        assert_eq!(sim.head("south", "a@north").gaps(), [1..=10]);
        assert_eq!(sim.holders_of("south", MARK), NOWHERE);
        sim.append("south", "a@north", ["next"]);
        sim.heal_and_settle();
        assert_eq!(sim.committed("south", "a@north"), ["next"]);
    }
}

#[test]
fn a_follower_that_cannot_decode_erased_deltas_gets_all_other_records() {
    for (trimmed, reached) in [(4, 10), (10, 0)] {
        let mut sim = pair(1);
        sim.offer("south", None);
        sim.meddle("north", |frame| {
            if let Frame::Data { ends_message: true, bytes, .. } = &frame
                && let Ok(Message::History(runs)) = Message::from_bytes(bytes)
            {
                assert!(runs.iter().all(|sent| !Run::from_bytes(&sent.run).unwrap().has_erased()));
            }
            vec![frame]
        });
        trim_past(&mut sim, "south", trimmed);
        assert_eq!(sim.version("south", "a@north"), reached);
        sim.append("north", "a@north", marked(10..11));
        sim.heal_and_settle();
        assert_eq!(sim.committed("south", "a@north"), marked(trimmed as u32..11));
    }
}

/// South, which follows nothing, has written ten marked records to `a@north` and then five plain
/// ones, each in a batch with a record for `b@north`.
fn mixed_batches() -> Sim {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    for (text, other) in [marked(0..10), numbered(10..15)].concat().iter().zip(numbered(0..15)) {
        sim.submit_all("south", [keyed("a@north", text), append("b@north", &other)]);
        sim.run_for(SECOND);
    }
    sim
}

#[test]
fn a_wiped_host_gets_back_the_same_history_without_the_records_that_it_had_trimmed() {
    let mut sim = mixed_batches();
    sim.trim("north", "a@north", 10, false);
    sim.heal_and_settle();
    let heads =
        |sim: &Sim| ["a@north", "b@north"].map(|stream| sim.head("north", stream).committed);
    let before = heads(&sim);

    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(heads(&sim), before);
    assert_eq!(sim.committed("north", "a@north"), numbered(10..15));
    assert_eq!(sim.committed("north", "b@north"), numbered(0..15));
    assert_eq!(sim.head("north", "a@north").gaps(), []);
    assert_eq!(["north", "south"].map(|server| sim.holders_of(server, MARK)).concat(), NOWHERE);
    assert_eq!(dead_letters(&sim, "north"), []);
    let again = outcome(&mut sim, "south", keyed("a@north", &marked(0..1)[0]));
    assert!(matches!(again, Outcome::Duplicate(_)), "{again:?}");
    sim.run_for(TIME_TO_ERASE);
    assert_eq!(sim.holders_of("south", MARK), NOWHERE);
}

#[test]
fn deleted_records_do_not_come_back_to_a_host_that_has_lost_the_delete() {
    let mut sim = mixed_batches();
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    sim.heal_and_settle();
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), NOWHERE);
    assert_eq!(sim.committed("north", "b@north"), numbered(0..15));
    assert_eq!(dead_letters(&sim, "north"), []);
}

#[test]
fn a_host_that_cannot_decode_erased_deltas_is_told_to_upgrade_and_loses_nothing() {
    let mut sim = mixed_batches();
    sim.trim("north", "a@north", 10, false);
    sim.heal_and_settle();
    sim.wipe("north");
    sim.offer("north", None);
    sim.start("north");
    sim.run_for(60 * SECOND);
    let is_told = |event: &Event| matches!(event, Event::Refused { reason: "needs_upgrade", .. });
    assert!(count(&sim, "south", is_told) > 0);
    assert!(sim.status("north").recovering.is_some());

    sim.offer("north", Some(Capabilities::all()));
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "b@north"), numbered(0..15));
}

#[test]
fn a_host_takes_a_run_back_from_the_follower_that_has_not_trimmed_it() {
    let mut sim = trio();
    sim.append("north", "a@north", marked(0..10));
    sim.heal_and_settle();
    sim.trim("south", "a@north", 10, false);
    sim.wipe("north");
    sim.cut("north", "east", PathState::Refusing);
    sim.start("north");
    sim.run_for(60 * SECOND);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), marked(0..10));
}

#[test]
fn records_that_only_a_follower_had_trimmed_become_dead_letters_at_a_wiped_host() {
    let mut sim = pair(1);
    sim.append("south", "a@north", marked(0..10));
    sim.heal_and_settle();
    sim.trim("south", "a@north", 4, false);
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.head("north", "a@north").gaps(), [1..=4]);
    assert_eq!(sim.committed("north", "a@north"), marked(4..10));
    assert_eq!(stranded(&sim, "north"), 4);
}

#[test]
fn an_origin_erases_more_batches_and_streams_than_one_step_or_one_list_holds() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&[]));
    let streams: Vec<_> = (0..1500).map(|number| format!("s{number}@north")).collect();
    for _ in 0..3 {
        sim.submit_all("south", streams.iter().map(|stream| append(stream, MARK)));
        sim.run_for(SECOND);
    }
    one_by_one(&mut sim, "south", "b@north", numbered(0..3));
    sim.cut("north", "south", PathState::Refusing);
    let tickets =
        sim.submit_all("north", streams.iter().map(|stream| change(stream, Change::Delete)));
    sim.run_for(TIME_TO_ERASE);
    assert!(matches!(sim.reply(tickets[1499]), Some(Reply::Receipt(_))));
    assert_eq!(sim.holders_of("south", MARK), ["sent"]);
    sim.path("north", "south").state = PathState::Open;
    sim.run_until_linked();
    sim.run_for(TIME_TO_ERASE);
    assert_eq!(sim.holders_of("south", MARK), NOWHERE);
}

/// A pair in which south follows nothing, and has 12 MiB free.
fn origin_on_a_small_disk() -> Sim {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.heal_and_settle();
    sim.fill_disk("south", Some(12 << 20));
    sim
}

#[test]
fn erased_deltas_count_at_their_new_size_and_push_out_no_others() {
    let mut sim = origin_on_a_small_disk();
    one_by_one(&mut sim, "south", "orders@north", numbered(0..3));
    for round in 0..8 {
        one_by_one(&mut sim, "south", "logs@north", (0..8).map(|n| noise(8 * round + n, 300_000)));
        outcome(&mut sim, "south", change("logs@north", Change::Delete));
        sim.run_for(2 * SECOND);
        assert!(sim.peer_status("south", "north").kept.bytes < 100_000);
    }
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "orders@north"), numbered(0..3));
}

#[test]
fn erasing_a_small_stream_from_large_batches_pushes_out_none_of_them() {
    let mut sim = origin_on_a_small_disk();
    for n in 0..60 {
        let batch = [append("big@north", &noise(n, 100_000)), append("small@north", MARK)];
        sim.submit_all("south", batch);
        sim.run_for(SECOND);
    }
    outcome(&mut sim, "north", change("small@north", Change::Delete));
    sim.run_for(30 * SECOND);
    assert_eq!(sim.holders_of("south", MARK), NOWHERE);
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.version("north", "big@north"), 60);
}

#[test]
fn a_retry_of_a_trimmed_write_is_wiped_from_the_files_again() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    outcome(&mut sim, "south", keyed("a@north", MARK));
    sim.append("north", "a@north", ["stays"]);
    sim.trim("north", "a@north", 1, true);
    sim.run_for(60 * SECOND);
    assert!(outcome(&mut sim, "south", keyed("a@north", MARK)).is_duplicate());
    sim.run_for(30 * SECOND);
    assert!(!sim.has_in_a_file("north", MARK.as_bytes()));
    assert!(!sim.has_in_a_file("south", MARK.as_bytes()));
}

#[test]
fn the_next_bundle_names_every_delete_that_came_before_it() {
    let mut sim = Sim::apart(1, &["north", "south"]);
    sim.befriend("north", "south");
    for stream in ["a@north", "b@north"] {
        sim.append("south", stream, [MARK]);
    }
    for (from, to) in [("north", "south"), ("south", "north")].repeat(3) {
        sim.bundle(from, to);
        sim.run_for(SECOND);
    }
    for stream in ["a@north", "b@north"] {
        outcome(&mut sim, "north", change(stream, Change::Delete));
        sim.run_for(SECOND / 10);
    }
    sim.bundle("north", "south");
    sim.run_for(TIME_TO_ERASE);
    assert_eq!(sim.holders_of("south", MARK), NOWHERE);
}

#[test]
fn a_follower_behind_a_relay_gets_past_an_emptied_run_that_was_retired_alone() {
    let mut sim = Sim::line(1, &["north", "hub", "south"]);
    sim.configure("north", |settings| settings.keep_recent = 0);
    sim.kill("hub");
    sim.append("north", "a@north", [MARK]);
    sim.retire("north");
    sim.trim("north", "a@north", 1, true);
    sim.append("north", "a@north", ["stays"]);
    sim.heal_and_settle();
    assert_eq!(sim.version("south", "a@north"), 2);
}
