//! The newest bulletin on each topic, ours among them. Ours are up to date at once, and signed a little later.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use tidepost_queues::{MeshTables, Result, Store};
use tidepost_wire::{
    Announcement, Body, Mark, MarkPage, PairSettings, PairStatus, RouteCard, Serial, ServerName, StreamId, Topic,
    limits,
};

use crate::server::core::base::{Effects, Env};

/// The least time between two signings of marks, so that a busy stream does not flood the mesh with them.
const PACE: Duration = Duration::from_millis(100);

/// A topic and its author.
pub(super) type Heading = (Topic, ServerName);

struct Posted {
    body: Body,
    /// With the fingerprint of its key.
    signed: Option<(Announcement, u128)>,
}

pub(super) struct Announcements {
    me: ServerName,
    posted: BTreeMap<Heading, Posted>,
    unsigned: BTreeSet<Topic>,
    signs_at: Duration,
}

impl Announcements {
    /// What is on disk passes the same check as what comes over a link.
    pub(super) fn load(store: &Store, env: &Env) -> Result<Self> {
        let (posted, unsigned, signs_at) = Default::default();
        let mut board = Self { me: env.name().clone(), posted, unsigned, signs_at };
        for announcement in store.announcements()? {
            let Ok(body) = announcement.body() else { continue };
            let key = env.keys.of(&announcement.author).iter().find(|key| announcement.verify(key).is_ok());
            let (heading, signer) =
                ((body.topic(), announcement.author.clone()), key.map_or(0, |key| key.fingerprint()));
            board.posted.insert(heading, Posted { body, signed: Some((announcement, signer)) });
        }
        Ok(board)
    }

    /// Takes down what a key has signed that is no longer believed. One that was only rotated away from still
    /// counts until its successor speaks, or a relay would drop all that it holds for that server.
    pub(super) fn purge(&mut self, tables: &mut MeshTables, env: &Env, out: &mut Effects) {
        let (me, mut authors) = (self.me.clone(), BTreeSet::new());
        let is_believed = |author: &ServerName, signer: u128| {
            let mut keys = env.keys.of(author).iter().enumerate();
            keys.any(|(n, key)| key.fingerprint() == signer && (n == 0 || env.keys.is_superseded(author, key)))
        };
        self.posted.retain(|(topic, author), posted| {
            let stays = *author == me || posted.signed.as_ref().is_some_and(|(_, signer)| is_believed(author, *signer));
            if !stays {
                tables.drop_announcement(topic, author);
                authors.insert(author.clone());
            }
            stays
        });
        for author in authors {
            out.report_refusal(
                Some(&author),
                "removed_key",
                format!("the marks on disk from {author}, whose key is no longer a peer's"),
            );
        }
    }

    /// Takes down what is between two servers that are not a pair here.
    pub(super) fn retain_pairs(&mut self, tables: &mut MeshTables, is_pair: impl Fn(&ServerName, &ServerName) -> bool) {
        self.posted.retain(|(topic, author), _| {
            let stays = topic.addressee().is_none_or(|to| is_pair(author, to));
            if !stays && *author != self.me {
                tables.drop_announcement(topic, author);
            }
            stays
        });
    }

    pub(super) fn me(&self) -> &ServerName {
        &self.me
    }

    pub(super) fn headings(&self) -> impl Iterator<Item = &Heading> {
        self.posted.keys()
    }

    /// If it is under its author's present key.
    pub(super) fn announcement(&self, env: &Env, heading: &Heading) -> Option<&Announcement> {
        let (announcement, signer) = self.posted.get(heading)?.signed.as_ref()?;
        (env.present_key(&heading.1)?.fingerprint() == *signer).then_some(announcement)
    }

    pub(super) fn body(&self, topic: Topic, author: &ServerName) -> Option<&Body> {
        self.posted.get(&(topic, author.clone())).map(|posted| &posted.body)
    }

    pub(super) fn cards(&self) -> impl Iterator<Item = (&ServerName, &RouteCard)> {
        self.posted.iter().map_while(|((_, author), posted)| match &posted.body {
            Body::RouteCard(card) => Some((author, card)),
            _ => None,
        })
    }

    pub(super) fn card(&self, author: &ServerName) -> Option<&RouteCard> {
        if let Body::RouteCard(card) = self.body(Topic::RouteCard, author)? { Some(card) } else { None }
    }

    pub(super) fn terms(&self, from: &ServerName, to: &ServerName) -> Option<&PairSettings> {
        if let Body::PairSettings(_, terms) = self.body(Topic::PairSettings(to.clone()), from)? {
            Some(terms)
        } else {
            None
        }
    }

    pub(super) fn standing(&self, from: &ServerName, to: &ServerName) -> Option<&PairStatus> {
        if let Body::PairStatus(_, standing) = self.body(Topic::PairStatus(to.clone()), from)? {
            Some(standing)
        } else {
            None
        }
    }

    /// Unless the follower's terms disown it.
    pub(super) fn page(&self, follower: &ServerName, host: &ServerName, page: u8) -> Option<&MarkPage> {
        match self.body(Topic::Page(host.clone(), page), follower)? {
            Body::Page(.., marks) if self.terms(follower, host)?.pages.contains(&page) => Some(marks),
            _ => None,
        }
    }

    /// Puts up another server's, which has been checked, and gives the body that it replaces.
    pub(super) fn put_up(
        &mut self,
        tables: &mut MeshTables,
        announcement: Announcement,
        body: Body,
        signer: u128,
    ) -> Option<Body> {
        let heading = (body.topic(), announcement.author.clone());
        tables.keep_announcement(&heading.0, &announcement);
        self.posted.insert(heading, Posted { body, signed: Some((announcement, signer)) }).map(|old| old.body)
    }

    /// Says something of our own, and tells whether it is new.
    pub(super) fn post(&mut self, body: Body) -> bool {
        let topic = body.topic();
        let is_new = self.body(topic.clone(), &self.me) != Some(&body);
        if is_new {
            self.post_again(body);
        }
        is_new
    }

    /// The same, to be signed even if it says nothing new.
    pub(super) fn post_again(&mut self, body: Body) {
        let heading = (body.topic(), self.me.clone());
        self.unsigned.insert(heading.0.clone());
        let signed = self.posted.remove(&heading).and_then(|old| old.signed);
        self.posted.insert(heading, Posted { body, signed });
    }

    /// Puts our mark for one of `host`'s streams on its page, and tells whether the page is new.
    pub(super) fn post_mark(&mut self, host: &ServerName, id: StreamId, mark: Option<(Mark, bool)>) -> bool {
        let heading = (Topic::Page(host.clone(), id.page()), self.me.clone());
        let is_new = !self.posted.contains_key(&heading) && mark.is_some();
        if is_new {
            self.post_again(Body::Page(host.clone(), id.page(), MarkPage::new()));
        }
        if let Some(Posted { body: Body::Page(.., marks), .. }) = self.posted.get_mut(&heading)
            && mark != mark.map(|mark| marks.insert(id, mark)).unwrap_or_else(|| marks.remove(&id))
        {
            self.unsigned.insert(heading.0);
        }
        is_new
    }

    pub(super) fn own_pages(&self, host: &ServerName) -> BTreeSet<u8> {
        (0..=u8::MAX).filter(|page| self.body(Topic::Page(host.clone(), *page), &self.me).is_some()).collect()
    }

    pub(super) fn sign_all_again(&mut self) {
        self.unsigned
            .extend(self.posted.keys().filter(|(_, author)| *author == self.me).map(|(topic, _)| topic.clone()));
    }

    pub(super) fn has_unsigned(&self) -> bool {
        !self.unsigned.is_empty()
    }

    /// Only marks wait for the pace.
    pub(super) fn due(&self) -> Option<Duration> {
        let is_urgent = self
            .unsigned
            .iter()
            .any(|topic| matches!(topic, Topic::RouteCard | Topic::PairSettings(_) | Topic::Heartbeat));
        self.has_unsigned().then_some(if is_urgent { Duration::ZERO } else { self.signs_at })
    }

    /// Signs all of ours that has changed, and gives the headings.
    pub(super) fn publish(&mut self, tables: &mut MeshTables, env: &Env, out: &mut Effects) -> Vec<Heading> {
        self.signs_at = env.elapsed() + PACE;
        let (serial, signer): (Serial, _) = (tables.next_serial(env.now.wall), env.key.public().fingerprint());
        let mut headings: Vec<_> =
            mem::take(&mut self.unsigned).into_iter().map(|topic| (topic, self.me.clone())).collect();
        headings.retain(|heading| {
            let Some(posted) = self.posted.get_mut(heading) else { return false };
            let announcement = Announcement::sign(&self.me, serial, &posted.body, &env.key);
            let fits = announcement.encoded.len() <= limits::ANNOUNCEMENT_BYTES;
            if fits {
                posted.signed = Some((announcement, signer));
            } else {
                out.report_refusal(
                    None,
                    "too_large",
                    "our grants for relays take more than 1 MiB; use fewer patterns".into(),
                );
            }
            fits
        });
        headings
    }
}
