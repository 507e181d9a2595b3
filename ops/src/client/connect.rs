//! Finding the server: where it listens while it runs, and otherwise its data, with which commands take turns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tidepost_replicator::Mode;

use super::http::{NoAnswer, local_url};
use super::offline::{Opened, Turn};
use super::{Client, POLL, Target};
use crate::base::home::{Home, Lock};
use crate::config::Config;
use crate::http::state::server::{Opening, Server, bind};

/// How long a command waits for a directory that another command has open.
pub(crate) const LOCK_PATIENCE: Duration = Duration::from_secs(30);

pub(super) enum Route {
    Http { url: String, token: Option<String> },
    Opened(Opened),
}

/// Another command has kept a stopped server's data open for all of [`LOCK_PATIENCE`].
#[derive(Debug, thiserror::Error)]
#[error("another tidepost command has {0} open; wait for it, or start the server so that both can use it")]
pub(super) struct Locked(String);

impl Client {
    /// Makes sure of a route. If that is to a stopped server, it gives the turn for one request.
    pub(super) async fn find_route(&mut self) -> Result<Option<Turn>> {
        match &self.route {
            Some(Route::Http { .. }) => return Ok(None),
            Some(Route::Opened(opened)) => match opened.turn().await {
                Some(turn) => return Ok(Some(turn)),
                None => self.rest().await?,
            },
            None => {}
        }
        let (route, turn) = self.find().await?;
        self.route = Some(route);
        Ok(turn)
    }

    async fn find(&self) -> Result<(Route, Option<Turn>)> {
        if self.follows
            && let Some(url) = self.members.coordinator(&self.http, None).await
        {
            let token = self.home().and_then(|home| home.token().ok()).or_else(|| self.members.token.clone());
            return Ok((Route::Http { url, token }, None));
        }
        let home = match &self.target {
            Target::Url { url, token } => return Ok((Route::Http { url: url.clone(), token: token.clone() }, None)),
            Target::Dir(home) => home,
        };
        if self.members.are_known() && home.addresses().is_none() {
            let dir = home.dir.display();
            return Err(NoAnswer(format!("the member in {dir} has stopped, and no other is the coordinator")).into());
        }
        home.check_exists()?;
        let (began, mut waiting) = (Instant::now(), None);
        while began.elapsed() < LOCK_PATIENCE {
            if let Some(addresses) = home.addresses() {
                let url = local_url(addresses.commands.unwrap_or(addresses.api));
                return Ok((Route::Http { url, token: Some(home.token()?) }, None));
            }
            if !self.may_open {
                return Err(NoAnswer(format!("the server in {} is not running", home.dir.display())).into());
            }
            if let Some(lock) = home.try_lock()? {
                drop(waiting);
                let (opened, turn) = Opened::new(self.open(home.clone(), lock).await?).await;
                return Ok((Route::Opened(opened), Some(turn)));
            }
            if !self.asks_for_turns {
                break;
            }
            waiting = Some(home.queue_up()?);
            tokio::time::sleep(POLL).await;
        }
        Err(Locked(home.dir.display().to_string()).into())
    }

    async fn open(&self, home: Home, lock: Lock) -> Result<Arc<Server>> {
        let (config, mode) = (Config::load(&home, &[])?, self.mode);
        let listener = if mode == Mode::Serve { bind("link.listen", config.link_listen)? } else { None };
        Server::open(Opening { listener, ..Opening::for_command(home, lock.into(), config, mode) }).await
    }
}
