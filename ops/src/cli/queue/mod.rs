//! `tidepost queue`, which shows and changes the writes that wait on a server's disk.
//!
//! A delta, the unit of one write, goes to its stream's host, the one server that orders it. It is
//! *outbound* until the host acks that it has it on disk, and *unsettled* from then until the host
//! says whether it committed. It is *inbound* at a server that has stored it and not yet committed
//! it. One that was rejected or given up is kept as a *dead letter*.
//!
//! - `list`, `show` and `shape` only report, and `filter` has the flags that choose deltas.
//! - `amend` has `drop` and `requeue`. A sound outbound delta is dropped only if never sent.
//! - `drain` waits until the queues are empty, and `remaining` works out what is left.
//!
//! `pause` and `resume` are in this file. Every subcommand works through the server's API.

mod amend;
mod drain;
mod filter;
mod list;
mod remaining;
mod shape;
mod show;

use anyhow::Result;
use clap::Subcommand;
use tidepost_replicator::Mode;

use self::amend::{DropArgs, RequeueArgs};
use self::drain::DrainArgs;
use self::list::ListArgs;
use self::shape::ShapeArgs;
use self::show::ShowArgs;
use crate::base::output::{self, tell};
use crate::client::Client;
use crate::schema::Paused;

/// The subcommands of `tidepost queue`.
#[derive(Debug, Subcommand)]
pub(super) enum QueueCommand {
    /// List the deltas that are outbound, unsettled, inbound or dead letters
    List(ListArgs),
    /// Show what one queued delta is, why it waits, and what can be done
    Show(ShowArgs),
    /// Count the deltas in each queue by age
    Shape(ShapeArgs),
    /// Discard dead letters, and outbound deltas that were never sent
    Drop(DropArgs),
    /// Submit dead letters again, each as a new delta, in their original order
    Requeue(RequeueArgs),
    /// Stop applying deltas, across restarts too. They are still queued and acked
    Pause,
    /// Start applying deltas again
    Resume,
    /// Wait until nothing is queued. On a stopped server, run the links until then
    Drain(DrainArgs),
}

pub(super) async fn run(client: &mut Client, command: QueueCommand, json: bool) -> Result<()> {
    match command {
        QueueCommand::List(args) => list::run(client, args, json).await,
        QueueCommand::Show(args) => show::run(client, args, json).await,
        QueueCommand::Shape(args) => shape::run(client, args, json).await,
        QueueCommand::Drop(args) => amend::drop_deltas(client, args, json).await,
        QueueCommand::Requeue(args) => amend::requeue(client, args, json).await,
        QueueCommand::Pause => {
            let done = "paused: deltas are still queued and acked, and none is applied until \
                        `tidepost queue resume`";
            change_pause(client, "/v1/admin/queue/pause", done, json).await
        }
        QueueCommand::Resume => {
            change_pause(client, "/v1/admin/queue/resume", "resumed", json).await
        }
        QueueCommand::Drain(args) => drain::run(client, args, json).await,
    }
}

/// Pauses or resumes by a `POST` to `path`, and then says `done`.
async fn change_pause(client: &mut Client, path: &str, done: &str, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let answer: Paused = client.post(path).await?;
    if json {
        return output::json(&answer);
    }
    tell!("{done}");
    Ok(())
}
