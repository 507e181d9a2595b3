//! Where this server's own streams and copies stand, for the hosts that are ends of its pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidepost_queues::{Result, Store};
use tidepost_wire::{Mark, Place, RangeSet, ServerName, StreamId, StreamName, StreamRef, Subject};

use crate::server::core::base::Effects;

/// The streams that are kept track of, which is in memory. No others go through relays or bundles.
pub(super) const STREAMS: usize = 200_000;

pub(crate) struct LocalCopy {
    pub(super) name: StreamName,
    pub(super) mark: Mark,
    pub(super) is_broken: bool,
    /// The stretches from which others can be served.
    pub(super) kept: RangeSet,
    /// From here on, it is known to be under its host's present key.
    pub(super) sound_from: Place,
}

impl LocalCopy {
    pub(super) fn mark_to_tell(&self) -> Option<(Mark, bool)> {
        Some((self.mark, self.is_broken))
    }
}

/// A host, one of its streams, and what there now is to tell of it.
type Change = (ServerName, StreamId, Option<(Mark, bool)>);

#[derive(Default)]
pub(super) struct Copies {
    hosts: BTreeSet<ServerName>,
    all: BTreeMap<Subject, LocalCopy>,
    changed: BTreeSet<StreamRef>,
    /// Whether some have been left out.
    pub(super) is_partial: bool,
}

impl Copies {
    pub(super) fn track(&mut self, store: &Store, out: &mut Effects, hosts: BTreeSet<ServerName>) -> Result<()> {
        self.all.retain(|subject, _| hosts.contains(subject.signer()));
        self.all.values_mut().for_each(|copy| copy.sound_from = Place::END);
        for host in hosts.difference(&mem::replace(&mut self.hosts, hosts.clone())) {
            for row in store.streams_of(host, None, STREAMS + 1 - self.all.len())? {
                self.read(store, out, &row.stream)?;
            }
        }
        Ok(())
    }

    pub(super) fn changed(&mut self, stream: &StreamRef) {
        if self.hosts.contains(&stream.host) {
            self.changed.insert(stream.clone());
        }
    }

    pub(super) fn refresh(&mut self, store: &Store, out: &mut Effects) -> Result<Vec<Change>> {
        mem::take(&mut self.changed).iter().map(|stream| self.read(store, out, stream)).collect()
    }

    fn read(&mut self, store: &Store, out: &mut Effects, stream: &StreamRef) -> Result<Change> {
        let (id, mark, is_broken) =
            (StreamId::of(&stream.name), store.stream_state(stream)?.mark, store.is_broken(stream)?);
        let subject = Subject::History(stream.host.clone(), id);
        let sound_from = self.all.remove(&subject).map_or(Place::END, |old| old.sound_from);
        if self.all.len() == STREAMS {
            if !mem::replace(&mut self.is_partial, true) {
                let detail =
                    format!("{stream} and others, since relays and bundles take at most {STREAMS} streams; use a link");
                out.report_refusal(None, "too_many_streams", detail);
            }
        } else if mark.place.index > 0 || is_broken {
            let kept = if is_broken { RangeSet::default() } else { store.missing(stream)?.kept(mark.place) };
            self.all
                .insert(subject.clone(), LocalCopy { name: stream.name.clone(), mark, is_broken, kept, sound_from });
        }
        Ok((stream.host.clone(), id, self.all.get(&subject).and_then(LocalCopy::mark_to_tell)))
    }

    pub(super) fn get(&self, subject: &Subject) -> Option<&LocalCopy> {
        self.all.get(subject)
    }

    pub(super) fn get_mut(&mut self, subject: &Subject) -> Option<&mut LocalCopy> {
        self.all.get_mut(subject)
    }

    pub(super) fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.all.keys()
    }

    pub(super) fn of(&self, host: &ServerName) -> impl Iterator<Item = (StreamId, &LocalCopy)> + use<'_> {
        let all = self
            .all
            .range(Subject::History(host.clone(), StreamId::FIRST)..=Subject::History(host.clone(), StreamId::LAST));
        all.filter_map(|(subject, copy)| if let Subject::History(_, id) = subject { Some((*id, copy)) } else { None })
    }
}
