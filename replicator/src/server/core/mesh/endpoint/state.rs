//! The state that this server keeps for one endpoint: a peer that it reaches through relays or
//! bundle files.
//!
//! Each of the two servers numbers its deltas (writes) for the other in a series, which continues
//! across restarts, so one offset says how far they have come. A delta is settled once its origin
//! has the outcome from its host, the server that orders the stream. Each side reports these
//! offsets in a signed pair status. A review, in `review.rs`, applies theirs and composes ours.
//!
//! The durable part of the state is one [`MeshPeerState`] row: our series, and how much of the
//! endpoint's series is on disk here. The rest is rebuilt after a start. A change to the row must
//! ask for a review or be made during one, or the endpoint never learns of it.

use std::collections::BTreeSet;
use std::time::Duration;

use tidepost_queues::{AdmittedSeries, MeshPeerState, MeshTables, Result, SeriesOffset, Store};
use tidepost_wire::{
    AnnouncementBody, DeltaId, Era, PairStatus, Serial, SeriesProgress, ServerName, StreamId,
    StreamRef, Timestamp,
};

use super::comparison::StoredComparison;
use super::erasures::Erasures;
use super::reads::RecentReads;
use super::repairs::Repairs;
use super::review::LastReview;
use super::starts::Starts;
use crate::api::RepairError;
use crate::server::core::link::Faults;
use crate::server::core::recovery::Repair;

/// The most series of one origin that are remembered. If an older one comes again, the ids of its
/// deltas still show which are duplicates.
const MAX_SERIES: usize = 64;
/// The most envelopes whose outcomes are released in one review.
const RELEASES_PER_REVIEW: usize = 1024;

/// What this server knows of the other endpoint of one of its own pairs.
pub(crate) struct Endpoint {
    pub(super) name: ServerName,
    /// The durable state. It equals the stored row unless `is_unsaved` is set.
    pub(super) row: MeshPeerState,
    /// Whether `row` has changes that the review under way has to store.
    pub(super) is_unsaved: bool,
    /// Whether something has changed that the next review must act on.
    pub(super) needs_review: bool,
    /// What the last review saw of the rest of this server.
    pub(super) last_review: LastReview,
    /// The endpoint's series that a neighbour has held since this server started. Our pair status
    /// reports an earlier series only if it is here, which keeps the status small.
    series_in_transit: BTreeSet<Serial>,
    /// The outcomes for the endpoint have been released through this point.
    released: SeriesOffset,
    /// The comparison with the endpoint that is under way. `row.comparison` is its encoding.
    pub(super) comparison: Option<StoredComparison>,
    /// The repairs from the endpoint. They ask no question while there is a comparison.
    pub(crate) repairs: Repairs,
    /// The comparisons in a row that have ended in an answer which was refused.
    pub(crate) faults: Faults,
    /// The monotonic time until which those faults put off the next comparison.
    pub(super) paused_until: Option<Duration>,
    /// The pages of the endpoint's marks that have yet to be checked against the history here.
    pub(super) unchecked_pages: BTreeSet<u8>,
    /// The monotonic time at which the endpoint's follower lag is due to be measured, if it is.
    pub(super) lag_due: Option<Duration>,
    pub(super) erasures: Erasures,
    pub(super) starts: Starts,
    /// The endpoint's streams that have lately been read here.
    pub(crate) reads: RecentReads,
    /// The last report of damaged data here that could not be sent to the endpoint.
    pub(crate) damage: Option<String>,
}

impl Endpoint {
    pub(crate) fn load(store: &Store, name: &ServerName) -> Result<Self> {
        let row = store.peer_state(name)?;
        Ok(Self {
            name: name.clone(),
            comparison: StoredComparison::load(&row),
            row,
            is_unsaved: false,
            needs_review: false,
            last_review: LastReview::default(),
            series_in_transit: BTreeSet::new(),
            released: SeriesOffset::default(),
            repairs: Repairs::load(store, name)?,
            faults: Faults::default(),
            paused_until: None,
            unchecked_pages: (0..=u8::MAX).collect(),
            lag_due: Some(Duration::ZERO),
            erasures: Erasures::default(),
            starts: Starts::default(),
            reads: RecentReads::default(),
            damage: None,
        })
    }

    /// The durable state.
    pub(crate) fn row(&self) -> &MeshPeerState {
        &self.row
    }

    /// The endpoint's era (a random number that it changes when it loses data) when our present
    /// series began. Our envelopes of deltas carry it.
    pub(crate) fn host_era(&self) -> Era {
        self.row.their_era
    }

    /// The offset through which one of the endpoint's series is on disk here. It is `u64::MAX` for
    /// a series that has been given up.
    pub(crate) fn taken_through(&self, series: Serial) -> u64 {
        self.row.admitted.get(&series).map_or(0, |admitted| admitted.progress.through)
    }

    pub(crate) fn needs_review(&self) -> bool {
        self.needs_review
    }

    /// When the endpoint next needs a review without any input.
    pub(crate) fn due(&self) -> Option<Duration> {
        [self.lag_due, self.erasures.due(), self.paused_until].into_iter().flatten().min()
    }

    /// Has the next review announce all erasures that are owed, because a bundle is being made.
    pub(crate) fn hurry_erasures(&mut self) {
        self.erasures.hurry();
    }

    /// Makes the next review do all its work, because settings, keys or routes have changed.
    pub(crate) fn request_review(&mut self) {
        self.needs_review = true;
        self.lag_due = Some(Duration::ZERO);
        self.starts.invalidate();
        self.retry();
    }

    /// Ends any pause before the next comparison.
    pub(crate) fn retry(&mut self) {
        self.needs_review |= self.paused_until.take().is_some();
    }

    /// Notes a changed announcement that the endpoint has addressed to this server.
    pub(crate) fn note_announcement(&mut self, now: Duration, body: &AnnouncementBody) {
        self.needs_review = true;
        self.starts.note_announcement(body);
        match body {
            AnnouncementBody::Page(_, page, _) => {
                self.unchecked_pages.insert(*page);
            }
            AnnouncementBody::PairSettings(..) => self.recheck_all_pages(),
            AnnouncementBody::FromNow(..) => {}
            _ => return,
        }
        self.lag_due.get_or_insert(now);
    }

    pub(super) fn recheck_all_pages(&mut self) {
        self.unchecked_pages.extend(0..=u8::MAX);
    }

    /// Notes that a neighbour holds deltas of one of the endpoint's series. Our pair status then
    /// says how much of that series is here, so that the neighbour can drop it.
    pub(crate) fn note_series_in_transit(&mut self, series: Serial) {
        if self.row.admitted.contains_key(&series) && self.series_in_transit.insert(series) {
            self.needs_review = true;
        }
    }

    /// Writes the row in the open transaction, and asks for a review to announce the change.
    pub(super) fn save(&mut self, tables: &mut MeshTables) {
        tables.set_peer_state(&self.name, &self.row);
        self.is_unsaved = false;
        self.needs_review = true;
    }

    /// Records that a bundle has been exported for the endpoint or imported from it.
    pub(crate) fn set_bundled(&mut self, tables: &mut MeshTables) {
        self.row.is_bundled = true;
        self.save(tables);
    }

    /// Records the serial of a bundle from the endpoint if it is the newest, and says if it is.
    pub(crate) fn record_bundle(&mut self, tables: &mut MeshTables, serial: Serial) -> bool {
        let is_newest = self.row.last_bundle < serial;
        if is_newest {
            self.row.last_bundle = serial;
            self.save(tables);
        }
        is_newest
    }

    /// Begins a new series of our deltas, under which all unsettled ones are sent again. The host
    /// knows from their ids which of them it already has.
    pub(crate) fn begin_series(&mut self, tables: &mut MeshTables, wall: Timestamp) {
        self.row.series = tables.next_serial(wall);
        self.save(tables);
    }

    /// Records how far a series has come, after an envelope of deltas that began at `start`.
    ///
    /// `unkept_through` is the envelope's end if no outcomes are kept for it, because its series
    /// seemed to be an earlier one. That may yet prove to be the origin's present series, if the
    /// origin has lost its data and its clock went back. [`Self::record_settled`] then gives it up.
    pub(crate) fn record_taken(
        &mut self,
        tables: &mut MeshTables,
        series: Serial,
        start: u64,
        taken: SeriesProgress,
        unkept_through: Option<u64>,
    ) {
        self.series_in_transit.insert(series);
        let first = AdmittedSeries { progress: taken, cleared: start };
        let admitted = self.row.admitted.entry(series).or_insert(first);
        admitted.progress = taken;
        if let Some(end) = unkept_through {
            admitted.cleared = admitted.cleared.max(end);
        }
        if self.row.admitted.len() > MAX_SERIES {
            self.row.admitted.pop_first();
        }
        self.save(tables);
    }

    /// As a host, stops keeping for resends a bounded number of the outcomes that the origin
    /// reports having.
    pub(super) fn release_outcomes(
        &mut self,
        store: &mut Store,
        theirs: &PairStatus,
    ) -> Result<()> {
        let settled = SeriesOffset { series: theirs.series, offset: theirs.settled };
        // A later series has a lower number if the origin lost its data and its clock went back.
        if settled.series < self.released.series {
            self.released = SeriesOffset { series: settled.series, offset: 0 };
        }
        if self.released >= settled {
            return Ok(());
        }
        let cleared = store.mesh().clear_pending_outcomes(
            &self.name,
            self.released,
            settled,
            RELEASES_PER_REVIEW,
        )?;
        for envelope in &cleared {
            store.receipts().mark_retirable(envelope.last, 1);
        }
        self.released = match cleared.get(RELEASES_PER_REVIEW - 1) {
            Some(last) => SeriesOffset { series: last.series, offset: last.end },
            None => settled,
        };
        self.needs_review |= self.released < settled;
        Ok(())
    }

    /// As a host, records how much the origin reports as settled. If the origin lacks outcomes that
    /// are not kept here, as after it has lost data, its series is given up. The origin then sends
    /// its unsettled deltas again in a new series, and gets their outcomes that way.
    pub(super) fn record_settled(&mut self, theirs: &PairStatus) {
        let Some(admitted) = self.row.admitted.get_mut(&theirs.series) else { return };
        if theirs.settled < admitted.cleared {
            admitted.progress = SeriesProgress::TOMBSTONE;
        }
        if theirs.settled != admitted.cleared {
            admitted.cleared = theirs.settled;
            self.is_unsaved = true;
        }
    }

    /// Composes this server's pair status. `settled` and `last_settled` describe our own series.
    pub(super) fn own_status(
        &self,
        their_series: Serial,
        settled: u64,
        last_settled: Option<DeltaId>,
    ) -> PairStatus {
        let is_reported =
            |series: &Serial| *series >= their_series || self.series_in_transit.contains(series);
        let reported = self.row.admitted.iter().filter(|(series, _)| is_reported(series));
        PairStatus {
            series: self.row.series,
            settled,
            last_settled,
            admitted: reported.map(|(series, admitted)| (*series, admitted.progress)).collect(),
            question: self.question().cloned(),
            diverged: self.row.diverged.clone(),
        }
    }
}

/// Repairs from the endpoint. Each change may be one of the question in our status.
impl Endpoint {
    pub(crate) fn begin_repair(
        &mut self,
        tables: &mut MeshTables,
        repair: Repair,
    ) -> Result<(), RepairError> {
        self.needs_review = true;
        self.repairs.begin(tables, &self.name, repair)
    }

    pub(crate) fn cancel_repair(&mut self, tables: &mut MeshTables, stream: &StreamRef) {
        self.needs_review = true;
        self.repairs.cancel(tables, &self.name, stream);
    }

    /// Notes that a repair of `stream` has succeeded, by whatever way. If damage still keeps
    /// something from the endpoint, the next attempt to send that reports it again.
    pub(crate) fn note_repaired(&mut self, tables: &mut MeshTables, stream: &StreamRef) {
        self.repairs.forget_failure(tables, &self.name, stream);
        self.damage = None;
        self.needs_review = true;
        // What the endpoint lacks may have been given up.
        self.lag_due = Some(Duration::ZERO);
        // The history here may now pass through a copy that had diverged.
        self.unchecked_pages.insert(StreamId::of(&stream.name).page());
    }
}
