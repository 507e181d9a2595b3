//! Simulator tests of what a deleted stream leaves behind. Its host *folds* it into a tombstone,
//! one small row, and followers that never had it are sent nothing. Those that did have it still
//! learn of the delete, however late, and the name can be created again.

use std::ops::Range;

use tidepost_replicator::protocol::Input;
use tidepost_sim::{PathState, Sim, append, change};
use tidepost_wire::Change;

use crate::{SECOND, outcome, pair, trio};

/// Creates streams at north with one record each, and deletes them. One record for a stream that
/// stays lies between them.
fn make_and_delete(sim: &mut Sim, numbers: Range<u32>) {
    let streams: Vec<_> = numbers.map(|number| format!("session/{number}@north")).collect();
    for streams in streams.chunks(250) {
        sim.submit_all("north", streams.iter().map(|stream| append(stream, "record")));
        sim.append("north", "log@north", ["stays"]);
        sim.retire("north");
        sim.submit_all("north", streams.iter().map(|stream| change(stream, Change::Delete)));
        sim.run_for(SECOND);
    }
}

fn is_folded(sim: &Sim, stream: &str) -> bool {
    let head = sim.head("north", stream);
    sim.core("north").rows().lacks_its_delete(&head.stream, &head.committed).unwrap()
}

fn exists(sim: &Sim, server: &str, stream: &str) -> bool {
    sim.head(server, stream).committed.life.is_some()
}

fn delete(sim: &mut Sim, stream: &str) {
    outcome(sim, "north", change(stream, Change::Delete));
    sim.run_for(10 * SECOND);
}

#[test]
fn a_deleted_stream_leaves_one_row_at_its_host_and_a_new_follower_is_sent_nothing() {
    const STREAMS: u32 = 1500;
    let mut sim = Sim::apart(1, &["north", "south"]);
    sim.configure("north", |settings| settings.keep_recent = 0);
    make_and_delete(&mut sim, 0..STREAMS);
    sim.run_for(10 * SECOND);
    sim.retire("north");
    sim.run_for(5 * SECOND);
    let rows: usize = (1..=u8::MAX).map(|table| sim.rows_in("north", table)).sum();
    assert!(rows < STREAMS as usize + 100, "{rows} rows are left");

    sim.befriend("south", "north");
    sim.link("south", "north");
    sim.heal_and_settle();
    let copied = sim.core("south").rows().streams_after(None, 10).unwrap();
    assert_eq!(copied.iter().map(|row| row.stream.to_string()).collect::<Vec<_>>(), ["log@north"]);
    assert!(sim.data_bytes_sent("north") < 3000);
}

#[test]
fn a_delete_waits_for_a_follower_that_is_away_and_is_not_sent_to_one_that_is_new() {
    let mut sim = trio();
    sim.configure_peer("east", "north", |peer| peer.follow.clear());
    sim.append("north", "a@north", ["old"]);
    sim.heal_and_settle();
    sim.kill("south");
    delete(&mut sim, "a@north");
    sim.configure_peer("east", "north", |peer| peer.follow = vec!["*".parse().unwrap()]);
    sim.run_for(60 * SECOND);
    assert!(!is_folded(&sim, "a@north"));

    sim.heal_and_settle();
    sim.run_for(300 * SECOND);
    assert!(is_folded(&sim, "a@north") && !exists(&sim, "south", "a@north"));
    assert_eq!(sim.head("east", "a@north").committed.mark.place.index, 0);
}

#[test]
fn a_follower_that_is_restored_with_a_folded_stream_deletes_it() {
    let by_relay = Sim::line(1, &["north", "hub", "south"]);
    let mut of_last_release = pair(1);
    of_last_release.offer("south", None);
    for mut sim in [pair(1), by_relay, of_last_release] {
        sim.append("north", "a@north", ["old"]);
        sim.heal_and_settle();
        let backup = sim.snapshot("south");
        delete(&mut sim, "a@north");
        assert!(is_folded(&sim, "a@north"));

        sim.restore("south", &backup);
        sim.heal_and_settle();
        assert!(!exists(&sim, "south", "a@north") && sim.holders_of("south", "old").is_empty());
        // The delete was repeated once, and is folded again.
        assert!(is_folded(&sim, "a@north"));
        assert_eq!(sim.head("north", "a@north").committed.mark.place.index, 3);
    }
}

#[test]
fn a_paused_follower_that_has_only_queued_a_stream_gets_its_delete() {
    let mut sim = pair(1);
    sim.input("south", Input::Pause(true));
    sim.append("north", "a@north", ["old"]);
    sim.run_for(SECOND);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.run_for(10 * SECOND);
    delete(&mut sim, "a@north");
    assert!(is_folded(&sim, "a@north"));
    sim.configure_peer("south", "north", |peer| peer.follow = vec!["*".parse().unwrap()]);
    sim.run_for(10 * SECOND);
    sim.heal_and_settle();
    assert!(!exists(&sim, "south", "a@north"));
}

#[test]
fn a_folded_name_is_created_again_for_followers_that_had_it_or_not() {
    let mut sim = trio();
    sim.configure_peer("east", "north", |peer| peer.follow.clear());
    sim.append("south", "a@north", ["old"]);
    sim.heal_and_settle();
    let old = sim.head("north", "a@north").committed;
    delete(&mut sim, "a@north");
    sim.configure_peer("east", "north", |peer| peer.follow = vec!["*".parse().unwrap()]);
    sim.power_cut("north");
    sim.heal_and_settle();
    assert!(is_folded(&sim, "a@north"));

    sim.append("south", "a@north", ["new"]);
    sim.heal_and_settle();
    for server in ["north", "south", "east"] {
        let head = sim.head(server, "a@north");
        assert_eq!(sim.committed(server, "a@north"), ["new"]);
        assert!(head.gaps().is_empty() && head.committed.life != old.life);
    }
}

#[test]
fn a_host_restored_from_before_a_folded_delete_gets_the_delete_back() {
    let mut sim = pair(1);
    sim.append("north", "a@north", ["old"]);
    sim.heal_and_settle();
    let backup = sim.snapshot("north");
    delete(&mut sim, "a@north");
    assert!(is_folded(&sim, "a@north"));
    sim.restore("north", &backup);
    sim.heal_and_settle();
    assert!(is_folded(&sim, "a@north") && sim.holders_of("north", "old").is_empty());
}

#[test]
fn a_host_restored_with_a_folded_stream_takes_back_a_later_delete_of_that_name() {
    let mut sim = pair(1);
    sim.append("north", "b@north", ["old"]);
    sim.heal_and_settle();
    delete(&mut sim, "b@north");
    assert!(is_folded(&sim, "b@north"));
    let backup = sim.snapshot("north");
    // This comes back first, and so moves the commit index on before the other stream is compared.
    sim.append("north", "a@north", ["lost"]);
    sim.append("north", "b@north", ["new"]);
    sim.heal_and_settle();
    delete(&mut sim, "b@north");
    let end = sim.head("north", "b@north").committed;
    sim.restore("north", &backup);
    sim.heal_and_settle();
    assert_eq!(sim.head("north", "b@north").committed, end);
}

#[test]
fn a_relay_that_follows_and_never_had_a_stream_still_carries_its_delete() {
    let mut sim = Sim::line(1, &["north", "hub", "south"]);
    sim.configure_peer("hub", "north", |peer| peer.follow = vec!["*".parse().unwrap()]);
    sim.append("north", "a@north", ["old"]);
    sim.heal_and_settle();
    sim.kill("hub");
    delete(&mut sim, "a@north");
    sim.wipe("hub");
    sim.start("hub");
    sim.input("hub", Input::FinishRecovery);
    sim.heal_and_settle();
    assert!(!exists(&sim, "south", "a@north"));
}

#[test]
fn a_relay_drops_a_delete_whose_only_lacking_follower_has_lost_its_copy() {
    let mut sim = Sim::line(1, &["north", "hub", "south"]);
    sim.append("north", "a@north", ["old"]);
    sim.heal_and_settle();
    // The hub keeps the delete for south, and is away while south gets it on a link of its own.
    sim.kill("south");
    delete(&mut sim, "a@north");
    assert!(sim.status("hub").relay.bytes > 0);
    sim.kill("hub");
    sim.link("north", "south");
    sim.start("south");
    sim.run_until("north folds the stream", |sim| is_folded(sim, "a@north"));
    sim.wipe("south");
    sim.start("south");
    sim.run_for(10 * SECOND);
    sim.cut("hub", "south", PathState::Refusing);
    sim.start("hub");
    sim.run_until("the hub keeps nothing", |sim| sim.status("hub").relay.bytes == 0);
    assert!(!exists(&sim, "south", "a@north"));
}
