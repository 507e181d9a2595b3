//! Kinds of fault that users of similar systems have reported.

use std::time::Duration;

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Event, Refusal};
use tidepost_tests::sim::{PathState, append, append_only, change, patterns};
use tidepost_wire::{Change, Outcome, Rejection};

use crate::{dead_letters, numbered, outcome, pair};

#[test]
fn f1_a_refused_delta_is_one_dead_letter_and_blocks_nothing_behind_it() {
    let mut sim = pair(1);
    sim.configure_peer("north", "south", |peer| peer.grants.write = patterns(&["a", "b"]));
    sim.kill("north");
    sim.run_for(Duration::from_secs(1));
    sim.append("south", "forbidden@north", ["no"]);
    for text in numbered(0..50) {
        sim.append("south", "a@north", [&text]);
        sim.append("south", "b@north", [&text]);
    }
    assert_eq!(sim.peer_status("south", "north").outbound.deltas, 101);
    sim.heal_and_settle();

    assert_eq!(dead_letters(&sim, "south"), [Rejection::NotGranted]);
    for server in ["north", "south"] {
        assert_eq!(sim.committed(server, "a@north"), numbered(0..50));
        assert_eq!(sim.committed(server, "b@north"), numbered(0..50));
    }
}

#[test]
fn f2_appends_behind_a_delete_in_the_fifo_are_rejected_after_a_restart() {
    let mut sim = pair(2);
    sim.append("south", "doomed@north", ["old"]);
    sim.heal_and_settle();
    sim.input("north", Input::Pause(true));
    sim.submit("south", change("doomed@north", Change::Delete));
    sim.submit_all("south", numbered(0..3).iter().map(|text| append_only("doomed@north", text)));
    sim.append("south", "other@north", numbered(0..10));
    sim.run_until("a full FIFO", |sim| sim.peer_status("south", "north").unsettled.deltas == 14);
    sim.power_cut("north");
    sim.heal_and_settle();

    assert_eq!(dead_letters(&sim, "south"), vec![Rejection::NoStream; 3]);
    for server in ["north", "south"] {
        assert!(sim.committed(server, "doomed@north").is_empty());
        assert_eq!(sim.committed(server, "other@north"), numbered(0..10));
    }
}

#[test]
fn f3_different_size_limits_reject_with_the_reason_and_skip_nothing() {
    let long = "x".repeat(4998);
    for (strict, lax) in [("north", "south"), ("south", "north")] {
        let mut sim = pair(3);
        sim.configure(strict, |settings| settings.max_delta = 1000);
        sim.heal_and_settle();
        let settled_at = sim.now();
        let (at_strict, at_lax) = (format!("notes@{strict}"), format!("notes@{lax}"));

        let too_large = Rejection::TooLarge { bytes: 5000, limit: 1000 };
        assert_eq!(outcome(&mut sim, lax, append(&at_strict, &long)), Outcome::Rejected(too_large.clone()));
        assert_eq!(
            sim.submit(strict, append(&at_strict, &long)),
            Reply::Refused(Refusal::TooLarge { bytes: 5000, limit: 1000 })
        );
        sim.append(lax, &at_strict, [&long, "small"]);
        sim.append(lax, &at_lax, [&long, "small"]);
        sim.heal_and_settle();

        assert_eq!(dead_letters(&sim, lax), [too_large], "only the one that nobody waited for");
        assert_eq!(sim.committed(lax, &at_strict), ["small"]);
        assert_eq!(sim.committed(strict, &at_lax), [&long, "small"], "a follower takes what its host committed");
        assert!(!sim.events(lax).any(|(at, event)| at > settled_at && matches!(event, Event::LinkUp { .. })));
    }
}

#[test]
fn f4_a_remote_that_lost_its_data_goes_on_and_gets_the_history_again() {
    let mut sim = pair(4);
    numbered(0..1000).chunks(10).for_each(|texts| sim.append("south", "notes@north", texts));
    sim.heal_and_settle();
    sim.wipe("south");
    sim.cut("north", "south", PathState::Refusing);
    sim.start("south");
    sim.append("south", "notes@north", numbered(1000..1080));
    sim.heal_and_settle();

    assert_eq!(sim.committed("north", "notes@north"), numbered(0..1080));
    assert_eq!(sim.committed("south", "notes@north"), numbered(0..1080));
}
