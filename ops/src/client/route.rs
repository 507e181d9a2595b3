//! Finding the server: where it listens while it runs, and otherwise its data, with which commands take turns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use axum::Router;
use tidepost_replicator::Mode;

use super::http::{NoAnswer, local_url};
use super::{Client, POLL, Target};
use crate::config::Config;
use crate::home::{Home, Lock};
use crate::server::{Opening, Server, bind};

/// How long a command waits for a directory that another command has open.
pub(crate) const LOCK_PATIENCE: Duration = Duration::from_secs(30);
/// A command that has had the data open for this long lets in whoever waits for it.
const TURN: Duration = Duration::from_millis(500);

pub(super) enum Route {
    Http { url: String, token: Option<String> },
    Opened(Arc<Server>, Router),
}

impl Client {
    pub(super) async fn take_turns(&mut self) -> Result<()> {
        let Some(Route::Opened(server, _)) = self.route.as_ref().filter(|_| self.found_at.elapsed() > TURN) else {
            return Ok(());
        };
        let home = server.home.clone();
        if home.is_wanted() {
            self.rest().await?;
            let began = Instant::now();
            while home.is_wanted() && began.elapsed() < TURN {
                tokio::time::sleep(POLL).await;
            }
        }
        Ok(())
    }

    pub(super) async fn find(&self) -> Result<Route> {
        if self.follows
            && let Some(url) = self.members.coordinator(&self.http, None).await
        {
            let token = self.home().and_then(|home| home.token().ok()).or_else(|| self.members.token.clone());
            return Ok(Route::Http { url, token });
        }
        let home = match &self.target {
            Target::Url { url, token } => return Ok(Route::Http { url: url.clone(), token: token.clone() }),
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
                return Ok(Route::Http { url, token: Some(home.token()?) });
            }
            if !self.may_open {
                return Err(NoAnswer(format!("the server in {} is not running", home.dir.display())).into());
            }
            if let Some(lock) = home.try_lock()? {
                drop(waiting);
                let server = self.open(home.clone(), lock).await?;
                return Ok(Route::Opened(server.clone(), crate::api::trusted(server)));
            }
            if !self.asks_for_turns {
                break;
            }
            waiting = Some(home.queue_up()?);
            tokio::time::sleep(POLL).await;
        }
        bail!(
            "another tidepost command has {} open; wait for it, or start the server so that both can use it",
            home.dir.display()
        )
    }

    async fn open(&self, home: Home, lock: Lock) -> Result<Arc<Server>> {
        let (config, mode) = (Config::load(&home.config, &[])?, self.mode);
        let listener = if mode == Mode::Serve { bind("link.listen", config.link_listen).await? } else { None };
        Server::open(Opening { listener, ..Opening::for_command(home, lock.into(), config, mode) }).await
    }
}
