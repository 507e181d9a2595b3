//! The query parameters that choose queued deltas (writes), for listing, dropping or requeuing
//! them.
//!
//! [`Filter`] turns them into the replicator's `Selection` and fetches one page. The position
//! between pages is a cursor that the client carries, so the server keeps nothing. `as_of`,
//! `dead_since` and `dead_until` fix the set at the time of an earlier status, so that a command
//! acts only on what it has shown its user. A dead letter is a delta that did not commit, and is
//! kept for an operator.

use data_encoding::BASE64URL_NOPAD;
use serde::Deserialize;
use tidepost_replicator::{Queue, QueueCursor, QueuedDelta, Selection};
use tidepost_wire::{ServerName, decode, encode};
use utoipa::IntoParams;

use crate::http::request::parts;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::pattern::StreamPattern;
use crate::schema::{Page, QueueState, timestamp_of};

/// The parameters of all routes that choose deltas. A delta must pass every one that is given.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct Filter {
    /// The `next` of the page before.
    after: Option<String>,
    /// Only the deltas that are going to this server, or came from it.
    #[param(value_type = Option<String>)]
    peer: Option<ServerName>,
    /// Only the streams that match this pattern, which may end in `@HOST`.
    #[param(value_type = Option<String>)]
    stream: Option<StreamPattern>,
    /// Only this queue.
    #[param(inline)]
    state: Option<QueueState>,
    /// Only dead letters.
    #[serde(default)]
    dead: bool,
    /// Only the deltas of at least this age, such as `1h`.
    older_than: Option<String>,
    /// The `time` of an earlier status. Ages are taken as of then, and later deltas are left out.
    #[param(value_type = Option<String>)]
    as_of: Option<jiff::Timestamp>,
    /// The `dead_letters_made` of an earlier status. Dead letters made before it are left out.
    #[serde(default)]
    dead_since: u64,
    /// The `dead_letters_made` of an earlier status. Dead letters made after it are left out.
    dead_until: Option<u64>,
    /// Only the dead letters that no drain has reported.
    #[serde(default)]
    unreported: bool,
}

impl Filter {
    /// The next page of the chosen deltas. `among` restricts the queues further, if it is given.
    pub(super) async fn page(
        &self,
        server: &Server,
        among: Option<&[Queue]>,
    ) -> Result<Page<QueuedDelta>, Problem> {
        let mut selection = Selection::default();
        selection.peer = self.peer.clone();
        selection.dead_made = self.dead_since..self.dead_until.unwrap_or(u64::MAX);
        // Only the first page checks the name. Dropping a former peer's last deltas makes its name
        // unknown, and that must not fail the pages that follow.
        if let Some(peer) = self.peer.as_ref().filter(|_| self.after.is_none()) {
            check_is_known(server, peer).await?;
        }
        selection.min_age = parts::duration("older_than", self.older_than.as_deref())?;
        selection.only_unreported = self.unreported;
        selection.as_of = self.as_of.map(timestamp_of);
        selection.queues.retain(|queue| {
            among.is_none_or(|among| among.contains(queue))
                && self.state.is_none_or(|state| state == (*queue).into())
                && (!(self.dead || self.unreported) || *queue == Queue::Dead)
        });
        (selection.pattern, selection.host) =
            self.stream.clone().unwrap_or_else(StreamPattern::all).into_parts();
        let (items, next) = server.node.list_queues(&selection, self.cursor()?).await?;
        Ok(Page { items, next: next.map(|cursor| BASE64URL_NOPAD.encode(&encode(&cursor))) })
    }

    fn cursor(&self) -> Result<Option<QueueCursor>, Problem> {
        let parse = |after: &String| {
            let cursor =
                BASE64URL_NOPAD.decode(after.as_bytes()).ok().and_then(|bytes| decode(&bytes).ok());
            cursor.ok_or_else(|| Problem::bad_request("after is not the `next` of an earlier page"))
        };
        self.after.as_ref().map(parse).transpose()
    }
}

/// Refuses a name that is not this server, a peer, or a server that a queue mentions. A misspelt
/// name must not pass for a peer with empty queues.
pub(super) async fn check_is_known(server: &Server, name: &ServerName) -> Result<(), Problem> {
    let status = server.node.status().await?;
    let peers = status
        .peers
        .iter()
        .map(|peer| &peer.name)
        .chain(status.former_peers.iter().map(|peer| &peer.name));
    let mut names =
        peers.chain(status.dead.iter().map(|dead| &dead.host)).chain(status.inbound_from.keys());
    // While the data cannot be opened the status may lack names, so no name is refused.
    let is_known = *name == status.name || !status.is_current || names.any(|known| known == name);
    if is_known { Ok(()) } else { Err(Problem::not_a_peer(name)) }
}
