//! Tests of long reads of a real server over HTTP. A read must give all the records that it
//! promises, in bounded memory, or fail in a way that its client can see.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use tidepost_tests::process::{Server, random_bytes, wait_until};

use crate::http::{expect, header};
use crate::{DRAIN, alone, numbers, pair};

fn get(server: &Server, path: &str) -> RequestBuilder {
    server.request(Method::GET, &format!("/v1/stream/{path}"))
}

/// Appends 12,000 records of 1 kB, and gives them.
fn fill(server: &Server, stream: &str) -> Vec<String> {
    let records: Vec<_> = (0..12_000).map(|n| format!("{n:01000}")).collect();
    records
        .chunks(700)
        .for_each(|part| assert_eq!(server.post_json(stream, &json!(part).to_string()), 204));
    records
}

#[test]
fn a_read_goes_through_to_the_end_that_it_began_with_and_max_bytes_gives_pages() {
    let north = alone();
    let records = fill(&north, "a");
    let whole = expect(get(&north, "a"), 200);
    assert_eq!(north.post_json("a", "\"late\""), 204);
    let end = header(&whole, "stream-next-offset");
    assert_eq!(header(&whole, "stream-up-to-date"), "true");
    assert!(whole.json::<Vec<String>>().unwrap() == records);
    assert_eq!(north.get(&format!("/v1/stream/a?offset={end}")), json!(["late"]));

    let (mut offset, mut paged, mut is_up_to_date) = ("-1".to_owned(), Vec::new(), false);
    while !is_up_to_date {
        let page = expect(get(&north, &format!("a?offset={offset}&max_bytes=500000")), 200);
        offset = header(&page, "stream-next-offset");
        is_up_to_date = header(&page, "stream-up-to-date") == "true";
        let body = page.bytes().unwrap();
        assert!(body.len() <= 500_000);
        paged.extend(serde_json::from_slice::<Vec<String>>(&body).unwrap());
    }
    assert!(paged[..12_000] == records && paged[12_000..] == ["late"]);
    expect(get(&north, "a?max_bytes=0"), 400);
}

#[test]
fn a_read_that_cannot_reach_its_end_is_cut() {
    let north = alone();
    (0..64).for_each(|n| assert_eq!(north.post_bytes("a", random_bytes(n, 1 << 20), true), 204));
    let answers = ["identity", "gzip"]
        .map(|coding| expect(get(&north, "a").header("accept-encoding", coding), 200));
    let mut old_client = TcpStream::connect(north.address("api")).unwrap();
    write!(
        old_client,
        "GET /v1/stream/a HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n",
        north.token()
    )
    .unwrap();
    let mut head = [0; 1024];
    old_client.read_exact(&mut head).unwrap();
    assert!(String::from_utf8_lossy(&head).contains(&format!("content-length: {}\r\n", 64 << 20)));
    north.ok(&["trim", "a", "--before", "64"]);
    assert!(io::copy(&mut old_client, &mut io::sink()).is_err());
    for mut answer in answers {
        assert!(io::copy(&mut answer, &mut io::sink()).is_err());
    }
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "writes a gibibyte"]
fn reading_a_gibibyte_in_one_request_takes_no_more_memory_than_reading_ten_mebibytes() {
    let mut north = alone();
    let records = |n| json!(vec![format!("{n:01021}"); 256]).to_string();
    (0..40).for_each(|n| assert_eq!(north.post_json("small", &records(n)), 204));
    (0..4096).for_each(|n| assert_eq!(north.post_json("large", &records(n)), 204));
    north.ok(&["retire"]);
    let [small, large] = [("small", 10 << 20), ("large", 1 << 30)].map(|(stream, bytes)| {
        north.stop();
        north.start(&[]);
        assert_eq!(
            io::copy(&mut expect(get(&north, stream), 200), &mut io::sink()).unwrap(),
            bytes + 1
        );
        north.peak_memory()
    });
    println!("the peak is {small} bytes for 10 MiB, and {large} for 1 GiB");
    assert!(large < small + (16 << 20));
}

#[test]
fn events_have_ids_by_which_a_browser_resumes_and_it_is_told_when_to_stop() {
    let north = alone();
    north.ok(&["append", "a", "--create", "1"]);
    let mut first = [0; 1024];
    let length = expect(get(&north, "a?offset=-1&live=sse"), 200).read(&mut first).unwrap();
    let last_id = |events: &str| {
        events.lines().rev().find_map(|line| line.strip_prefix("id: ")).unwrap().to_owned()
    };
    let id = last_id(str::from_utf8(&first[..length]).unwrap());
    north.ok(&["append", "a", "2"]);
    north.ok(&["close", "a"]);
    let resume = |id: &str| get(&north, "a?offset=-1&live=sse").header("last-event-id", id);
    let rest = expect(resume(&id), 200).text().unwrap();
    assert!(rest.starts_with("event: data\ndata:[2]\nid: "), "{rest}");
    expect(resume(&last_id(&rest)), 204);
    expect(resume("7"), 400);
    expect(get(&north, "a").header("last-event-id", id), 400);
}

#[test]
fn the_lamport_order_is_printed_whole_however_long_it_is() {
    let mut north = alone();
    let records = fill(&north, "a");
    assert_eq!(north.post_json("b", "[{\n\"a\":\r\n1}]"), 204);
    let printed = north.ok(&["feed", "--order", "lamport"]);
    let data: Vec<_> = printed
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["data"].take())
        .collect();
    assert!(data.len() == 12_001 && data[..12_000] == records && data[12_000] == json!({"a": 1}));
    for query in ["all=true", "order=lamport&all=true&limit=1"] {
        expect(north.request(Method::GET, &format!("/v1/feed?{query}")), 400);
    }
    north.stop();
    assert!(north.ok(&["feed", "--order", "lamport"]) == printed);
}

#[test]
fn a_gap_is_told_in_its_place_in_the_feed_and_in_the_status_and_cursors_go_on() {
    let (north, mut south, _proxy) = pair();
    let append = |stream, range| {
        north.pipe(&["append", stream, "--create"], numbers(range).as_bytes()).expect(0, "")
    };
    append("a", 0..2);
    append("b", 0..2);
    north.ok(DRAIN);
    let cursor = south.get("/v1/feed")["cursor"].as_str().unwrap().to_owned();
    south.stop();
    append("a", 2..6);
    append("b", 2..6);
    append("other", 0..1);
    north.ok(&["trim", "a", "--before", "5", "--force"]);
    north.ok(&["trim", "b", "--before", "7", "--force"]);
    south.start(&[]);
    north.ok(DRAIN);

    let gaps = json!([
        {"stream": "a@north", "after": 2, "through": 4},
        {"stream": "b@north", "after": 2, "through": 6},
    ]);
    for (after, records) in [(cursor.as_str(), 3), ("", 7)] {
        let mut page = south.get(&format!("/v1/feed?after={after}"));
        page["gaps"].as_array_mut().unwrap().sort_by_key(|gap| gap["stream"].to_string());
        assert_eq!((&page["gaps"], page["records"].as_array().unwrap().len()), (&gaps, records));
        let marked =
            page["records"].as_array().unwrap().iter().filter(|record| !record["gap"].is_null());
        let marked: Vec<_> = marked
            .map(|record| json!([record["stream"], record["version"], record["gap"]]))
            .collect();
        assert_eq!(marked, [json!(["a@north", 5, {"after": 2, "through": 4}])]);
    }
    south.run(&["feed", "--after", &cursor]).expect(0, "b@north lacks versions 3 to 6");
    assert!(south.ok(&["feed", "--order", "lamport"]).contains(r#""gap":{"after":2,"through":4}"#));
    assert!(expect(get(&south, "a@north"), 410).text().unwrap().contains("max_bytes"));
    assert_eq!(south.get("/v1/stream/a@north?max_bytes=100"), json!([0, 1]));

    south.wait_for_finding("warning", &["a@north", "b@north", "gap"]);
    south.ok(&["trim", "a@north", "--before", "5"]);
    assert_eq!(south.status()["streams_with_gaps"], json!(["b@north"]));
}

#[test]
fn a_backup_that_fails_on_its_way_is_cut() {
    let north = alone();
    (0..64).for_each(|n| assert_eq!(north.post_bytes("a", random_bytes(n, 1 << 20), true), 204));
    let answers = ["", "?report=true"]
        .map(|query| expect(north.request(Method::GET, &format!("/v1/admin/backup{query}")), 200));
    north.files("log").iter().for_each(|file| drop(File::create(file).unwrap()));
    assert_eq!(answers.map(|answer| answer.bytes().is_ok()), [false, true]);
}

#[test]
fn a_read_of_a_broken_stream_is_never_up_to_date() {
    let (mut north, mut south, _proxy) = pair();
    north.ok(&["append", "a", "--create", "1"]);
    north.stop();
    let snapshot = north.snapshot();
    north.start(&[]);
    north.ok(&["append", "a", "2"]);
    north.ok(DRAIN);
    [&mut north, &mut south].into_iter().for_each(Server::stop);
    north.roll_back(&snapshot);
    north.start(&[]);
    north.ok(&["append", "a", "3"]);
    south.start(&[]);
    wait_until("the fork to show", || south.stream("a@north")["state"] == "broken");

    assert!(expect(get(&south, "a@north"), 409).text().unwrap().contains("is broken"));
    let answer = expect(get(&south, "a@north?max_bytes=100"), 200);
    let [end, is_up_to_date] =
        ["stream-next-offset", "stream-up-to-date"].map(|name| header(&answer, name));
    assert_eq!((answer.text().unwrap().as_str(), is_up_to_date.as_str()), ("[1,2]", ""));
    assert!(
        expect(get(&south, &format!("a@north?offset={end}&max_bytes=100")), 503)
            .text()
            .unwrap()
            .contains("is broken")
    );
    south.ok(&["repair", "a@north", "--from", "north"]);
    expect(get(&south, &format!("a@north?offset={end}")), 410);
}
