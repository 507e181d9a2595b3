//! A test of twins: two running copies of one real server's directory. Only one may keep the link
//! to their peer, and the status of all three must report the twin.

use serde_json::json;
use tidepost_tests::process::{Server, wait_until};

use crate::{DRAIN, program, stopped_pair};

#[test]
fn one_copy_keeps_the_link_and_the_status_names_the_twin_at_all_three() {
    let (mut north, mut south, _proxy) = stopped_pair();
    let mut twin = Server::vacant(None, &program(), "south");
    std::fs::create_dir(twin.dir()).unwrap();
    twin.roll_back(&south.snapshot());
    north.start(&[]);
    south.start(&[]);
    south.wait_for_peer("link", "up");
    twin.start(&[]);

    twin.wait_for_finding("error", &["south has a twin", "this one is refused"]);
    south.wait_for_finding("error", &["south has a twin", "this copy has the link to north"]);
    north.wait_for_finding("error", &["south has a twin", "at 127.0.0.1:"]);
    wait_until("the twin to have dialled often", || north.refusals("twin") >= 5);
    south.ok(&["append", "notes@north", "--create", "1"]);
    south.ok(DRAIN);
    assert_eq!(
        (&south.peer("north")["link"], &twin.peer("north")["link"]),
        (&json!("up"), &json!("refused"))
    );
    for stream in ["notes@north", "own"] {
        assert_eq!(twin.post_json(stream, "2"), 503, "{stream}");
    }
    twin.run(&["append", "own", "--create", "2"]).expect(1, "twin");
    twin.run(&["health"]).expect(1, "not ready");
    assert_eq!(
        (&south.status()["state"], &twin.status()["state"]),
        (&json!("ready"), &json!("twin"))
    );

    south.stop();
    twin.wait_for_peer("link", "up");
    wait_until("the finding to go", || north.status()["findings"] == json!([]));
    twin.wait_for_state("ready");
    twin.ok(&["append", "own", "--create", "3"]);
    twin.ok(DRAIN);
    assert_eq!(twin.ok(&["read", "notes@north"]), "1\n");
}
