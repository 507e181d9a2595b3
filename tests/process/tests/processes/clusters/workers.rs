//! A test of an application's role (a lease that one worker holds at a time) that is kept by a
//! cluster of real servers. The worker must keep its role through a failover of that cluster.

use rustix::process::Signal;
use tidepost_tests::process::Running;

use super::{Cluster, SHORT, Witness};

#[test]
fn a_worker_keeps_its_role_and_its_epoch_through_a_failover_and_can_still_release_it() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, SHORT);
    let worker = |name| {
        let command = ["sh", "-c", "echo $TIDEPOST_EPOCH; exec sleep 1000"];
        let run = ["role", "run", "job", "--member", name, "--lease", "1h", "--"];
        Running::start(cluster[2].command(&[&run[..], &command].concat()))
    };
    let one = worker("one");
    let epoch: u64 = one.line().parse().unwrap();
    let two = worker("two");
    two.wait_for_message("stands by");

    cluster[0].kill();
    let next = cluster.coordinator();
    let role = cluster[next].json(&["role", "show", "job"]);
    assert_eq!((role["holder"].as_str(), role["epoch"].as_u64()), (Some("one"), Some(epoch)));
    one.signal(Signal::TERM);
    assert!(two.line().parse::<u64>().unwrap() > epoch);
}
