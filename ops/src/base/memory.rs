//! The allocator, and giving its free memory back to the system.

use std::convert::Infallible;
use std::time::Duration;

/// Requests and payloads are made on one thread and freed on another, which the system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RELEASE_EVERY: Duration = Duration::from_secs(1);

/// mimalloc releases memory that has been free for some seconds, but looks for it only when it is next used for a
/// large block. So a server that falls quiet after a burst would keep its peak for ever.
pub(crate) async fn keep_releasing() -> Infallible {
    loop {
        tokio::time::sleep(RELEASE_EVERY).await;
        // Not by force, which would also release what a busy server is about to use again.
        mimalloc::collect(false);
    }
}
