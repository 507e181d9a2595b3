//! `tidepost backup` and `tidepost restore`.

mod restore;
mod save;
mod site;

use std::path::Path;

pub(super) use self::restore::run as restore;
pub(super) use self::save::run as save;

const HOLDS: &str = "the key, the configuration, the tokens, the queues and all history";

fn is_standard(file: &Path) -> bool {
    file == Path::new("-")
}
