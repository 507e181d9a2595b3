//! Decides whether a start goes on when acknowledged transactions are missing from the log.
//!
//! A server that has peers goes on by itself, because it can take the missing data back from them.
//! Any other, and one that cannot tell how much is missing, needs the operator's consent.

use std::fs;
use std::path::Path;

use crate::base::error::{Result, StoreError};
use crate::base::filesystem::sync;
use crate::system::files::failed;

/// The file that is the operator's consent. It counts for one start.
const ACCEPT_LOSS: &str = "accept-loss";

/// What decides how a data directory that has lost something is opened. The default refuses every
/// rollback.
#[derive(Debug, Clone, Copy, Default)]
pub struct Opening {
    /// Whether the directory was made before. If it must then be made anew, that goes on record as
    /// a loss.
    pub was_made: bool,
    /// Whether the directory is opened to serve. Only then can a rollback go on record.
    pub serves: bool,
    /// Whether there is a peer to repair a rollback from.
    pub has_peers: bool,
}

impl Opening {
    /// Fails, with the operator's options, unless the start may go on although `file` lacks some of
    /// the `reached` transactions. `wiped` says what became of it if it is gone as a whole.
    pub(super) fn permit(
        self,
        data: &Path,
        file: &str,
        reached: u64,
        wiped: Option<&'static str>,
    ) -> Result<()> {
        let consent = data.join(ACCEPT_LOSS);
        let would_serve = consent.exists() || (self.has_peers && wiped.is_none());
        if would_serve && self.serves {
            return Ok(());
        }
        let remedy = if would_serve {
            "start `tidepost serve`, which keeps the evidence and takes what is missing from the \
             peers; or `tidepost restore` a backup into a fresh directory"
                .into()
        } else {
            format!(
                "`tidepost restore` a backup into a fresh directory; or move {} aside and let the \
                 peers, if there are any, refill it; or, to go on with what is left, create the \
                 file {} and start `tidepost serve`",
                data.display(),
                consent.display()
            )
        };
        let file = file.to_owned();
        Err(match wiped {
            Some(how) => StoreError::Wiped { file, how, remedy },
            None => StoreError::RolledBack { file, reached, remedy },
        })
    }

    /// Removes the operator's consent, once a server has started.
    pub(super) fn use_up_consent(self, data: &Path) -> Result<()> {
        let consent = data.join(ACCEPT_LOSS);
        if self.serves && consent.exists() {
            fs::remove_file(&consent)
                .and_then(|()| sync(data))
                .map_err(failed("remove", &consent))?;
        }
        Ok(())
    }
}
