//! Tests of the rules that turn a status into findings (diagnosed problems with remedies). Each
//! test builds a status in memory, with no running server, and changes a few fields.
//!
//! A healthy status must raise nothing, and each fault must get the expected severity and remedies,
//! in order. The server is north, with the peers south and hub. The cluster has the members a and
//! b.

use std::time::Duration;

use tidepost_queues::Loss;
use tidepost_wire::{MemberName, RosterEntry, SecretKey, ServerName, StreamRef, Timestamp};

use super::*;
use crate::api::{
    ClusterStatus, Depth, Health, LinkState, MemberLink, MemberSettings, MemberState, MemberStatus,
    PeerSettings, PeerStatus, Recovering, Settings, Status,
};

const SECOND: Duration = Duration::from_secs(1);

fn name(text: &str) -> ServerName {
    text.parse().unwrap()
}

/// One delta that has waited for `age`.
fn waited(age: Duration) -> Depth {
    Depth { deltas: 1, bytes: 10, oldest: Some(age) }
}

/// A healthy server with links that are up to south, which it dials, and to the relay hub.
struct Server {
    status: Status,
    settings: Settings,
}

impl Server {
    fn new() -> Self {
        let mut status = Status::unknown(name("north"), Timestamp(0));
        status.is_current = true;
        status.outbound_limit_bytes = 1000;
        let mut server = Self { status, settings: Settings::new(name("north")) };
        server.add_peer("south").addresses.push("south.example:7400".into());
        server.add_peer("hub").relay = true;
        server
    }

    fn add_peer(&mut self, peer: &str) -> &mut PeerSettings {
        let key = SecretKey::from_seed([1; 32]).public();
        self.status.peers.push(PeerStatus {
            name: name(peer),
            link: LinkState::Up,
            key,
            claimed_key: None,
            repeated_fault: None,
            repairs: Vec::new(),
            forgotten_keys: Vec::new(),
            live: true,
            heard: None,
            via: Vec::new(),
            is_near: false,
            uncarried: None,
            is_bundled: false,
            relayed: 0,
            relay: Depth::default(),
            down_for: None,
            expect_offline: Duration::ZERO,
            outbound: Depth::default(),
            unsettled: Depth::default(),
            outcome_wait: None,
            kept: Depth::default(),
            is_kept_cut_short: false,
            follower_lag: Depth::default(),
            lag_known: true,
            behind: false,
            drain_per_s: 0.0,
            in_flight: 0,
            window: 0,
            window_bytes: 0,
            ack_delay: None,
            retry_in: None,
            last_error: None,
            full_streams: Vec::new(),
            has_damage: false,
            is_erasing: false,
            lacks: None,
            twins: Vec::new(),
        });
        self.settings.peers.entry(name(peer)).or_insert(PeerSettings::new(key))
    }

    fn south(&mut self) -> &mut PeerStatus {
        &mut self.status.peers[0]
    }

    fn findings(&self) -> Vec<Finding> {
        of_server(&self.status, &self.settings, true)
    }

    /// The severity and the remedies of the one finding that there must be.
    #[track_caller]
    fn advice(&self) -> (Severity, Vec<Remedy>) {
        let [finding] = <[Finding; 1]>::try_from(self.findings()).unwrap();
        (finding.severity, finding.remedies)
    }
}

#[test]
fn a_down_link_is_an_error_only_once_deltas_have_waited_longer_than_is_expected() {
    let mut server = Server::new();
    assert!(server.findings().is_empty());
    let retry =
        vec![Remedy::CheckPeer { peer: name("south") }, Remedy::RetryPeer { peer: name("south") }];
    server.south().link = LinkState::Down;
    server.south().down_for = Some(SECOND);
    server.south().outbound = waited(4 * SECOND);
    assert_eq!(server.advice(), (Severity::Warning, retry.clone()));
    server.south().outbound = waited(5 * SECOND);
    assert_eq!(server.advice(), (Severity::Error, retry));
    server.south().expect_offline = 6 * SECOND;
    assert_eq!(server.advice(), (Severity::Note, vec![Remedy::Wait]));
}

#[test]
fn a_stopped_server_is_told_to_start_and_its_down_links_are_no_fault() {
    let mut server = Server::new();
    server.south().link = LinkState::Down;
    assert!(of_server(&server.status, &server.settings, false).is_empty());
    server.south().outbound = waited(SECOND);
    let found = of_server(&server.status, &server.settings, false);
    assert!(
        matches!(found[..], [Finding { cause: Cause::Stopped { deltas: 1 }, .. }]),
        "{found:?}"
    );
    assert_eq!(found[0].remedies, [Remedy::StartServer, Remedy::Drain]);
}

#[test]
fn a_quota_is_a_warning_from_four_fifths_and_an_error_once_it_is_full() {
    let mut server = Server::new();
    for (bytes, expected) in
        [(799, None), (800, Some(Severity::Warning)), (1000, Some(Severity::Error))]
    {
        server.south().outbound = Depth { bytes, ..waited(SECOND) };
        assert_eq!(server.findings().first().map(|finding| finding.severity), expected);
    }
}

#[test]
fn findings_are_sorted_worst_first() {
    let mut server = Server::new();
    server.status.paused = true;
    server.south().link = LinkState::Held;
    server.status.peers[1].link = LinkState::Refused;
    server.status.health = Health::DiskFull;
    let first_remedies: Vec<_> =
        server.findings().iter().map(|found| found.remedies[0].clone()).collect();
    let send_key = Remedy::SendKey { peer: name("hub"), own_name: name("north") };
    let release = Remedy::ReleasePeer { peer: name("south") };
    assert_eq!(first_remedies, [Remedy::FreeDisk, send_key, Remedy::Resume, release]);
}

#[test]
fn the_advice_for_a_relayed_peer_names_the_first_obstacle_on_its_path() {
    let mut server = Server::new();
    server.south().link = LinkState::Down;
    server.south().via = vec![name("hub")];
    assert!(server.findings().is_empty(), "with nothing waiting, a missing link is no fault");

    server.south().outbound = waited(SECOND);
    let ask_hub = Remedy::AskRelays { relays: vec![name("hub")] };
    assert_eq!(server.advice(), (Severity::Note, vec![Remedy::Wait, ask_hub]));

    server.south().uncarried = Some("orders".parse().unwrap());
    server.south().outbound = waited(3600 * SECOND);
    let remedies = vec![
        Remedy::GrantRead { relay: name("hub"), stream: "orders".parse().unwrap() },
        Remedy::NarrowRead { peer: name("south") },
        Remedy::ExpectOffline { peer: name("south") },
    ];
    assert_eq!(server.advice(), (Severity::Warning, remedies));
}

#[test]
fn a_via_that_names_no_relay_is_reported_with_the_step_that_is_missing() {
    let mut server = Server::new();
    server.add_peer("east").via = vec![name("hub"), name("south"), name("west")];
    let found = unused_relays(&server.settings);
    let first_remedies: Vec<_> = found.iter().map(|finding| finding.remedies[0].clone()).collect();
    let expected =
        [Remedy::MakeRelay { relay: name("south") }, Remedy::AddRelay { relay: name("west") }];
    assert_eq!(first_remedies, expected);
}

#[test]
fn a_broken_copy_is_repaired_from_its_host_with_or_without_a_link() {
    let mut server = Server::new();
    let stream: StreamRef = "orders@south".parse().unwrap();
    server.status.broken = vec![stream.clone()];
    server.status.broken_count = 1;
    assert_eq!(server.advice().1.last(), Some(&Remedy::RepairFromHost { stream: stream.clone() }));
    server.south().link = LinkState::Down;
    server.south().via = vec![name("hub")];
    assert_eq!(server.advice().1.last(), Some(&Remedy::RepairFromHost { stream }));
}

#[test]
fn only_the_first_broken_streams_are_named() {
    let mut server = Server::new();
    server.status.broken = (0..8).map(|n| format!("s{n}@north").parse().unwrap()).collect();
    server.status.broken_count = 8;
    let found = server.findings();
    assert_eq!(found.len(), MAX_NAMED + 1);
    assert!(matches!(found[MAX_NAMED].cause, Cause::MoreBrokenStreams { count: 3 }));
}

#[test]
fn finishing_a_recovery_is_advised_only_while_a_peer_is_awaited() {
    let mut server = Server::new();
    let awaited = vec![name("south")];
    server.status.recovering = Some(Recovering {
        cause: Some(Loss::Missing),
        awaited: awaited.clone(),
        progress: Default::default(),
    });
    let remedies = vec![Remedy::RestoreLinks { peers: awaited }, Remedy::FinishRecovery];
    assert_eq!(server.advice(), (Severity::Error, remedies));
    server.status.recovering =
        Some(Recovering { cause: None, awaited: Vec::new(), progress: Default::default() });
    assert_eq!(server.advice(), (Severity::Warning, vec![Remedy::Wait]));
    // History that has come back is no backlog of a follower's.
    server.south().follower_lag = waited(3600 * SECOND);
    assert_eq!(server.advice(), (Severity::Warning, vec![Remedy::Wait]));
    server.status.recovering = None;
    assert!(matches!(server.findings()[..], [Finding { cause: Cause::NoProgress { .. }, .. }]));
}

fn member(text: &str) -> MemberName {
    text.parse().unwrap()
}

/// The status of the standby a, in a cluster of a and b that are both in sync.
fn cluster() -> ClusterStatus {
    let entry = RosterEntry { seat: 1, address: String::new(), api: String::new() };
    let settings = MemberSettings::new((&name("north")).into(), member("a"), entry.clone());
    let mut status = ClusterStatus::unknown(&settings);
    status.members = ["a", "b"].map(|each| MemberStatus::new(member(each), &entry, true)).into();
    status
}

fn cluster_remedies(status: &ClusterStatus) -> Vec<ClusterRemedy> {
    of_cluster(status, true).into_iter().flat_map(|finding| finding.remedies).collect()
}

#[test]
fn a_recovery_by_force_is_advised_only_to_a_standby_that_cannot_take_over() {
    let mut status = cluster();
    assert_eq!(cluster_remedies(&status), [ClusterRemedy::Wait, ClusterRemedy::AskMembers]);
    status.members[0].in_sync = false;
    let start = ClusterRemedy::StartMembers { members: vec![member("b")] };
    assert_eq!(cluster_remedies(&status), [start, ClusterRemedy::RecoverByForce]);
    assert_eq!(of_cluster(&status, false), [], "a stopped member listens for no coordinator");
}

#[test]
fn removing_a_member_that_writes_wait_for_is_advised_only_while_the_role_log_answers() {
    let mut status = cluster();
    status.state = MemberState::Coordinator;
    status.members[1].link = Some(MemberLink::Down);
    status.waits_for = vec![member("b")];
    let remove = ClusterRemedy::RemoveMember { member: member("b") };
    assert!(of_cluster(&status, true)[0].blocks);
    assert!(cluster_remedies(&status).contains(&remove));
    status.role_log_error = Some("connection refused".into());
    assert!(!cluster_remedies(&status).contains(&remove));
    assert_eq!(cluster_remedies(&status)[0], ClusterRemedy::RestoreRoleLog);
}
