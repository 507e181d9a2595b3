//! What only the coordinator can say of the cluster.

use std::collections::BTreeSet;

use super::{Leader, Server};
use crate::cluster::core::context::Context;
use crate::{ClusterStatus, MemberLink, MemberState};

impl Leader {
    pub(in crate::cluster::core) fn describe(&self, cx: &Context, status: &mut ClusterStatus) {
        status.state = if self.server == Server::Open { MemberState::Coordinator } else { MemberState::TakingOver };
        (status.coordinator, status.epoch) = (Some(cx.me().clone()), self.tenure.epoch);
        let Some(ledger) = &self.ledger else { return };
        let has_failed = |name, disk| self.feeds.get(name).is_none_or(|feed| feed.has_failed(cx, disk));
        let missed = self.awaited(cx).filter(|(name, disk)| has_failed(*name, *disk));
        status.waits_for = missed.map(|(name, _)| name.clone()).collect::<BTreeSet<_>>().into_iter().collect();
        for member in &mut status.members {
            let Some(feed) = self.feeds.get(&member.name) else {
                member.lag = Some(0).filter(|_| member.name == *cx.me());
                continue;
            };
            member.link = Some(match feed.connection() {
                Some(_) if feed.is_outdated() => MemberLink::Down,
                Some(_) if feed.is_rebuilding() => MemberLink::Rebuilding,
                Some(_) if feed.progress(cx).is_some() => MemberLink::Up,
                Some(_) => MemberLink::Stalled,
                None => MemberLink::Down,
            });
            member.lag = feed.synced.map(|(_, synced)| ledger.head() - synced);
            member.silent_for = feed.heard_at.map(|at| cx.now - at);
            member.last_error = feed.last_error.clone();
        }
    }
}
