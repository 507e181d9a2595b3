//! Converts a data directory of an earlier release before it is opened, and shows how far that has
//! come. An opening would convert it too, but in silence.

use tidepost_queues::{LocalDisk, Opening, StoreError};
use tokio::task::block_in_place;

use crate::base::home::Home;
use crate::base::progress::Progress;

/// Does nothing unless the data has an earlier format. The data must be locked.
pub(crate) fn migrate(home: &Home, opening: Opening) -> Result<(), StoreError> {
    let mut progress = None;
    let mut shown = None;
    let mut show = |bytes_left: u64| {
        let left = bytes_left.div_ceil(1 << 20);
        if shown.replace(left) != Some(left) {
            let progress = progress.get_or_insert_with(|| Progress::new("migrating", "megabyte"));
            progress.show(left, "converting data/ to this release's format");
        }
    };
    block_in_place(|| LocalDisk::migrate(&home.data(), opening, &mut show))
}
