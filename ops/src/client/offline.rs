//! A stopped server's data, while a command has it open.
//!
//! A command may block between its requests for any time, on its input or its output. So a task of its own closes the
//! data when another process waits for it, and the command's next request looks for the server anew.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::http::{Request, Response, StatusCode};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tower::ServiceExt;

use super::{Download, POLL};
use crate::base::home::Home;
use crate::http::state::server::Server;

/// A command that has had the data open for this long lets in whoever waits for it.
const TURN: Duration = Duration::from_millis(500);

pub(super) struct Opened {
    home: Home,
    since: Instant,
    /// Locked from the start of a request to the end of its answer.
    state: Arc<Mutex<State>>,
}

enum State {
    Open(Arc<Server>, Router),
    /// With the result of closing it, until the command has been told of that.
    Closed(Result<()>),
}

impl State {
    async fn close(&mut self) {
        if let Self::Open(server, _) = self {
            let stopped = server.node.stop().await;
            *self = Self::Closed(stopped.map_err(Into::into));
        }
    }
}

/// The right to make one request, during which the data stays open.
pub(super) struct Turn(OwnedMutexGuard<State>);

impl Opened {
    /// Gives the first turn too, so that a command always gets a request done for an opening.
    pub(super) async fn new(server: Arc<Server>) -> (Self, Turn) {
        let home = server.home.clone();
        let state = Arc::new(Mutex::new(State::Open(server.clone(), crate::http::routing::auth::trusted(server))));
        let turn = Turn(state.clone().lock_owned().await);
        tokio::spawn(close_when_wanted(home.clone(), Arc::downgrade(&state)));
        (Self { home, since: Instant::now(), state }, turn)
    }

    /// `None` if the data has been closed for another process, which has then had its chance to open it.
    pub(super) async fn turn(&self) -> Option<Turn> {
        let mut state = self.state.clone().lock_owned().await;
        if self.since.elapsed() > TURN && self.home.is_wanted() {
            state.close().await;
        }
        if matches!(*state, State::Open(..)) {
            return Some(Turn(state));
        }
        let began = Instant::now();
        while self.home.is_wanted() && began.elapsed() < TURN {
            tokio::time::sleep(POLL).await;
        }
        None
    }

    pub(super) async fn close(self) -> Result<()> {
        let mut state = self.state.lock().await;
        state.close().await;
        match std::mem::replace(&mut *state, State::Closed(Ok(()))) {
            State::Closed(result) => result,
            State::Open(..) => unreachable!("it has just been closed"),
        }
    }
}

impl Turn {
    pub(super) async fn ask(self, request: Request<Body>) -> Result<Response<Download>> {
        let State::Open(server, router) = &*self.0 else { unreachable!("a turn is given only while the data is open") };
        let (head, body) = router.clone().oneshot(request).await?.into_parts();
        if head.status == StatusCode::SERVICE_UNAVAILABLE {
            server.node.stop().await?;
        }
        let body = body.into_data_stream().err_into().inspect(move |_| {
            let _lasts_as_long_as_the_answer = &self;
        });
        Ok(Response::from_parts(head, body.boxed()))
    }
}

async fn close_when_wanted(home: Home, state: Weak<Mutex<State>>) {
    loop {
        tokio::time::sleep(TURN).await;
        let Some(state) = state.upgrade() else { return };
        if home.is_wanted() {
            return state.lock().await.close().await;
        }
    }
}
