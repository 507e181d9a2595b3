//! Logging in to an etcd that has users, through its JSON gateway.
//!
//! A user's name and password are exchanged for a token, which every member of etcd accepts. etcd
//! ends a token when it has been idle for some minutes, and may when users or roles change. The
//! request that finds this out logs in again.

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
