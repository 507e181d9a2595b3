//! Tests in which two copies of one real cluster member's directory run at once. Only one may hold
//! the member's seat (its place in the list of members), and a copy that may have missed writes
//! must never count as in sync.

use std::fs;

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;
use tidepost_tests::process::{Server, wait_until};

use super::{Cluster, LONG, NAMES, SHORT, Witness, hand_over, vacant, view};

/// Copies a member's directory between a stop and a start. The member comes back on another port.
fn copy_of(cluster: &mut Cluster, member: usize) -> TempDir {
    cluster[member].stop();
    let copy = cluster[member].snapshot();
    cluster[member].start(&[]);
    wait_until("its new address to be in the roster", || holds_the_seat(&cluster[member], member));
    copy
}

fn serve(copy: &TempDir) -> Server {
    let mut twin = vacant("twin");
    fs::create_dir(twin.dir()).unwrap();
    twin.roll_back(copy);
    twin.start(&[]);
    twin
}

fn address(copy: &Server) -> String {
    copy.address("cluster").to_string()
}

fn holds_the_seat(copy: &Server, member: usize) -> bool {
    let members = view(copy)["members"].clone();
    members
        .as_array()
        .unwrap()
        .iter()
        .any(|each| each["name"] == NAMES[member] && each["address"] == address(copy))
}

#[test]
fn a_copy_of_a_running_standby_loses_the_seat_and_never_takes_over() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, SHORT);
    cluster.append("1");
    let copy = copy_of(&mut cluster, 1);
    cluster.append("2");
    let mut twin = serve(&copy);
    wait_until("the copy to be out of sync", || view(&twin)["in_sync"] == json!(["a"]));
    twin.wait_for_finding("error", &["another copy of b", &address(&cluster[1])]);
    cluster[1].wait_for_finding("note", &["another copy of b", &address(&twin)]);
    cluster.append("3");
    assert!(holds_the_seat(&cluster[1], 1));

    // A restart gives the copy the seat, since nobody else holds it now, but not the place in the
    // in-sync set.
    cluster[0].kill();
    cluster[1].kill();
    twin.kill();
    twin.start(&[]);
    twin.wait_for_finding("error", &["is not in sync, so it cannot take over"]);
    twin.stop();

    cluster[1].start(&[]);
    cluster[0].start(&[]);
    assert_eq!(cluster.read_at(1), "1\n2\n3\n");
}

#[test]
fn a_standby_that_was_replaced_by_its_copy_while_it_was_frozen_is_out_of_sync() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    let copy = copy_of(&mut cluster, 1);
    cluster.append("1");
    cluster[1].signal(Signal::STOP);
    let twin = serve(&copy);
    cluster.append("2");
    cluster[0].kill();
    cluster[1].signal(Signal::CONT);
    cluster[1].wait_for_finding("error", &["is not in sync, so it cannot take over"]);
    twin.wait_for_finding("error", &["another copy of b"]);

    cluster[0].start(&[]);
    assert_eq!(cluster.read_at(1), "1\n2\n");
}

#[test]
fn a_copy_that_finds_its_own_name_renewing_the_lease_stands_aside() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, SHORT);
    let copy = copy_of(&mut cluster, 1);
    cluster.append("1");
    hand_over(&cluster[0], "b");
    let twin = serve(&copy);
    twin.wait_for_finding("error", &["another copy of b", &address(&cluster[1])]);
    wait_until("the copy to be out of sync", || view(&twin)["in_sync"] == json!(["a"]));
    cluster.append("2");
    assert!(holds_the_seat(&cluster[1], 1));
    assert_eq!(cluster.read_at(0), "1\n2\n");
}
