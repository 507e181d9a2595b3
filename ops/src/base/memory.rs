//! The program's allocator, and the task with which a server returns free memory to the system.
//!
//! mimalloc releases memory that has been free for some seconds, but looks for it only when it next
//! allocates a large block. Without the task, a server that falls quiet after a burst would keep
//! its peak for ever.

use std::convert::Infallible;
use std::time::Duration;

/// Requests and payloads are allocated on one thread and freed on another, which mimalloc does much
/// faster than the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How often mimalloc is asked to look for memory to release.
const RELEASE_EVERY: Duration = Duration::from_secs(1);

/// Asks mimalloc at intervals to release what has long been free. `tidepost serve` runs this.
pub(crate) async fn keep_releasing() -> Infallible {
    loop {
        tokio::time::sleep(RELEASE_EVERY).await;
        // A forced collection would also release what a busy server is about to use again.
        let force = false;
        mimalloc::collect(force);
    }
}
