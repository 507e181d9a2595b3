//! Decides where a [`Client`]'s next request goes: to the coordinator (the serving member) of a
//! cluster that has answered it before, to the URL that the user gave, to the server that runs in
//! the directory, or else to the data in that directory, which this process then locks and opens.
//!
//! A stopped member of a cluster is never opened in place of a coordinator that has answered
//! before, since its copy may be behind.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tidepost_replicator::Mode;

use super::http::{NoAnswer, local_url};
use super::offline::{OfflineServer, Turn, close_server};
use super::{Client, POLL, Target};
use crate::base::home::{Home, Lock};
use crate::config::Config;
use crate::http::state::server::{Opening, Server, bind};

/// How long a command waits for a directory that another command has open.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// Where requests go.
pub(super) enum Connection {
    /// To the API of a running server.
    Http { url: String, token: Option<String> },
    /// To the routes of a stopped server that this process has opened.
    Offline(OfflineServer),
}

/// Another command has the data of the stopped server in this directory open.
#[derive(Debug, thiserror::Error)]
#[error(
    "another tidepost command has {0} open; wait for it, or start the server so that both can use \
     it"
)]
pub(super) struct Locked(String);

impl Client {
    /// Makes sure that there is a connection. If that is to a stopped server, and only then, this
    /// gives a `Turn`, which keeps the data open for one request.
    pub(super) async fn connect(&mut self) -> Result<Option<Turn>> {
        match &self.connection {
            Some(Connection::Http { .. }) => return Ok(None),
            Some(Connection::Offline(server)) => match server.turn().await {
                Some(turn) => return Ok(Some(turn)),
                None => self.release().await?,
            },
            None => self.close_abandoned_opening().await?,
        }
        let (connection, turn) = self.find_server().await?;
        self.connection = Some(connection);
        Ok(turn)
    }

    async fn find_server(&mut self) -> Result<(Connection, Option<Turn>)> {
        if self.follows_coordinator
            && let Some(url) = self.members.find_coordinator(&self.http, None).await
        {
            // The directory's admin token is preferred. If there is none to read, the token that
            // the members last answered is used.
            let own_token = self.home().and_then(|home| home.token().ok());
            let token = own_token.or_else(|| self.members.token.clone());
            return Ok((Connection::Http { url, token }, None));
        }
        match &self.target {
            Target::Url { url, token } => {
                Ok((Connection::Http { url: url.clone(), token: token.clone() }, None))
            }
            Target::Dir(home) => self.find_server_in(&home.clone()).await,
        }
    }

    /// Waits until a server runs in the directory or its data can be opened, whichever is first.
    async fn find_server_in(&mut self, home: &Home) -> Result<(Connection, Option<Turn>)> {
        let dir = home.dir.display();
        if self.members.are_known() && home.addresses().is_none() {
            let why = format!("the member in {dir} has stopped, and no other is the coordinator");
            return Err(NoAnswer(why).into());
        }
        home.check_exists()?;
        let began = Instant::now();
        // While this lock is held, the process that has the data open can see that another one
        // waits for it.
        let mut queued = None;
        while began.elapsed() < LOCK_TIMEOUT {
            if let Some(addresses) = home.addresses() {
                let url = local_url(addresses.commands.unwrap_or(addresses.api));
                return Ok((Connection::Http { url, token: Some(home.token()?) }, None));
            }
            if !self.may_open_data {
                return Err(NoAnswer(format!("the server in {dir} is not running")).into());
            }
            if let Some(lock) = home.try_lock()? {
                drop(queued);
                let (server, turn) =
                    OfflineServer::new(self.open_data(home.clone(), lock).await?).await;
                return Ok((Connection::Offline(server), Some(turn)));
            }
            if !self.waits_for_lock {
                break;
            }
            queued = Some(home.signal_waiting()?);
            tokio::time::sleep(POLL).await;
        }
        Err(Locked(dir.to_string()).into())
    }

    async fn open_data(&mut self, home: Home, lock: Lock) -> Result<Arc<Server>> {
        let config = Config::load(&home, &[])?;
        let listener =
            if self.mode == Mode::Serve { bind("link.listen", config.link_listen)? } else { None };
        let opening =
            Opening { listener, ..Opening::for_command(home, lock.into(), config, self.mode) };
        let opened = self.opening.insert(tokio::spawn(Server::open(opening))).await;
        self.opening = None;
        opened?
    }

    /// Closes the data that an interrupted request had begun to open.
    pub(super) async fn close_abandoned_opening(&mut self) -> Result<()> {
        if let Some(opening) = self.opening.take()
            && let Ok(server) = opening.await?
        {
            close_server(&server).await?;
        }
        Ok(())
    }
}
