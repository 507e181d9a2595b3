//! Serves HTTP within limits, so that slow or idle clients can neither use up the server nor shut its operator out.
//!
//! The limit is on requests in progress, and a listener keeps a few more connections than that. So when it is full,
//! some connection is only waiting for a request, and the one that has waited longest gives way to a newcomer.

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

/// The connections beyond the limit on requests: a quarter as many again, within these bounds.
const LEAST_SPARE: usize = 4;
const MOST_SPARE: usize = 256;
/// A connection gives way only once it has waited this long, so a burst of newcomers cannot close each other unheard.
const GRACE: Duration = Duration::from_millis(100);
/// How often a full listener looks for a connection that can give way.
const EVICTION_POLL: Duration = Duration::from_millis(10);

/// What answers the requests.
pub(crate) type Handler = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, Response> + Send + Sync>;

pub(crate) fn handler_of(router: Router) -> Handler {
    Arc::new(move |request| router.clone().oneshot(request).map(IntoResponse::into_response).boxed())
}

#[derive(Clone)]
pub(crate) struct Http {
    pub(crate) handler: Handler,
    /// The most requests in progress. Beyond it, a request gets `503` unless it is exempt.
    pub(crate) requests: usize,
    /// Whether a request is served beyond the limit. No stranger must be able to make such a request last.
    pub(crate) is_exempt: fn(&Request<Body>) -> bool,
    pub(crate) certificate: Option<Certificate>,
    pub(crate) observer: Observer,
    /// Once it is true, requests that have begun are finished and no others are taken.
    pub(crate) stop: watch::Receiver<bool>,
}

/// What the connections of one listener have in common.
struct Shared {
    http: Http,
    request_permits: Arc<Semaphore>,
    /// What is left of [`PAUSED_BYTES`].
    paused_memory: Arc<Semaphore>,
}

impl Shared {
    fn new(http: Http) -> Arc<Self> {
        let request_permits = Arc::new(Semaphore::new(http.requests));
        Arc::new(Self { http, request_permits, paused_memory: Arc::new(Semaphore::new(PAUSED_BYTES)) })
    }
}

impl Http {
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
                        // Out of descriptors, most likely. Connections that end will free some.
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

    fn forget(&mut self, ended: Result<(Id, ()), JoinError>) {
        let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
        self.activities.remove(&id);
        debug_assert_eq!(self.activities.len(), self.tasks.len());
    }

    /// Returns once fewer than `capacity` are open. Meanwhile, further newcomers wait in the socket's backlog.
    async fn shrink_below(&mut self, capacity: usize) {
        while self.tasks.len() >= capacity {
            self.evict_longest_waiting();
            if let Ok(Some(ended)) = timeout(EVICTION_POLL, self.tasks.join_next_with_id()).await {
                self.forget(ended);
            }
        }
    }

    fn evict_longest_waiting(&self) {
        let waiting =
            self.activities.values().filter_map(|(activity, task)| Some((activity.waiting_since()?, activity, task)));
        if let Some((since, activity, task)) = waiting.min_by_key(|(since, ..)| *since)
            && since.elapsed() >= GRACE
            && activity.try_evict()
        {
            task.abort();
        }
    }
}
