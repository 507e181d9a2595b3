//! The end of the soak test. Once the faults and the writers have stopped, every queue must drain
//! unaided, and every copy of a stream must hold each acknowledged record once and in order.

use serde_json::json;
use tidepost_tests::process::{Server, wait_for_ok};

use super::audit::{Ledger, audit};
use super::federation::{Federation, NORTH, Process, SITES, STREAMS};
use crate::clusters::{NAMES, view};

/// Waits without doing anything, since every queue has to drain with no new traffic and no
/// operator.
pub(super) fn wait_until_drained(federation: &mut Federation) {
    wait_for_ok(|| {
        federation.assert_alive();
        for site in SITES {
            let status = federation[federation.serving(site)].status();
            assert_eq!(
                (&status["dead_letters_made"], &status["broken_streams"]),
                (&json!(0), &json!([])),
                "{status}"
            );
            let is_drained =
                status["peers"].as_array().unwrap().iter().all(|peer| peer["drained"] == true);
            if !is_drained || status["inbound"] != 0 || status["relay_deltas"] != 0 {
                return Err(format!("{} has not drained: {status:#}", status["name"]));
            }
        }
        for stream in STREAMS {
            let versions = stream
                .copies
                .iter()
                .map(|site| federation[federation.serving(site)].version(stream.name));
            let versions: Vec<_> = versions.collect();
            if versions.iter().any(|version| *version != versions[0]) {
                return Err(format!("the copies of {} are at {versions:?}", stream.name));
            }
        }
        Ok(())
    });
}

/// Stops the members once each has applied everything, so that each one's own copy can be read. A
/// running standby would pass every command on.
fn stop_north(federation: &mut Federation) {
    federation.north.wait_for_in_sync(&NAMES[..NORTH.len()]);
    let head = view(&federation[federation.serving(NORTH)])["head"].as_u64().unwrap();
    for member in NORTH {
        wait_for_ok(|| {
            let view = view(&federation[*member]);
            if view["applied"].as_u64() >= Some(head) {
                Ok(())
            } else {
                Err(format!("it lacks entry {head}: {view}"))
            }
        });
    }
    NORTH.iter().for_each(|member| federation[*member].stop());
}

pub(super) fn check_every_copy(federation: &mut Federation, ledgers: &[Ledger]) {
    stop_north(federation);
    let hash = |server: &Server, stream| -> String {
        serde_json::from_value(server.stream(stream)["hash"].take()).unwrap()
    };
    for stream in STREAMS {
        let ledgers: Vec<_> =
            ledgers.iter().filter(|ledger| ledger.stream == stream.name).collect();
        let (copies, at_host) =
            (stream.copies.concat(), hash(&federation[stream.copies[0][0]], stream.name));
        for process in &copies {
            let place = format!("{} at {}", stream.name, process.name());
            let flaws = audit(&federation[*process].ok(&["read", stream.name]), &ledgers);
            assert!(
                flaws.is_empty(),
                "{place} has {} flaws, first {:?}",
                flaws.len(),
                &flaws[..flaws.len().min(20)]
            );
            assert_eq!(hash(&federation[*process], stream.name), at_host, "the hash of {place}");
        }
        let records: usize = ledgers.iter().map(|ledger| ledger.paddings.len()).sum();
        println!(
            "{} has its {records} records, once each and in order, in all {} copies",
            stream.name,
            copies.len()
        );
    }
    federation.assert_alive();
    for process in Process::all() {
        let server = &federation[process];
        server.ok(&["verify"]);
        assert_eq!(server.json(&["queue", "list"]), json!([]), "at {}", process.name());
        assert!(!server.log().contains("panicked"), "{} has panicked", process.name());
    }
}
