//! The rules of the example ledger, as an `Apply`.
//!
//! Each record moves some amount of an item in or out. The stream's state holds each item's
//! balance, and a delta (one atomic write of some records) that would take one below zero is
//! rejected. The rules depend only on the delta and the state, so the server that orders the stream
//! and every server that copies it compute the same balances.

use std::error::Error;

use serde::Deserialize;
use tidepost_replicator::{Apply, State, StoredDelta};

/// The ledger's rules. All state is in the stream, so this has none of its own.
pub(crate) struct Stock;

/// One record of the ledger.
#[derive(Deserialize)]
struct Movement {
    item: String,
    /// The amount that comes in, or if negative goes out.
    change: i64,
}

impl Apply for Stock {
    /// The records of a delta stand or fall together, so a transfer is never half made.
    fn apply(&self, delta: &StoredDelta, state: &mut State<'_>) -> Result<(), Box<dyn Error>> {
        for record in delta.records.split()? {
            let Movement { item, change } = serde_json::from_slice(record)?;
            if item.len() > State::KEY_BYTES {
                return Err("the item's name is too long".into());
            }
            let balance: u64 =
                state.get(&item).map_or(Ok(0), |stored| serde_json::from_slice(&stored))?;
            match balance.checked_add_signed(change) {
                Some(0) => state.delete(&item),
                Some(left) => state.put(&item, left.to_string()),
                None => {
                    return Err(format!(
                        "there are {balance} of {item}, which cannot change by {change}"
                    )
                    .into());
                }
            }
        }
        Ok(())
    }
}
