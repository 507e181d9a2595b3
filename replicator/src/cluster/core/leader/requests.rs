//! What an operator asks of the coordinator: to add or remove a member, or to give the role up.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{DiskId, MemberName, RoleChange};

use super::{Leader, Server};
use crate::cluster::core::context::Context;
use crate::cluster::core::io::{Action, EndReason, Request};
use crate::server::core::Ticket;

/// Of one cluster.
const MEMBERS: usize = 16;
/// How long a change waits for the role log.
const LOG_PATIENCE: Duration = Duration::from_secs(10);
/// How long the server gets to stop, and the role log then to take the release.
const LEAVING_PATIENCE: Duration = Duration::from_secs(3);

/// A change to the roster that the log has not confirmed.
pub(super) struct Amendment {
    ticket: Ticket,
    name: MemberName,
    pub(super) change: RoleChange,
    pub(super) is_sent: bool,
    until: Duration,
}

pub(super) struct Leaving {
    ticket: Option<Ticket>,
    pub(super) successor: Option<MemberName>,
    /// Whether this member will not be there to follow the next coordinator.
    pub(super) is_for_good: bool,
    end: EndReason,
    until: Duration,
}

impl Leader {
    pub(in crate::cluster::core) fn ask(&mut self, cx: &mut Context, ticket: Ticket, request: Request) {
        let until = cx.now + LOG_PATIENCE;
        let amendment = |name: MemberName, entry| {
            let change = RoleChange::Member { name: name.clone(), entry };
            Some(Amendment { ticket, name, change, is_sent: false, until })
        };
        let taken = match request {
            _ if self.amendment.is_some() || self.leaving.is_some() => {
                Err("the cluster is in the midst of another change; try again in a moment".into())
            }
            Request::Admit(name, entry) => {
                self.may_admit(cx, &name).map(|()| self.amendment = amendment(name, Some(entry)))
            }
            Request::Remove(name) => self.may_remove(cx, &name).map(|()| self.amendment = amendment(name, None)),
            Request::HandOver(to) => {
                self.successor(cx, to).map(|to| self.leave(cx, Some(ticket), Some(to), EndReason::Resigned))
            }
        };
        if let Err(why) = taken {
            cx.act(Action::Reply(ticket, Err(why)));
        }
    }

    pub(in crate::cluster::core) fn may_admit(&self, cx: &Context, name: &MemberName) -> Result<(), String> {
        if name == cx.me() || self.feeds.get(name).is_some_and(|feed| feed.connection().is_some()) {
            Err(format!("{name} is a member, and is running; choose another name, or stop it first"))
        } else if cx.role.entry(name).is_none() && cx.role.roster().len() >= MEMBERS {
            Err(format!("a cluster has at most {MEMBERS} members; remove one first"))
        } else {
            Ok(())
        }
    }

    fn may_remove(&self, cx: &Context, name: &MemberName) -> Result<(), String> {
        let in_sync = cx.charter().map(|charter| &charter.in_sync).filter(|set| set.contains_key(name));
        let least = cx.settings.min_in_sync.min(cx.role.roster().len().saturating_sub(1));
        if name == cx.me() {
            Err(format!("{name} is the coordinator; run `tidepost cluster handover` first"))
        } else if cx.role.entry(name).is_none() {
            Err(format!("there is no member {name}; `tidepost cluster status` lists them"))
        } else if in_sync.is_some_and(|set| set.len() <= least) {
            Err(format!(
                "without {name}, fewer than {least} members would be in sync; first let another catch up, or remove those that are not in sync"
            ))
        } else {
            Ok(())
        }
    }

    /// The in-sync member that is asked for, or else the first that answers.
    fn successor(&self, cx: &Context, wanted: Option<MemberName>) -> Result<MemberName, String> {
        let is_fit = |name: &&MemberName| {
            let disk = self.feeds.get(*name).and_then(|feed| feed.progress(cx)).map(|(disk, _)| disk);
            disk.is_some() && cx.charter().and_then(|charter| charter.in_sync.get(*name).copied()) == disk
        };
        let mut fit = cx.role.roster().into_iter().filter(is_fit);
        match (&cx.log_error, wanted) {
            (Some(error), _) => Err(format!("the role cannot pass while the role log is out of reach: {error}")),
            (None, Some(name)) => fit.find(|each| **each == name).cloned().ok_or_else(|| {
                format!("{name} is not a standby that is running and in sync; `tidepost cluster status` lists those")
            }),
            (None, None) => fit.next().cloned().ok_or_else(|| {
                "no other member is running and in sync; start one, and wait until `tidepost cluster status` lists it".into()
            }),
        }
    }

    /// This member is stopping, or its server has failed.
    pub(in crate::cluster::core) fn resign(&mut self, cx: &mut Context, end: EndReason) {
        if self.leaving.is_none() {
            self.leave(cx, None, self.successor(cx, None).ok(), end);
        }
    }

    /// Hands over to a member that has the better claim.
    pub(super) fn give_way(&mut self, cx: &mut Context) {
        let better = self.feeds.values().find_map(|feed| Some((feed.name.clone(), feed.has_better_claim.clone()?)));
        if let Some((successor, end)) = better.filter(|_| self.leaving.is_none()) {
            self.leave(cx, None, Some(successor), end);
            self.leaving.iter_mut().for_each(|leaving| leaving.is_for_good = false);
        }
    }

    fn leave(&mut self, cx: &mut Context, ticket: Option<Ticket>, successor: Option<MemberName>, end: EndReason) {
        let is_for_good = ticket.is_none() && successor.is_some();
        self.leaving = Some(Leaving { ticket, successor, is_for_good, end, until: cx.now + LEAVING_PATIENCE });
        match self.server {
            Server::Open => cx.act(Action::StopServer),
            _ => self.server = Server::Ended,
        }
    }

    /// What the amendment does to the in-sync set. A directory that joins under an old name has not got the old disk,
    /// but that stays in the set until the rules for a failed member take it out.
    pub(super) fn amend_set(&self, set: &mut BTreeMap<MemberName, DiskId>) {
        if let Some(Amendment { name, change: RoleChange::Member { entry: None, .. }, .. }) = &self.amendment {
            set.remove(name);
        }
    }

    /// The log has confirmed our last page.
    pub(super) fn confirmed(&mut self, cx: &mut Context) {
        if let Some(amendment) = self.amendment.take_if(|amendment| amendment.is_sent) {
            cx.act(Action::Reply(amendment.ticket, Ok(None)));
        }
        if cx.role.lease().is_none() {
            self.released(cx);
        }
    }

    /// The log has no lease.
    pub(super) fn released(&mut self, cx: &mut Context) {
        match self.leaving.take() {
            Some(Leaving { ticket, successor, end, .. }) => {
                ticket.into_iter().for_each(|ticket| cx.act(Action::Reply(ticket, Ok(successor.clone()))));
                cx.finish(end);
            }
            None => cx.finish(EndReason::Deposed("its lease was taken away by a forced recovery".into())),
        }
    }

    pub(super) fn expire_requests(&mut self, cx: &mut Context) {
        let unknown = "so it is not known whether this was done; see `tidepost cluster status`";
        if let Some(amendment) = self.amendment.take_if(|amendment| amendment.until <= cx.now) {
            cx.act(Action::Reply(amendment.ticket, Err(format!("the role log did not answer, {unknown}"))));
        }
        if let Some(Leaving { ticket, end, .. }) = self.leaving.take_if(|leaving| leaving.until <= cx.now) {
            let why = format!("the server or the role log did not answer, {unknown}");
            ticket.into_iter().for_each(|ticket| cx.act(Action::Reply(ticket, Err(why.clone()))));
            cx.finish(end);
        }
    }
}
