//! Tests of real servers that share a small file system between their streams and peers, with the
//! default limits. What an absent peer holds up takes only a share of it, and the rest goes on.
//! Whatever frees space works with no byte free.

use reqwest::Method;
use tidepost_tests::process::{Server, random_bytes, wait_until};
use tidepost_tests::proxy::Proxy;

use super::{Volume, assert_holds, init_on};
use crate::relays::line_of;
use crate::{DRAIN, init, peered};

const MIB: u64 = 1 << 20;

/// The record with this number, which takes half a MiB and does not compress.
fn record(number: u64) -> Vec<u8> {
    random_bytes(number, MIB as usize / 2)
}

/// Appends records until one is refused with `429`, and gives the number that were accepted.
fn fill_share(server: &Server, stream: &str) -> u64 {
    for accepted in 0..200 {
        match server.post_bytes(stream, record(accepted), true) {
            429 => return accepted,
            status => assert!((200..300).contains(&status), "record {accepted} got {status}"),
        }
    }
    panic!("no write to {stream} is refused");
}

#[test]
#[ignore = "needs root"]
fn a_follower_that_is_gone_stops_only_the_stream_that_its_rule_cannot_trim() {
    let volume = Volume::tmpfs();
    let (north, mut south, _south_proxy) = peered(init_on(&volume, "north"), init("south"));
    let (mut north, mut east, _east_proxy) = peered(north, init("east"));
    south.ok(&["peer", "set", "north", "--clear", "follow"]);
    north.start(&["retention.rules=[{match = 'logs', max_bytes = '2 MiB'}]"]);
    south.start(&["api.wait=100s"]);
    south.wait_for_peer("link", "up");

    // Two thirds of a quarter of the disk's 96 MiB come on top of the rule's 2 MiB.
    let accepted = fill_share(&north, "logs");
    assert!((34..=42).contains(&accepted), "{accepted}");
    north.wait_for_finding("error", &["writes to logs@north are refused", "east has yet to take"]);
    south.wait_for_finding("error", &["writes to logs@north are refused"]);
    assert_eq!(south.post_bytes("logs@north", vec![1], true), 429);
    assert_eq!(south.post_bytes("other@north", vec![1], true), 204);
    assert_eq!(north.post_bytes("other", vec![2], true), 204);

    east.start(&[]);
    east.ok(DRAIN);
    assert_holds(&east, "logs@north", (0..accepted).map(record));
    wait_until("writes to resume", || south.post_bytes("logs@north", vec![1], true) == 204);
}

#[test]
#[ignore = "needs root"]
fn the_queue_for_a_host_that_is_gone_takes_a_quarter_of_the_disk() {
    let volume = Volume::tmpfs();
    let (_north, mut south, _proxy) = peered(init("north"), init_on(&volume, "south"));
    south.start(&["api.wait=0s"]);
    assert_eq!(fill_share(&south, "logs@north"), 48);
    south.wait_for_finding("error", &["is full", "limits.outbound_bytes"]);
    assert!((200..300).contains(&south.post_bytes("own", record(0), true)));
}

#[test]
#[ignore = "needs root"]
fn a_relay_that_carries_for_a_host_that_is_gone_still_carries_for_another() {
    let volume = Volume::tmpfs();
    let ([mut a, mut b, mut c], _proxy) = line_of([init("a"), init_on(&volume, "b"), init("c")]);
    let gone = init("gone");
    a.add_peer(&gone, &["--via", "b"]);
    b.add_peer(&gone, &[]);
    std::fs::write(volume.path().join("ballast"), vec![1; 56 << 20]).unwrap();
    b.start(&[]);
    a.start(&[]);
    c.start(&[]);
    (0..70).for_each(|number| assert_eq!(a.post_bytes("logs@gone", record(number), false), 202));
    wait_until("the relay to fill", || b.refusals("relay_full") > 0);

    (0..5).for_each(|number| assert_eq!(a.post_bytes("logs@c", record(number), false), 202));
    wait_until("the other pair's writes", || c.version("logs") == 5);
    let status = b.status();
    assert!(status["relay_bytes"].as_u64() <= status["relay_limit_bytes"].as_u64());
    assert!(status["relay_bytes"].as_u64() < Some(16 * MIB) && status["state"] == "ready");
}

#[test]
#[ignore = "needs root"]
fn an_origin_with_under_twice_its_reserve_free_restores_a_wiped_host() {
    let volume = Volume::tmpfs();
    let (mut north, mut south, _proxy) = peered(init("north"), init_on(&volume, "south"));
    south.ok(&["peer", "set", "north", "--clear", "follow"]);
    north.start(&[]);
    south.start(&["limits.min_free_disk=60 MiB"]);
    let small = |number| random_bytes(number, 1000);
    (0..100).for_each(|number| assert_eq!(south.post_bytes("a@north", small(number), false), 202));
    south.ok(DRAIN);
    assert!(south.status()["peers"][0]["kept_age_s"].is_u64());
    assert!(south.ok(&["status"]).contains("kept in case a host loses data: the last "));

    north.stop();
    std::fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.start(&[]);
    wait_until("the kept deltas", || north.version("a") == 100);
    assert_holds(&north, "a", (0..100).map(small));
}

fn delete(server: &Server, stream: &str) -> u16 {
    let request = server.request(Method::DELETE, &format!("/v1/stream/{stream}"));
    request.send().unwrap().status().as_u16()
}

/// Takes every free byte of the server's disk, and waits until it refuses writes.
fn fill(volume: &Volume, server: &Server) {
    volume.fill();
    server.wait_for_state("disk_full");
    assert_eq!(server.post_bytes("own", vec![1], true), 507);
}

fn assert_takes_writes_again(server: &Server) {
    server.wait_for_state("ready");
    assert!(server.post_bytes("own", vec![1], true) < 300);
}

/// North and south, running. North hosts 20 MiB in `a`, which south has copied, and the server
/// named `small` is on the volume.
fn pair_with_history(volume: &Volume, small: &str) -> (Server, Server, Proxy) {
    let make = |name| if name == small { init_on(volume, name) } else { init(name) };
    let (mut north, mut south, proxy) = peered(make("north"), make("south"));
    north.start(&["api.wait=100s"]);
    south.start(&["api.wait=100s"]);
    (0..40).for_each(|number| assert!(north.post_bytes("a", record(number), true) < 300));
    north.ok(DRAIN);
    (north, south, proxy)
}

#[test]
#[ignore = "needs root"]
fn a_delete_frees_a_host_or_a_follower_with_no_byte_free_wherever_it_is_made() {
    for (full, deleter) in [("north", "north"), ("north", "south"), ("south", "north")] {
        let volume = Volume::tmpfs();
        let (north, south, _proxy) = pair_with_history(&volume, full);
        let [full, deleter] =
            [full, deleter].map(|name| if name == "north" { &north } else { &south });
        fill(&volume, full);
        assert_eq!(delete(deleter, "a@north"), 204);
        assert_takes_writes_again(full);
    }
}

#[test]
#[ignore = "needs root"]
fn a_trim_a_rule_and_forgetting_a_copy_free_a_disk_with_no_byte_free() {
    let ways: [fn(&mut Server); 3] = [
        |south| drop(south.ok(&["trim", "a@north", "--before", "40", "--yes"])),
        |south| {
            south.kill();
            south.start(&["retention.rules=[{match = '*', max_bytes = '1 MiB'}]"]);
        },
        |south| drop(south.ok(&["forget", "a@north", "--yes"])),
    ];
    for free in ways {
        let volume = Volume::tmpfs();
        let (mut north, mut south, _proxy) = pair_with_history(&volume, "south");
        north.stop();
        fill(&volume, &south);
        free(&mut south);
        assert_takes_writes_again(&south);
    }
}

#[test]
#[ignore = "needs root"]
fn dropping_a_queue_frees_a_disk_with_no_byte_free() {
    let volume = Volume::tmpfs();
    let (_north, mut south, _proxy) = peered(init("north"), init_on(&volume, "south"));
    south.start(&[]);
    (0..40).for_each(|number| assert_eq!(south.post_bytes("a@north", record(number), false), 202));
    fill(&volume, &south);
    south.ok(&["queue", "drop", "--all", "--yes"]);
    assert_takes_writes_again(&south);
}
