//! Writes that wait while a host which has refused this server is dialled again.
//!
//! A stream's *host* is the server that orders its writes. If a host has refused this server's
//! connection, this server refuses writes to that host's streams. But the refusal may be old, and
//! the host's operator may have added this server since. So a new write triggers a dial and is
//! *parked* here until that dial has a result. Parked writes are only in memory and have not been
//! answered. The writes that are parked for one host leave in the order in which they came.

use std::collections::BTreeMap;

use tidepost_wire::ServerName;

use super::submit::WriteGroup;
use crate::server::core::base::{Env, Ticket};
use crate::server::core::peer::{Peer, Peers};

/// The writes that are neither accepted nor refused yet.
#[derive(Default)]
pub(crate) struct ParkedWrites {
    /// The groups that wait for each host's answer, oldest first.
    by_host: BTreeMap<ServerName, Vec<WriteGroup>>,
}

impl ParkedWrites {
    /// Parks the group if one of its hosts is being dialled again, and otherwise gives it back.
    pub(crate) fn park_if_awaited(
        &mut self,
        env: &Env,
        peers: &mut Peers,
        group: WriteGroup,
    ) -> Option<WriteGroup> {
        let Some(host) = self.dial_refusing_host(env, peers, &group) else {
            return Some(group);
        };
        self.by_host.entry(host).or_default().push(group);
        None
    }

    /// The first of the group's hosts whose answer is awaited. A dial starts if one is needed.
    fn dial_refusing_host(
        &self,
        env: &Env,
        peers: &mut Peers,
        group: &WriteGroup,
    ) -> Option<ServerName> {
        for (_, submission) in group {
            let host = &submission.stream.host;
            // A write must not overtake those that are parked for its host already.
            if self.by_host.contains_key(host) {
                return Some(host.clone());
            }
            if env.has_links()
                && let Some(peer) = peers.get_mut(host)
                && peer.ask_again(env.elapsed())
            {
                return Some(host.clone());
            }
        }
        None
    }

    /// Takes out the groups whose hosts have answered, or never will.
    pub(crate) fn take_ready(&mut self, env: &Env, peers: &Peers) -> Vec<WriteGroup> {
        let is_awaited = |host: &ServerName| {
            !env.is_stopping && peers.get(host).is_some_and(Peer::awaits_answer)
        };
        let ready = self.by_host.extract_if(.., |host, _| !is_awaited(host));
        ready.flat_map(|(_, groups)| groups).collect()
    }

    /// Discards the group whose first write has this ticket.
    pub(crate) fn cancel(&mut self, ticket: Ticket) {
        for groups in self.by_host.values_mut() {
            groups.retain(|group| group.first().is_none_or(|(first, _)| *first != ticket));
        }
    }
}
