//! The newest announcement of each server on each topic, including this server's own.
//!
//! An announcement is a statement that a server signs about itself, for servers that it reaches
//! through relays or bundle files. Examples are its route card, which lists its relays, and its
//! marks, which say how far it has copied each stream. A higher serial number replaces a lower one.
//!
//! The caller must verify another server's announcement, and check that it is newer, before it
//! inserts it. That writes it to the open transaction. This server's own are kept only in memory: a
//! posted change is visible here at once, and can be sent after the next [`Announcements::publish`]
//! has signed it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use tidepost_queues::{MeshTables, Result, Store};
use tidepost_wire::{
    Announcement, AnnouncementBody, CopyMark, CopyStarts, Erasure, MarkPage, PairSettings,
    PairStatus, Place, RouteCard, ServerName, StreamId, Topic, limits,
};

use super::pairs::Pairs;
use crate::server::core::base::{Effects, Env};

/// The least time between two signings of progress, so that a busy stream cannot flood the mesh.
const SIGNING_INTERVAL: Duration = Duration::from_millis(100);

/// Identifies the announcements that replace each other.
///
/// Keys sort by topic first. Gossip is sent in this order, so that a route card arrives before the
/// announcements that depend on it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AnnouncementKey {
    pub(crate) topic: Topic,
    pub(crate) author: ServerName,
}

/// Where a follower that has no copy of a stream begins one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopyStart {
    /// With all the history that the host has.
    Beginning,
    /// With the run after this place, whose records are old and are hidden.
    After(Place),
    /// The follower wants no old records, and the host has yet to say which those are.
    Unknown,
}

/// What is known under one key.
struct Entry {
    /// The present content. For this server's own announcement it may be newer than `signed`.
    body: AnnouncementBody,
    /// The form that is sent to neighbours. It is `None` until our own body is first signed.
    signed: Option<SignedForm>,
}

/// An announcement with the key that signed it.
struct SignedForm {
    announcement: Announcement,
    /// The fingerprint of the signing key, or 0 if no known key verifies a stored announcement.
    signer: u128,
}

/// The table of announcements. An entry's body always has the topic of its key.
pub(crate) struct Announcements {
    /// This server's name.
    me: ServerName,
    entries: BTreeMap<AnnouncementKey, Entry>,
    /// The topics on which this server's own announcement has yet to be signed.
    unsigned: BTreeSet<Topic>,
    /// The earliest monotonic time at which a change that is not urgent is signed.
    next_signing: Duration,
}

impl Announcements {
    /// Reads the stored announcements and verifies each again. One that fails gets no signer, so
    /// the first [`Self::drop_untrusted`] removes it.
    pub(super) fn load(store: &Store, env: &Env) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for announcement in store.announcements()? {
            // One that cannot be decoded counts as missing, which is safe: gossip can bring it
            // again.
            let Ok(body) = announcement.body() else { continue };
            let author = announcement.author.clone();
            let signing_key =
                env.keys.of(&author).iter().find(|key| announcement.verify(key).is_ok());
            let signer = signing_key.map_or(0, |key| key.fingerprint());
            let key = AnnouncementKey { topic: body.topic(), author };
            entries.insert(key, Entry { body, signed: Some(SignedForm { announcement, signer }) });
        }
        Ok(Self {
            me: env.name().clone(),
            entries,
            unsigned: BTreeSet::new(),
            next_signing: Duration::ZERO,
        })
    }

    /// Removes other servers' announcements whose signing key is no longer trusted.
    ///
    /// A key that was only rotated still counts until its successor announces something. Otherwise
    /// a relay would drop all that it stores for a server whenever that server rotates.
    pub(crate) fn drop_untrusted(&mut self, tables: &mut MeshTables, env: &Env, out: &mut Effects) {
        let is_trusted = |author: &ServerName, signer: u128| {
            let mut keys = env.keys.of(author).iter().enumerate();
            keys.any(|(age, key)| {
                key.fingerprint() == signer && (age == 0 || env.keys.is_superseded(author, key))
            })
        };
        let mut dropped_authors = BTreeSet::new();
        self.entries.retain(|AnnouncementKey { topic, author }, entry| {
            let is_kept = *author == self.me
                || entry.signed.as_ref().is_some_and(|signed| is_trusted(author, signed.signer));
            if !is_kept {
                tables.drop_announcement(topic, author);
                dropped_authors.insert(author.clone());
            }
            is_kept
        });
        for author in dropped_authors {
            let detail =
                format!("the marks on disk from {author}, whose key is no longer a peer's");
            out.report_refusal(Some(&author), "removed_key", detail);
        }
    }

    /// Removes the announcements whose author and addressee are not one of `pairs`.
    pub(super) fn retain_pairs(&mut self, tables: &mut MeshTables, pairs: &Pairs) {
        self.entries.retain(|AnnouncementKey { topic, author }, _| {
            let is_kept = topic.addressee().is_none_or(|to| pairs.contains(author, to));
            if !is_kept && *author != self.me {
                tables.drop_announcement(topic, author);
            }
            is_kept
        });
    }

    /// Stores another server's verified announcement, and returns the body that it replaces.
    /// `signer` is the fingerprint of the key that verified it.
    pub(crate) fn insert(
        &mut self,
        tables: &mut MeshTables,
        announcement: Announcement,
        body: AnnouncementBody,
        signer: u128,
    ) -> Option<AnnouncementBody> {
        assert!(announcement.author != self.me, "our own announcements are posted, not received");
        let key = AnnouncementKey { topic: body.topic(), author: announcement.author.clone() };
        tables.keep_announcement(&key.topic, &announcement);
        let entry = Entry { body, signed: Some(SignedForm { announcement, signer }) };
        let replaced = self.entries.insert(key, entry);
        replaced.map(|entry| entry.body)
    }
}

/// Lookups.
impl Announcements {
    /// This server's name.
    pub(crate) fn me(&self) -> &ServerName {
        &self.me
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &AnnouncementKey> {
        self.entries.keys()
    }

    /// The announcement to give to neighbours, if it is signed by its author's present key.
    pub(crate) fn signed(&self, env: &Env, key: &AnnouncementKey) -> Option<&Announcement> {
        let signed = self.entries.get(key)?.signed.as_ref()?;
        let is_current = env.present_key(&key.author)?.fingerprint() == signed.signer;
        is_current.then_some(&signed.announcement)
    }

    fn body(&self, topic: Topic, author: &ServerName) -> Option<&AnnouncementBody> {
        let entry = self.entries.get(&AnnouncementKey { topic, author: author.clone() })?;
        Some(&entry.body)
    }

    /// Every route card with its author. They are the first entries, since their topic sorts first.
    pub(super) fn route_cards(&self) -> impl Iterator<Item = (&ServerName, &RouteCard)> {
        self.entries.iter().map_while(|(key, entry)| match &entry.body {
            AnnouncementBody::RouteCard(card) => Some((&key.author, card)),
            _ => None,
        })
    }

    /// The relays and the other endpoints that `author` has named.
    pub(crate) fn route_card(&self, author: &ServerName) -> Option<&RouteCard> {
        match self.body(Topic::RouteCard, author)? {
            AnnouncementBody::RouteCard(card) => Some(card),
            _ => None,
        }
    }

    /// What `from` lets `to` read, and which of `to`'s streams it follows.
    pub(crate) fn pair_settings(
        &self,
        from: &ServerName,
        to: &ServerName,
    ) -> Option<&PairSettings> {
        match self.body(Topic::PairSettings(to.clone()), from)? {
            AnnouncementBody::PairSettings(_, settings) => Some(settings),
            _ => None,
        }
    }

    /// How far the deltas between the two servers have come, as `from` reports it to `to`.
    pub(crate) fn pair_status(&self, from: &ServerName, to: &ServerName) -> Option<&PairStatus> {
        match self.body(Topic::PairStatus(to.clone()), from)? {
            AnnouncementBody::PairStatus(_, status) => Some(status),
            _ => None,
        }
    }

    /// The deltas that `host` asks `origin` to erase from the copies that it keeps.
    pub(crate) fn erasures_asked(&self, host: &ServerName, origin: &ServerName) -> &[Erasure] {
        match self.body(Topic::Erase(origin.clone()), host) {
            Some(AnnouncementBody::Erase(_, list)) => list,
            _ => &[],
        }
    }

    /// The last list of erasures that `origin` has carried out for `host`.
    pub(crate) fn erasures_done(&self, origin: &ServerName, host: &ServerName) -> &[Erasure] {
        match self.body(Topic::Erased(host.clone()), origin) {
            Some(AnnouncementBody::Erased(_, list)) => list,
            _ => &[],
        }
    }

    /// Whether `follower` wants its new copies of `host`'s streams without old records, if it has
    /// said so either way.
    pub(crate) fn follows_from_now(
        &self,
        follower: &ServerName,
        host: &ServerName,
    ) -> Option<bool> {
        match self.body(Topic::FromNow(host.clone()), follower)? {
            AnnouncementBody::FromNow(_, is_on) => Some(*is_on),
            _ => None,
        }
    }

    /// What `host` has last announced of where the new copies of `follower` begin.
    pub(crate) fn copy_starts(
        &self,
        host: &ServerName,
        follower: &ServerName,
    ) -> Option<&CopyStarts> {
        match self.body(Topic::Starts(follower.clone()), host)? {
            AnnouncementBody::Starts(_, starts) => Some(starts),
            _ => None,
        }
    }

    /// Where `follower` begins a copy of one of `host`'s streams, by what the two have announced.
    pub(crate) fn copy_start(
        &self,
        follower: &ServerName,
        host: &ServerName,
        id: StreamId,
    ) -> CopyStart {
        if self.follows_from_now(follower, host) != Some(true) {
            return CopyStart::Beginning;
        }
        let era = self.route_card(host).map(|card| card.era);
        match self.copy_starts(host, follower) {
            Some(starts) if Some(starts.era) == era && id <= starts.through => {
                starts.places.get(&id).map_or(CopyStart::Beginning, |at| CopyStart::After(*at))
            }
            _ => CopyStart::Unknown,
        }
    }

    /// Whether the route card of `author` shows a release that knows erased deltas.
    pub(crate) fn knows_erasing(&self, author: &ServerName) -> bool {
        let key = AnnouncementKey { topic: Topic::RouteCard, author: author.clone() };
        let signed = self.entries.get(&key).and_then(|entry| entry.signed.as_ref());
        signed.is_some_and(|signed| signed.announcement.knows_erasing())
    }

    /// Whether the route card of `author` is known, and shows release 0.1.0.
    pub(crate) fn is_first_release(&self, author: &ServerName) -> bool {
        *author != self.me && self.route_card(author).is_some() && !self.knows_erasing(author)
    }

    /// One of the 256 pages of a follower's marks for a host's streams. A page that the follower's
    /// pair settings do not list is from before it lost its data, and is ignored.
    pub(crate) fn mark_page(
        &self,
        follower: &ServerName,
        host: &ServerName,
        page: u8,
    ) -> Option<&MarkPage> {
        match self.body(Topic::Page(host.clone(), page), follower)? {
            AnnouncementBody::Page(.., marks)
                if self.pair_settings(follower, host)?.pages.contains(&page) =>
            {
                Some(marks)
            }
            _ => None,
        }
    }

    /// How far `follower` says that it has committed one of `host`'s streams.
    pub(crate) fn copy_mark(
        &self,
        follower: &ServerName,
        host: &ServerName,
        id: StreamId,
    ) -> Option<CopyMark> {
        self.mark_page(follower, host, id.page())?.get(&id).copied()
    }
}

/// This server's own announcements.
impl Announcements {
    fn own_key(&self, topic: Topic) -> AnnouncementKey {
        AnnouncementKey { topic, author: self.me.clone() }
    }

    /// Sets this server's announcement on a topic, to be signed if it differs from the last.
    pub(crate) fn post(&mut self, body: AnnouncementBody) {
        if self.body(body.topic(), &self.me) != Some(&body) {
            self.post_always(body);
        }
    }

    /// Sets this server's announcement on a topic, to be signed even if it is unchanged.
    pub(crate) fn post_always(&mut self, body: AnnouncementBody) {
        let key = self.own_key(body.topic());
        self.unsigned.insert(key.topic.clone());
        let signed = self.entries.remove(&key).and_then(|old| old.signed);
        self.entries.insert(key, Entry { body, signed });
    }

    /// Sets or, with `None`, removes this server's mark for one of `host`'s streams. Returns
    /// whether that began a new page, in which case the pair settings must be posted again.
    pub(crate) fn post_mark(
        &mut self,
        host: &ServerName,
        id: StreamId,
        mark: Option<CopyMark>,
    ) -> bool {
        let key = self.own_key(Topic::Page(host.clone(), id.page()));
        let is_new_page = mark.is_some() && !self.entries.contains_key(&key);
        if is_new_page {
            self.post_always(AnnouncementBody::Page(host.clone(), id.page(), MarkPage::new()));
        }
        if let Some(Entry { body: AnnouncementBody::Page(.., marks), .. }) =
            self.entries.get_mut(&key)
        {
            let old = match mark {
                Some(new) => marks.insert(id, new),
                None => marks.remove(&id),
            };
            if old != mark {
                self.unsigned.insert(key.topic);
            }
        }
        is_new_page
    }

    /// Posts what this server grants to `peer` and follows of it, with its pages of marks.
    pub(crate) fn post_pair_settings(&mut self, env: &Env, peer: &ServerName) {
        let Some(configured) = env.settings.peers.get(peer) else { return };
        let has_page = |page: &u8| self.body(Topic::Page(peer.clone(), *page), &self.me).is_some();
        let settings = PairSettings {
            read: configured.grants.read.clone(),
            follow: configured.follow.clone(),
            max_delta: env.settings.max_delta,
            expire_after_ms: configured.link.expire_after.as_millis() as u64,
            former_keys: env.former_keys(peer),
            pages: (0..=u8::MAX).filter(has_page).collect(),
        };
        self.post(AnnouncementBody::PairSettings(peer.clone(), settings));
    }

    /// Makes the next [`Self::publish`] sign all of this server's announcements with a new serial.
    pub(crate) fn sign_all_again(&mut self) {
        let own = self.entries.keys().filter(|key| key.author == self.me);
        self.unsigned.extend(own.map(|key| key.topic.clone()));
    }

    pub(crate) fn has_unsigned(&self) -> bool {
        !self.unsigned.is_empty()
    }

    /// When to publish next. Routes, settings and heartbeats do not wait for the signing interval.
    pub(crate) fn due(&self) -> Option<Duration> {
        let is_urgent = |topic: &Topic| {
            matches!(
                topic,
                Topic::RouteCard
                    | Topic::PairSettings(_)
                    | Topic::Heartbeat
                    | Topic::FromNow(_)
                    | Topic::Starts(_)
            )
        };
        if self.unsigned.iter().any(is_urgent) {
            Some(Duration::ZERO)
        } else {
            self.has_unsigned().then_some(self.next_signing)
        }
    }

    /// Signs this server's changed announcements under one new serial, and returns their keys.
    pub(crate) fn publish(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        out: &mut Effects,
    ) -> Vec<AnnouncementKey> {
        self.next_signing = env.elapsed() + SIGNING_INTERVAL;
        let serial = tables.next_serial(env.now.wall);
        let signer = env.key.public().fingerprint();
        let mut published = Vec::new();
        for topic in mem::take(&mut self.unsigned) {
            let key = self.own_key(topic);
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            let announcement = Announcement::sign(&self.me, serial, &entry.body, &env.key);
            if announcement.encoded.len() <= limits::ANNOUNCEMENT_BYTES {
                entry.signed = Some(SignedForm { announcement, signer });
                published.push(key);
            } else {
                let detail = "our grants for relays take more than 1 MiB; use fewer patterns";
                out.report_refusal(None, "too_large", detail.into());
            }
        }
        published
    }
}
