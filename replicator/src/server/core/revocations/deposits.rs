//! Exchanging *deposits*, the encrypted pages of a record of revocations, on one connection.
//!
//! Each end keeps the other's deposits, and lists them when the link comes up. Their owner fetches
//! each one that differs from its own page, and only then replaces any. So a server that has lost its
//! record never overwrites the copy that it needs. One request is open at a time, so deposits cannot
//! hold up a slow link. Requests are numbered, and a repeated frame changes nothing.

use std::time::Duration;

use tidepost_queues::{RecoveryTables, Result, Store, unless_damaged};
use tidepost_wire::{Deposit, DepositTag, Frame, RevocationPage, ServerName, limits};

use super::record::take_returned;
use crate::server::core::base::{ConnectionId, Effect, Effects, Env, PeerError, ensure};

/// Pages of trims are sent at no more than this many bytes a second, however often a program trims.
const TRIM_BYTES_PER_S: u32 = 256;

/// What the open request asks of the peer.
enum Request {
    Fetch,
    Keep,
}

/// The exchange on one connection, in both directions.
pub(crate) struct Deposits {
    connection: ConnectionId,
    /// Whether this server has listed the deposits that it keeps for the peer.
    has_listed: bool,
    /// The number of the peer's last request.
    last_answered: u64,
    /// The tag of each of this server's pages at the peer, once the peer has listed them.
    held: Option<[DepositTag; limits::REVOCATION_PAGES]>,
    /// The pages that are still to be fetched.
    to_fetch: Vec<u8>,
    /// The number of this server's last request.
    last_asked: u64,
    open: Option<Request>,
    /// The version of this server's deposits that the peer has all of.
    delivered_version: Option<u64>,
    /// No page of trims is sent before this time, on the monotonic clock.
    paused_until: Option<Duration>,
}

impl Deposits {
    pub(crate) fn new(connection: ConnectionId) -> Self {
        Self {
            connection,
            has_listed: false,
            last_answered: 0,
            held: None,
            to_fetch: Vec::new(),
            last_asked: 0,
            open: None,
            delivered_version: None,
            paused_until: None,
        }
    }

    /// Whether every revocation that the peer had kept is in this server's record.
    pub(crate) fn are_returned(&self) -> bool {
        self.held.is_some()
            && self.to_fetch.is_empty()
            && !matches!(self.open, Some(Request::Fetch))
    }

    /// When [`Self::work`] next has something to do without any input.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.paused_until
    }

    /// Sends the list of what is kept here, and the next request if none is open.
    pub(crate) fn work(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        peer: &ServerName,
    ) -> Result<()> {
        if !self.has_listed {
            self.has_listed = true;
            // The peer replaces whatever is not listed.
            let tags = unless_damaged(store.deposit_tags(peer))?.unwrap_or_default();
            self.send(store, out, Frame::DepositsHeld(tags));
        }
        self.paused_until.take_if(|until| *until <= env.elapsed());
        let Some(held) = self.held.as_mut().filter(|_| self.open.is_none()) else { return Ok(()) };
        if let Some(page) = self.to_fetch.pop() {
            self.ask(store, out, page, None);
            return Ok(());
        }
        if self.delivered_version == Some(env.deposits.version()) {
            return Ok(());
        }
        let differs = |page: &u8| held[usize::from(*page)] != env.deposits.get(*page).tag();
        let Some(page) = (0..limits::REVOCATION_PAGES as u8).find(differs) else {
            self.delivered_version = Some(env.deposits.version());
            return Ok(());
        };
        let deposit = env.deposits.get(page);
        if !RevocationPage::is_for_access(page) {
            if self.paused_until.is_some() {
                return Ok(());
            }
            let pause = Duration::from_secs(deposit.0.len() as u64) / TRIM_BYTES_PER_S;
            self.paused_until = Some(env.elapsed() + pause);
        }
        held[usize::from(page)] = deposit.tag();
        self.ask(store, out, page, Some(deposit));
        Ok(())
    }

    fn ask(&mut self, store: &Store, out: &mut Effects, page: u8, deposit: Option<Deposit>) {
        assert!(self.open.is_none(), "one request is open at a time");
        self.open = Some(if deposit.is_some() { Request::Keep } else { Request::Fetch });
        self.last_asked += 1;
        self.send(store, out, Frame::DepositRequest { number: self.last_asked, page, deposit });
    }

    fn send(&self, store: &Store, out: &mut Effects, frame: Frame) {
        out.after_sync(store, Effect::Send(self.connection, frame));
    }

    /// Takes the peer's list of the deposits that it keeps for this server.
    pub(crate) fn listed(&mut self, env: &Env, tags: &[(u8, DepositTag)]) -> Result<(), PeerError> {
        if self.held.is_some() {
            return Ok(());
        }
        let held = self.held.insert([DepositTag::default(); limits::REVOCATION_PAGES]);
        for &(page, tag) in tags {
            check_page(page)?;
            held[usize::from(page)] = tag;
            if tag != env.deposits.get(page).tag() {
                self.to_fetch.push(page);
            }
        }
        // The pages for access have the lowest numbers, and are to come back first.
        self.to_fetch.sort_by(|a, b| b.cmp(a));
        Ok(())
    }

    /// Takes the peer's reply to a request.
    pub(crate) fn replied(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        number: u64,
        deposit: &Deposit,
    ) -> Result<()> {
        match self.open.take_if(|_| number == self.last_asked) {
            Some(Request::Fetch) => take_returned(tables, env, out, deposit),
            Some(Request::Keep) | None => Ok(()),
        }
    }

    /// Answers the peer's request to keep a `deposit` as this page, or with none to give it back.
    pub(crate) fn requested(
        &mut self,
        tables: &mut RecoveryTables,
        out: &mut Effects,
        peer: &ServerName,
        number: u64,
        page: u8,
        deposit: Option<Deposit>,
    ) -> Result<(), PeerError> {
        if number <= self.last_answered {
            return Ok(());
        }
        self.last_answered = number;
        check_page(page)?;
        let deposit = match deposit {
            Some(deposit) => {
                ensure(deposit.0.len() <= limits::DEPOSIT_BYTES, "a deposit is too long")?;
                tables.set_deposit(peer, page, deposit);
                Deposit::default()
            }
            None => unless_damaged(tables.deposit(peer, page))?.unwrap_or_default(),
        };
        self.send(tables, out, Frame::DepositReply { number, deposit });
        Ok(())
    }
}

fn check_page(page: u8) -> Result<(), PeerError> {
    ensure(usize::from(page) < limits::REVOCATION_PAGES, "a deposit is for no page")
}
