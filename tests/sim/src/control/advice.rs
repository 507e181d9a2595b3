//! An operator who does what `tidepost status` advises: reads a server's findings, and carries out
//! their remedies with the arguments that they name.
//!
//! A remedy may meet any fault, so none waits long for its answer. One that only shows something,
//! or that is done outside the simulated world, has no effect.

use std::time::Duration;

use tidepost_replicator::findings::{self, Finding, Remedy};
use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Amendment, Fault, Queue, RepairError, Settings};
use tidepost_wire::{Pattern, ServerName, StreamRef};

use super::Sim;
use crate::base::network::PathState;
use crate::base::submissions::name;
use crate::base::trace::trace;

/// The operator interrupts a command that has had no answer for this long.
const COMMAND_PATIENCE: Duration = Duration::from_secs(30);
/// How often a repair asks again while it has no link.
const POLL: Duration = Duration::from_secs(1);

impl Sim {
    /// What `tidepost status` finds at a running server.
    pub fn findings(&self, server: &str) -> Vec<Finding> {
        findings::of_server(&self.status(server), self.core(server).settings(), true)
    }

    /// Carries out a remedy of one of the server's findings.
    pub fn follow(&mut self, server: &str, remedy: &Remedy) {
        trace!("advice {server} {remedy:?}");
        if !self.is_running(server) {
            return;
        }
        match remedy {
            Remedy::FreeDisk => self.fill_disk(server, None),
            Remedy::FinishRecovery => {
                self.world.checker.going_on_without_a_peer(&name(server));
                self.input(server, Input::FinishRecovery);
            }
            Remedy::Resume => self.input(server, Input::Pause(false)),
            Remedy::RequeueDeadLetters { host } => {
                let letters = self.queued(server).into_iter();
                let letters = letters.filter(|it| it.queue == Queue::Dead && it.peer == *host);
                let ids: Vec<_> = letters.map(|letter| letter.id).collect();
                self.begin_amending(server, Amendment::Requeue { force: false }, &ids);
            }
            Remedy::RaiseOutboundLimit => self.raise(server, |it| &mut it.outbound_bytes),
            Remedy::RaiseRelayLimit => self.raise(server, |it| &mut it.relay_bytes),
            Remedy::RaiseUntrimmedLimit => self.raise(server, |it| &mut it.untrimmed_bytes),

            Remedy::RemovePeer { peer } => {
                let ticket = self.ticket();
                self.input(server, Input::Abandon(ticket, peer.clone()));
            }
            Remedy::ReleasePeer { peer } => self.hold(server, peer.as_str(), false),
            Remedy::RetryPeer { peer } => self.input(server, Input::Retry(Some(peer.clone()))),
            Remedy::CheckPeer { peer } => self.bring_up(server, peer),
            Remedy::RestoreLinks { peers } => {
                peers.iter().for_each(|peer| self.bring_up(server, peer));
            }
            Remedy::SetKeyAt { peers, own_name, key } => {
                for peer in peers {
                    self.configure(peer.as_str(), |settings| {
                        settings.peers.entry(own_name.clone()).and_modify(|it| it.key = **key);
                    });
                }
            }
            Remedy::GrantRead { relay, .. } => self.grant_read(server, relay),
            Remedy::GrantReadLike { relays, .. } => {
                relays.iter().for_each(|relay| self.grant_read(server, relay));
            }
            Remedy::ExchangeBundles { peer } => {
                self.carry_bundle(server, peer.as_str());
                self.carry_bundle(peer.as_str(), server);
            }

            Remedy::RepairDamage => self.repair_damage(server),
            Remedy::RepairFromFollower { stream } => {
                for follower in self.peers_with(server, stream) {
                    self.try_repair(server, stream, Some(&follower));
                }
            }
            Remedy::AcceptLoss { stream } => self.try_repair(server, stream, None),
            Remedy::RepairFromHost { stream } => {
                self.try_repair(server, stream, Some(&stream.host));
            }
            Remedy::RepairHostFrom { stream, follower } => {
                self.try_repair(stream.host.as_str(), stream, Some(follower));
            }
            Remedy::TrimPastGaps { streams } => {
                for stream in streams {
                    self.trim_past_gaps(server, stream);
                }
            }
            Remedy::ForceTrim { streams } => {
                for stream in streams {
                    self.trim_all(server, stream);
                }
            }

            // These only wait, or show something.
            Remedy::Wait
            | Remedy::Drain
            | Remedy::ShowQueueShape { .. }
            | Remedy::ListDeadLetters
            | Remedy::ShowDelta { .. }
            | Remedy::AskPeer { .. }
            | Remedy::AskRelays { .. }
            | Remedy::Verify
            | Remedy::ListStreams
            | Remedy::ListGaps
            | Remedy::ExpectOffline { .. } => {}
            // These are moves of a scenario, which has the backups and the settings for them.
            Remedy::RestoreBackup
            | Remedy::BackUpHost { .. }
            | Remedy::StartServer
            | Remedy::AddPeer { .. }
            | Remedy::JoinAsReplacement { .. }
            | Remedy::NarrowRead { .. } => {}
            // These need a person's judgement, or mend a mistake that no scenario makes.
            Remedy::CheckDisk
            | Remedy::StopTwin { .. }
            | Remedy::DropDamagedDelta
            | Remedy::LetPeerDial { .. }
            | Remedy::SendKey { .. }
            | Remedy::SetKeyIfConfirmed { .. }
            | Remedy::AddFormerKeys { .. }
            | Remedy::SetVia { .. }
            | Remedy::MakeRelay { .. }
            | Remedy::AddRelay { .. } => {}
        }
    }

    fn raise(&mut self, server: &str, limit: fn(&mut Settings) -> &mut u64) {
        self.configure(server, |settings| *limit(settings) = 1 << 30);
    }

    /// Starts a peer, and mends the network between it and the server.
    fn bring_up(&mut self, server: &str, peer: &ServerName) {
        self.start(peer.as_str());
        self.path(server, peer.as_str()).state = PathState::Open;
    }

    fn grant_read(&mut self, server: &str, relay: &ServerName) {
        self.configure_peer(server, relay.as_str(), |it| it.grants.read = vec![Pattern::all()]);
    }

    fn carry_bundle(&mut self, from: &str, to: &str) {
        if let Some((file, _)) = self.try_export(from, to, false, u64::MAX) {
            // The import fails if its server is stopped or has no room.
            let _ = self.import(to, &file);
        }
    }

    fn trim_past_gaps(&mut self, server: &str, stream: &StreamRef) {
        if self.is_running(server) {
            let missing = self.core(server).rows().missing(stream).unwrap();
            let through = missing.versions().map(|range| range.through).max().unwrap_or(0);
            self.begin_trimming(server, &stream.to_string(), through, false);
        }
    }

    fn trim_all(&mut self, server: &str, stream: &StreamRef) {
        if self.is_running(server) {
            let stream = stream.to_string();
            self.begin_trimming(server, &stream, self.version(server, &stream), true);
        }
    }

    /// The server's peers that run and have a copy of the stream.
    fn peers_with(&self, server: &str, stream: &StreamRef) -> Vec<ServerName> {
        let has_copy = |peer: &&ServerName| {
            self.is_running(peer.as_str())
                && self.head(peer.as_str(), &stream.to_string()).committed.mark.place.index > 0
        };
        self.world.servers[&name(server)].settings.peers.keys().filter(has_copy).cloned().collect()
    }

    /// The streams in which `tidepost verify` finds faults at the server.
    pub(crate) fn damaged_streams(&self, server: &str) -> Vec<StreamRef> {
        let rows = self.core(server).rows().streams_after(None, usize::MAX).unwrap();
        let streams = rows.into_iter().map(|row| row.stream);
        streams.filter(|stream| !self.faults_if_running(server, stream).is_empty()).collect()
    }

    /// Discards a broken copy if the error of its repair says that nothing else mends it.
    fn forget_if_host_has_none(&mut self, server: &str, stream: &StreamRef, error: &str) {
        if error == RepairError::NoCopy(stream.host.clone()).to_string()
            && self.is_running(server)
            && self.head(server, &stream.to_string()).broken.is_some()
        {
            self.begin_forgetting(server, &stream.to_string());
        }
    }

    fn faults_if_running(&self, server: &str, stream: &StreamRef) -> Vec<Fault> {
        if self.is_running(server) { self.faults(server, &stream.to_string()) } else { Vec::new() }
    }

    /// Repairs each damaged stream from the peers that have it.
    fn repair_damage(&mut self, server: &str) {
        for stream in self.damaged_streams(server) {
            for peer in self.peers_with(server, &stream) {
                let may_help = stream.host == name(server) || stream.host == peer;
                if may_help && !self.faults_if_running(server, &stream).is_empty() {
                    self.try_repair(server, &stream, Some(&peer));
                }
            }
        }
    }

    /// Runs `tidepost repair`, which may fail. With no peer it accepts the loss.
    pub(crate) fn try_repair(
        &mut self,
        server: &str,
        stream: &StreamRef,
        from: Option<&ServerName>,
    ) {
        // A repair through relays or bundles leaves its error in the status.
        let peers = if self.is_running(server) { self.status(server).peers } else { Vec::new() };
        let mut repairs = peers.into_iter().flat_map(|peer| peer.repairs);
        if let Some(error) = repairs.find(|it| it.stream == *stream).and_then(|it| it.failure) {
            self.forget_if_host_has_none(server, stream, &error);
        }
        let mut faults = self.faults_if_running(server, stream);
        if from.is_none() && stream.host == name(server) {
            self.written_off.extend(faults.iter().map(|fault| (stream.clone(), fault.to)));
        }
        self.input(server, Input::Retry(from.cloned()));
        let limit = self.now() + COMMAND_PATIENCE;
        while self.is_running(server) && self.now() < limit {
            self.world.checker.rewinding(&name(server), stream);
            let ticket = self.ticket();
            let request = Input::Repair {
                ticket,
                stream: stream.clone(),
                from: from.cloned(),
                faults: faults.clone(),
            };
            self.input(server, request);
            while self.reply(ticket).is_none() && self.world.step(limit) {}
            trace!("repair {server} {stream} {:?}", self.reply(ticket));
            match self.reply(ticket) {
                Some(Reply::Repaired(Err(RepairError::NoLink(_)))) => self.run_for(POLL),
                // The server has discarded its side of a fork, and must be asked again.
                Some(Reply::Cut(_)) => faults.clear(),
                Some(Reply::Repaired(Err(error))) => {
                    self.forget_if_host_has_none(server, stream, &error.to_string());
                    return;
                }
                Some(_) => return,
                None => self.input(server, Input::Cancel(ticket)),
            }
        }
    }
}
