//! Replaces the key with which a cluster's members know each other, after one has been removed.
//!
//! The leader (the coordinator) makes a key, and offers it to every member in the roster. Once all
//! have synced it, a *page* of the external role log names it, and the members refuse the old one.
//! So no member that is away is locked out. Nothing here is stored: the page says that a new key is
//! needed, and the next coordinator begins again with a key of its own.

use std::collections::BTreeSet;
use std::time::Duration;

use tidepost_wire::{ClusterState, MemberFrame, MemberName};

use super::link::StandbyLink;
use super::links::StandbyLinks;
use crate::cluster::core::base::{Action, Effects, NewKey, RoleLogClient};

/// The time between two offers to a member that has not answered, or two tries to make a key.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The most former keys in a page.
const FORMER_KEYS: usize = 16;

/// A member's name, with the random number of its directory.
type Seat = (MemberName, u64);

fn seat_of(name: &MemberName, link: &StandbyLink) -> Seat {
    (name.clone(), link.entry().seat)
}

/// The coordinator's state in a change of the key.
#[derive(Default)]
pub(super) struct KeyChange {
    is_making: bool,
    key: Option<NewKey>,
    /// The members that have been sent the key.
    offered_to: BTreeSet<Seat>,
    /// The members that have synced it.
    holders: BTreeSet<Seat>,
    retry_at: Duration,
}

impl KeyChange {
    pub(super) fn key_made(&mut self, now: Duration, key: Option<NewKey>) {
        let retry_at = if key.is_some() { now } else { now + RETRY_AFTER };
        *self = Self { key, retry_at, ..Self::default() };
    }

    /// Takes the answers to an offer out of the frames that have come from a member.
    pub(super) fn take_frames(
        &mut self,
        name: &MemberName,
        link: &StandbyLink,
        frames: &mut Vec<MemberFrame>,
    ) {
        for frame in frames.extract_if(.., |frame| matches!(frame, MemberFrame::HasKey(_))) {
            if self.key.as_ref().is_some_and(|key| frame == MemberFrame::HasKey(key.public.clone()))
            {
                self.holders.insert(seat_of(name, link));
            }
        }
    }

    /// Makes and offers a key, if the role log asks for one. The links must match its roster.
    pub(super) fn work(
        &mut self,
        now: Duration,
        log: &RoleLogClient,
        links: &StandbyLinks,
        out: &mut Effects,
    ) {
        let is_needed = log.charter().is_some_and(|charter| charter.needs_new_key);
        let has_left =
            |(name, seat): &Seat| links.get(name).is_none_or(|link| link.entry().seat != *seat);
        if !is_needed || self.offered_to.iter().any(has_left) {
            *self = Self { is_making: self.is_making, ..Self::default() };
        }
        if !is_needed || self.is_making || now < self.retry_at {
            return;
        }
        self.retry_at = now + RETRY_AFTER;
        let Some(key) = &self.key else {
            self.is_making = true;
            return out.push(Action::MakeKey);
        };
        for (name, link) in links.iter() {
            if let Some(connection) = link.connection()
                && !self.holders.contains(&seat_of(name, link))
            {
                self.offered_to.insert(seat_of(name, link));
                out.send(connection, MemberFrame::NextKey(key.secret_pem.clone()));
            }
        }
    }

    /// The members that have not synced the new key.
    pub(super) fn lacking(&self, links: &StandbyLinks) -> Vec<MemberName> {
        let lacking =
            links.iter().filter(|(name, link)| !self.holders.contains(&seat_of(name, link)));
        lacking.map(|(name, _)| name.clone()).collect()
    }

    /// Names the new key in the next page, if every member has it.
    pub(super) fn amend_charter(&self, links: &StandbyLinks, charter: &mut ClusterState) {
        if let Some(key) = self.key.as_ref().filter(|_| self.lacking(links).is_empty()) {
            let former = &mut charter.former_keys;
            former.push(std::mem::replace(&mut charter.key, key.public.clone()));
            former.drain(..former.len().saturating_sub(FORMER_KEYS));
            charter.needs_new_key = false;
        }
    }
}
