//! Property tests of `Role`, the state of a leader election that is folded from the records of a
//! log.
//!
//! A role is a named lock, with a roster of members and a lease. The tests build random logs in
//! memory. The order of the records must not matter. The newest *page* (one append, which restates
//! the whole role) must say all that the earlier ones did. A member's *rank*, its turn to claim the
//! lease, must follow the order of registration.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use tidepost_replicator::Role;
use tidepost_wire::{
    ClusterState, DiskId, Lease, MemberName, RoleChange, RoleName, RoleRecord, RosterEntry, Tenure,
};

/// How many names the random records use. The member with this number is in none of them.
const MEMBERS: u8 = 5;

fn ours() -> RoleName {
    "ours".parse().unwrap()
}

fn member(n: u8) -> MemberName {
    format!("m{n}").parse().unwrap()
}

fn any_member() -> impl Strategy<Value = MemberName> {
    (0..MEMBERS).prop_map(member)
}

fn lease_of(holder: MemberName, run: u64) -> Lease {
    Lease { holder, tenure: Tenure { epoch: 1, run }, millis: 1000 }
}

fn joins(name: MemberName) -> RoleChange {
    RoleChange::Member { name, entry: Some(RosterEntry::default()) }
}

fn any_change() -> impl Strategy<Value = RoleChange> {
    let entry = (0..3u64).prop_map(|seat| RosterEntry { seat, ..RosterEntry::default() });
    let lease = (any_member(), any::<u64>()).prop_map(|(holder, run)| lease_of(holder, run));
    let charter = (any_member(), any::<u64>()).prop_map(|(name, disk)| ClusterState {
        key: "key".into(),
        in_sync: [(name, DiskId(disk))].into(),
        successor: None,
        forced_at: 0,
        has_untold_loss: false,
        landmarks: Vec::new(),
        needs_new_key: false,
        former_keys: Vec::new(),
    });
    prop_oneof![
        4 => (any_member(), option::weighted(0.75, entry)).prop_map(|(name, entry)| RoleChange::Member { name, entry }),
        2 => option::weighted(0.75, lease).prop_map(RoleChange::Lease),
        1 => charter.prop_map(RoleChange::Charter),
    ]
}

/// Random records of one role. The positions are few, so that some records share one.
fn any_records(role: RoleName) -> impl Strategy<Value = Vec<RoleRecord>> {
    let record = move |(position, change)| RoleRecord { role: role.clone(), position, change };
    vec((1..20u64, any_change()).prop_map(record), 0..40)
}

fn any_role() -> impl Strategy<Value = Role> {
    any_records(ours()).prop_map(|records| Role::fold(ours(), records))
}

/// The model: the roster, lease and charter that result from taking the changes one by one, in
/// order.
fn replayed(changes: &[RoleChange]) -> (Vec<MemberName>, Option<Lease>, Option<ClusterState>) {
    let mut roster = Vec::new();
    let mut lease = None;
    let mut charter = None;
    for change in changes.iter().cloned() {
        match change {
            RoleChange::Member { name, entry } => {
                roster.retain(|listed| *listed != name);
                roster.extend(entry.map(|_| name));
            }
            RoleChange::Lease(new) => lease = new,
            RoleChange::Charter(new) => charter = Some(new),
        }
    }
    (roster, lease, charter)
}

fn standbys(role: &Role) -> Vec<MemberName> {
    role.roster().into_iter().filter(|name| Some(*name) != role.holder()).cloned().collect()
}

proptest! {
    #[test]
    fn neither_order_nor_repeats_matter(
        (records, again) in any_records(ours()).prop_flat_map(|records| {
            (Just(records.clone()), Just([&records[..], &records[..records.len() / 2]].concat()).prop_shuffle())
        }),
    ) {
        prop_assert_eq!(Role::fold(ours(), records), Role::fold(ours(), again));
    }

    #[test]
    fn other_roles_are_ignored(records in any_records(ours()), foreign in any_records("theirs".parse().unwrap())) {
        prop_assert_eq!(Role::fold(ours(), [foreign, records.clone()].concat()), Role::fold(ours(), records));
    }

    #[test]
    fn a_page_gives_the_role_back_through_json(role in any_role(), position in 0..40u64) {
        let role = role.advanced_to(position);
        let page = serde_json::from_str(&serde_json::to_string(&role.page()).unwrap()).unwrap();
        prop_assert_eq!(Role::of_page(ours(), page), role);
    }

    #[test]
    fn the_newest_page_says_what_all_pages_say(changes in vec(any_change(), 1..40)) {
        let mut role = Role::fold(ours(), []);
        let mut all = Vec::new();
        for change in changes {
            role = role.amended([change]);
            all.extend(role.page().records);
        }
        prop_assert_eq!(Role::fold(ours(), all), Role::of_page(ours(), role.page()));
    }

    #[test]
    fn the_highest_position_wins_and_the_roster_is_in_order_of_registration(changes in vec(any_change(), 0..40)) {
        let records = (1..).zip(changes.clone()).map(|(position, change)| RoleRecord { role: ours(), position, change });
        let role = Role::fold(ours(), records.collect::<Vec<_>>().into_iter().rev());
        let found = (role.roster().into_iter().cloned().collect(), role.lease().cloned(), role.charter().cloned());
        prop_assert_eq!(found, replayed(&changes));
        prop_assert_eq!(role.position(), changes.len() as u64);
    }

    #[test]
    fn a_rank_is_the_place_in_the_roster_without_the_holder(role in any_role()) {
        for (place, standby) in standbys(&role).iter().enumerate() {
            prop_assert_eq!(role.rank(standby), Some(place));
        }
    }

    #[test]
    fn the_holder_and_the_first_standby_both_have_rank_0(role in any_role(), holder in any_member()) {
        let role = role.amended([joins(member(MEMBERS)), RoleChange::Lease(Some(lease_of(holder.clone(), 1)))]);
        prop_assert_eq!((role.rank(&holder), role.rank(&standbys(&role)[0])), (Some(0), Some(0)));
    }

    #[test]
    fn a_stranger_has_no_rank(role in any_role()) {
        prop_assert_eq!(role.rank(&member(MEMBERS)), None);
    }

    #[test]
    fn a_tombstone_takes_a_member_out_and_those_behind_it_move_up(role in any_role(), name in any_member()) {
        prop_assume!(role.holder() != Some(&name));
        let after = role.amended([RoleChange::Member { name: name.clone(), entry: None }]);
        prop_assert!(after.has_removed(&name) && after.entry(&name).is_none() && after.rank(&name).is_none());
        for other in standbys(&after) {
            let was_behind = role.rank(&name).is_some_and(|rank| Some(rank) < role.rank(&other));
            prop_assert_eq!(after.rank(&other).map(|rank| rank + usize::from(was_behind)), role.rank(&other));
        }
        let back = after.amended([joins(name.clone())]);
        prop_assert_eq!(back.rank(&name), Some(standbys(&after).len()));
    }

    #[test]
    fn a_tombstone_clears_the_lease_and_the_holder_takes_its_old_place(role in any_role()) {
        let after = role.amended([RoleChange::Lease(None)]);
        prop_assert_eq!((after.holder(), after.lease_position()), (None, role.next_position()));
        for (place, name) in role.roster().into_iter().enumerate() {
            prop_assert_eq!(after.rank(name), Some(place));
        }
    }

    #[test]
    fn the_holder_stays_until_the_lease_is_written_again(role in any_role(), changes in vec(any_change(), 0..20)) {
        let others = changes.into_iter().filter(|change| !matches!(change, RoleChange::Lease(_)));
        let after = others.fold(role.clone(), |role, change| role.amended([change]));
        prop_assert_eq!((after.lease(), after.lease_position()), (role.lease(), role.lease_position()));
    }
}

#[test]
fn a_page_repeats_only_the_newest_tombstones() {
    let leave = |role: Role, n| role.amended([RoleChange::Member { name: member(n), entry: None }]);
    let role = (1..=200).fold(Role::fold(ours(), []).amended([joins(member(0))]), leave);
    assert_eq!(role.page().records.len(), 1 + 64);
    assert!(role.has_removed(&member(200)) && !role.has_removed(&member(1)));
    assert_eq!(role.roster(), [&member(0)]);
}
