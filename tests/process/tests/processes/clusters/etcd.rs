//! A failover of a real cluster whose role log, the record of who holds the lease, is in a real
//! etcd. A document must survive the loss of the coordinator (the leader) and of one member of
//! etcd. `.ci/etcd` runs this test.

use tidepost_tests::process::Etcd;

use super::Roles;
use super::failover::lose_the_coordinator_in_mid_flow;

#[test]
#[ignore = "needs etcd"]
fn a_document_survives_the_loss_of_the_coordinator_and_of_one_member_of_etcd() {
    let mut etcd = Etcd::start();
    lose_the_coordinator_in_mid_flow(
        &Roles { url: etcd.url("north"), token: String::new() },
        || etcd.kill(0),
    );
}
