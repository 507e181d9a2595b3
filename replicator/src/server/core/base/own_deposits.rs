//! This server's record of revocations as its peers are to keep it: one encrypted *deposit* for each
//! page. They are made when the record changes, so that each link only has to compare their tags.

use std::collections::BTreeMap;

use tidepost_wire::Deposit;

/// The deposits of all pages.
#[derive(Default)]
pub(crate) struct OwnDeposits {
    pages: BTreeMap<u8, Deposit>,
    version: u64,
}

impl OwnDeposits {
    pub(crate) fn get(&self, page: u8) -> Deposit {
        self.pages.get(&page).cloned().unwrap_or_default()
    }

    pub(crate) fn set(&mut self, page: u8, deposit: Deposit) {
        if deposit != self.get(page) {
            self.pages.insert(page, deposit);
            self.version += 1;
        }
    }

    /// A number that rises whenever a deposit changes.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }
}
