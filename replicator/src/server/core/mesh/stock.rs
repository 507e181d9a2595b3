//! What this server knows and holds as part of a mesh, and bringing that up to date with the rest of it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use tidepost_queues::{MeshTables, Result, Store};
use tidepost_wire::{Body, Holding, PairSettings, ProofVerifier, RouteCard, ServerName, StreamId, Subject};

use super::Here;
use super::beats::Heartbeats;
use super::board::{Announcements, Heading};
use super::copies::Copies;
use super::end::Endpoint;
use super::pairs::Pairs;
use super::relay_store::RelayStore;
use crate::server::core::base::{Effects, Env};

/// Subjects that are looked at in one turn.
const SUBJECTS: usize = 4096;
/// One that waits for something that gives no sign is looked at again after this long.
const PAUSE: Duration = Duration::from_millis(250);

/// What every channel has yet to take account of.
#[derive(Default)]
pub(super) struct News {
    pub(super) announcements: BTreeSet<Heading>,
    /// The subjects of which there may be something to send, and those of which our holding has changed.
    pub(super) subjects: BTreeSet<Subject>,
    pub(super) holdings: BTreeSet<Subject>,
    /// Who may be told what has changed.
    pub(super) is_rethought: bool,
}

pub(super) struct MeshState {
    pub(super) board: Announcements,
    pub(super) pairs: Pairs,
    /// The other ends of our own pairs.
    pub(super) ends: BTreeMap<ServerName, Endpoint>,
    pub(super) copies: Copies,
    pub(super) relay_store: RelayStore,
    pub(super) beats: Heartbeats,
    /// Those that are not empty.
    pub(super) holdings: BTreeMap<Subject, Holding>,
    pub(super) news: News,
    /// The subjects to be looked at now, and those to be looked at after a pause.
    pub(super) stale: BTreeSet<Subject>,
    later: (BTreeSet<Subject>, Duration),
    /// Each takes only its server's present key.
    pub(super) checkers: BTreeMap<ServerName, ProofVerifier>,
    pub(super) must_rethink: bool,
    pub(super) rethought: u64,
    has_relays: bool,
    signer: u128,
}

impl MeshState {
    /// It is to be [rethought](Self::rethink) before use.
    pub(super) fn load(store: &Store, env: &Env) -> Result<Self> {
        let (pairs, ends, copies, beats, holdings, news, stale, later, checkers) = Default::default();
        let (board, relay_store) = (Announcements::load(store, env)?, RelayStore::load(store)?);
        let (must_rethink, rethought, has_relays, signer) = (true, 0, false, 0);
        Ok(Self {
            board,
            pairs,
            ends,
            copies,
            relay_store,
            beats,
            holdings,
            news,
            stale,
            later,
            checkers,
            must_rethink,
            rethought,
            has_relays,
            signer,
        })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pairs.is_empty() && !self.has_relays && self.is_settled()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.stale.is_empty() && !self.must_rethink && !self.relay_store.has_condemned()
    }

    /// Works out again whom this server deals with and carries for, after a change of settings, keys or cards.
    pub(super) fn rethink(&mut self, here: &mut Here<'_>) -> Result<()> {
        self.board.purge(&mut here.store.mesh(), here.env, here.out);
        self.relay_store.purge(&mut here.store.mesh(), here.env, here.out);
        self.post_card(here.store, here.env)?;
        if mem::replace(&mut self.signer, here.env.key.public().fingerprint()) != self.signer {
            self.board.sign_all_again();
        }
        self.pairs = Pairs::of(here.env, &self.board);
        self.board.retain_pairs(&mut here.store.mesh(), |one, other| self.pairs.has(one, other));
        self.ends.retain(|name, _| self.pairs.has(here.env.name(), name));
        for name in self.pairs.other_ends(here.env.name()) {
            let end = self.ends.remove(name).map_or_else(|| Endpoint::load(here.store, name), Ok)?;
            self.ends.insert(name.clone(), end.with_news());
        }
        self.copies.track(here.store, here.out, self.pairs.ends().cloned().collect())?;
        for name in self.ends.keys().cloned().collect::<Vec<_>>() {
            for (id, copy) in self.copies.of(&name) {
                self.board.post_mark(&name, id, copy.mark_to_tell());
            }
            self.post_terms(here.env, &name);
        }
        here.peers.iter_mut().for_each(|(name, peer)| {
            peer.queues.is_meshed = self.ends.contains_key(name);
            peer.queues.is_near_by_relay &= peer.queues.is_meshed;
        });
        self.checkers.clear();
        self.beat_soon();
        self.stale.extend(self.subjects());
        (self.must_rethink, self.rethought, self.news.is_rethought) = (false, self.rethought + 1, true);
        Ok(())
    }

    fn post_card(&mut self, store: &Store, env: &Env) -> Result<()> {
        let mut card = RouteCard { era: store.era(), ..RouteCard::default() };
        for (name, peer) in &env.settings.peers {
            card.relays.extend(peer.relay.then(|| (name.clone(), peer.grants.read.clone())));
            if env.settings.via(name).next().is_some() || store.peer_state(name)?.is_bundled {
                card.ends.insert(name.clone());
            }
        }
        self.has_relays = !card.relays.is_empty();
        self.board.post(Body::RouteCard(card));
        Ok(())
    }

    fn post_terms(&mut self, env: &Env, name: &ServerName) {
        let Some(peer) = env.settings.peers.get(name) else { return };
        let terms = PairSettings {
            read: peer.grants.read.clone(),
            follow: peer.follow.clone(),
            max_delta: env.settings.max_delta,
            expire_after_ms: peer.link.expire_after.as_millis() as u64,
            former_keys: env.former_keys(name),
            pages: self.board.own_pages(name),
        };
        self.board.post(Body::PairSettings(name.clone(), terms));
    }

    /// All of which something is held, or is sent from here.
    pub(super) fn subjects(&self) -> BTreeSet<Subject> {
        let own = self.ends.keys().flat_map(|name| self.routes_with(name)).map(Subject::Envelopes);
        self.holdings
            .keys()
            .chain(self.relay_store.subjects())
            .chain(self.copies.subjects())
            .cloned()
            .chain(own)
            .collect()
    }

    /// What two servers have said to each other has changed what is needed of their parcels.
    pub(super) fn stir_envelopes(&mut self, one: &ServerName, other: &ServerName) {
        let is_theirs = |subject: &&Subject| matches!(subject, Subject::Envelopes(route) if [(one, other), (other, one)].contains(&(&route.from, &route.to)));
        let is_envelopes = |subject: &&Subject| matches!(subject, Subject::Envelopes(_));
        let held =
            self.holdings.keys().take_while(is_envelopes).chain(self.relay_store.subjects().take_while(is_envelopes));
        self.stale.extend(held.filter(is_theirs).cloned());
    }

    /// The same for all of a host's streams.
    pub(super) fn stir_history(&mut self, host: &ServerName) {
        let all = Subject::History(host.clone(), StreamId::FIRST)..=Subject::History(host.clone(), StreamId::LAST);
        self.stale.extend(self.relay_store.subjects().filter(|subject| all.contains(subject)).cloned());
        self.stale.extend(self.copies.of(host).map(|(id, _)| Subject::History(host.clone(), id)));
    }

    pub(super) fn stir_later(&mut self, env: &Env, subject: &Subject) {
        if self.later.0.is_empty() {
            self.later.1 = env.elapsed() + PAUSE;
        }
        self.later.0.insert(subject.clone());
    }

    /// Takes account of what has happened at our own pairs. Items are judged only after this.
    pub(super) fn review(&mut self, here: &mut Here<'_>) -> Result<()> {
        if self.must_rethink || self.board.card(here.env.name()).is_none_or(|card| card.era != here.store.era()) {
            self.rethink(here)?;
        }
        for (host, id, mark) in self.copies.refresh(here.store, here.out)? {
            if self.ends.contains_key(&host) && self.board.post_mark(&host, id, mark) {
                self.post_terms(here.env, &host);
            }
            if let Some((mark, _)) = mark.filter(|_| host == *here.env.name()) {
                self.note_recovered(id, mark.place);
            }
            self.stale.insert(Subject::History(host, id));
        }
        self.ends.keys().cloned().collect::<Vec<_>>().iter().try_for_each(|name| self.review_end(here, name))
    }

    /// Takes a bounded step towards having nothing stale.
    pub(super) fn settle(&mut self, here: &mut Here<'_>) -> Result<()> {
        self.review(here)?;
        if self.later.1 <= here.env.elapsed() {
            self.stale.append(&mut self.later.0);
        }
        let subjects: Vec<_> = std::iter::from_fn(|| self.stale.pop_first()).take(SUBJECTS).collect();
        subjects.iter().try_for_each(|subject| self.tend(here, subject))?;
        here.out.work_again_if(self.ends.values().any(Endpoint::has_news));
        self.relay_store.empty_condemned(&mut here.store.mesh())
    }

    pub(super) fn publish_if_due(&mut self, tables: &mut MeshTables, env: &Env, out: &mut Effects) {
        if self.board.due().is_some_and(|due| due <= env.elapsed()) {
            self.news.announcements.extend(self.board.publish(tables, env, out));
        }
    }

    pub(super) fn due(&self) -> Option<Duration> {
        let (later, signing) =
            ((!self.later.0.is_empty()).then_some(self.later.1), self.board.due().filter(|_| !self.is_idle()));
        self.ends.values().map(Endpoint::due).chain([later, signing]).flatten().min()
    }
}
