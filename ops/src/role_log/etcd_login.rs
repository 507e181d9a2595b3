//! Logging in to an etcd that has users, through its JSON gateway.
//!
//! A user's name and password are exchanged for a token, which every member of etcd accepts. etcd
//! ends a token when it has been idle for some minutes, and may when users or roles change. The
//! request that finds this out logs in again.
//!
//! etcd does not always say so. Its default kind of token holds a position in etcd's own log, and a
//! request waits until the log has reached that. A restore from a snapshot starts the log again, so
//! a request with an older token may never be answered. A token is therefore also given up when a
//! request with it gets no answer from any member.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Deserialize;
use serde_json::{Value, json};

/// A user of etcd.
pub struct User {
    pub name: String,
    pub password: String,
}

/// The answer to a login.
#[derive(Deserialize)]
pub(super) struct Authenticated {
    token: String,
}

/// A user with its present token.
pub(super) struct Login {
    user: User,
    token: Mutex<Option<String>>,
}

/// Gives up the token with which a request began when this is dropped, unless the request was
/// answered. A caller that stops waiting just drops the request.
pub(super) struct TokenTrial<'a> {
    login: &'a Login,
    token: Option<String>,
}

impl TokenTrial<'_> {
    /// Keeps the token, since the request has been answered.
    pub(super) fn pass(mut self) {
        self.token = None;
    }
}

impl Drop for TokenTrial<'_> {
    fn drop(&mut self) {
        self.login.slot().take_if(|token| Some(&*token) == self.token.as_ref());
    }
}

impl Login {
    pub(super) fn new(user: User) -> Self {
        Self { user, token: Mutex::default() }
    }

    fn slot(&self) -> MutexGuard<'_, Option<String>> {
        self.token.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn token(&self) -> Option<String> {
        self.slot().clone()
    }

    /// Puts the present token on trial for the length of one request.
    pub(super) fn begin_trial(&self) -> TokenTrial<'_> {
        TokenTrial { login: self, token: self.token() }
    }

    /// The body of a request for a new token.
    pub(super) fn request(&self) -> Value {
        json!({ "name": self.user.name, "password": self.user.password })
    }

    /// Keeps the token of an answer, and returns it.
    pub(super) fn accept(&self, Authenticated { token }: Authenticated) -> String {
        self.slot().insert(token).clone()
    }
}

/// Whether etcd's error says that the token has ended. The request has then changed nothing.
pub(super) fn has_token_ended(message: &str) -> bool {
    message.contains("invalid auth token") || message.contains("revision of auth store is old")
}

/// The remedy for one of etcd's errors, if it is about users.
pub(super) fn remedy(message: &str) -> Option<&'static str> {
    const REMEDIES: [(&str, &str); 5] = [
        (
            "user name is empty",
            "it has users, so set cluster.roles_user and cluster.roles_password_file",
        ),
        ("invalid user ID or password", "check cluster.roles_user and cluster.roles_password_file"),
        ("authentication is not enabled", "it has no users, so leave out cluster.roles_user"),
        (
            "permission denied",
            "set cluster.roles_user to a user that has the key, by `etcdctl role grant-permission \
             ROLE readwrite KEY`",
        ),
        (
            "CommonName",
            "its gateway takes no user from a certificate, so use one with no common name, and set \
             cluster.roles_user",
        ),
    ];
    REMEDIES.iter().find(|(words, _)| message.contains(words)).map(|(_, remedy)| *remedy)
}
