//! `tidepost queue`.

mod amend;
mod drain;
mod look;

use anyhow::Result;
use tidepost_replicator::Mode;

use self::amend::Verb;
use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::cli::args::{Discarding, Filter, QueueCommand};
use crate::client::Client;
use crate::schema::Paused;

pub(super) async fn run(client: &mut Client, command: QueueCommand, json: bool) -> Result<()> {
    match command {
        QueueCommand::List { filter, limit } => look::list(client, &filter, limit.map(Into::into), json).await,
        QueueCommand::Show { id, payload } => look::show(client, id, payload, json).await,
        QueueCommand::Shape { filter, by_stream } => look::shape(client, &filter, by_stream, json).await,
        QueueCommand::Drop { chosen, discarding } => amend::run(client, Verb::Drop, chosen, discarding, json).await,
        QueueCommand::Requeue { chosen, force, dry_run } => {
            amend::run(client, Verb::Requeue { force }, chosen, Discarding { dry_run, yes: true }, json).await
        }
        QueueCommand::Pause => set_paused(client, true, json).await,
        QueueCommand::Resume => set_paused(client, false, json).await,
        QueueCommand::Drain(options) => drain::run(client, options, json).await,
    }
}

/// The filter as part of a query. Each of its pairs ends in `&`.
fn query(Filter { peer, stream, dead, state, older_than }: &Filter) -> String {
    let pairs = [
        peer.as_ref().map(|peer| format!("peer={peer}&")),
        stream.as_ref().map(|pattern| format!("stream={}&", escaped(pattern))),
        dead.then(|| "dead=true&".into()),
        state.map(|state| format!("state={}&", state.word())),
        older_than.map(|age| format!("older_than={}ms&", age.as_millis())),
    ];
    pairs.into_iter().flatten().collect()
}

async fn set_paused(client: &mut Client, paused: bool, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let answer: Paused = client.post(if paused { "/v1/admin/queue/pause" } else { "/v1/admin/queue/resume" }).await?;
    match paused {
        _ if json => output::json(&answer)?,
        true => tell!("paused: deltas are still queued and acked, and none is applied until `tidepost queue resume`"),
        false => tell!("resumed"),
    }
    Ok(())
}
