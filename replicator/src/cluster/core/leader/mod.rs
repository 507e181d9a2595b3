//! The coordinator. It numbers the server's transactions, and clears each once every in-sync member has synced it.
//!
//! It begins with an entry of its own. The server is opened only when that is cleared and applied, so it says nothing
//! that rests on an entry which the next coordinator might lack.

mod feed;
mod in_sync;
mod lease;
mod ledger;
mod requests;
mod status;

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::{Commit, Loss};
use tidepost_wire::{Charter, DiskId, Lease, MemberName, RoleChange, Tenure};

use self::feed::Feed;
use self::lease::Tenancy;
use self::ledger::Ledger;
use self::requests::{Amendment, Leaving};
use super::candidate::Won;
use super::context::Context;
use super::io::{Action, EndReason, Input};
use super::work::{JobResult, JournalJob};
use crate::ClusterEvent;
use crate::server::core::ConnectionId;

/// If its own disk takes this long over one write, it lets another member have the role.
const STUCK: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Server {
    Unopened,
    Open,
    Ended,
}

pub(super) struct Leader {
    tenure: Tenure,
    tenancy: Tenancy,
    /// From when its own promise is synced.
    ledger: Option<Ledger>,
    feeds: BTreeMap<MemberName, Feed>,
    /// The disks that are waited for so that they can be named as in sync.
    joining: BTreeMap<MemberName, DiskId>,
    server: Server,
    /// The server's transaction that is not cleared, and since when it has been writing one that is.
    proposed: Option<u64>,
    storing_since: Option<Duration>,
    amendment: Option<Amendment>,
    leaving: Option<Leaving>,
}

impl Leader {
    pub(super) fn new(cx: &mut Context, Won { tenure, sent_at }: Won) -> Self {
        cx.report(ClusterEvent::Claimed { epoch: tenure.epoch });
        Self {
            tenure,
            tenancy: Tenancy::new(cx, tenure, sent_at),
            ledger: None,
            feeds: BTreeMap::new(),
            joining: BTreeMap::new(),
            server: Server::Unopened,
            proposed: None,
            storing_since: None,
            amendment: None,
            leaving: None,
        }
    }

    /// Until when it may take itself for the coordinator. Safety does not rest on this, but fresh reads do.
    pub(super) fn sure_until(&self, cx: &Context) -> Duration {
        self.tenancy.renewed_at.max(self.loyal_at(cx).unwrap_or_default()) + cx.settings.lease
    }

    pub(super) fn is_serving(&self, cx: &Context) -> bool {
        self.server == Server::Open && cx.now < self.sure_until(cx)
    }

    fn feed_on(&mut self, connection: ConnectionId) -> Option<(&mut Feed, &Ledger)> {
        self.feeds.values_mut().find(|feed| feed.connection() == Some(connection)).zip(self.ledger.as_ref())
    }

    pub(super) fn handle(&mut self, cx: &mut Context, input: Input) {
        match input {
            Input::Connected { connection, dialled, is_outdated } => {
                let feed = dialled.and_then(|name| self.feeds.get_mut(&name));
                // Whoever dials in leads too. The role log and the members will show which of us has lost.
                if !feed.is_some_and(|feed| feed.connected(cx, connection, self.tenure, is_outdated)) {
                    cx.act(Action::Close(connection));
                }
            }
            Input::DialFailed { member, cause } => {
                self.feeds.get_mut(&member).into_iter().for_each(|feed| feed.dial_failed(cx, cause.clone()))
            }
            Input::Received(connection, frames) => {
                if let Some((feed, ledger)) = self.feed_on(connection) {
                    feed.received(cx, ledger, frames);
                }
            }
            Input::Disconnected { connection, cause } => {
                if let Some((feed, _)) = self.feed_on(connection) {
                    feed.lose(cx, cause);
                }
            }
            Input::JobDone(JobResult::Read(connection, entries)) => {
                if let Some((feed, _)) = self.feed_on(connection) {
                    feed.read(cx, entries);
                }
            }
            Input::JobDone(JobResult::SnapshotChunk(connection, part)) => {
                if let Some((feed, _)) = self.feed_on(connection) {
                    feed.part(cx, part);
                }
            }
            Input::JobDone(_) => {}
            Input::LogRead(answer) => {
                if self.tenancy.read(cx, answer) {
                    self.released(cx);
                }
            }
            Input::LogAppended(answer) => {
                if self.tenancy.appended(cx, answer) {
                    self.confirmed(cx);
                }
            }
            Input::Propose(body) => {
                if let Some(ledger) = self.ledger.as_mut().filter(|_| self.server == Server::Open) {
                    ledger.push(body);
                    self.proposed = Some(ledger.head());
                }
            }
            Input::Stored(number) => {
                (cx.applied, self.storing_since) = (self.ledger.as_ref().map(|ledger| ledger.stamp(number)), None);
            }
            Input::ServerEnded => {
                (self.server, self.storing_since) = (Server::Ended, None);
                self.resign(cx, EndReason::ServerFailed);
            }
            Input::Request(ticket, request) => self.ask(cx, ticket, request),
            Input::Stop => self.resign(cx, EndReason::Resigned),
        }
    }

    pub(super) fn work(&mut self, cx: &mut Context) {
        // Before anything is cleared, so that a member which was frozen does not act on acks that it finds waiting.
        if cx.now >= self.sure_until(cx) {
            return cx
                .finish(EndReason::Deposed("its lease ran out, and not every in-sync member has answered".into()));
        } else if [cx.journal_job, self.storing_since].into_iter().flatten().any(|since| cx.now >= since + STUCK) {
            return cx.finish(EndReason::ServerFailed);
        }
        self.expire_requests(cx);
        self.give_way(cx);
        self.begin(cx);
        self.follow_roster(cx);
        self.choose_joiners(cx);
        self.clear(cx);
        self.serve(cx);
        if let Some(ledger) = &mut self.ledger {
            let spare = self.feeds.values().map(|feed| feed.needs_after).fold(cx.applied_number(), u64::min);
            ledger.work(cx);
            self.feeds.values_mut().for_each(|feed| feed.work(cx, ledger, spare));
            cx.trim(spare);
        }
        self.write_log(cx);
    }

    /// Once the jobs of its time as a standby are done, it promises itself and numbers its first entry.
    fn begin(&mut self, cx: &mut Context) {
        if self.ledger.is_some() || !cx.is_idle() {
        } else if !cx.is_in_sync() || cx.journal.promised > self.tenure {
            cx.finish(EndReason::Deposed("another coordinator reached it while its claim was on the way".into()));
        } else if cx.journal.promised < self.tenure {
            cx.start_journal(JournalJob::Promise(self.tenure));
        } else {
            let loss = cx.charter().filter(|charter| charter.has_untold_loss).map(|_| Loss::Forced.as_rows());
            let first = Commit::of_rows(loss.unwrap_or_default()).to_entry();
            self.ledger = Some(Ledger::new(self.tenure, cx.journal.outline.head(), first));
        }
    }

    /// Keeps one feed for each other member.
    fn follow_roster(&mut self, cx: &mut Context) {
        let outdated = self.feeds.extract_if(.., |name, feed| cx.role.entry(name) != Some(&feed.entry));
        outdated.collect::<Vec<_>>().iter_mut().for_each(|(_, feed)| feed.lose(cx, String::new()));
        for name in cx.role.roster().into_iter().filter(|name| *name != cx.me() && self.ledger.is_some()) {
            if let Some(entry) = cx.role.entry(name).filter(|_| !self.feeds.contains_key(name)) {
                self.feeds.insert(name.clone(), Feed::new(cx, name.clone(), entry.clone()));
            }
        }
    }

    fn serve(&mut self, cx: &mut Context) {
        let Some(ledger) = &self.ledger else { return };
        if self.server == Server::Unopened {
            cx.apply_cleared();
            if cx.applied_number() == ledger.first {
                self.server = Server::Open;
                cx.act(Action::Serve { epoch: self.tenure.epoch });
            }
        } else if let Some(number) = self.proposed.take_if(|number| *number <= cx.cleared) {
            self.storing_since = Some(cx.now);
            cx.act(Action::Cleared(ledger.stamp(number)));
        }
    }

    fn write_log(&mut self, cx: &mut Context) {
        // If the log was lost, another member may have claimed before that. Then not all would answer.
        let is_confirmed = self.tenancy.found_lost_at.is_none_or(|found| self.loyal_at(cx) >= Some(found));
        let (true, Some(old)) = (self.tenancy.is_ready(cx) && is_confirmed, cx.charter()) else { return };
        let has_untold_loss =
            old.has_untold_loss && self.ledger.as_ref().is_none_or(|ledger| cx.cleared < ledger.first);
        let mut charter = Charter { in_sync: self.wanted_set(cx, old.in_sync.clone()), has_untold_loss, ..old.clone() };
        self.amend_set(&mut charter.in_sync);
        let millis = cx.settings.lease.as_millis() as u64;
        let mut lease = Some(Lease { holder: cx.me().clone(), tenure: self.tenure, millis });
        if let Some(leaving) = self.leaving.as_ref().filter(|_| self.server == Server::Ended) {
            (lease, charter.successor) = (None, leaving.successor.clone());
            if leaving.is_for_good && charter.in_sync.len() > cx.settings.min_in_sync {
                charter.in_sync.remove(cx.me());
            }
        }
        if charter != *old || lease.is_none() || self.amendment.is_some() || self.tenancy.is_due(cx) {
            let amended = self.amendment.as_mut().map(|amendment| {
                amendment.is_sent = true;
                amendment.change.clone()
            });
            let role =
                cx.role.amended([RoleChange::Lease(lease), RoleChange::Charter(charter)].into_iter().chain(amended));
            self.tenancy.send(cx, role);
        }
    }

    pub(super) fn due(&self, cx: &Context) -> Duration {
        let feeds = self.feeds.values().filter_map(|feed| feed.due(cx));
        feeds.chain(self.tenancy.due(cx)).fold(self.sure_until(cx).min(cx.now + cx.pulse()), Duration::min)
    }
}
