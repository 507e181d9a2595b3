//! The example stock ledger as the application of a simulation, and builders for its writes.
//!
//! The ledger is an `Apply`: an application's rules, which accept or reject each write and commit
//! their state in the same transaction. Each record changes the balance of an item, and no balance
//! may go below zero. Every simulated server starts with it, in a form that panics on one item, to
//! test that a panic leaves no partial state.

#[path = "../../../../replicator/examples/ledger/stock.rs"]
mod stock;

use std::sync::Arc;

use tidepost_replicator::{Applies, Apply, State, StoredDelta, Submission};
use tidepost_wire::{ContentType, Records};

/// The item on which the ledger panics, after it has written.
pub const GLASS: &str = "glass";

/// The ledger's rules, followed by a panic if the state now has [`GLASS`].
struct PanickingStock;

impl Apply for PanickingStock {
    fn apply(
        &self,
        delta: &StoredDelta,
        state: &mut State<'_>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        stock::Stock.apply(delta, state)?;
        if state.get(GLASS).is_some() {
            // A panic that prints nothing.
            std::panic::resume_unwind(Box::new("it broke"));
        }
        Ok(())
    }
}

/// The rules with which every server starts.
pub fn with_stock() -> Applies {
    stock_as(PanickingStock)
}

/// Registers other rules under the ledger's name.
pub fn stock_as(rules: impl Apply + 'static) -> Applies {
    Applies::from([("stock".parse().unwrap(), Arc::new(rules) as Arc<dyn Apply>)])
}

/// A create of a stream that runs the ledger's rules.
pub fn create_ledger(stream: &str) -> Submission {
    Submission::create(stream.parse().unwrap(), ContentType::json(), Some("stock".parse().unwrap()))
}

/// One delta with a record for each of these changes. `serial` makes its bytes differ from those of
/// other deltas.
pub fn movements(stream: &str, serial: usize, changes: &[(&str, i64)]) -> Submission {
    let records: Vec<_> = changes
        .iter()
        .map(|(item, change)| serde_json::json!({ "item": item, "change": change, "serial": serial }))
        .collect();
    let records = Records::json(serde_json::to_vec(&records).unwrap().into()).unwrap();
    Submission::append(stream.parse().unwrap(), ContentType::json(), records)
}
