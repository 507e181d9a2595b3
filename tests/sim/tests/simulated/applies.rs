//! Simulator tests of `Apply`, an application's own rules that judge each write and commit their
//! state with it, on the example stock ledger. They cover power cuts, rules that panic, and servers
//! that lack the rules. After every write to a disk, its balances must be the sum of the records
//! that it has applied.

use std::collections::BTreeMap;
use std::error::Error;

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Applies, Apply, Event, State, Step, StoredDelta, Submission};
use tidepost_sim::{
    GLASS, PathState, Sim, append, change, create_ledger, movements, stock_as, with_stock,
};
use tidepost_wire::{Change, ContentType, Outcome, Rejection};

use crate::{SECOND, count, dead_letters, outcome, pair};

const LEDGER: &str = "stock@north";

fn with_ledger(seed: u64) -> Sim {
    let mut sim = pair(seed);
    outcome(&mut sim, "south", create_ledger(LEDGER));
    sim
}

fn balances(version: u64, balances: &[(&str, i64)]) -> (u64, BTreeMap<String, i64>) {
    (version, balances.iter().map(|(item, balance)| (item.to_string(), *balance)).collect())
}

fn restart(sim: &mut Sim, server: &str, applies: Applies) {
    sim.kill(server);
    sim.set_applies(server, applies);
    sim.start(server);
}

#[test]
fn the_balances_are_right_at_host_and_follower_after_a_power_cut_at_every_step() {
    use Step::*;
    let at_the_host = [Admitted, Applied, Sent, HostCommitted].map(|step| ("north", step));
    let at_the_follower = [Queued, Held, Tentative, FollowerCommitted].map(|step| ("south", step));
    for (server, step) in at_the_host.into_iter().chain(at_the_follower) {
        for (seed, victim) in (0..10).zip(["north", "south"].into_iter().cycle()) {
            let mut sim = with_ledger(seed);
            sim.power_cut_after(server, step, victim);
            let deltas: [&[_]; 4] = [
                &[("rope", 10), ("lamp", 2)],
                &[("rope", -1), ("lamp", -3)],
                &[("rope", -4)],
                &[("lamp", -2)],
            ];
            sim.submit_all(
                "south",
                deltas.iter().enumerate().map(|(n, changes)| movements(LEDGER, n, changes)),
            );
            sim.run_until("the power cut", |sim| !sim.is_running(victim));
            sim.heal_and_settle();
            assert_eq!(
                ["north", "south"].map(|server| sim.balances(server, LEDGER)),
                [(); 2].map(|()| balances(4, &[("rope", 6)]))
            );
            let reason = "there are 2 of lamp, which cannot change by -3";
            assert_eq!(dead_letters(&sim, "south"), [Rejection::Declined(reason.into())]);
        }
    }
}

#[test]
fn a_panic_keeps_the_delta_as_a_dead_letter_and_stops_nothing() {
    let mut sim = with_ledger(1);
    let breaks = movements(LEDGER, 1, &[("rope", 5), (GLASS, 1)]);
    sim.power_cut_after("north", Step::Applied, "north");
    sim.submit_all(
        "south",
        [breaks, append("notes@north", "a"), movements(LEDGER, 2, &[("rope", 1)])],
    );
    sim.run_until("the power cut", |sim| !sim.is_running("north"));
    sim.heal_and_settle();
    assert_eq!(dead_letters(&sim, "south"), [Rejection::ApplyFailed]);
    assert_eq!(sim.balances("south", LEDGER), balances(1, &[("rope", 1)]));
    assert_eq!(sim.committed("south", "notes@north"), ["a"]);
    assert!(
        count(
            &sim,
            "north",
            |event| matches!(event, Event::ApplyFailed { cause, .. } if cause.contains("it broke"))
        ) > 0
    );
}

#[test]
fn a_follower_with_no_apply_keeps_the_records_and_catches_up_once_it_has_one() {
    let mut sim = with_ledger(1);
    outcome(&mut sim, "south", movements(LEDGER, 0, &[("lamp", 1)]));
    restart(&mut sim, "south", Applies::new());
    sim.submit_all("north", (1..=10_000).map(|n| movements(LEDGER, n, &[("rope", 1)])));
    sim.heal_and_settle();
    assert_eq!(
        (sim.version("south", LEDGER), sim.balances("south", LEDGER)),
        (10_001, balances(1, &[("lamp", 1)]))
    );

    restart(&mut sim, "south", with_stock());
    sim.submit_all("north", [movements(LEDGER, 0, &[("lamp", -1)])]);
    sim.run_until("a step", |sim| sim.balances("south", LEDGER).0 > 1);
    sim.power_cut("south");
    sim.heal_and_settle();
    assert_eq!(sim.balances("south", LEDGER), balances(10_002, &[("rope", 10_000)]));
}

struct Refuses;

impl Apply for Refuses {
    fn apply(&self, _: &StoredDelta, state: &mut State<'_>) -> Result<(), Box<dyn Error>> {
        state.put("lamp", "9");
        Err("é".repeat(1000).into())
    }
}

#[test]
fn a_follower_whose_apply_disagrees_says_so_once_and_goes_on_copying() {
    let mut sim = with_ledger(1);
    restart(&mut sim, "south", stock_as(Refuses));
    for n in 0..3 {
        outcome(&mut sim, "north", movements(LEDGER, n, &[("rope", 1)]));
        sim.heal_and_settle();
    }
    assert_eq!(
        (sim.version("south", LEDGER), sim.balances("south", LEDGER)),
        (3, balances(0, &[]))
    );
    assert_eq!(count(&sim, "south", |event| matches!(event, Event::ApplyFailed { .. })), 1);
}

struct Hoards;

impl Apply for Hoards {
    fn apply(&self, _: &StoredDelta, state: &mut State<'_>) -> Result<(), Box<dyn Error>> {
        assert_eq!(state.get(vec![0; 100_000]), None);
        (0..300u32).for_each(|n| state.put(n.to_be_bytes(), [0; State::VALUE_BYTES]));
        Ok(())
    }
}

#[test]
fn a_reason_and_the_writes_of_a_delta_have_limits() {
    let mut sim = with_ledger(1);
    for (applies, rejection) in [
        (stock_as(Refuses), Rejection::Declined("é".repeat(128))),
        (stock_as(Hoards), Rejection::ApplyFailed),
    ] {
        restart(&mut sim, "north", applies);
        assert_eq!(
            outcome(&mut sim, "north", movements(LEDGER, 0, &[("rope", 1)])),
            Outcome::Rejected(rejection)
        );
    }
    assert_eq!(sim.balances("north", LEDGER), balances(0, &[]));
}

#[test]
fn what_is_queued_is_judged_by_the_applies_that_it_came_under() {
    let no_apply = Rejection::NoApply("stock".parse().unwrap());
    let mut sim = with_ledger(1);
    sim.input("north", Input::Pause(true));
    sim.submit("north", movements(LEDGER, 1, &[("rope", 1)]));
    restart(&mut sim, "north", Applies::new());
    assert!(sim.has_applies("north"), "a start without it is refused");
    sim.heal_and_settle();

    restart(&mut sim, "north", Applies::new());
    assert_eq!(
        outcome(&mut sim, "north", create_ledger("other@north")),
        Outcome::Rejected(no_apply.clone())
    );
    sim.input("north", Input::Pause(true));
    sim.submit("north", movements(LEDGER, 2, &[("rope", 10)]));
    restart(&mut sim, "north", with_stock());
    sim.submit("north", movements(LEDGER, 3, &[("rope", 100)]));
    sim.heal_and_settle();
    assert_eq!(dead_letters(&sim, "north"), [no_apply]);
    assert_eq!(sim.balances("south", LEDGER), balances(2, &[("rope", 101)]));
}

#[test]
fn a_ledger_that_is_made_again_starts_empty_and_a_forgotten_copy_is_counted_anew() {
    let mut sim = with_ledger(1);
    let items: Vec<_> = (0..1000).map(|n| format!("item {n}")).collect();
    outcome(
        &mut sim,
        "south",
        movements(LEDGER, 0, &items.iter().map(|item| (item.as_str(), 1)).collect::<Vec<_>>()),
    );
    sim.forget("south", LEDGER);
    sim.heal_and_settle();
    assert_eq!(sim.balances("south", LEDGER), sim.balances("north", LEDGER));
    assert!(
        outcome(
            &mut sim,
            "south",
            Submission::create(LEDGER.parse().unwrap(), ContentType::json(), None)
        )
        .is_duplicate()
    );

    sim.submit_all(
        "south",
        [
            change(LEDGER, Change::Delete),
            create_ledger(LEDGER),
            movements(LEDGER, 1, &[("rope", 1)]),
        ],
    );
    sim.run_for(SECOND);
    assert_eq!(sim.balances("south", LEDGER), balances(1, &[("rope", 1)]));
}

#[test]
fn a_follower_works_off_a_long_queue_in_bounded_transactions() {
    let mut sim = with_ledger(1);
    sim.input("south", Input::Pause(true));
    sim.submit_all("north", (0..40_000).map(|n| movements(LEDGER, n, &[("rope", 1)])));
    sim.run_for(10 * SECOND);
    sim.input("south", Input::Pause(false));
    sim.run_until("a commit", |sim| sim.balances("south", LEDGER).0 > 0);
    assert!(sim.balances("south", LEDGER).0 < 20_000);
    sim.heal_and_settle();
    assert_eq!(sim.balances("south", LEDGER), balances(40_000, &[("rope", 40_000)]));
}

#[test]
fn a_followers_balances_catch_up_when_its_host_agrees_with_a_copy_that_a_repair_has_cut() {
    let mut sim = with_ledger(1);
    outcome(&mut sim, "north", movements(LEDGER, 0, &[("rope", 1)]));
    sim.heal_and_settle();
    let copy = sim.snapshot("north");
    outcome(&mut sim, "north", movements(LEDGER, 1, &[("rope", 10)]));
    sim.heal_and_settle();
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &copy);
    sim.start("north");
    outcome(&mut sim, "north", movements(LEDGER, 2, &[("rope", 100)]));
    sim.heal_and_settle();
    sim.repair("north", LEDGER, None).unwrap();
    sim.run_for(60 * SECOND);
    // The repair is not asked for again, so it is the host's word that mends the copy.
    assert!(matches!(sim.repair_step("south", LEDGER, "north"), Some(Reply::Cut(_))));
    sim.heal_and_settle();
    assert_eq!(sim.balances("south", LEDGER), balances(2, &[("rope", 101)]));
}
