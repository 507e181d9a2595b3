//! Starting, cancelling and following up an operator's repair of one stream.
//!
//! A stream needs repair if some of its history is damaged, or if it is *broken*: two servers have
//! conflicting histories of it. A repair from a peer is handed to that peer's connection, where
//! [`Repair`] carries it out and answers the request. At most one repair runs over a link at a
//! time. If the peer is reached only through relays or bundles, the [`Mesh`] stores the repair, and
//! the request is answered at once. A repair with no peer accepts the loss, and is done here.
//!
//! The stream's *host*, the server that orders it, may repair from any peer. A follower may repair
//! only from the host.

use tidepost_queues::{Fault, HostTables, OriginTables, Result, Store};
use tidepost_wire::{Goodbye, Place, ServerName, StreamRef};

use crate::api::{Event, RepairError};
use crate::server::core::base::{DeferredTask, Effect, Effects, Env, Reply, Ticket};
use crate::server::core::history::keep_own_branch;
use crate::server::core::mesh::Mesh;
use crate::server::core::peer::{Peer, Peers, Shared};
use crate::server::core::recovery::Repair;

/// A request to repair one stream.
pub(crate) struct RepairRequest {
    pub(crate) ticket: Ticket,
    pub(crate) stream: StreamRef,
    /// The peer to fetch history from, or `None` to accept the loss.
    pub(crate) from: Option<ServerName>,
    /// The damaged ranges of the stream.
    pub(crate) faults: Vec<Fault>,
    /// Whether the peer's history is to win if the stream is broken. That is so if an operator has
    /// asked, and not for the scrub, whose repairs need a link.
    pub(crate) resolves_fork: bool,
}

/// Starts a repair, or answers with the first reason why it cannot start.
pub(crate) fn start_repair(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    peers: &mut Peers,
    mesh: &mut Mesh,
    request: RepairRequest,
) -> Result<()> {
    let RepairRequest { ticket, stream, from, faults, resolves_fork } = request;
    let is_busy = store.is_forgetting(&stream)?
        || peers
            .present
            .values()
            .filter_map(Peer::exchange)
            .any(|exchange| exchange.is_repairing());
    let is_broken = store.is_broken(&stream)?;
    let is_hosted = stream.host == *env.name();
    let space = env.space(store);
    let is_linked = |name: &ServerName| peers.get(name).and_then(Peer::exchange).is_some();
    let failure = |error| Reply::Repaired(Err(error));

    let reply = match from {
        _ if !env.may_write() => Reply::Unknown,
        // A link that has come up takes over from the relays and bundles.
        Some(name)
            if resolves_fork && mesh.is_repairing_from(&name, &stream) && !is_linked(&name) =>
        {
            failure(RepairError::Pending(name))
        }
        _ if is_busy => failure(RepairError::Busy),
        None if is_broken && !is_hosted => failure(RepairError::BrokenCopy),
        None => {
            mesh.cancel_repair(&mut store.mesh(), &stream);
            accept_loss(&mut store.host(), env, out, stream, &faults)?;
            Reply::Repaired(Ok(Place::default()))
        }
        Some(_) if space.spare_bytes() == 0 => Reply::Refused(space.refusal()),
        Some(name) if peers.get(&name).is_none() => failure(RepairError::NotAPeer(name)),
        Some(name) if !is_hosted && name != stream.host => {
            failure(RepairError::NotItsHost(stream.host))
        }
        // At the host, the repair of a fork waits until the earlier entries of the inbound queue
        // are applied, which they are not while the server is paused or recovering.
        Some(_) if is_hosted && is_broken && (store.paused() || !store.is_ordering()) => {
            failure(RepairError::NotApplying)
        }
        Some(name) => {
            let fifo_end = store.host_fifo().end;
            let new = |ticket| {
                Repair::new(ticket, stream.clone(), name.clone(), faults, fifo_end, resolves_fork)
            };
            let peer = peers.get_mut(&name).expect("a stranger has been refused above");
            // A link that is about to come up is the faster way.
            let goes_by_mesh = resolves_fork && !peer.is_near() && !peer.is_closed();
            match peer.exchange_mut() {
                Some(exchange) => {
                    if resolves_fork {
                        mesh.cancel_repair(&mut store.mesh(), &stream);
                    }
                    *exchange.repair() = Some(new(Some(ticket)));
                    return Ok(());
                }
                None if goes_by_mesh => {
                    let begun = mesh.begin_repair(&mut store.mesh(), &name, new(None));
                    failure(begun.err().unwrap_or(RepairError::Pending(name)))
                }
                None => failure(RepairError::NoLink(name)),
            }
        }
    };
    out.reply(store, ticket, reply);
    Ok(())
}

/// Turns the damaged ranges into gaps. If the stream is broken, its host keeps its own branch.
fn accept_loss(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    stream: StreamRef,
    faults: &[Fault],
) -> Result<()> {
    for Fault { from, to, .. } in faults {
        tables.history().accept_loss(&stream, *from, *to)?;
        let gap = Event::Gap { stream: stream.clone(), after: from.version, through: to.version };
        out.after_sync(tables, Effect::Report(gap));
    }
    if tables.is_broken(&stream)? {
        keep_own_branch(tables, env, out, &stream)?;
    }
    out.publish_change(tables, &stream);
    out.defer(DeferredTask::ResetLinks(stream));
    Ok(())
}

/// Ends the repair with this ticket, if there is one. The peer may still answer the repair's last
/// question, so the connection ends too.
pub(crate) fn cancel_repair(
    tables: &mut OriginTables,
    env: &Env,
    out: &mut Effects,
    peers: &mut Peers,
    shared: &mut Shared,
    ticket: Ticket,
) {
    for peer in peers.present.values_mut() {
        let repair = peer.exchange_mut().and_then(|exchange| exchange.repair().as_ref());
        if repair.is_some_and(|repair| repair.ticket() == Some(ticket)) {
            peer.leave(tables, env, out, shared, Goodbye::Leaving, "a repair was given up");
        }
    }
}

/// Ends the connections that may carry a repaired stream, so that the next ones start from what is
/// on disk now. Those are all connections at the host, and the one to the host at a follower.
pub(crate) fn reset_links_after_repair(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    peers: &mut Peers,
    shared: &mut Shared,
    stream: &StreamRef,
) {
    const CAUSE: &str = "a stream was repaired";
    if stream.host == *env.name() {
        for peer in peers.present.values_mut() {
            peer.leave(&mut store.origin(), env, out, shared, Goodbye::Leaving, CAUSE);
        }
    } else if let Some(host) = peers.get_mut(&stream.host) {
        host.leave(&mut store.origin(), env, out, shared, Goodbye::Leaving, CAUSE);
        host.queues.inbound.forget_cursor(&mut store.follower());
    }
}
