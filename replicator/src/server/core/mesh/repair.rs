//! An operator's repair of a stream from an endpoint: a peer that is reached through relays or
//! bundle files. This file begins and cancels such repairs, and `endpoint` carries them out.
//!
//! A stream has at most one such repair, from one endpoint. The last request for a stream wins.

use tidepost_queues::MeshTables;
use tidepost_wire::{ServerName, StreamId, StreamRef, Subject};

use super::Mesh;
use crate::api::{PendingRepair, RepairError};
use crate::server::core::recovery::Repair;

impl Mesh {
    /// Stores a repair from the peer `from`, in place of any other of its stream.
    pub(crate) fn begin_repair(
        &mut self,
        tables: &mut MeshTables,
        from: &ServerName,
        repair: Repair,
    ) -> Result<(), RepairError> {
        if !self.state.endpoints.contains_key(from) {
            return Err(RepairError::NoLink(from.clone()));
        }
        // Release 0.1.0 answers only for the streams of the server that asks.
        if repair.stream().host == *from && self.state.routing.announcements.is_first_release(from)
        {
            return Err(RepairError::NeedsUpgrade(from.clone()));
        }
        self.cancel_repair(tables, repair.stream());
        let endpoint = self.state.endpoints.get_mut(from).expect("it has just been looked up");
        endpoint.begin_repair(tables, repair)
    }

    /// Drops the repair of `stream`, or the record of its failure, if there is one.
    pub(crate) fn cancel_repair(&mut self, tables: &mut MeshTables, stream: &StreamRef) {
        for endpoint in self.state.endpoints.values_mut() {
            endpoint.cancel_repair(tables, stream);
        }
    }

    /// Notes that a repair of `stream` has succeeded, so that what it held up is tried again.
    pub(crate) fn note_repaired(&mut self, tables: &mut MeshTables, stream: &StreamRef) {
        let state = &mut self.state;
        if state.endpoints.is_empty() {
            return;
        }
        let had_damage = state.endpoints.values().any(|endpoint| endpoint.damage.is_some());
        for endpoint in state.endpoints.values_mut() {
            endpoint.note_repaired(tables, stream);
        }
        state.dirty.insert(Subject::History(stream.host.clone(), StreamId::of(&stream.name)));
        if had_damage {
            state.dirty.extend(state.subjects());
        }
    }

    pub(crate) fn is_repairing_from(&self, from: &ServerName, stream: &StreamRef) -> bool {
        self.state.endpoints.get(from).is_some_and(|endpoint| endpoint.repairs.is_under_way(stream))
    }

    /// The repairs from the peer `from` that are under way, or have failed.
    pub(crate) fn repairs_from(&self, from: &ServerName) -> Vec<PendingRepair> {
        self.state.endpoints.get(from).map_or_else(Vec::new, |it| it.repairs.statuses())
    }
}
