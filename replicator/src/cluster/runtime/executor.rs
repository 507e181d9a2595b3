//! The threads on which a cluster member's timers, connections and calls to the role log run.
//!
//! They are the member's own. On the program's threads, requests that take long to parse would hold
//! up the heartbeats and the renewals of the lease, and the other members would take that for a
//! failure.

use tidepost_queues::StoreError;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle, Runtime};

/// One thread may be decoding a large entry, and the other then keeps the timers.
const THREADS: usize = 2;

/// A tokio runtime that may be dropped on any thread, also on one of its own.
pub(super) struct Executor(Option<Runtime>);

impl Executor {
    pub(super) fn start() -> Result<Self, StoreError> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(THREADS).thread_name("member").enable_all();
        let runtime = builder.build().map_err(|error| StoreError::io("start a thread", error))?;
        Ok(Self(Some(runtime)))
    }

    pub(super) fn handle(&self) -> &Handle {
        self.0.as_ref().expect("the runtime is taken only when it is dropped").handle()
    }

    /// Moves a listener here from the runtime that made it.
    pub(super) fn adopt(&self, listener: TcpListener) -> Result<TcpListener, StoreError> {
        let _context = self.handle().enter();
        let adopted = listener.into_std().and_then(TcpListener::from_std);
        adopted.map_err(|error| StoreError::io("listen for the other members", error))
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
