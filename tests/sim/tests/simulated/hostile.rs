//! Simulator tests with a hostile relay, a server that carries traffic for two others. The test
//! plays the relay, and alters, reorders, withholds and replays what it carries. No write may
//! commit unless the server that accepted it (its origin) signed it. No outcome or history may
//! count unless the server that orders the stream (its host) signed it.

use bytes::Bytes;
use tidepost_sim::{PathState, Sim};
use tidepost_wire::{
    Announcement, AnnouncementBody, CarriedRun, CommitProof, Gossip, Holding, Item, Place, Serial,
    Skip, Statement, Subject, Topic, decode, encode,
};

use crate::relays::{line, visit};
use crate::{SECOND, numbered, one_by_one};

fn refused(sim: &Sim, server: &str) -> u64 {
    sim.status(server).refused.iter().map(|refusals| refusals.count).sum()
}

fn signed_by(sim: &Sim, signer: &str) -> Vec<Bytes> {
    let is_theirs = |bytes: &&Bytes| decode::<Item>(bytes).unwrap().signer().as_str() == signer;
    sim.traffic().items.iter().filter(is_theirs).cloned().collect()
}

fn announcements_by(sim: &Sim, author: &str, wanted: impl Fn(Topic) -> bool) -> Vec<Announcement> {
    let mut all = sim.traffic().announcements.clone();
    all.retain(|each| each.author.as_str() == author && wanted(each.body().unwrap().topic()));
    all.sort_by_key(|each| each.serial);
    all.dedup();
    all
}

/// A line in which the relay has three of the ship's deltas, and the host has seen none.
fn with_deltas_at_the_relay() -> Sim {
    let mut sim = line();
    sim.stop("home");
    one_by_one(&mut sim, "ship", "log@home", numbered(0..3));
    sim.run_for(SECOND);
    sim.stop("ship");
    sim
}

/// A line in which the relay has the outcomes and the history of three deltas, and the ship has
/// seen none.
fn with_answers_at_the_relay() -> Sim {
    let mut sim = with_deltas_at_the_relay();
    visit(&mut sim, "home");
    sim
}

fn with_each_byte_altered(items: &[Bytes]) -> Vec<Bytes> {
    let alter = |item: &Bytes, at: usize| {
        [&item[..at], &[item[at] ^ 1 << (at % 8)], &item[at + 1..]].concat().into()
    };
    items.iter().flat_map(|item| (0..item.len()).map(|at| alter(item, at))).collect()
}

#[test]
fn no_altered_byte_of_any_item_commits_or_settles_anything() {
    for (mut sim, signer, victim) in [
        (with_deltas_at_the_relay(), "ship", "home"),
        (with_answers_at_the_relay(), "home", "ship"),
    ] {
        sim.kill("port");
        sim.start(victim);
        let (mut puppet, genuine) = (sim.take_over("port", victim), signed_by(&sim, signer));
        // Some altered bytes change nothing that counts: names ignore letter case, and a run's own
        // account of its stream is not used where its commit notice says more.
        let meaning = |bytes: &Bytes| match decode(bytes).ok()? {
            Item::Run(run) => Some(Item::Run(CarriedRun { life: None, ..*run }.into())),
            envelope => Some(envelope),
        };
        let meanings: Vec<_> = genuine.iter().map(meaning).collect();
        let is_unchanged = |bytes: &Bytes| meanings.contains(&meaning(bytes));
        let altered: Vec<_> = with_each_byte_altered(&genuine)
            .into_iter()
            .filter(|bytes| !is_unchanged(bytes))
            .collect();
        altered.chunks(200).for_each(|items| puppet.carry(&mut sim, items.to_vec()));
        sim.run_for(SECOND);
        assert_eq!((sim.version(victim, "log@home"), sim.status(victim).relay.bytes), (0, 0));
        assert!(refused(&sim, victim) > altered.len() as u64 * 9 / 10);
        assert!(victim != "ship" || sim.peer_status("ship", "home").outbound.deltas == 3);
        sim.heal_and_settle();
        assert_eq!(sim.committed("ship", "log@home"), numbered(0..3));
    }
}

#[test]
fn reordered_items_wait_for_their_turn_and_replayed_ones_change_nothing() {
    for (mut sim, signer, victim) in [
        (with_deltas_at_the_relay(), "ship", "home"),
        (with_answers_at_the_relay(), "home", "ship"),
    ] {
        sim.kill("port");
        sim.start(victim);
        let (mut puppet, items) = (sim.take_over("port", victim), signed_by(&sim, signer));
        let is_first = |bytes: &Bytes| match decode(bytes).unwrap() {
            Item::Envelope(envelope) => envelope.header.start == 0,
            Item::Run(run) => run.placement.before.place.index == 0,
        };
        let (first, later): (Vec<_>, Vec<_>) = items.iter().rev().cloned().partition(is_first);
        puppet.carry(&mut sim, later);
        sim.run_for(SECOND);
        assert!(sim.version(victim, "log@home") == 0 && sim.status(victim).relay.deltas > 0);
        for items in [first, items.clone(), items] {
            puppet.carry(&mut sim, items);
            sim.run_for(SECOND);
            assert_eq!(
                (sim.committed(victim, "log@home"), sim.status(victim).relay.bytes),
                (numbered(0..3), 0)
            );
        }
        sim.heal_and_settle();
    }
}

#[test]
fn a_relay_cannot_make_a_gap_by_withholding_history() {
    let mut sim = with_answers_at_the_relay();
    sim.kill("port");
    sim.start("ship");
    let mut puppet = sim.take_over("port", "ship");
    let Some(Item::Run(mut last)) = signed_by(&sim, "home")
        .iter()
        .map(|bytes| decode(bytes).unwrap())
        .rfind(|item| matches!(item, Item::Run(_)))
    else {
        panic!("the relay has no history")
    };
    let statement =
        Statement::skip(&"log".parse().unwrap(), Place::default(), &last.placement.before, 2);
    for proof in [
        last.notice.clone(),
        CommitProof::seal(&last.host, &sim.key("port"), &[statement]).remove(0),
    ] {
        last.skip = Some(Skip { from: Place::default(), floor: 2, proof });
        puppet.carry(&mut sim, vec![encode(&Item::Run(last.clone()))]);
    }
    sim.run_for(SECOND);
    assert_eq!((sim.version("ship", "log@home"), refused(&sim, "ship")), (0, 2));
}

#[test]
fn a_relay_that_claims_to_hold_everything_settles_nothing_and_another_way_still_works() {
    let mut sim = Sim::apart(1, &["ship", "port", "honest", "home"]);
    for relay in ["port", "honest"] {
        ["ship", "home"].into_iter().for_each(|end| sim.link(end, relay));
        sim.route(&["ship", relay, "home"]);
    }
    sim.link("port", "honest");
    sim.heal_and_settle();
    sim.stop("home");
    sim.append("ship", "log@home", ["a"]);
    sim.run_for(SECOND);
    let Ok(Item::Envelope(envelope)) = decode(&signed_by(&sim, "ship")[0]) else { panic!() };
    let holding =
        Holding { ranges: vec![(Place::default(), Place::END)].into(), copied: Place::END };
    let mut standing =
        announcements_by(&sim, "home", |topic| matches!(topic, Topic::PairStatus(_)))
            .pop()
            .unwrap()
            .body()
            .unwrap();
    let AnnouncementBody::PairStatus(_, lie) = &mut standing else { panic!() };
    lie.admitted.insert(
        envelope.header.route.series,
        tidepost_wire::SeriesProgress { through: 1, last: None },
    );
    let forged =
        Announcement::sign(&"home".parse().unwrap(), Serial(u64::MAX), &standing, &sim.key("port"));
    for victim in ["ship", "honest"] {
        let holdings = vec![(Subject::Envelopes(envelope.header.route.clone()), holding.clone())];
        sim.take_over("port", victim).tell(
            &mut sim,
            Gossip { announcements: vec![(forged.clone(), None)], holdings, summary: None },
        );
        sim.run_for(SECOND);
        assert_eq!(refused(&sim, victim), 1);
    }
    assert_eq!(
        (sim.peer_status("ship", "home").outbound.deltas, sim.shelved_through("honest", "ship")),
        (1, 1)
    );
    sim.start("home");
    sim.run_until("the history", |sim| sim.version("ship", "log@home") == 1);
}

#[test]
fn beats_that_are_replayed_or_saved_up_keep_no_dead_server_live() {
    let mut sim = line();
    let is_beat = |topic| topic == Topic::Heartbeat;
    let seen = announcements_by(&sim, "home", is_beat);
    sim.cut("ship", "port", PathState::Refusing);
    sim.run_for(600 * SECOND);
    sim.power_cut("home");
    let saved: Vec<_> = announcements_by(&sim, "home", is_beat).split_off(seen.len());
    assert!(saved.len() > 30);
    sim.run_for(60 * SECOND);
    let mut puppet = sim.take_over("port", "ship");
    for beat in seen.iter().chain(&saved).chain(&saved[saved.len() - 3..]) {
        puppet.pass_on(&mut sim, vec![beat.clone()]);
        assert!(!sim.peer_status("ship", "home").live);
        sim.run_for(10 * SECOND);
    }
    assert!(sim.peer_status("ship", "port").live, "the beats did reach it");
    sim.power_cut("ship");
    sim.start("ship");
    let mut puppet = sim.take_over("port", "ship");
    for beat in seen.iter().chain(&saved) {
        puppet.pass_on(&mut sim, vec![beat.clone()]);
        assert_eq!(sim.peer_status("ship", "home").heard, None);
    }
}

#[test]
fn only_a_peer_that_is_a_relay_may_bring_anothers_deltas() {
    let mut sim = with_deltas_at_the_relay();
    sim.kill("port");
    sim.configure_peer("home", "port", |port| port.relay = false);
    sim.start("home");
    let items = signed_by(&sim, "ship");
    sim.take_over("port", "home").carry(&mut sim, items);
    sim.run_for(SECOND);
    assert_eq!(
        (sim.version("home", "log@home"), sim.status("home").refused[0].reason),
        (0, "not_a_relay")
    );
}

#[test]
fn a_server_carries_nothing_for_ends_of_which_neither_has_named_it() {
    let mut sim = Sim::apart(1, &["ship", "port", "home", "bystander"]);
    sim.link("ship", "port");
    sim.route(&["ship", "port", "home"]);
    one_by_one(&mut sim, "ship", "log@home", numbered(0..3));
    sim.run_for(SECOND);
    let items = signed_by(&sim, "ship");
    sim.take_over("port", "bystander").carry(&mut sim, items);
    let status = sim.status("bystander");
    assert_eq!((status.relay.bytes, status.refused[0].reason), (0, "not_carried"));
}
