//! Serves HTTP/1.1 on a socket, within limits, so that slow or idle clients can neither use up the
//! server nor shut its operator out. It knows nothing of routes or tokens: it calls a [`Handler`].
//!
//! This file accepts connections. `connection` serves one, `activity` tracks what it is doing and
//! when it times out, and `tls` loads the certificate.
//!
//! The limit is on requests in progress, and a listener keeps a few more connections than that. So
//! when it is full, some connection is only waiting for a request, and the one that has waited
//! longest is closed (evicted) to make room for a new one. A connection with a request in progress
//! is never evicted.

mod activity;
mod connection;
#[cfg(test)]
mod tests;
pub(crate) mod tls;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tidepost_replicator::Observer;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{AbortHandle, Id, JoinError, JoinSet};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use self::activity::{Activity, PAUSED_BYTES};
use self::connection::Connection;
use self::tls::Certificate;

/// The fewest connections beyond the limit on requests. Normally there are a quarter as many again.
const LEAST_SPARE: usize = 4;
/// The most connections beyond the limit on requests.
const MOST_SPARE: usize = 256;
/// A connection is evicted only once it has waited this long, so that a burst of new connections
/// cannot close each other before any has sent its request.
const GRACE: Duration = Duration::from_millis(100);
/// How often a full listener looks for a connection to evict.
const EVICTION_POLL: Duration = Duration::from_millis(10);

/// The function that answers each request.
pub(crate) type Handler = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, Response> + Send + Sync>;

/// A handler that gives every request to `router`.
pub(crate) fn handler_of(router: Router) -> Handler {
    Arc::new(move |request| {
        router.clone().oneshot(request).map(IntoResponse::into_response).boxed()
    })
}

/// The settings of one listener.
#[derive(Clone)]
pub(crate) struct Http {
    pub(crate) handler: Handler,
    /// The most requests in progress. Beyond it, a request gets `503` unless it is exempt.
    pub(crate) requests: usize,
    /// Whether a request is served beyond the limit. A client without a token must not be able to
    /// make such a request last.
    pub(crate) is_exempt: fn(&Request<Body>) -> bool,
    /// With a certificate, the listener speaks only TLS.
    pub(crate) certificate: Option<Certificate>,
    /// Where refusals go to be logged and counted.
    pub(crate) observer: Observer,
    /// Once this is true, requests that have begun are finished and no others are taken.
    pub(crate) stop: watch::Receiver<bool>,
}

/// What the connections of one listener have in common.
struct Shared {
    http: Http,
    /// What is left of [`Http::requests`].
    request_permits: Arc<Semaphore>,
    /// What is left of [`PAUSED_BYTES`].
    paused_memory: Arc<Semaphore>,
}

impl Shared {
    fn new(http: Http) -> Arc<Self> {
        let request_permits = Arc::new(Semaphore::new(http.requests));
        Arc::new(Self {
            http,
            request_permits,
            paused_memory: Arc::new(Semaphore::new(PAUSED_BYTES)),
        })
    }
}

impl Http {
    /// Accepts connections until told to stop, and returns once all of them have ended.
    pub(crate) async fn serve(self, listener: TcpListener) {
        let capacity = self.requests + (self.requests / 4).clamp(LEAST_SPARE, MOST_SPARE);
        let mut stop = self.stop.clone();
        let shared = Shared::new(self);
        let mut open = OpenConnections::default();
        let accepting = async {
            loop {
                tokio::select! {
                    biased;
                    Some(ended) = open.tasks.join_next_with_id() => open.forget(ended),
                    accepted = listener.accept() => match accepted {
                        Ok((socket, _)) => {
                            open.shrink_below(capacity).await;
                            open.spawn(socket, shared.clone());
                        }
                        // The process has most likely run out of descriptors. Connections that end
                        // will free some.
                        Err(_) => sleep(Duration::from_millis(100)).await,
                    },
                }
            }
        };
        tokio::select! {
            _ = stop.changed() => {}
            () = accepting => {}
        }
        drop(listener);
        while open.tasks.join_next().await.is_some() {}
    }
}

/// The tasks of one listener's connections.
#[derive(Default)]
struct OpenConnections {
    tasks: JoinSet<()>,
    /// One entry for each of `tasks`.
    activities: HashMap<Id, (Activity, AbortHandle)>,
}

impl OpenConnections {
    fn spawn(&mut self, socket: TcpStream, shared: Arc<Shared>) {
        let activity = Activity::new();
        let task = self.tasks.spawn(Connection::new(shared, activity.clone()).serve(socket));
        self.activities.insert(task.id(), (activity, task));
    }

    /// Removes the entry of a task that has ended, whether it returned, panicked or was evicted.
    fn forget(&mut self, ended: Result<(Id, ()), JoinError>) {
        let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
        self.activities.remove(&id);
        debug_assert_eq!(self.activities.len(), self.tasks.len(), "each task has one activity");
    }

    /// Returns once fewer than `capacity` connections are open. Meanwhile new ones wait in the
    /// socket's backlog.
    async fn shrink_below(&mut self, capacity: usize) {
        while self.tasks.len() >= capacity {
            self.evict_longest_waiting();
            if let Ok(Some(ended)) = timeout(EVICTION_POLL, self.tasks.join_next_with_id()).await {
                self.forget(ended);
            }
        }
    }

    fn evict_longest_waiting(&self) {
        let waiting = self
            .activities
            .values()
            .filter_map(|(activity, task)| Some((activity.waiting_since()?, activity, task)));
        if let Some((since, activity, task)) = waiting.min_by_key(|(since, ..)| *since)
            && since.elapsed() >= GRACE
            && activity.try_evict()
        {
            task.abort();
        }
    }
}
