//! Simulator tests of what a server accepts from others: strangers, peers with a wrong or removed
//! key, and peers that forge or replay signed batches of writes. A peer must be able to read and
//! write only what it was granted.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use tidepost_replicator::{Event, LinkState};
use tidepost_sim::{PathState, Sim, patterns};
use tidepost_wire::{Frame, Message, SecretKey};

use crate::{SECOND, count, pair};

fn refusals(sim: &Sim, server: &str, wanted: &str) -> usize {
    count(sim, server, |event| matches!(event, Event::Refused { reason, .. } if *reason == wanted))
}

/// A pair whose path is closed. south has a delta queued for north, and north has history for
/// south.
fn pair_with_work_both_ways() -> Sim {
    let mut sim = pair(1);
    sim.cut("north", "south", PathState::Refusing);
    sim.run_until("the cut", |sim| sim.peer_status("south", "north").link == LinkState::Down);
    sim.run_until("the cut", |sim| sim.peer_status("north", "south").link == LinkState::Down);
    sim.append("south", "in@north", ["a"]);
    sim.append("north", "out@north", ["b"]);
    sim
}

fn assert_nothing_passes(mut sim: Sim, reason: &str) {
    let sent = sim.data_bytes_sent("north");
    sim.path("north", "south").state = PathState::Open;
    sim.run_for(300 * SECOND);
    assert_eq!((sim.version("north", "in@north"), sim.status("north").inbound.deltas), (0, 0));
    assert!(
        sim.with_tentative("south", "out@north").is_empty() && sim.data_bytes_sent("north") == sent
    );
    assert!(
        (1..60).contains(&refusals(&sim, "north", reason)),
        "it is counted, and its dials back off"
    );
    assert_eq!(sim.peer_status("south", "north").outbound.deltas, 1);
}

#[test]
fn a_wrong_key_gets_nothing_in_or_out() {
    let mut sim = pair_with_work_both_ways();
    sim.kill("south");
    sim.set_key("south", SecretKey::from_seed([9; 32]));
    sim.start("south");
    assert_nothing_passes(sim, "unknown_key");
}

#[test]
fn a_removed_key_gets_nothing_in_or_out_on_a_new_connection() {
    let mut sim = pair_with_work_both_ways();
    sim.configure("north", |settings| settings.peers.clear());
    assert_nothing_passes(sim, "unknown_key");
}

#[test]
fn a_removed_key_gets_nothing_in_or_out_on_its_live_connection() {
    let mut sim = pair(1);
    // south's delta is on its way when it is removed.
    sim.path("north", "south").delay = SECOND;
    sim.append("south", "in@north", ["a"]);
    sim.configure("north", |settings| settings.peers.clear());
    sim.append("north", "out@north", ["b"]);
    sim.run_for(2 * SECOND);
    assert_eq!(sim.peer_status("south", "north").link, LinkState::Refused);
    assert_nothing_passes(sim, "unknown_key");
}

#[test]
fn a_good_key_with_anothers_name_gets_nothing_in_or_out() {
    let mut sim = pair_with_work_both_ways();
    sim.meddle("south", |mut frame| {
        if let Frame::Hello(hello) = &mut frame {
            hello.from = "east".parse().unwrap();
        }
        vec![frame]
    });
    assert_nothing_passes(sim, "wrong_name");
}

#[test]
fn a_peer_gets_nothing_of_a_stream_that_it_was_not_granted_however_it_asks() {
    let mut sim = pair(1);
    sim.append("north", "secret@north", ["known"]);
    sim.heal_and_settle();
    sim.configure_peer("north", "south", |peer| {
        (peer.grants.read, peer.grants.write, peer.link.compress) =
            (patterns(&["open"]), patterns(&["open"]), false);
    });
    // south asks for the stream by name, says how far it has it, and ignores what it was granted.
    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&["secret", "*"]));
    let said = Rc::new(RefCell::new(Vec::new()));
    let heard = said.clone();
    sim.meddle("north", move |mut frame| {
        frame.write_to(&mut heard.borrow_mut());
        if let Frame::Hello(hello) = &mut frame {
            hello.grants.write = patterns(&["*"]);
        }
        vec![frame]
    });
    sim.submit_all(
        "north",
        [("secret@north", "hidden"), ("open@north", "shown")]
            .map(|(stream, text)| tidepost_sim::append(stream, text)),
    );
    sim.run_for(10 * SECOND);
    let has_said =
        |text: &str| said.borrow().windows(text.len()).any(|bytes| bytes == text.as_bytes());
    assert_eq!(["shown", "hidden", "secret"].map(has_said), [true, false, false]);

    sim.append("south", "secret@north", ["forced"]);
    sim.run_for(10 * SECOND);
    assert_eq!(sim.committed("north", "secret@north"), ["known", "hidden"]);
    assert_eq!(
        (sim.committed("south", "secret@north").len(), refusals(&sim, "north", "not_granted")),
        (1, 1)
    );
}

/// Lets `change` rewrite the batches of each message of deltas that `server` sends whole.
fn rewrite_batches(
    sim: &mut Sim,
    server: &str,
    mut change: impl FnMut(Vec<Bytes>) -> Vec<Bytes> + 'static,
) {
    sim.meddle(server, move |mut frame| {
        if let Frame::Data { bytes, .. } = &mut frame
            && let Ok(Message::Deltas(batches)) = Message::from_bytes(bytes)
        {
            *bytes = Message::Deltas(change(batches)).to_bytes();
        }
        vec![frame]
    });
}

/// The sealed batch that `server` sends for one append.
fn capture(sim: &mut Sim, server: &str, stream: &str) -> Bytes {
    let captured = Rc::new(RefCell::new(Vec::new()));
    let sink = captured.clone();
    rewrite_batches(sim, server, move |batches| {
        sink.replace(batches.clone());
        batches
    });
    sim.append(server, stream, ["once"]);
    sim.heal_and_settle();
    captured.take().remove(0)
}

#[test]
fn an_altered_batch_is_refused() {
    let mut sim = pair(1);
    let alter = |batch: &Bytes| {
        batch
            .iter()
            .rev()
            .enumerate()
            .rev()
            .map(|(n, byte)| if n == 2 { b'9' } else { *byte })
            .collect()
    };
    rewrite_batches(&mut sim, "south", move |batches| batches.iter().map(alter).collect());
    sim.append("south", "a@north", ["pay 1"]);
    sim.run_for(60 * SECOND);
    assert!(sim.version("north", "a@north") == 0 && refusals(&sim, "north", "bad_seal") > 0);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["pay 1"]);
}

#[test]
fn a_replayed_batch_commits_nothing() {
    let mut sim = pair(1);
    let mut old = Some(capture(&mut sim, "south", "a@north"));
    sim.power_cut("north");
    sim.heal_and_settle();
    rewrite_batches(&mut sim, "south", move |batches| {
        old.take().into_iter().chain(batches).collect()
    });
    sim.append("south", "a@north", ["new"]);
    sim.run_for(60 * SECOND);
    assert_eq!(sim.committed("north", "a@north"), ["once", "new"]);
    assert_eq!(count(&sim, "north", |event| matches!(event, Event::Duplicates { .. })), 1);
}

#[test]
fn a_batch_for_another_host_or_from_another_origin_is_refused() {
    for (origin, stream) in [("south", "a@east"), ("east", "b@north")] {
        let mut sim = Sim::seeded(1, &["north", "south", "east"]);
        sim.heal_and_settle();
        let misaddressed = capture(&mut sim, origin, stream);
        rewrite_batches(&mut sim, "south", move |_| vec![misaddressed.clone()]);
        sim.append("south", "a@north", ["in its place"]);
        sim.run_for(60 * SECOND);
        assert!(sim.version("north", "a@north") == 0 && sim.version("north", "b@north") <= 1);
        assert!(refusals(&sim, "north", "misaddressed") > 0);
    }
}

#[test]
fn an_old_notice_commits_nothing_new_and_an_altered_outcome_settles_nothing() {
    let mut sim = pair(1);
    let mut first = None;
    sim.meddle("north", move |mut frame| {
        if let Frame::Notices { proofs, .. } = &mut frame
            && !proofs.is_empty()
        {
            *proofs = first.get_or_insert(proofs.clone()).clone();
        }
        vec![frame]
    });
    for text in ["a", "b"] {
        sim.append("north", "a@north", [text]);
        sim.run_for(30 * SECOND);
    }
    assert!(sim.committed("south", "a@north") == ["a"] && refusals(&sim, "south", "bad_seal") > 0);

    let mut sim = pair(1);
    sim.meddle("north", |mut frame| {
        if let Frame::Outcomes { batches, .. } = &mut frame {
            batches[0].encoded =
                batches[0].encoded.iter().map(|byte| if *byte == 1 { 2 } else { *byte }).collect();
        }
        vec![frame]
    });
    sim.append("south", "a@north", ["a"]);
    sim.run_for(30 * SECOND);
    assert!(
        sim.peer_status("south", "north").unsettled.deltas == 1
            && refusals(&sim, "south", "bad_seal") > 0
    );
}

#[test]
fn a_wrong_key_for_an_author_stops_the_stream_only_until_it_is_corrected() {
    let mut sim = Sim::seeded(1, &["north", "south", "east"]);
    sim.configure_peer("east", "south", |peer| peer.key = SecretKey::from_seed([9; 32]).public());
    // It has never known the right one.
    sim.wipe("east");
    sim.start("east");
    sim.append("south", "a@north", ["a", "b"]);
    sim.run_for(60 * SECOND);
    assert_eq!((sim.status("east").broken.len(), sim.version("east", "a@north")), (1, 0));

    let key = sim.key("south").public();
    sim.configure_peer("east", "south", |peer| peer.key = key);
    sim.heal_and_settle();
    assert_eq!((sim.status("east").broken_count, sim.version("east", "a@north")), (0, 2));
}

#[test]
fn history_still_verifies_after_its_author_has_a_new_key() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.append("south", "a@north", ["old key"]);
    sim.heal_and_settle();
    let key = SecretKey::from_seed([9; 32]);
    sim.wipe("south");
    sim.configure_peer("north", "south", |peer| peer.key = key.public());
    sim.set_key("south", key);
    sim.start("south");
    sim.append("south", "a@north", ["new key"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["old key", "new key"]);
}

#[test]
fn a_peer_that_sends_past_its_credit_or_out_of_order_loses_its_connection() {
    for offset in [0, 1 << 40] {
        let mut sim = pair(1);
        sim.configure("north", |settings| settings.min_free_disk = u64::MAX);
        // On a link with no capabilities, a full disk gives no credit even for deletes.
        sim.offer("south", None);
        sim.meddle("south", move |frame| match frame {
            Frame::Welcome { .. } => {
                vec![frame, Frame::Data { offset, ends_message: false, bytes: vec![0; 100].into() }]
            }
            other => vec![other],
        });
        sim.cut("north", "south", PathState::Open);
        sim.run_for(60 * SECOND);
        assert!((1..30).contains(&refusals(&sim, "north", "protocol")));
    }
}
