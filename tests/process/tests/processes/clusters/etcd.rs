//! Real clusters whose role log, the record of who holds the lease, is in a real etcd. They must
//! outlast the loss of the coordinator (the leader), etcd's own upkeep and its restore from a
//! snapshot, and work with its users and client certificates. `.ci/etcd` runs these tests.

use serde_json::json;
use tidepost_tests::process::{Authority, Etcd, wait_until};

use super::failover::lose_the_coordinator_in_mid_flow;
use super::realigning::{assert_the_member_behind_gives_way, lose_all_in_sync};
use super::{Cluster, LONG, NOTES, Roles, SHORT, view};
use crate::init;

fn roles_in(etcd: &Etcd) -> Roles {
    Roles { url: etcd.url("north"), ..Roles::default() }
}

#[test]
#[ignore = "needs etcd"]
fn a_document_survives_the_loss_of_the_coordinator_and_of_one_member_of_etcd() {
    let mut etcd = Etcd::start();
    lose_the_coordinator_in_mid_flow(&roles_in(&etcd), || etcd.kill(0));
}

#[test]
#[ignore = "needs etcd"]
fn a_steady_cluster_adds_no_revision_to_etcd() {
    let etcd = Etcd::start();
    let cluster = Cluster::of(3, &roles_in(&etcd), LONG);
    cluster.append("1");
    // A read that finds nothing lasts for half a lease. A busy machine may delay a heartbeat enough
    // for one renewal, so this waits for a period with none.
    wait_until("half a lease with no revision", || {
        let before = etcd.revision();
        cluster[0].get(&format!("/v1/records/{NOTES}?after=1&wait=6s"));
        etcd.revision() == before
    });
}

#[test]
#[ignore = "needs etcd"]
fn a_cluster_uses_an_etcd_with_users_and_client_certificates_while_it_elects_and_compacts() {
    let authority = Authority::new("etcd");
    let mut etcd = Etcd::start_for_certified_clients(&authority);
    etcd.require_user("tide", "a password", "north");
    let first = init("north");
    let (certificate, key) = authority.certify(None);
    let mut roles = Roles { ca: Some(first.file("ca.pem", authority.pem())), ..roles_in(&etcd) };
    roles.init(&first, &[]).expect(1, "client certificate");
    roles.flags = vec![
        format!("--roles-cert={}", first.file("client.pem", certificate)),
        format!("--roles-key={}", first.file("client.key", key)),
    ];
    roles.init(&first, &[]).expect(1, "set cluster.roles_user");
    roles.flags.extend([
        "--roles-user=tide".into(),
        format!("--roles-password-file={}", first.file("password", "another\n")),
    ]);
    roles.init(&first, &[]).expect(1, "check cluster.roles_user and cluster.roles_password_file");
    first.file("password", "a password\n");

    let mut cluster = Cluster::from(first, 3, &roles, SHORT);
    cluster.append("1");
    for member in &cluster.members {
        assert!(member.find_in_files("a password").is_empty());
    }
    etcd.compact();
    etcd.kill(etcd.leader());
    cluster.append("2");

    cluster.wait_for_in_sync(&["a", "b", "c"]);
    let lost = cluster.coordinator();
    cluster[lost].kill();
    cluster.append("3");
    etcd.compact();
    cluster[lost].start(&[]);
    cluster.wait_for_in_sync(&["a", "b", "c"]);
    assert_eq!(cluster.read_at(lost), "1\n2\n3\n");
    assert!(view(&cluster[lost])["role_log_error"].is_null());
}

#[test]
#[ignore = "needs etcd"]
fn after_etcd_is_restored_from_a_snapshot_the_member_that_was_behind_gives_way() {
    let mut etcd = Etcd::start();
    let cluster = Cluster::of(3, &roles_in(&etcd), LONG);
    let snapshot = etcd.save_snapshot();
    let mut cluster = lose_all_in_sync(cluster, |_| ());
    etcd.restore(&snapshot);
    assert_the_member_behind_gives_way(&mut cluster);
}

#[test]
#[ignore = "needs etcd"]
fn running_members_log_in_again_to_an_etcd_that_is_restored_from_a_snapshot() {
    let mut etcd = Etcd::start();
    // A token holds the position in etcd's own log at which it was made, and a restore starts that
    // log again. These writes put the members' tokens far beyond its new end.
    for _ in 0..200 {
        etcd.call("kv/put", json!({ "key": "AQ==" }));
    }
    etcd.require_user("tide", "secret", "north");
    let first = init("north");
    let password = format!("--roles-password-file={}", first.file("password", "secret"));
    let roles = Roles { flags: vec!["--roles-user=tide".into(), password], ..roles_in(&etcd) };
    let mut cluster = Cluster::from(first, 3, &roles, SHORT);
    cluster.append("1");
    etcd.restore(&etcd.save_snapshot());

    let lost = cluster.coordinator();
    cluster[lost].kill();
    cluster.append("2");
    assert_eq!(cluster.read_at(cluster.coordinator()), "1\n2\n");
}
