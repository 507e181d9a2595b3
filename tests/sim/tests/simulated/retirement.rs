//! Simulator tests of retirement, which moves old history and receipts (the records of what became
//! of each write) out of the database into archive files. Readers and retried writes must see no
//! difference, and a power cut at any write must lose nothing.

use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Enough, Progress, reading};
use tidepost_sim::{Sim, append, change, noise};
use tidepost_wire::{Change, IdempotencyKey, Outcome};

use crate::{SECOND, bytes_at_rest, numbered, one_by_one, outcome, pair, progress};

fn keep_recent(sim: &mut Sim, server: &str, records: u64) {
    sim.configure(server, |settings| settings.keep_recent = records);
}

/// Writes short records from both servers to two streams, and long records to a stream that is then
/// deleted.
fn mixed_history(seed: u64) -> (Sim, Vec<String>) {
    let (mut sim, mut texts) = (pair(seed), numbered(0..12));
    texts[5] = noise(5, 70_000);
    for (n, text) in texts.iter().enumerate() {
        outcome(&mut sim, ["north", "south"][n % 2], append("a@north", text));
        sim.append(
            "north",
            "b@north",
            [noise(100 + n as u64, if n % 4 == 0 { 70_000 } else { 3000 })],
        );
    }
    (sim, texts)
}

#[test]
fn a_power_cut_at_every_write_of_a_retirement_and_a_compaction_loses_nothing() {
    for victim in ["north", "south"] {
        let survives = |writes: &u32| {
            let (mut sim, mut texts) = mixed_history((*writes).into());
            sim.run_for(2 * SECOND);
            sim.power_cut_after_writes(victim, Some(*writes));
            keep_recent(&mut sim, victim, 3);
            sim.begin_retiring(victim);
            sim.run_for(SECOND);
            sim.submit_all("north", [change("b@north", Change::Delete)]);
            sim.run_for(3 * SECOND);
            let survived = sim.is_running(victim);
            sim.power_cut_after_writes(victim, None);
            sim.start(victim);
            texts.push("afterwards".into());
            sim.append("south", "a@north", ["afterwards"]);
            sim.heal_and_settle();
            sim.retire(victim);
            assert!(sim.status(victim).recent_records <= 3);
            assert!(
                sim.committed("north", "a@north") == texts
                    && sim.committed("south", "a@north") == texts
            );
            survived
        };
        let writes = (0..100).find(survives).unwrap();
        assert!(writes >= 15, "{victim} made only {writes} writes");
    }
}

#[test]
fn a_receipt_a_key_and_a_resend_are_still_known_after_retirement_and_a_restart() {
    let mut sim = pair(1);
    let mut keyed = append("a@north", "once");
    keyed.key = Some(IdempotencyKey::new(b"key"));
    sim.hold("south", "north", true);
    let Reply::Receipt(receipt) = sim.submit("south", keyed.clone()) else {
        panic!("it was refused")
    };
    let before_it_was_sent = sim.snapshot("south");
    sim.heal_and_settle();
    let Progress::Settled(first @ Outcome::Committed(tail)) =
        progress(&mut sim, "south", receipt.id)
    else {
        panic!("it did not commit")
    };
    one_by_one(&mut sim, "south", "a@north", numbered(0..20));
    sim.heal_and_settle();
    for server in ["north", "south"] {
        keep_recent(&mut sim, server, 0);
        assert_eq!(sim.retire(server).receipts, 21);
        sim.power_cut(server);
        sim.start(server);
        assert!(
            sim.core(server).rows().is_retired(receipt.id).unwrap()
                && sim.status(server).recent_records == 0
        );
        assert_eq!(progress(&mut sim, server, receipt.id), Progress::Settled(first.clone()));
    }
    assert_eq!(outcome(&mut sim, "north", keyed), Outcome::Duplicate(tail));

    sim.restore("south", &before_it_was_sent);
    sim.heal_and_settle();
    assert_eq!(progress(&mut sim, "south", receipt.id), Progress::Settled(first));
    assert_eq!(sim.version("north", "a@north"), 21);
}

#[test]
fn a_recent_page_reads_no_batch_and_an_old_one_at_most_two() {
    let mut sim = Sim::seeded(1, &["north"]);
    keep_recent(&mut sim, "north", 50);
    for round in 0..20 {
        one_by_one(&mut sim, "north", "a@north", numbered(round * 30..round * 30 + 30));
        sim.append("north", "other@north", ["between"]);
        sim.retire("north");
    }
    let head = sim.head("north", "a@north");
    let batches_for = |after| {
        let rows = sim.core("north").rows().view();
        let page =
            reading::read(&rows, &head, after, Enough { records: 1000, bytes: 1 << 20 }).unwrap();
        assert_eq!(page[0].version, after + 1);
        rows.batches_read()
    };
    assert_eq!((batches_for(560), batches_for(0)), (0, 2));
    assert!((0..600).all(|after| batches_for(after) <= 2));
    assert_eq!(sim.committed("north", "a@north"), numbered(0..600));
}

#[test]
fn a_new_follower_is_filled_from_the_archive_and_a_start_reads_none_of_it() {
    let (mut sim, texts) = mixed_history(1);
    keep_recent(&mut sim, "north", 4);
    sim.heal_and_settle();
    sim.retire("north");
    sim.kill("north");
    sim.start("north");
    sim.heal_and_settle();
    sim.kill("north");
    sim.start("north");
    sim.run_for(5 * SECOND);
    assert_eq!(sim.status("north").archive_reads, 0);
    sim.wipe("south");
    sim.heal_and_settle();
    assert!(sim.committed("south", "a@north") == texts);
}

#[test]
fn a_deleted_stream_gives_back_its_share_of_segments() {
    for retires in [false, true] {
        let (mut sim, texts) = mixed_history(1);
        for server in ["north", "south"].into_iter().filter(|_| retires) {
            keep_recent(&mut sim, server, 0);
            sim.retire(server);
        }
        let before = ["north", "south"].map(|server| bytes_at_rest(&mut sim, server));
        outcome(&mut sim, "south", change("b@north", Change::Delete));
        for (server, before) in ["north", "south"].into_iter().zip(before) {
            let freed = before - bytes_at_rest(&mut sim, server);
            assert!(freed >= 3 * 70_000 + 9 * 3000, "{server} freed only {freed} bytes");
            assert!(sim.committed(server, "a@north") == texts);
        }
        sim.heal_and_settle();
    }
}

#[test]
fn runs_that_are_spread_over_many_streams_are_archived_in_few_sections() {
    const STREAMS: usize = 300;
    /// The number of the table of sections. See `docs/disk-format.md`.
    const SECTIONS: u8 = 0x64;
    let mut sim = Sim::seeded(1, &["north"]);
    let texts = numbered(0..16);
    for text in &texts {
        let writes = (0..STREAMS).map(|n| append(&format!("device{n}@north"), text));
        sim.submit_all("north", writes);
        sim.run_for(SECOND);
    }
    keep_recent(&mut sim, "north", 0);
    sim.retire("north");
    assert_eq!(sim.status("north").recent_records, 0);
    assert_eq!(sim.rows_in("north", SECTIONS), STREAMS);
    assert!((0..STREAMS).all(|n| sim.committed("north", &format!("device{n}@north")) == texts));
}
