//! Simulator tests of the kinds of fault that users of similar systems have reported, restated for
//! Tidepost. A delta is one write. Its host is the server that orders its stream, any other server
//! is a remote, and the FIFO is the host's inbound queue. A dead letter is a rejected delta that is
//! kept for the operator.
//!
//! A test whose name begins with `f7_` is for row 7, here or in any other file, so `cargo test f7_`
//! runs that row. In every row each accepted delta is committed once or visibly rejected, and the
//! copies agree. A report is an issue on GitHub, given by its project and number.
//!
//! | # | Report | What happens | What must follow |
//! |---|---|---|---|
//! | 1 | matrix-org/synapse 11160 | A delta that its host will refuse is queued ahead of 100 good ones | It is one dead letter with a reason, and the 100 commit |
//! | 2 | matrix-org/synapse 11833 | A host restarts with appends behind a delete in its FIFO | It rejects those, and other streams drain |
//! | 3 | strimzi-kafka-operator 8710 | Two servers have different size limits | Too large a write gets the reason; nothing committed is skipped, and the link stays up |
//! | 4 | nats-server 6206 | A remote loses `data/`, keeps its key and writes on | The new deltas commit, and it copies the history again |
//! | 5 | ssbc/patchwork 1292 | An old copy of a host's directory is put back | It takes the rest from a follower; if it wrote first, the stream is broken by name |
//! | 6 | apache/kafka, pull request 23091 | A host trims past a follower that is away | That is refused, and if it is forced the follower shows the gap |
//! | 7 | element-hq/synapse 17769 | A peer dials in when every wait for it is at its cap | Its queue moves within a second |
//! | 8 | mosquitto 3402 | Twenty peers accept connections and never answer | Nobody else is slowed |
//! | 9 | LemmyNet/lemmy 4529 | 10,000 single deltas face a round trip of 300 ms | They take seconds, in order and within the window |
//! | 10 | mosquitto 2256 | The outbound quota fills while the host is away | Writes are refused until it is back, and all that were accepted drain |
//! | 11 | nats-server 7654 | A server restarts on a full disk | It acks nothing false, deletes nothing, and goes on once there is space |
//! | 12 | rabbitmq-server 9859 | A peer sends heartbeats and no acks | The link is `stalled`, and only the oldest message is resent, ever more rarely |
//! | 13 | nats-server 3682 | The path discards everything and says nothing | It is dialled again within `link.dead_after` |
//! | 14 | nats-server 7615 | One delta takes longer on a thin line than every timeout | It arrives, and is sent once |
//! | 15 | nats-server 6313 | A server restarts with a million deltas queued | `/healthz` answers at once, memory is bounded and progress shows |
//! | 16 | rabbitmq-prometheus 24 | There are 100,000 streams | A scrape has no more series, and stays quick |
//! | 17 | nats-server 7564, by Jepsen | The power goes, which unlike `kill -9` loses unsynced writes | All that was acknowledged is there, and a failed sync acknowledges nothing |
//! | 18 | nats-server 7549 and 7556, by Jepsen | A bit flips or a sector is zeroed, in any kind of file | It is mended from a peer or reported, and never served, skipped or deleted |
//! | 19 | mosquitto 2639 | A file loses its unacknowledged tail, or is zeroed whole | The first starts; the second is kept, and the error names the way back |
//! | 20 | matrix-org/synapse 2806 | Keys rotate over a backlog, and a follower is added later | It verifies both the old history and the new |

use std::time::Duration;

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Event, Health, LinkState, PeerSettings, Refusal};
use tidepost_sim::{PathState, Sim, append, append_only, change, noise, patterns};
use tidepost_wire::{Change, Outcome, Rejection, SecretKey};

use crate::{MS, SECOND, dead_letters, line, numbered, outcome, pair, times_of};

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
        assert_eq!(
            outcome(&mut sim, lax, append(&at_strict, &long)),
            Outcome::Rejected(too_large.clone())
        );
        assert_eq!(
            sim.submit(strict, append(&at_strict, &long)),
            Reply::Refused(Refusal::TooLarge { bytes: 5000, limit: 1000 })
        );
        sim.append(lax, &at_strict, [&long, "small"]);
        sim.append(lax, &at_lax, [&long, "small"]);
        sim.heal_and_settle();

        assert_eq!(dead_letters(&sim, lax), [too_large], "only the one that nobody waited for");
        assert_eq!(sim.committed(lax, &at_strict), ["small"]);
        assert_eq!(
            sim.committed(strict, &at_lax),
            [&long, "small"],
            "a follower takes what its host committed"
        );
        assert!(
            !sim.events(lax)
                .any(|(at, event)| at > settled_at && matches!(event, Event::LinkUp { .. }))
        );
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

#[test]
fn f7_a_peer_that_dials_in_when_every_wait_is_at_its_cap_gets_its_queue_at_once() {
    for was_connected in [false, true] {
        let mut sim = pair(7);
        sim.configure_peer("north", "south", |peer| peer.link.redial_max = 86_400 * SECOND);
        sim.run_until_linked();
        sim.input("south", Input::Pause(true));
        sim.run_for(SECOND);
        if was_connected {
            sim.withhold_acks("south")
        } else {
            sim.kill("south")
        }
        sim.append("north", "a@south", numbered(0..100));
        sim.append("north", "a@north", numbered(0..100));
        sim.run_for(5 * 86_400 * SECOND);
        assert_eq!(sim.peer_status("north", "south").outbound.deltas, 100);

        sim.power_cut("south");
        sim.meddle("south", |frame| vec![frame]);
        sim.start("south");
        sim.input("south", Input::Pause(false));
        sim.run_for(SECOND);
        assert!(sim.queues_are_empty() && sim.version("south", "a@north") == 100);
    }
}

#[test]
fn f8_twenty_peers_that_never_answer_slow_nobody() {
    let time_with = |silent_peers: u8| {
        let mut sim = pair(8);
        for n in 0..silent_peers {
            let (name, mut peer) =
                (format!("silent{n}"), PeerSettings::new(SecretKey::from_seed([n; 32]).public()));
            (peer.addresses, peer.grants.read) = (vec![name.clone()], patterns(&["*"]));
            sim.path("north", &name).state = PathState::Swallowing;
            sim.configure("north", |settings| {
                drop(settings.peers.insert(name.parse().unwrap(), peer))
            });
            sim.append("north", &format!("a@{name}"), ["waits"]);
        }
        let began = sim.now();
        for server in ["north", "south"].repeat(500) {
            assert!(matches!(
                outcome(&mut sim, server, append("a@north", "a")),
                Outcome::Committed(_)
            ));
        }
        sim.now() - began
    };
    assert!(time_with(20) < time_with(0).mul_f64(1.05));
}

#[test]
fn f9_ten_thousand_separate_deltas_take_seconds_over_a_long_round_trip() {
    let mut sim = pair(9);
    line(&mut sim, 100_000_000, 300 * MS);
    sim.configure_peer("south", "north", |peer| peer.link.max_in_flight = 32);
    sim.cut("north", "south", PathState::Refusing);
    numbered(0..10_000).into_iter().for_each(|text| sim.append("south", "a@north", [text]));
    sim.path("north", "south").state = PathState::Open;
    sim.run_until_linked();
    let began = sim.now();
    sim.run_until("the last commit", |sim| {
        assert!(sim.peer_status("south", "north").in_flight <= 32);
        sim.version("south", "a@north") == 10_000
    });
    assert!(sim.now() - began < 6 * SECOND, "{:?}", sim.now() - began);
    assert_eq!(sim.committed("south", "a@north"), numbered(0..10_000));
}

#[test]
fn f10_a_full_outbound_queue_refuses_new_writes_and_recovers() {
    let mut sim = pair(10);
    sim.configure("south", |settings| settings.outbound_bytes = 10_000);
    sim.kill("north");
    let is_accepted = |sim: &mut Sim, text: &str| {
        matches!(sim.submit("south", append("a@north", text)), Reply::Receipt(_))
    };
    let accepted: Vec<_> =
        numbered(0..1000).into_iter().take_while(|text| is_accepted(&mut sim, text)).collect();
    assert!((30..200).contains(&accepted.len()));
    sim.power_cut("south");
    sim.start("south");
    assert!(matches!(
        sim.submit("south", append("a@north", "no")),
        Reply::Refused(Refusal::QueueFull { .. })
    ));
    assert!(
        matches!(outcome(&mut sim, "south", append("own@south", "a")), Outcome::Committed(_)),
        "the quota is for each host"
    );
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), accepted);
    assert!(is_accepted(&mut sim, "again"));
}

#[test]
fn f11_a_full_disk_acks_nothing_false_survives_a_restart_and_resumes_by_itself() {
    let (mut sim, texts) = (pair(11), (0..60).map(|n| noise(n, 100_000)).collect::<Vec<_>>());
    sim.configure("north", |settings| settings.min_free_disk = 4 << 20);
    sim.fill_disk("north", Some(6 << 20));
    texts.iter().for_each(|text| sim.append("south", "a@north", [text]));
    for _restart in 0..2 {
        sim.run_for(120 * SECOND);
        let (taken, status) = (sim.version("north", "a@north"), sim.peer_status("south", "north"));
        assert!(
            (15..45).contains(&taken) && sim.status("north").health == Health::DiskFull,
            "{taken}"
        );
        // What the server took has been settled and copied, since control traffic may use the
        // reserve.
        assert_eq!(
            (status.link, status.outbound.deltas, status.unsettled.deltas),
            (LinkState::Up, 60 - taken, 0)
        );
        assert_eq!(sim.version("south", "a@north"), taken);
        assert!(matches!(
            sim.submit("north", append("b@north", "no")),
            Reply::Refused(Refusal::DiskFull { .. })
        ));
        sim.power_cut("north");
        sim.start("north");
    }
    sim.run_for(60 * SECOND);
    sim.fill_disk("north", None);
    sim.run_for(2 * SECOND);
    assert!(
        sim.committed("south", "a@north") == texts && sim.status("north").health == Health::Ready
    );
}

#[test]
fn f12_a_peer_that_withholds_acks_is_stalled_and_only_the_oldest_is_resent() {
    let mut sim = pair(12);
    sim.withhold_acks("north");
    sim.input("north", Input::Pause(true));
    let before = sim.data_bytes_sent("south");
    sim.append("south", "a@north", ["oldest"]);
    let oldest_bytes = sim.data_bytes_sent("south") - before;
    numbered(0..5).into_iter().for_each(|text| sim.append("south", "a@north", [text]));
    sim.run_for(9 * SECOND);
    assert_eq!(sim.peer_status("south", "north").link, LinkState::Up);
    let sent = sim.data_bytes_sent("south");
    sim.run_for(2 * SECOND);
    sim.append("south", "a@north", ["waits"]);
    sim.run_for(3600 * SECOND);

    let (status, resends) = (
        sim.peer_status("south", "north"),
        times_of(&sim, "south", |event| matches!(event, Event::Retransmitted { .. })),
    );
    assert!(
        status.link == LinkState::Stalled
            && status.live
            && status.outbound.oldest > Some(3600 * SECOND)
    );
    assert_eq!(sim.data_bytes_sent("south") - sent, oldest_bytes * resends.len() as u64);
    let waits: Vec<_> = resends.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(
        waits.len() >= 7 && waits.windows(2).all(|pair| pair[1] > pair[0].mul_f64(1.4)),
        "{waits:?}"
    );
    sim.heal_and_settle();
    assert_eq!(sim.version("south", "a@north"), 7);
}

#[test]
fn f13_a_path_that_discards_everything_is_dialled_again_within_dead_after() {
    let mut sim = pair(13);
    sim.configure_peer("north", "south", |peer| peer.addresses.clear());
    sim.heal_and_settle();
    let began = sim.now();
    sim.path("north", "south").state = PathState::Swallowing;
    for text in numbered(0..20) {
        sim.append("south", "a@north", [text]);
        sim.run_for(SECOND);
    }
    // The old connection stays dead, as when a NAT has forgotten it.
    sim.path("north", "south").state = PathState::Open;
    sim.run_until("the commits", |sim| sim.version("south", "a@north") == 20);
    assert!(sim.now() - began < 30 * SECOND + 200 * MS);
    assert_eq!(sim.committed("south", "a@north"), numbered(0..20));
}

#[test]
fn f14_a_delta_that_takes_longer_than_every_timeout_is_sent_once() {
    let (mut sim, text) = (pair(14), noise(1, 1_000_000));
    line(&mut sim, 64_000, SECOND);
    sim.configure_peer("south", "north", |peer| peer.link.compress = false);
    sim.run_for(20 * SECOND);
    let began = sim.now();
    sim.append("south", "a@north", [&text]);
    sim.run_until("the copy", |sim| sim.version("south", "a@north") == 1);
    assert!(sim.now() - began > 200 * SECOND && sim.data_bytes_sent("south") < 1_001_000);
    let is_trouble =
        |event: &Event| matches!(event, Event::Retransmitted { .. } | Event::LinkDown { .. });
    assert!(
        ["north", "south"]
            .iter()
            .all(|server| times_of(&sim, server, is_trouble).iter().all(|at| *at < began))
    );
}

#[test]
fn f17_all_that_was_acknowledged_is_there_after_both_sides_lose_power() {
    let (mut sim, mut acknowledged) = (pair(17), Vec::new());
    for round in 0..200 {
        let texts = (0..4)
            .map(|n| format!("{round}.{n}{}", " ".repeat(if round % 3 == n { 70_000 } else { 0 })));
        let mut sent = Vec::new();
        for text in texts {
            sent.push((sim.submit_all("south", [append("a@north", &text)])[0], text));
            sim.run_for(Duration::from_micros(round as u64 * 97 % 12_000));
        }
        ["north", "south"].into_iter().for_each(|server| sim.power_cut(server));
        acknowledged.extend(
            sent.into_iter()
                .filter(|(ticket, _)| sim.reply(*ticket).is_some())
                .map(|(_, text)| text),
        );
        ["north", "south"].into_iter().for_each(|server| sim.start(server));
        sim.run_for(50 * MS);
    }
    sim.heal_and_settle();
    let mut committed = sim.committed("south", "a@north");
    assert!((400..800).contains(&acknowledged.len()));
    committed.retain(|text| acknowledged.contains(text));
    assert!(committed == acknowledged);
}

#[test]
fn f15_f16_a_start_and_a_status_read_no_more_rows_for_a_long_queue_or_many_streams() {
    let rows_read = |size: u32| {
        let mut sim = pair(1);
        sim.submit_all("north", (0..size).map(|n| append(&format!("s{n}@north"), "a")));
        sim.heal_and_settle();
        sim.kill("north");
        sim.submit_all("south", (0..size).map(|n| append(&format!("s{n}@north"), "b")));
        sim.run_for(10 * SECOND);
        sim.configure_peer("south", "north", |peer| peer.grants.read.clear());
        sim.kill("south");
        let before = sim.rows_read("south");
        sim.start("south");
        assert_eq!(sim.peer_status("south", "north").outbound.deltas, u64::from(size));
        sim.rows_read("south") - before
    };
    assert_eq!(rows_read(10_000), rows_read(10));
}
