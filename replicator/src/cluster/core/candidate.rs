//! A standby's part in the role log: it watches the lease, keeps its own entry right, and claims when its turn has come.

use std::time::Duration;

use tidepost_wire::{Charter, Lease, RoleChange, RolePage, Tenure};

use super::context::Context;
use super::seat::{Seat, may_be_led_by_twin};
use crate::{LogTail, MemberTwin, Role, RoleLogError};

/// A claim that the log has confirmed.
pub(super) struct Won {
    pub(super) tenure: Tenure,
    /// The lease is timed from here.
    pub(super) sent_at: Duration,
}

pub(super) struct Candidate {
    run: u64,
    may_claim: bool,
    seat: Seat,
    /// It has just failed as coordinator, so the others get a lease's time to claim first.
    shy_until: Duration,
    /// When the lease was first seen as it is.
    seen_at: Duration,
    next_read: Duration,
    /// The page that is on its way, and when it left.
    sent: Option<(Role, Duration)>,
}

impl Candidate {
    pub(super) fn new(cx: &mut Context, may_claim: bool, is_shy: bool) -> Self {
        let shy_until = cx.now + cx.settings.lease * if is_shy { 2 } else { 0 };
        Self {
            run: cx.rng.u64(..),
            may_claim,
            seat: Seat::new(),
            shy_until,
            seen_at: cx.now,
            next_read: cx.now,
            sent: None,
        }
    }

    pub(super) fn read(&mut self, cx: &mut Context, answer: Result<(LogTail, RolePage), RoleLogError>, hears: bool) {
        self.next_read = cx.now + cx.pulse();
        match cx.log_answered(answer) {
            Some((tail, page)) => {
                let role = cx.role_of(page);
                if role.lease_position() != cx.role.lease_position() {
                    self.seen_at = cx.now;
                }
                (cx.role, cx.tail) = (role, Some(tail));
            }
            // The coordinator lives, and most likely cannot renew either.
            None if hears => self.seen_at = cx.now,
            None => {}
        }
    }

    pub(super) fn appended(&mut self, cx: &mut Context, answer: Result<Option<LogTail>, RoleLogError>) -> Option<Won> {
        let (tail, (role, sent_at)) = (cx.log_answered(answer), self.sent.take()?);
        self.next_read = cx.now + cx.pulse();
        (cx.tail, cx.role) = (Some(tail??), role);
        let tenure = Tenure { epoch: cx.role.position(), run: self.run };
        cx.role.lease().is_some_and(|lease| lease.tenure == tenure).then_some(Won { tenure, sent_at })
    }

    /// When it may claim, if it may at all.
    fn turn(&self, cx: &Context) -> Option<Duration> {
        // A log that stands before the promise has been put back, and its in-sync set may be wrong.
        let is_fit = self.may_claim
            && cx.is_in_sync()
            && cx.is_seated()
            && !self.seat.is_disputed()
            && cx.role.position() >= cx.journal.promised.epoch;
        let (charter, rank) = (cx.charter().filter(|_| is_fit)?, cx.role.rank(cx.me())? as u32);
        let wait = match (cx.role.lease(), &charter.successor) {
            // No other process can have this disk open, so that tenure is over.
            (Some(lease), _) if lease.tenure == cx.journal.promised && lease.holder == *cx.me() => Duration::ZERO,
            (Some(lease), _) if lease.tenure.run == self.run => Duration::ZERO,
            (Some(lease), _) => Duration::from_millis(lease.millis).saturating_add(cx.pulse() * rank),
            (None, Some(successor)) if successor == cx.me() => Duration::ZERO,
            (None, Some(_)) => cx.patience() + cx.pulse() * rank,
            (None, None) => cx.pulse() * rank,
        };
        Some(self.seen_at.saturating_add(wait).max(self.shy_until))
    }

    fn claim(&self, cx: &Context) -> Option<Role> {
        let mut charter = Charter { successor: None, ..cx.charter()?.clone() };
        // The holder is most likely gone, and every write would wait for it. It is added again if it is not.
        if let Some(holder) = cx.role.holder().filter(|holder| *holder != cx.me())
            && charter.in_sync.len() > cx.settings.min_in_sync
        {
            charter.in_sync.remove(holder);
        }
        let tenure = Tenure { epoch: cx.role.next_position(), run: self.run };
        let lease = Lease { holder: cx.me().clone(), tenure, millis: cx.settings.lease.as_millis() as u64 };
        Some(cx.role.amended([RoleChange::Lease(Some(lease)), RoleChange::Charter(charter)]))
    }

    /// Looks for a twin in the role as it now stands. Tells whether one has come to light.
    pub(super) fn finds_twin(&mut self, cx: &mut Context) -> bool {
        self.may_claim && self.seat.observe(cx, self.run)
    }

    pub(super) fn twin(&self) -> Option<MemberTwin> {
        self.seat.twin()
    }

    pub(super) fn work(&mut self, cx: &mut Context) {
        if cx.is_asking_log {
            return;
        }
        let is_due = self.turn(cx).is_some_and(|turn| turn <= cx.now);
        // The roster keeps the addresses of a twin that may be the coordinator, until its lease has run out.
        let may_register = self.may_claim && (is_due || !may_be_led_by_twin(cx, self.run));
        let registration = if may_register { self.seat.registration(cx) } else { None };
        match registration.or_else(|| self.claim(cx).filter(|_| is_due)).filter(|_| cx.tail.is_some()) {
            Some(role) => {
                cx.append_log(&role);
                self.sent = Some((role, cx.now));
            }
            None if cx.now >= self.next_read => cx.read_log(),
            None => {}
        }
    }

    pub(super) fn due(&self, cx: &Context) -> Option<Duration> {
        let turn = self.turn(cx).filter(|_| cx.tail.is_some());
        (!cx.is_asking_log).then(|| self.next_read.min(turn.unwrap_or(Duration::MAX)))
    }
}
