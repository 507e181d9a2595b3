//! Tests of the feed, the read that merges a real server's streams, in the order of the records'
//! Lamport stamps (logical timestamps). Servers must give the same order, whatever order the
//! records arrived in.

use reqwest::Method;
use serde_json::{Value, json};
use tidepost_tests::process::{Server, random_bytes};

use crate::{DRAIN, alone, assert_agree, numbers, stopped_pair};

fn feed(server: &Server, query: &str) -> Value {
    server.get(&format!("/v1/feed?order=lamport&{query}"))
}

fn places(page: &Value) -> Vec<(u64, String, String, u64)> {
    let place = |record: &Value| {
        let (name, host) = record["stream"].as_str().unwrap().split_once('@').unwrap();
        (
            record["lamport"].as_u64().unwrap(),
            host.into(),
            name.into(),
            record["version"].as_u64().unwrap(),
        )
    };
    page["records"].as_array().unwrap().iter().map(place).collect()
}

#[test]
fn servers_that_got_the_records_in_different_orders_give_the_same_feed() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.ok(&["peer", "set", "north", "--read", "*", "--write", "*"]);
    for round in 0..3 {
        for (server, stream) in
            [(&north, "a"), (&south, "b"), (&north, "z"), (&south, "a"), (&south, "a@north")]
        {
            let records = numbers(round * 5..round * 5 + 5);
            server
                .pipe(
                    &["append", stream, "--create", "--id", &format!("{}{round}", server.name)],
                    records.as_bytes(),
                )
                .expect(0, "");
            server.queue(stream, &numbers(0..3));
        }
    }
    north.start(&["retention.keep_recent=0"]);
    south.start(&[]);
    assert_agree(&[&north, &south]);
    // A record that is written after another has been seen comes after that one.
    south.ok(&["append", "last", "--create", "1"]);
    south.ok(DRAIN);
    north.ok(&["retire"]);

    let whole = feed(&north, "");
    let order = places(&whole);
    assert!(order.len() == 121 && order.is_sorted() && order[120].2 == "last");
    assert_eq!(
        [&whole["cursor"], &whole["records"][0]["cursor"], &whole["up_to_date"]],
        [&json!(null), &json!(null), &json!(true)]
    );
    assert_eq!(whole, feed(&south, ""));
    assert_ne!(places(&north.get("/v1/feed")), places(&south.get("/v1/feed")));
    for limit in [0, 1, 2, 7, 13, 120, 121] {
        let page = feed(&south, &format!("limit={limit}"));
        assert_eq!(
            (&places(&page)[..], &page["up_to_date"]),
            (&order[..limit], &json!(limit == 121))
        );
    }
    assert!(
        places(&feed(&north, "match=a@south"))
            .iter()
            .eq(order.iter().filter(|at| at.1 == "south" && at.2 == "a"))
    );

    south.stop();
    let printed = south.ok(&["feed", "--order", "lamport"]);
    assert!(printed.lines().count() == 121 && printed == north.ok(&["feed", "--order", "lamport"]));
}

#[test]
fn it_passes_over_what_is_trimmed_or_deleted_and_cannot_be_resumed() {
    let north = alone();
    ["a", "gone", "b"]
        .into_iter()
        .for_each(|stream| assert_eq!(north.post_json(stream, "[1, 2, 3]"), 204));
    north.ok(&["trim", "a", "--before", "3"]);
    north.ok(&["delete", "gone"]);
    let kept: Vec<_> = places(&feed(&north, ""))
        .into_iter()
        .map(|(.., name, version)| format!("{name}{version}"))
        .collect();
    assert_eq!(kept, ["a3", "b1", "b2", "b3"]);

    let cursor = north.get("/v1/feed")["cursor"].as_str().unwrap().to_owned();
    for query in [format!("order=lamport&after={cursor}"), "order=random".into()] {
        assert_eq!(
            north.request(Method::GET, &format!("/v1/feed?{query}")).send().unwrap().status(),
            400
        );
    }
    north.run(&["feed", "--order", "lamport", "--follow"]).expect(2, "cannot be resumed");

    (0..5).for_each(|n| assert_eq!(north.post_bytes("large", random_bytes(n, 3 << 20), true), 204));
    let page = feed(&north, "");
    assert_eq!((places(&page).len(), &page["up_to_date"]), (7, &json!(false)));
}
