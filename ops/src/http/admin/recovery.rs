//! `/v1/admin/repair` and `/v1/admin/recovery/finish`: an operator's decisions about lost or
//! damaged data.
//!
//! A repair replaces a stream's damaged or conflicting history with that of a peer (another server
//! that has the stream), or with `accept_loss` gives the damage up, which leaves a gap: a range of
//! records that is missing for good. A stream with conflicting histories is called broken. A repair
//! verifies the stream before and after, and reports both. A server that may have lost data is
//! recovering, and commits nothing to its own streams until it has compared with every peer;
//! `finish` stops the wait for those that are away.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use tidepost_replicator::{Error, Flaw, Head, LinkState, Node, RepairError, ScrubCursor};
use tidepost_wire::ServerName;
use utoipa::IntoParams;

use super::streams::head_of;
use crate::base::wording::{count, listed};
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Damage, Finished, Gap, Repaired};

/// The most damaged rows that an answer lists. Those beyond it are given up all the same.
const FLAWS_NAMED: usize = 1024;

/// The query of a repair.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RepairParams {
    /// The stream to repair. With `accept_loss` it may be left out, to give up only damaged
    /// receipts and kept deltas.
    stream: Option<String>,
    /// The peer whose history is taken.
    #[param(value_type = Option<String>)]
    from: Option<ServerName>,
    /// In place of `from`: damage becomes a gap, and a broken stream goes on as it is at its host.
    #[serde(default)]
    accept_loss: bool,
    /// Change nothing, and tell what is damaged.
    #[serde(default)]
    dry_run: bool,
}

/// Mend a damaged or broken stream from a peer, or give up what is damaged.
///
/// The stream is verified before and after.
#[utoipa::path(
    post, path = "/v1/admin/repair", operation_id = "repairStream",
    params(RepairParams),
    responses((status = 200, description = "What was found, and what is left", body = Repaired)),
)]
pub(crate) async fn repair(
    State(server): State<Arc<Server>>,
    Params(RepairParams { stream, from, accept_loss, dry_run }): Params<RepairParams>,
) -> Answer<Repaired> {
    if from.is_some() == accept_loss || (from.is_some() && stream.is_none()) {
        return Err(Problem::bad_request("give either stream and from, or accept_loss=true"));
    }
    let mut repaired = Repaired { dry_run, ..Repaired::default() };
    if let Some(stream) = stream {
        let head = head_of(&server, &stream).await?;
        check_source(&server, &head, from.as_ref()).await.map_err(Error::from)?;
        mend(&server.node, head, from, &mut repaired).await?;
    }
    if accept_loss {
        give_up_spares(&server.node, &mut repaired).await?;
    }
    Ok(Json(repaired))
}

/// Checks that the stream can be repaired `from` that peer, or without one. The replicator checks
/// this too, but a dry run, or a stream that needs nothing, must be refused as a real repair would
/// be.
async fn check_source(
    server: &Server,
    head: &Head,
    from: Option<&ServerName>,
) -> Result<(), RepairError> {
    let settings = &server.config().node;
    let peers = server.peers().await;
    let host = &head.stream.host;
    match from {
        Some(peer) if !peers.contains_key(peer) => Err(RepairError::NotAPeer(peer.clone())),
        Some(peer) if *host != settings.name && peer != host => {
            Err(RepairError::NotItsHost(host.clone()))
        }
        None if *host != settings.name && head.broken.is_some() => Err(RepairError::BrokenCopy),
        _ => Ok(()),
    }
}

/// Repairs one stream, unless the report is of a dry run, and fills in the report.
async fn mend(
    node: &Node,
    mut head: Head,
    from: Option<ServerName>,
    report: &mut Repaired,
) -> Result<(), Error> {
    let stream = head.stream.clone();
    let letters = node.status().await?.dead_letters_made;
    let described =
        |faults: &[_]| faults.iter().map(|fault| Damage::of_fault(&stream, fault)).collect();
    let mut faults = node.verify(&head).await?.faults;
    report.found = described(&faults);
    report.was_broken = head.broken.clone();
    // A check lists only so many faults, so the repair is repeated for as long as the first fault
    // moves forward.
    let mut has_work = !report.dry_run && (!faults.is_empty() || head.broken.is_some());
    if has_work {
        let how =
            from.as_ref().map_or("by accepting the loss".into(), |peer| format!("from {peer}"));
        tracing::info!(%stream, "an operator is repairing {stream} {how}");
    }
    while has_work {
        let first = faults.first().map(|fault| fault.from);
        match node.repair(stream.clone(), from.clone(), faults).await {
            Err(Error::Repair(RepairError::Pending(_))) => report.pending = true,
            result => result?,
        }
        let with_tentative = false;
        head = node.head(stream.clone(), with_tentative).await?;
        faults = node.verify(&head).await?.faults;
        let has_moved = faults.first().zip(first).is_some_and(|(fault, first)| fault.from > first);
        has_work = has_moved && !report.pending;
        report.dead_letters = node.status().await?.dead_letters_made.saturating_sub(letters);
    }
    report.left = described(&faults);
    report.gaps = Gap::all_of(&head);
    report.stream = Some(stream.to_string());
    report.version = head.committed.mark.place.version;
    report.broken = head.broken;
    Ok(())
}

/// Discards damaged receipts and kept deltas (writes that have their outcome, and are stored in
/// case the server that orders their stream loses them). No peer can mend these "spares". Damage in
/// a queue is only reported, because its deltas have yet to be delivered.
async fn give_up_spares(node: &Node, report: &mut Repaired) -> Result<(), Error> {
    let mut cursor = Some(ScrubCursor::default());
    let mut named = 0;
    while let Some(from) = cursor {
        let (mut flaws, next) = node.scrub(from).await?;
        for flaw in flaws.iter().take(FLAWS_NAMED - named) {
            report.found.push(flaw.into());
            if report.dry_run || !flaw.is_spare {
                report.left.push(flaw.into());
            }
            named += 1;
        }
        flaws.retain(|flaw: &Flaw| flaw.is_spare);
        if !report.dry_run && !flaws.is_empty() {
            let given_up = count(flaws.len() as u64, "damaged row");
            node.give_up(flaws).await?;
            tracing::info!("an operator gave up {given_up} of receipts or kept deltas");
        }
        cursor = next;
    }
    Ok(())
}

/// The query of `recovery/finish`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct FinishParams {
    /// Change nothing, and tell which peers would no longer be waited for.
    #[serde(default)]
    dry_run: bool,
}

/// End a recovery's wait for the peers that have no link.
///
/// The status tells when the recovery has ended.
#[utoipa::path(
    post, path = "/v1/admin/recovery/finish", operation_id = "finishRecovery",
    params(FinishParams),
    responses((status = 200, description = "Who is no longer waited for", body = Finished)),
)]
pub(crate) async fn finish(
    State(server): State<Arc<Server>>,
    Params(FinishParams { dry_run }): Params<FinishParams>,
) -> Answer<Finished> {
    let status = server.node.status().await?;
    let is_linked = |name: &ServerName| {
        status.peers.iter().any(|peer| {
            peer.name == *name && matches!(peer.link, LinkState::Up | LinkState::Stalled)
        })
    };
    let awaited = status.recovering.iter().flat_map(|recovering| &recovering.awaited);
    let not_met: Vec<_> = awaited.filter(|name| !is_linked(name)).cloned().collect();
    if !dry_run {
        if !not_met.is_empty() {
            tracing::warn!("an operator is ending the recovery's wait for {}", listed(&not_met));
        }
        server.node.finish_recovery().await?;
    }
    Ok(Json(Finished { dry_run, was_recovering: status.recovering.is_some(), not_met }))
}
