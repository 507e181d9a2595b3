//! Tells one *origin*, a server where writes (deltas) were submitted, which of them this host has
//! trimmed or deleted, so that it erases the copies that it keeps.
//!
//! The store lists what each origin is owed. This file reads that list a page at a time, and
//! deletes what the origin confirms. The caller carries the pages, over a link or as an
//! announcement through relays. A newer page replaces an older one, and a confirmation repeats the
//! page that it is for, so either may come twice or late.

use std::time::Duration;

use tidepost_queues::{HostTables, Result, Store};
use tidepost_wire::{Erasure, ServerName, limits};

/// The pause between two looks at the list, so that a stream which is trimmed all the time costs
/// its origins one step in each pause.
const PAUSE: Duration = Duration::from_secs(1);

/// The most erasures that are kept for an origin whose release cannot erase, in case it is upgraded.
const UNTOLD_ERASURES: usize = 64;

/// The progress of telling one origin. It is only in memory.
#[derive(Default)]
pub(crate) struct ErasureSender {
    /// The page begins after this erasure, or at the start of the list.
    after: Option<Erasure>,
    /// The page that was last given out.
    page: Vec<Erasure>,
    /// The store's count of erasures at the last look, or `None` if a look is needed in any case.
    noted: Option<u64>,
    /// The earliest time for the next look, on the monotonic clock.
    next_at: Duration,
    /// Whether a look is waiting for `next_at`.
    is_waiting: bool,
}

impl ErasureSender {
    /// The page to send, if it differs from the last. It is empty once nothing is owed.
    pub(crate) fn next_page(
        &mut self,
        store: &Store,
        origin: &ServerName,
        now: Duration,
    ) -> Result<Option<Vec<Erasure>>> {
        let has_news = self.noted != Some(store.erasures_noted());
        self.is_waiting = has_news && now < self.next_at;
        if !has_news || self.is_waiting {
            return Ok(None);
        }
        self.noted = Some(store.erasures_noted());
        let mut page = store.owed_erasures(origin, self.after.as_ref(), limits::PAGE_MARKS)?;
        if page.is_empty() && self.after.take().is_some() {
            page = store.owed_erasures(origin, None, limits::PAGE_MARKS)?;
        }
        if page == self.page {
            return Ok(None);
        }
        self.next_at = now + PAUSE;
        self.page.clone_from(&page);
        Ok(Some(page))
    }

    /// Keeps the list short for an origin that cannot be told, and so will never confirm.
    pub(crate) fn drop_excess(
        &mut self,
        tables: &mut HostTables,
        origin: &ServerName,
    ) -> Result<()> {
        if self.noted.replace(tables.erasures_noted()) != self.noted {
            let owed = tables.owed_erasures(origin, None, UNTOLD_ERASURES + limits::PAGE_MARKS)?;
            tables.clear_erasures(origin, owed.get(UNTOLD_ERASURES..).unwrap_or_default())?;
        }
        Ok(())
    }

    /// Takes the origin's confirmation of a page.
    pub(crate) fn confirmed(
        &mut self,
        tables: &mut HostTables,
        origin: &ServerName,
        done: &[Erasure],
    ) -> Result<()> {
        tables.clear_erasures(origin, done)?;
        self.noted = None;
        // The next page follows a full one at once, so that no part of a long list is starved.
        let is_full = done.len() == limits::PAGE_MARKS;
        self.after = done.last().filter(|_| is_full).cloned();
        if is_full {
            self.hurry();
        }
        Ok(())
    }

    /// Ends the pause, because the next page may be the last for a long time.
    pub(crate) fn hurry(&mut self) {
        self.next_at = Duration::ZERO;
    }

    /// When [`Self::next_page`] next has something to do, on the monotonic clock.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.is_waiting.then_some(self.next_at)
    }
}
