//! A stopped server whose data a command has opened, in order to call its routes in this process.
//!
//! Only one process can have the data open, and a command may block between its requests for any
//! time, on its input or its output. So a background task closes the data as soon as another
//! process waits for it, and the command's next request looks for the server anew. The data is
//! never closed during a request: each holds a [`Turn`] until its answer has been read.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::http::{Request, Response, StatusCode};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tower::ServiceExt;

use super::POLL;
use super::call::Download;
use crate::base::home::Home;
use crate::http::routing::guard::trusted;
use crate::http::state::server::Server;

/// How long a command keeps the data open before it yields to a process that waits for it. It then
/// gives that process as long to take the data.
const TIME_SLICE: Duration = Duration::from_millis(500);

/// A stopped server that this process has opened, and may since have closed for another.
pub(super) struct OfflineServer {
    home: Home,
    opened_at: Instant,
    /// Locked from the start of a request to the end of its answer.
    state: Arc<Mutex<State>>,
}

/// Whether the data is still open. Once closed, it stays closed.
enum State {
    Open {
        server: Arc<Server>,
        router: Router,
    },
    /// The result of closing is kept until [`OfflineServer::close`] hands it to the command.
    Closed(Result<()>),
}

impl State {
    async fn close(&mut self) {
        if let Self::Open { server, .. } = self {
            *self = Self::Closed(close_server(server).await);
        }
    }
}

/// Stops a server that a command has opened.
pub(super) async fn close_server(server: &Server) -> Result<()> {
    // The command may have made the node learn a key, and has no background work that would keep
    // it.
    server.keep_keys().await;
    Ok(server.node.stop().await?)
}

/// The right to make one request, during which the data stays open.
pub(super) struct Turn(OwnedMutexGuard<State>);

impl OfflineServer {
    /// Takes over an open server. The first turn comes with it, so that each opening of the data
    /// gets at least one request done, however many processes wait.
    pub(super) async fn new(server: Arc<Server>) -> (Self, Turn) {
        let home = server.home.clone();
        let router = trusted(server.clone());
        let state = Arc::new(Mutex::new(State::Open { server, router }));
        let turn = Turn(state.clone().lock_owned().await);
        tokio::spawn(close_when_wanted(home.clone(), Arc::downgrade(&state)));
        (Self { home, opened_at: Instant::now(), state }, turn)
    }

    /// The turn for the next request. `None` means that the data has been closed for another
    /// process, which has had time to open it.
    pub(super) async fn turn(&self) -> Option<Turn> {
        let mut state = self.state.clone().lock_owned().await;
        if self.opened_at.elapsed() > TIME_SLICE && self.home.has_waiter() {
            state.close().await;
        }
        if matches!(*state, State::Open { .. }) {
            return Some(Turn(state));
        }
        let began = Instant::now();
        while self.home.has_waiter() && began.elapsed() < TIME_SLICE {
            tokio::time::sleep(POLL).await;
        }
        None
    }

    /// Closes the data if it is still open, and fails if closing it failed, now or earlier.
    pub(super) async fn close(self) -> Result<()> {
        let mut state = self.state.lock().await;
        state.close().await;
        match std::mem::replace(&mut *state, State::Closed(Ok(()))) {
            State::Closed(result) => result,
            State::Open { .. } => unreachable!("it has just been closed"),
        }
    }
}

impl Turn {
    /// Calls the routes. The turn lasts until the body of the answer is dropped.
    pub(super) async fn send(self, request: Request<Body>) -> Result<Response<Download>> {
        let State::Open { server, router } = &*self.0 else {
            unreachable!("a turn is given only while the data is open");
        };
        let (head, body) = router.clone().oneshot(request).await?.into_parts();
        if head.status == StatusCode::SERVICE_UNAVAILABLE {
            // If the replicator has failed, stopping it gives the cause, which says more than the
            // answer.
            server.node.stop().await?;
        }
        let body = self.last_as_long_as(body.into_data_stream().err_into());
        Ok(Response::from_parts(head, body.boxed()))
    }

    /// Gives the same items as `body`, from a stream that owns this turn.
    fn last_as_long_as<S: Stream + Unpin>(self, mut body: S) -> impl Stream<Item = S::Item> {
        stream::poll_fn(move |context| {
            let _turn = &self;
            body.poll_next_unpin(context)
        })
    }
}

/// Closes the data once another process waits for it. The task ends early if the server is dropped.
async fn close_when_wanted(home: Home, state: Weak<Mutex<State>>) {
    loop {
        tokio::time::sleep(TIME_SLICE).await;
        let Some(state) = state.upgrade() else { return };
        if home.has_waiter() {
            state.lock().await.close().await;
            return;
        }
    }
}
