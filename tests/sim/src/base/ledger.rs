//! The example ledger, on the servers of a simulation.

#[path = "../../../../replicator/examples/ledger/stock.rs"]
mod stock;

use std::sync::Arc;

use tidepost_replicator::{Applies, Apply, State, StoredDelta, Submission};
use tidepost_wire::{ContentType, Records};

/// The item on which the ledger panics, after it has written.
pub const GLASS: &str = "glass";

struct Fragile;

impl Apply for Fragile {
    fn apply(&self, delta: &StoredDelta, state: &mut State<'_>) -> Result<(), Box<dyn std::error::Error>> {
        stock::Stock.apply(delta, state)?;
        if state.get(GLASS).is_some() {
            // A panic that prints nothing.
            std::panic::resume_unwind(Box::new("it broke"));
        }
        Ok(())
    }
}

/// What every server runs with at first.
pub fn with_stock() -> Applies {
    stock_as(Fragile)
}

/// Other rules under the ledger's name.
pub fn stock_as(rules: impl Apply + 'static) -> Applies {
    Applies::from([("stock".parse().unwrap(), Arc::new(rules) as Arc<dyn Apply>)])
}

pub fn create_ledger(stream: &str) -> Submission {
    Submission::create(stream.parse().unwrap(), ContentType::json(), Some("stock".parse().unwrap()))
}

/// One delta of these changes. `serial` tells it from others.
pub fn movements(stream: &str, serial: usize, changes: &[(&str, i64)]) -> Submission {
    let records: Vec<_> = changes
        .iter()
        .map(|(item, change)| serde_json::json!({ "item": item, "change": change, "serial": serial }))
        .collect();
    let records = Records::json(serde_json::to_vec(&records).unwrap().into()).unwrap();
    Submission::append(stream.parse().unwrap(), ContentType::json(), records)
}
