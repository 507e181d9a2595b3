//! Lets a `tidepost cluster` command work on a directory whose server is stopped. That may be a
//! single server, or a member, which is one of the machines of a cluster.
//!
//! Only one process may have a directory's data open. These functions take the lock that ensures
//! this, and wait their turn if another command has it. They never take it from a server that runs.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::POLL;
use crate::base::home::{Home, Lock};
use crate::client::{Client, LOCK_TIMEOUT};
use crate::cluster::{Member, MemberOpening};
use crate::config::Config;

/// The lock on the directory's data, or `None` if a server runs there.
pub(super) async fn lock_if_stopped(home: &Home) -> Result<Option<Lock>> {
    home.check_exists()?;
    let began = Instant::now();
    // While `_queued` holds its lock, whichever command has the data open sees that another is
    // waiting for it.
    let mut _queued = None;
    // Only a running server publishes its addresses.
    while home.addresses().is_none() {
        if let Some(lock) = home.try_lock()? {
            return Ok(Some(lock));
        }
        let dir = home.dir.display();
        ensure!(
            began.elapsed() < LOCK_TIMEOUT,
            "another tidepost command has {dir} open; wait for it"
        );
        _queued = Some(home.signal_waiting()?);
        tokio::time::sleep(POLL).await;
    }
    Ok(None)
}

/// Opens the client's member in this process, unless it runs or is reached by a URL. Opened like
/// this it reads the role log, which says who leads the cluster, and never tries to lead. The
/// caller must stop it again.
pub(super) async fn open_if_stopped(client: &Client) -> Result<Option<Arc<Member>>> {
    let Some(home) = client.home() else { return Ok(None) };
    let Some(lock) = lock_if_stopped(home).await? else { return Ok(None) };
    let opening = MemberOpening {
        home: home.clone(),
        lock: lock.into(),
        config: Config::load(home, &[])?,
        overrides: Vec::new(),
        listening: None,
        observer: Arc::new(|_| {}),
    };
    Ok(Some(Member::open(opening).await?))
}
