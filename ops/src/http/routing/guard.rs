//! The two ways into the API of a server that is not in a cluster.
//!
//! [`Guard`] serves the network: every request passes through `admission`, which checks its token.
//! [`trusted`] checks nothing, and must only be called in the process of a command that has opened
//! a stopped server's data itself, where the directory's permissions have already decided who may
//! use the data.

use std::sync::{Arc, PoisonError, RwLock};

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use futures_util::FutureExt;
use tower::ServiceExt;

use super::bearer::Bearer;
use super::{admission, routes};
use crate::config::token;
use crate::http::listener::Handler;
use crate::http::request::access::{Access, AdminHashSource};
use crate::http::state::server::Server;

/// The routes for a command that has opened the data itself, and so may do everything.
pub(crate) fn trusted(server: Arc<Server>) -> Router {
    routes::router(server).layer(Extension(Access::Everything))
}

/// The API as the network sees it, on a server that is not in a cluster.
pub(crate) struct Guard {
    server: Arc<Server>,
    /// The hash of the admin token that is valid now.
    admin: RwLock<blake3::Hash>,
    router: Router,
}

impl Guard {
    pub(crate) fn new(server: Arc<Server>, admin_token: &str) -> Arc<Self> {
        Arc::new(Self {
            router: routes::router(server.clone()),
            server,
            admin: token::hash(admin_token).into(),
        })
    }

    /// Replaces the admin token. Live reads and uploads under the old one are refused at their next
    /// check.
    pub(crate) fn replace_admin_token(&self, admin_token: &str) {
        *self.admin.write().unwrap_or_else(PoisonError::into_inner) = token::hash(admin_token);
    }

    /// The function that a listener calls for each request.
    pub(crate) fn handler(self: Arc<Self>) -> Handler {
        Arc::new(move |request| Box::pin(self.clone().answer(request)))
    }

    async fn answer(self: Arc<Self>, request: Request) -> Response {
        let route = |mut request: Request, bearer: Bearer| {
            request.extensions_mut().insert(bearer.access(&self.server, self.clone()));
            self.router.clone().oneshot(request).map(IntoResponse::into_response)
        };
        admission::answer(self.server.config(), self.admin(), &self.server.observer, request, route)
            .await
    }
}

impl AdminHashSource for Guard {
    fn admin(&self) -> blake3::Hash {
        *self.admin.read().unwrap_or_else(PoisonError::into_inner)
    }
}
