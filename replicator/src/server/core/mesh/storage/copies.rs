//! An in-memory index of the streams on this server that may travel through relays or bundle files.
//!
//! A stream's host is the server that orders its writes. The index covers the streams, hosted here
//! or copied, of every host that uses relays or bundles with this server or through it. Relays name
//! a stream by a hash, and the index maps that back to the name and to how much history is here. It
//! only reads the store. An entry lags behind the store from a stream's commit until the next
//! [`LocalCopies::refresh`].

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidepost_queues::{Result, Store};
use tidepost_wire::{
    CopyMark, Mark, Place, RangeSet, ServerName, StreamId, StreamName, StreamRef, Subject,
};

use crate::server::core::base::Effects;

/// The most streams that are indexed, which bounds memory. No others go through relays or bundles.
pub(crate) const MAX_MESH_STREAMS: usize = 200_000;

/// What this server has of one stream, as its host or as a follower.
pub(crate) struct LocalCopy {
    pub(crate) name: StreamName,
    /// The end of the committed history.
    pub(crate) mark: Mark,
    /// Whether the stream takes no more history, as after a fork.
    pub(crate) is_broken: bool,
    pub(crate) is_deleted: bool,
    /// Whether the stream is deleted, and the run with its delete is gone.
    pub(crate) lacks_its_delete: bool,
    /// The ranges of history that are still stored. It is empty for a broken copy.
    pub(crate) stored: RangeSet,
    /// A place from which the copy was found to serve runs under its host's present key. It is
    /// [`Place::END`] until that has been tested.
    pub(crate) verified_from: Place,
}

impl LocalCopy {
    /// What this server announces of the copy to its host.
    pub(crate) fn copy_mark(&self) -> CopyMark {
        CopyMark { mark: self.mark, is_broken: self.is_broken }
    }
}

/// A stream whose entry has been read again.
pub(crate) struct CopyUpdate {
    pub(crate) host: ServerName,
    pub(crate) id: StreamId,
    /// The new mark, or `None` if the stream is not in the index now.
    pub(crate) mark: Option<CopyMark>,
}

/// The index of local streams.
#[derive(Default)]
pub(crate) struct LocalCopies {
    /// The hosts whose streams are indexed.
    hosts: BTreeSet<ServerName>,
    /// Every key is a [`Subject::History`], and there are at most [`MAX_MESH_STREAMS`].
    by_subject: BTreeMap<Subject, LocalCopy>,
    /// The streams that have changed in the store since their entries were read.
    changed: BTreeSet<StreamRef>,
    /// Whether a stream has been left out since the start, because the index was full.
    is_partial: bool,
}

impl LocalCopies {
    /// Indexes the streams of exactly these hosts. Keys may have changed too, so every copy counts
    /// as untested again.
    pub(crate) fn set_hosts(
        &mut self,
        store: &Store,
        out: &mut Effects,
        hosts: BTreeSet<ServerName>,
    ) -> Result<()> {
        self.by_subject.retain(|subject, _| hosts.contains(subject.signer()));
        for copy in self.by_subject.values_mut() {
            copy.verified_from = Place::END;
        }
        let added: Vec<_> = hosts.difference(&self.hosts).cloned().collect();
        self.hosts = hosts;
        for host in &added {
            // One more than fits is read, so that an overflow is noticed and reported.
            let limit = MAX_MESH_STREAMS + 1 - self.by_subject.len();
            for row in store.streams_of(host, None, limit)? {
                self.read(store, out, &row.stream)?;
            }
        }
        Ok(())
    }

    /// Notes that a stream has changed in the store, for the next [`Self::refresh`].
    pub(crate) fn note_change(&mut self, stream: &StreamRef) {
        if self.hosts.contains(&stream.host) {
            self.changed.insert(stream.clone());
        }
    }

    /// Reads the entries of all changed streams again.
    pub(crate) fn refresh(&mut self, store: &Store, out: &mut Effects) -> Result<Vec<CopyUpdate>> {
        let mut updates = Vec::new();
        for stream in mem::take(&mut self.changed) {
            updates.push(self.read(store, out, &stream)?);
        }
        Ok(updates)
    }

    fn read(&mut self, store: &Store, out: &mut Effects, stream: &StreamRef) -> Result<CopyUpdate> {
        let id = StreamId::of(&stream.name);
        let state = store.stream_state(stream)?;
        let mark = state.mark;
        let is_broken = store.is_broken(stream)?;
        let subject = Subject::History(stream.host.clone(), id);
        let old = self.by_subject.remove(&subject);
        let mut update = CopyUpdate { host: stream.host.clone(), id, mark: None };
        if self.by_subject.len() == MAX_MESH_STREAMS {
            if !self.is_partial {
                self.is_partial = true;
                let detail = format!(
                    "{stream} and others, since relays and bundles take at most {MAX_MESH_STREAMS} streams; use a link"
                );
                out.report_refusal(None, "too_many_streams", detail);
            }
        } else if mark.place.index > 0 || is_broken {
            let stored = if is_broken {
                RangeSet::default()
            } else {
                store.missing(stream)?.servable(mark.place)
            };
            let lacks_its_delete = store.lacks_its_delete(stream, &state)?;
            let verified_from = old.map_or(Place::END, |old| old.verified_from);
            let copy = LocalCopy {
                name: stream.name.clone(),
                mark,
                is_broken,
                is_deleted: state.life.is_none(),
                lacks_its_delete,
                stored,
                verified_from,
            };
            update.mark = Some(copy.copy_mark());
            self.by_subject.insert(subject, copy);
        }
        assert!(self.by_subject.len() <= MAX_MESH_STREAMS, "the index of streams is bounded");
        Ok(update)
    }

    /// Records that a copy can serve runs from `place` under its host's present key.
    pub(crate) fn set_verified_from(&mut self, subject: &Subject, place: Place) {
        if let Some(copy) = self.by_subject.get_mut(subject) {
            copy.verified_from = place;
        }
    }

    /// Whether a stream that is missing from the index may still exist in the store.
    pub(crate) fn is_partial(&self) -> bool {
        self.is_partial
    }

    pub(crate) fn get(&self, subject: &Subject) -> Option<&LocalCopy> {
        self.by_subject.get(subject)
    }

    pub(crate) fn find(&self, host: &ServerName, id: StreamId) -> Option<&LocalCopy> {
        self.get(&Subject::History(host.clone(), id))
    }

    pub(crate) fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.by_subject.keys()
    }

    pub(crate) fn of_host(
        &self,
        host: &ServerName,
    ) -> impl Iterator<Item = (StreamId, &LocalCopy)> + use<'_> {
        let first = Subject::History(host.clone(), StreamId::FIRST);
        let last = Subject::History(host.clone(), StreamId::LAST);
        self.by_subject.range(first..=last).filter_map(|(subject, copy)| match subject {
            Subject::History(_, id) => Some((*id, copy)),
            Subject::Envelopes(_) => None,
        })
    }
}
