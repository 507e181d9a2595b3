//! Each input to the part that it is for.

use tidepost_queues::Result;

use super::connections::peer_on;
use super::{Core, Mode};
use crate::server::core::base::{Input, Now, Reply};
use crate::server::core::mesh::{ExportRequest, LocalQueues};

impl Core {
    pub fn handle(&mut self, now: Now, input: Input) -> Result<()> {
        self.env.set_time(now);
        let shared = &mut self.shared;
        match input {
            // These have no reply by which to say that nothing may be written.
            Input::Dismiss(_)
            | Input::GiveUp(_)
            | Input::FinishRecovery
            | Input::Share(_)
            | Input::Hold(..)
            | Input::Pause(_)
            | Input::Reported(..)
                if self.mode == Mode::Inspect => {}
            Input::Submit(group) => self.submit(group)?,
            Input::Watch(ticket, id, wait) => self.watch(ticket, id, wait)?,
            Input::Barrier(ticket) => self.out.reply(&self.store, ticket, Reply::Synced),
            Input::Cancel(ticket) => self.cancel(ticket),
            Input::Rekey(key) => self.rekey(*key)?,
            Input::Invite { ticket, id, guest, grants, valid_for } => {
                self.invite(ticket, (id, guest, grants), valid_for)?
            }
            Input::Dismiss(name) => self.dismiss(&name)?,
            Input::Export { ticket, peer, all, most_bytes } => self.answer_by_mesh(ticket, |core| {
                let request = ExportRequest { peer, all, max_bytes: most_bytes };
                let mut queues = LocalQueues { peers: &mut core.peers, shared: &mut core.shared };
                core.mesh.begin_export(&mut core.store, &core.env, &mut core.out, &mut queues, ticket, request)
            })?,
            Input::ExportMore(ticket, export) => self.answer_by_mesh(ticket, |core| {
                core.mesh.continue_export(&mut core.store, &core.env, &mut core.out, &mut core.peers, export)
            })?,
            Input::Import(ticket, label, part) => self.import(ticket, label, &part)?,
            Input::Stranger { connection, key, frame } => self.meet_stranger(connection, &key, frame)?,
            Input::Abandon(ticket, name) => self.abandon(ticket, &name)?,
            Input::Amend { ticket, amendment, ids, dry_run } => self.amend(ticket, amendment, &ids, dry_run)?,
            Input::Forget(ticket, stream) => self.forget(ticket, stream)?,
            Input::Retire(ticket) => self.retire(ticket),
            Input::Trim { ticket, stream, through, force, dry_run } => {
                self.trim(ticket, stream, through, force, dry_run)?
            }
            Input::Repair { ticket, stream, from, faults } => self.repair(ticket, stream, from, faults)?,
            Input::GiveUp(flaws) => flaws.iter().try_for_each(|flaw| self.store.give_up(flaw))?,
            Input::FinishRecovery => self.finish_recovery(),
            Input::Share(files) => self.store.share(files),
            Input::Renew(stream) => self.renew(stream)?,
            Input::Hold(name, held) => {
                if let Some(peer) = self.peers.get_mut(&name) {
                    self.store.trust().set_held(&name, held);
                    peer.reconsider(&mut self.store.origin(), &self.env, &mut self.out, shared)?;
                }
            }
            Input::DiskFree(bytes) => self.note_free_space(bytes)?,
            Input::Configure(settings) => {
                self.trust.given = *settings;
                self.configure()?;
            }
            Input::Pause(paused) => self.store.set_paused(paused),
            Input::Reported(host, end) => self.store.dead().mark_letters_reported(host.as_ref(), end)?,
            Input::Retry(only) => {
                let chosen = self.peers.iter_mut().filter(|(name, _)| only.as_ref().is_none_or(|only| only == *name));
                chosen.for_each(|(_, peer)| peer.retry(now.elapsed));
            }
            Input::Stop => self.stop()?,
            Input::Synced(commit) => self.store.confirm(commit),
            Input::Connected(connected) => self.connected(*connected)?,
            Input::DialFailed { peer, cause } => {
                if let Some(peer) = self.peers.get_mut(&peer) {
                    peer.dial_ended(&mut self.store.origin(), &self.env, &mut self.out, shared, Some(cause));
                }
            }
            Input::Received(connection, frames) => self.received(connection, frames)?,
            Input::Garbled(connection, error) => {
                self.peers.values_mut().for_each(|peer| peer.close_contender(&mut self.out, connection));
                if let Some(peer) = peer_on(&mut self.peers, connection) {
                    peer.survive(&mut self.store.origin(), &self.env, &mut self.out, shared, Err(error.into()))?;
                }
            }
            Input::Disconnected { connection, cause } => {
                self.peers.values_mut().for_each(|peer| peer.close_contender(&mut self.out, connection));
                if let Some(peer) = peer_on(&mut self.peers, connection) {
                    peer.disconnected(&mut self.store.origin(), &self.env, &mut self.out, shared, cause);
                }
            }
        }
        Ok(())
    }
}
