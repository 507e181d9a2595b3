//! Giving each [`Input`] (a request, a network event or a finished sync) to the part of the
//! protocol that it is for.
//!
//! The inputs come from the *driver*, which runs the [`Core`] and does all its I/O. Handling an
//! input records it, and may write to the store's open transaction. What follows from it, such as
//! applying or sending, happens in the next call of [`Core::work`]. So a driver can hand over many
//! inputs, and have them share one round of work and one commit.

use tidepost_queues::Result;

use super::Core;
use crate::server::core::admin::{
    AmendRequest, InviteRequest, RepairRequest, TrimRequest, abandon_former_peer, amend_deltas,
    cancel_repair, create_invite, describe_lost_peer, start_repair, stop_awaiting_absent_peers,
    trim_on_request,
};
use crate::server::core::base::{Input, Now, Reply, Ticket};
use crate::server::core::maintenance::{FollowerProgress, forget_copy, report_read};
use crate::server::core::mesh::ExportRequest;
use crate::server::core::writes::{WritePath, watch_receipt};

impl Core {
    /// Takes one input, which happened at `now`. An error comes only from the store, never from
    /// what a peer or a client has sent.
    pub fn handle(&mut self, now: Now, input: Input) -> Result<()> {
        self.env.set_time(now);
        if self.env.is_read_only() && writes_without_reply(&input) {
            return Ok(());
        }
        if !is_routine(&input) {
            self.peers.present.wake_all();
        }
        let Self { store, env, out, peers, shared, .. } = self;
        match input {
            // From the driver itself.
            Input::Synced(commit) => store.confirm(commit),
            Input::Barrier(ticket) => out.reply(store, ticket, Reply::Synced),
            Input::Cancel(ticket) => self.cancel(ticket),
            Input::Disk(disk) => {
                let freed = disk.free.saturating_sub(env.disk.free);
                env.disk = disk;
                store.set_least_free(env.space(store).reserve());
                for peer in peers.present.values_mut_without_waking() {
                    peer.queues.overdraft.repay(freed);
                }
                self.disk_watch.measured(store, env, out, freed);
                self.make_room(0)?;
            }
            Input::Share(files) => store.store_shared_files(files),
            Input::CommitNow => {
                store.request_commit();
                self.queue_only_through = store.barrier();
            }
            Input::Stop => self.stop()?,

            // From applications.
            Input::Submit(group) => {
                if let Some(group) = self.parked.park_if_awaited(env, peers, group) {
                    self.submit(group)?;
                }
            }
            Input::Watch(ticket, id, wait) => {
                watch_receipt(store, env, out, &mut shared.waiters, ticket, id, wait)?
            }
            Input::Renew(stream) => {
                report_read(&mut store.host(), env, peers, &mut self.mesh, stream)?
            }

            // From the network.
            Input::Connected(connected) => self.connected(*connected)?,
            Input::Stranger { connection, key, frame } => {
                self.answer_stranger(connection, &key, frame)?
            }
            Input::DialFailed { peer, cause } => self.dial_failed(&peer, cause),
            Input::Received(connection, frames) => self.received(connection, frames)?,
            Input::Garbled(connection, error) => self.garbled(connection, error)?,
            Input::Disconnected { connection, cause } => self.disconnected(connection, cause),

            // From an operator, about settings and peers.
            Input::Configure(settings) => {
                self.trust.set_given(*settings);
                self.configure()?;
            }
            Input::Rekey(key) => self.rekey(*key)?,
            Input::Invite { ticket, id, guest, grants, valid_for, replaces } => {
                let describe = || describe_lost_peer(store, env, &self.mesh, &guest);
                let replacement = replaces.then(describe).transpose()?;
                let request = InviteRequest { ticket, id, guest, grants, valid_for, replacement };
                create_invite(&mut store.trust(), env, out, request)?;
            }
            Input::Replace { id, inviter, replacement } => {
                self.replace(&id, inviter, *replacement)?
            }
            Input::Dismiss(name) => {
                store.trust().remove_guest(&name);
                self.configure()?;
            }
            Input::Hold(name, is_held) => {
                if let Some(peer) = peers.get_mut(&name) {
                    store.trust().set_held(&name, is_held);
                    peer.reload_closed(&mut store.origin(), env, out, shared)?;
                }
            }
            Input::Retry(only) => {
                for (name, peer) in peers.present.all_mut() {
                    if only.as_ref().is_none_or(|only| only == name) {
                        peer.retry(now.elapsed);
                        self.mesh.retry(name);
                    }
                }
            }

            // From an operator, about queues.
            Input::Pause(is_paused) => store.set_paused(is_paused),
            Input::Amend { ticket, amendment, ids, dry_run } => {
                let mut path = WritePath::new(&mut self.lanes, peers, shared);
                amend_deltas(
                    store,
                    env,
                    out,
                    &mut path,
                    AmendRequest { ticket, amendment, ids, dry_run },
                )?;
            }
            Input::Abandon(ticket, name) => {
                abandon_former_peer(store, env, out, peers, ticket, &name)?
            }
            Input::Reported(host, end) => store.dead().mark_letters_reported(host.as_ref(), end)?,
            Input::Export { ticket, peer, all, most_bytes } => {
                self.begin_export(ticket, ExportRequest { peer, all, max_bytes: most_bytes })?;
            }
            Input::ExportMore(ticket, export) => self.continue_export(ticket, export)?,
            Input::Import(ticket, label, part) => self.import(ticket, label, &part)?,

            // From an operator, about history.
            Input::Forget(ticket, stream) => {
                if let Some(erasure) = forget_copy(&mut store.history(), env, out, ticket, stream)?
                {
                    self.mesh.cancel_repair(&mut store.mesh(), &erasure.stream);
                    self.forgetting.add(store, env, out, peers, shared, erasure)?;
                }
            }
            Input::Retire(ticket) => {
                self.upkeep.request_retire(store, env, out, &mut self.retention, ticket)
            }
            Input::Trim { ticket, stream, through, force, dry_run } => {
                let followers = FollowerProgress { peers, mesh: &self.mesh };
                let request = TrimRequest { ticket, stream, through, force, dry_run };
                trim_on_request(store, env, out, followers, &mut self.upkeep, request)?;
            }
            Input::Repair { ticket, stream, from, faults } => {
                let request = RepairRequest { ticket, stream, from, faults, resolves_fork: true };
                start_repair(store, env, out, peers, &mut self.mesh, request)?;
            }
            Input::Mend { ticket, stream, from, faults } => {
                let from = Some(from);
                let request = RepairRequest { ticket, stream, from, faults, resolves_fork: false };
                start_repair(store, env, out, peers, &mut self.mesh, request)?;
            }
            Input::GiveUp(flaws) => {
                for flaw in &flaws {
                    store.write_off(flaw)?;
                }
            }
            Input::FinishRecovery => stop_awaiting_absent_peers(&mut store.recovery(), env, peers),
        }
        Ok(())
    }

    /// Removes a request from whichever part has it. A ticket does not tell which part that is.
    fn cancel(&mut self, ticket: Ticket) {
        let Self { store, env, out, peers, shared, .. } = self;
        shared.waiters.remove(ticket);
        cancel_repair(&mut store.origin(), env, out, peers, shared, ticket);
        self.mesh.end_export(ticket);
        self.parked.cancel(ticket);
        self.awaiting_room.cancel(ticket);
    }
}

/// Whether an input changes the store and has no reply by which a read-only server could decline.
fn writes_without_reply(input: &Input) -> bool {
    matches!(
        input,
        Input::CommitNow
            | Input::Dismiss(_)
            | Input::Replace { .. }
            | Input::GiveUp(_)
            | Input::FinishRecovery
            | Input::Share(_)
            | Input::Hold(..)
            | Input::Pause(_)
            | Input::Reported(..)
    )
}

/// Whether an input comes so often that it must wake only the peers that it concerns.
fn is_routine(input: &Input) -> bool {
    matches!(
        input,
        Input::Synced(_)
            | Input::Barrier(_)
            | Input::Disk(_)
            | Input::Submit(_)
            | Input::Watch(..)
            | Input::Renew(_)
            | Input::Received(..)
            | Input::DialFailed { .. }
    )
}
