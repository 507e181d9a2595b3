//! Simulator tests of the history that a retention rule keeps for a follower that is gone. It takes
//! at most a share of the host's disk. Writes to those streams are then refused wherever they are
//! made, all other streams go on, and the follower still gets every record.
//!
//! North is the host, south writes to it, and east is the follower that is gone.

use std::time::Duration;

use tidepost_replicator::findings::Cause;
use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Amendment, Queue, Refusal, RetentionRule, Settings};
use tidepost_sim::{PathState, Sim, append, change, noise};
use tidepost_wire::{Change, Outcome, Rejection};

use crate::{SECOND, dead_letters, has_finding, one_by_one, outcome, trio};

const RECORD: u64 = 20_000;
/// The limit on untrimmed history. New writes are refused from 20 records beyond the rule on.
const LIMIT: u64 = 30 * RECORD;

fn record(number: u64) -> String {
    noise(number, RECORD as usize)
}

/// Three servers, of which east is gone, and north has this rule for `logs*`.
fn with_rule(max_bytes: Option<u64>, max_age: Option<Duration>) -> Sim {
    let mut sim = trio();
    sim.kill("east");
    let mut rule = RetentionRule::new("logs*".parse().unwrap());
    rule.max_bytes = max_bytes;
    rule.max_age = max_age;
    sim.configure("north", |settings| {
        settings.retention = vec![rule];
        settings.untrimmed_bytes = LIMIT;
    });
    sim
}

fn refusal(sim: &mut Sim, server: &str, stream: &str, text: &str) -> Option<Refusal> {
    match sim.submit(server, append(stream, text).waiting(SECOND)) {
        Reply::Refused(refusal) => Some(refusal),
        _ => None,
    }
}

/// Appends records with no pause until one is refused, and gives the number that were accepted.
fn fill(sim: &mut Sim, server: &str, stream: &str) -> u64 {
    let is_refused = |number: &u64| refusal(sim, server, stream, &record(*number)).is_some();
    (0..200).find(is_refused).expect("a write is refused")
}

#[test]
fn a_stream_stops_at_its_share_of_a_small_disk_and_the_follower_still_gets_all_of_it() {
    let mut sim = with_rule(Some(5 * RECORD), None);
    sim.configure("north", |settings| settings.untrimmed_bytes = Settings::SHARE_OF_DISK);
    sim.fill_disk("north", Some(6 << 20));
    let accepted = fill(&mut sim, "north", "logs@north");
    assert!((1 << 20..3 << 19).contains(&(accepted * RECORD)), "{accepted}");
    assert!(has_finding(&sim, "north", |cause| matches!(cause, Cause::StreamsFull(_))));
    let text = refusal(&mut sim, "north", "logs@north", "x").unwrap().to_string();
    assert!(text.contains("east has yet to copy") && text.contains("limits.untrimmed_bytes"));
    for (server, stream) in [("north", "other@north"), ("south", "logs-small@north")] {
        assert!(matches!(outcome(&mut sim, server, append(stream, "x")), Outcome::Committed(_)));
    }

    sim.heal_and_settle();
    assert_eq!(sim.committed("east", "logs@north").len() as u64, accepted);
    assert_eq!(refusal(&mut sim, "north", "logs@north", "x"), None);
}

#[test]
fn a_remote_refuses_writes_to_a_full_stream_itself_even_after_the_host_restarts() {
    let mut sim = with_rule(Some(5 * RECORD), None);
    assert!((24..=28).contains(&fill(&mut sim, "south", "logs@north")));
    sim.power_cut("north");
    sim.start("north");
    sim.run_for(60 * SECOND);
    let refused = refusal(&mut sim, "south", "logs@north", "x");
    assert!(matches!(refused, Some(Refusal::StreamFullAtHost(_))), "{refused:?}");
    assert!(has_finding(&sim, "south", |cause| matches!(cause, Cause::StreamsFullAtHost { .. })));
    assert_eq!(dead_letters(&sim, "south"), []);

    outcome(&mut sim, "south", change("logs@north", Change::Delete));
    assert_eq!(refusal(&mut sim, "south", "logs@north", "x"), None);
}

#[test]
fn a_backlog_for_a_full_stream_becomes_dead_letters_and_holds_up_no_other_stream() {
    for is_last_release in [false, true] {
        let mut sim = with_rule(Some(5 * RECORD), None);
        if is_last_release {
            sim.offer("south", None);
        }
        sim.cut("north", "south", PathState::Refusing);
        sim.configure_peer("south", "north", |peer| peer.link.rate = Some(200_000));
        one_by_one(&mut sim, "south", "logs@north", (0..70).map(record));
        sim.append("south", "other@north", ["behind the backlog"]);
        sim.path("north", "south").state = PathState::Open;
        sim.run_for(60 * SECOND);
        assert_eq!(sim.version("north", "other@north"), 1);
        let committed = sim.version("north", "logs@north");
        assert!((35..=45).contains(&committed), "{committed}");
        let letters = dead_letters(&sim, "south");
        assert_eq!(letters, vec![Rejection::stream_full(); 70 - committed as usize]);

        sim.heal_and_settle();
        let ids = sim.ids_in("south", Queue::Dead);
        sim.amend("south", Amendment::Requeue { force: false }, &ids);
        sim.heal_and_settle();
        assert!(sim.committed("east", "logs@north") == (0..70).map(record).collect::<Vec<_>>());
    }
}

#[test]
fn only_records_past_their_age_count_and_a_forced_trim_ends_the_refusal_at_once() {
    let mut sim = with_rule(None, Some(100 * SECOND));
    one_by_one(&mut sim, "north", "logs@north", (0..10).map(record));
    sim.run_for(60 * SECOND);
    one_by_one(&mut sim, "north", "logs@north", (10..40).map(record));
    sim.run_for(60 * SECOND);
    assert_eq!(refusal(&mut sim, "north", "logs@north", "x"), None);
    sim.run_for(60 * SECOND);
    let Some(Refusal::StreamFull { bytes, .. }) = refusal(&mut sim, "north", "logs@north", "x")
    else {
        panic!("the write is not refused");
    };
    assert_eq!(bytes / RECORD, 40);
    sim.trim("north", "logs@north", 30, true);
    assert_eq!(refusal(&mut sim, "north", "logs@north", "x"), None);
}

#[test]
fn the_streams_that_wait_for_one_follower_have_one_limit_until_the_rule_goes() {
    let mut sim = with_rule(Some(RECORD), None);
    one_by_one(&mut sim, "north", "logs-a@north", (0..12).map(record));
    assert!(fill(&mut sim, "north", "logs-b@north") <= 12);
    assert!(refusal(&mut sim, "north", "logs-a@north", "x").is_some());
    sim.configure("north", |settings| settings.retention.clear());
    sim.run_for(SECOND);
    assert_eq!(refusal(&mut sim, "north", "logs-a@north", "x"), None);
}

#[test]
fn history_that_a_recovery_has_brought_back_does_not_make_its_stream_full() {
    let mut sim = with_rule(Some(2 * RECORD), None);
    sim.start("east");
    for number in 0..60 {
        outcome(&mut sim, "south", append("logs@north", &record(number)));
    }
    sim.heal_and_settle();
    sim.wipe("north");
    sim.path("north", "east").delay = SECOND;
    sim.start("north");
    for number in 0..100 {
        assert_eq!(refusal(&mut sim, "south", "logs@north", &number.to_string()), None);
        sim.run_for(SECOND / 2);
    }
    sim.heal_and_settle();
    assert_eq!((sim.version("north", "logs@north"), dead_letters(&sim, "south")), (160, vec![]));
}

#[test]
fn a_rule_keeps_what_a_follower_has_set_aside_for_lack_of_its_writers_key() {
    let mut sim = with_rule(Some(2 * RECORD), None);
    sim.lose_site("south");
    let key = sim.key("south").public();
    sim.configure_peer("north", "south", |south| south.key = key);
    sim.start("south");
    sim.start("east");
    one_by_one(&mut sim, "south", "logs@north", (0..5).map(record));
    sim.run_for(60 * SECOND);
    assert_eq!(sim.status("east").broken.len(), 1);
    // The host remembers it while the follower is away.
    sim.kill("east");
    sim.kill("north");
    sim.start("north");
    sim.run_for(60 * SECOND);
    sim.configure_peer("east", "south", |south| south.key = key);
    sim.heal_and_settle();
    assert_eq!(sim.committed("east", "logs@north").len(), 5);
    assert_eq!(sim.committed("north", "logs@north").len(), 1);
}
