//! Starting and cancelling an operator's repair of one stream.

use tidepost_queues::{Fault, HostTables, Result};
use tidepost_wire::{Goodbye, Place, ServerName, StreamRef};

use crate::api::{Event, RepairError};
use crate::server::core::Core;
use crate::server::core::base::{DeferredTask, Effect, Effects, Env, Reply, Ticket};
use crate::server::core::history::stand_by_own_branch;
use crate::server::core::recovery::Repair;

impl Core {
    pub(crate) fn repair(
        &mut self,
        ticket: Ticket,
        stream: StreamRef,
        from: Option<ServerName>,
        faults: Vec<Fault>,
    ) -> Result<()> {
        let is_busy = self.store.is_forgetting(&stream)?
            || self.peers.values().any(|peer| peer.exchange().is_some_and(|exchange| exchange.is_repairing()));
        let may_write = self.may_write();
        let (is_hosted, is_broken) = (stream.host == *self.env.name(), self.store.is_broken(&stream)?);
        let error = match from.map(|name| (self.peers.get_mut(&name).map(|peer| peer.exchange_mut()), name)) {
            _ if !may_write => {
                self.out.reply(&self.store, ticket, Reply::Unknown);
                return Ok(());
            }
            _ if is_busy => RepairError::Busy,
            None if is_broken && !is_hosted => RepairError::BrokenCopy,
            None => return accept_loss(&mut self.store.host(), &self.env, &mut self.out, ticket, stream, &faults),
            Some(_) if self.env.space(&self.store).spare_bytes() == 0 => {
                self.out.reply(&self.store, ticket, Reply::Refused(self.env.space(&self.store).refusal()));
                return Ok(());
            }
            Some((None, name)) => RepairError::NotAPeer(name),
            Some((_, name)) if !is_hosted && name != stream.host => RepairError::NotItsHost(stream.host),
            _ if is_hosted && is_broken && (self.store.paused() || !self.store.is_ordering()) => {
                RepairError::NotApplying
            }
            Some((Some(None), name)) => RepairError::NoLink(name),
            Some((Some(Some(exchange)), peer)) => {
                *exchange.repair() = Some(Repair::new(ticket, stream, peer, faults, self.store.host_fifo().end));
                return Ok(());
            }
        };
        self.out.reply(&self.store, ticket, Reply::Repaired(Err(error)));
        Ok(())
    }

    /// Ends the repair that nobody waits for. Its question may be open, so the connection ends too.
    pub(crate) fn cancel_repair(&mut self, ticket: Ticket) {
        for peer in self.peers.values_mut() {
            if peer
                .exchange_mut()
                .is_some_and(|exchange| exchange.repair().as_ref().is_some_and(|repair| repair.ticket() == ticket))
            {
                peer.leave(
                    &mut self.store.origin(),
                    &self.env,
                    &mut self.out,
                    &mut self.shared,
                    Goodbye::Leaving,
                    "a repair was given up",
                );
            }
        }
    }
}

fn accept_loss(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    ticket: Ticket,
    stream: StreamRef,
    faults: &[Fault],
) -> Result<()> {
    for Fault { from, to, .. } in faults {
        tables.history().accept_loss(&stream, *from, *to)?;
        out.after_sync(
            tables,
            Effect::Report(Event::Gap { stream: stream.clone(), after: from.version, through: to.version }),
        );
    }
    if tables.is_broken(&stream)? {
        stand_by_own_branch(tables, env, out, &stream)?;
    }
    out.publish_change(tables, &stream);
    out.defer(DeferredTask::ResetLinks(stream));
    out.reply(tables, ticket, Reply::Repaired(Ok(Place::default())));
    Ok(())
}
