//! The outbox: the writes (*deltas*) that this server has accepted for one *host*, the server that
//! orders their streams, from when they are signed until they expire.
//!
//! Signed batches of deltas are appended to a stored queue, the [`SentLog`]. The host then reports
//! on them in three ways: its *welcome* on a new connection says how many it has, an *ack* says
//! that a batch is on its disk, and *outcomes* say which deltas committed, which *settles* the
//! batch. This file moves the log's `end`, `acked` and `settled` cursors to match. Each other job
//! of the outbox has a part of its own, to which this file delegates.
//!
//! A batch is sent only once it is on disk, batches are settled strictly in order, and `acked`
//! moves back only when a welcome shows that the host has lost data.

use std::ops::Deref;
use std::time::Duration;

use tidepost_queues::{
    BatchReceipt, KeptIndex, OriginTables, OutboxCursors, QueuedAt, Result, SentBatch, SteadyTime,
    Store, Tally,
};
use tidepost_wire::{Batch, Erasure, Outcome, Outcomes, ServerName};

use super::export::{ExportPage, ExportedBatch};
use super::gather::Gatherer;
use super::kept::{KeptExpiry, drop_kept_early};
use super::oldest::OldestSearch;
use super::send_mark::{SendMark, SendPosition};
use super::sent_log::{OfferedLane, SentLog};
use crate::api::{Event, Step};
use crate::server::core::base::{Effect, Effects, Env, PeerError, SentLogMarks, ensure};

/// The protocol error for outcomes that do not match the front of the sent log.
pub(super) const UNEXPECTED_OUTCOMES: &str =
    "outcomes came for deltas that are not the next to be settled";

/// The kept deltas are indexed in the background once this many are not, so that an erasure never
/// has many to index first.
const UNINDEXED_DELTAS: u64 = 4096;

/// The sent log for one host, with the state in memory that goes with it.
///
/// It dereferences to the [`SentLog`] for queries. Every change goes through a method here.
pub(crate) struct Outbox {
    log: SentLog,
    mark: SendMark,
    gatherer: Gatherer,
    oldest: OldestSearch,
    kept: KeptExpiry,
    /// How far the kept batches are indexed by stream. It equals the stored row.
    kept_index: KeptIndex,
    /// The log's end offset when it was loaded. Any later delta was accepted by this process.
    end_at_load: u64,
    /// When the wait for the next outcome began, on the monotonic clock.
    awaited_since: Duration,
}

impl Deref for Outbox {
    type Target = SentLog;

    fn deref(&self) -> &SentLog {
        &self.log
    }
}

/// The way of a batch through the log: appended, acked, settled.
impl Outbox {
    pub(crate) fn load(
        store: &Store,
        env: &Env,
        out: &mut Effects,
        host: &ServerName,
    ) -> Result<Self> {
        let mut log = SentLog::load(store, host)?;
        log.note_key(env);
        let mark = SendMark::default();
        mark.await_sync(&log, store, out);
        Ok(Self {
            end_at_load: log.cursors.end.deltas,
            log,
            mark,
            gatherer: Gatherer::default(),
            oldest: OldestSearch::default(),
            kept: KeptExpiry::default(),
            kept_index: store.kept_index(host)?,
            awaited_since: Duration::ZERO,
        })
    }

    /// Appends a batch, which is step 1 of `docs/protocol.md`. A crash before the sync loses the
    /// batch, but nobody has been told by then that it was queued.
    pub(crate) fn enqueue(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        batch: &Batch,
    ) -> Result<()> {
        assert!(
            batch.header().host == self.log.host,
            "a batch enters the sent log of its own host"
        );
        self.gatherer.before_append(&mut self.log, tables, env, batch)?;
        tables.enqueue_outbound(batch, env.steady(), &mut self.log.cursors)?;
        self.log.check_order();
        self.mark.advance(&mut self.log, tables);
        self.mark.await_sync(&self.log, tables, out);
        out.after_sync(tables, Effect::Report(Event::Step(Step::Queued)));
        Ok(())
    }

    /// Takes note that the log is on disk as far as `marks`.
    pub(crate) fn synced(&mut self, marks: SentLogMarks) {
        self.mark.synced(&self.log, marks);
    }

    /// Sets the acked cursor from the host's welcome, and returns it as the point to send from.
    ///
    /// `admitted` says how many deltas the host has of each lane in `offers`. (A lane is the
    /// numbered deltas from one start of this server.) The cursor moves back if the host has lost
    /// deltas that it once acked, but never before the settled cursor.
    pub(super) fn welcomed(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        offers: &[OfferedLane],
        admitted: &[u64],
    ) -> Result<Tally> {
        self.awaited_since = env.elapsed();
        let OutboxCursors { settled, acked, end, .. } = self.log.cursors;
        let mut offset = settled.deltas;
        for (offer, &admitted) in offers.iter().zip(admitted) {
            offset = offset.max(offer.start + offer.lane.length.min(admitted));
            if admitted < offer.lane.length {
                break;
            }
        }
        // Only whole batches are sent, so an offset inside a batch is rounded down.
        let resume = if offset < end.deltas {
            tables.sent_batch_after(&self.log.host, offset)?.start()
        } else {
            end
        };
        if resume.deltas < acked.deltas {
            let dropped = self.log.dropped_between(tables, resume.deltas, acked.deltas)?;
            self.log.cursors.dropped_acked -= dropped;
            self.log.cursors.acked = resume;
            self.oldest = OldestSearch::default();
            self.log.save(tables);
        }
        self.acked(tables, env, resume)?;
        Ok(resume)
    }

    /// Moves the acked cursor forward to `end`, unless it is there already. Returns the number of
    /// deltas that have left the outbound queue, not counting those that an operator has dropped.
    pub(crate) fn acked(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        end: Tally,
    ) -> Result<u64> {
        let before = self.log.cursors;
        // The host owed no outcome until now, so the wait for one starts with this ack.
        if before.acked == before.settled {
            self.awaited_since = env.elapsed();
        }
        if end.deltas > before.acked.deltas {
            let dropped = self.log.dropped_between(tables, before.acked.deltas, end.deltas)?;
            self.log.cursors.dropped_acked += dropped;
            self.log.cursors.acked = end;
            self.oldest.resume();
            self.log.save(tables);
        }
        Ok((before.outbound() - self.log.cursors.outbound()).deltas)
    }

    /// Whether outcomes can be matched to batches. That is false just after a load, until the
    /// batches that were found in the log are known to be on disk.
    pub(crate) fn may_settle(&self) -> bool {
        self.mark.synced_end() >= self.end_at_load
    }

    /// Pairs the oldest batches that have no outcome with their parts of `outcomes`. It is a
    /// protocol error if those are not exactly one for each delta, in order.
    ///
    /// There is normally one batch. A server that was restored from a snapshot may have several
    /// that it later merged and sent as one, and the outcomes may then go beyond their lane's end.
    pub(crate) fn batches_for(
        &self,
        store: &Store,
        mut outcomes: Outcomes,
    ) -> Result<Vec<(SentBatch, Outcomes)>, PeerError> {
        let cursors = &self.log.cursors;
        let mut offset = cursors.settled.deltas;
        let mut parts = Vec::new();
        while offset < self.mark.synced_end() && !outcomes.runs.is_empty() {
            let batch = store.sent_batch_after(&self.log.host, offset)?;
            if batch.last.lane != outcomes.lane {
                break;
            }
            let Some(BatchReceipt::Waiting { spans, .. }) = store.batch_receipt(batch.last)? else {
                return Err(PeerError::protocol(UNEXPECTED_OUTCOMES));
            };
            let part = outcomes.take_first(batch.deltas as usize);
            let ours = spans
                .iter()
                .flat_map(|span| (span.first..=span.last).map(|number| (number, &span.stream)));
            let theirs = part.iter().map(|(number, run, _)| (number, &run.stream));
            ensure(ours.eq(theirs), UNEXPECTED_OUTCOMES)?;
            offset = batch.end.deltas;
            parts.push((batch, part));
        }
        // Only the lane of an earlier start can have been longer than it is here.
        let is_earlier_lane = cursors.newest.is_none_or(|newest| newest.lane != outcomes.lane)
            || cursors.end.deltas == self.end_at_load;
        ensure(
            !parts.is_empty() && (outcomes.runs.is_empty() || is_earlier_lane),
            UNEXPECTED_OUTCOMES,
        )?;
        Ok(parts)
    }

    /// Moves the settled cursor past `batch`, which must be the oldest without an outcome. An
    /// outcome implies an ack, so this returns the number of deltas that left the outbound queue.
    pub(crate) fn settled(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        batch: &SentBatch,
    ) -> Result<u64> {
        let newly_acked = self.acked(tables, env, batch.end)?;
        tables.settle_sent(&self.log.host, batch, env.steady(), &mut self.log.cursors);
        self.log.check_order();
        self.awaited_since = env.elapsed();
        Ok(newly_acked)
    }

    /// How long the host has owed an outcome and given none, or `None` if it owes none.
    pub(crate) fn outcome_wait(&self, now: Duration) -> Option<Duration> {
        (self.log.cursors.unsettled().deltas > 0).then(|| now - self.awaited_since)
    }

    /// Puts `batch` in the place of `old`, from which it differs only by having more deltas
    /// dropped. The caller has checked that `old` cannot have been sent.
    pub(crate) fn replace(
        &mut self,
        tables: &mut OriginTables,
        old: &SentBatch,
        batch: &Batch,
    ) -> Result<()> {
        assert!(
            !self.log.cursors.may_have_sent(old),
            "a batch that may have been sent is never rewritten"
        );
        tables.replace_batch_receipt(batch, QueuedAt::Sent(old.end.deltas))?;
        self.oldest.resume();
        tables.replace_outbound(old, batch, &mut self.log.cursors)
    }

    /// Must be called after a key rotation, before any batch is signed with the new key.
    pub(crate) fn note_key(&mut self, env: &Env) {
        self.log.note_key(env);
    }
}

/// Sending, which the "may have been sent" mark of [`SendMark`] governs.
impl Outbox {
    pub(super) fn send_mark(&self) -> &SendMark {
        &self.mark
    }

    /// Tells the outbox how far its link has come, or with `None` that no link is moving.
    pub(crate) fn set_sending(
        &mut self,
        tables: &mut OriginTables,
        out: &mut Effects,
        link: Option<SendPosition>,
    ) {
        self.mark.lead_link(&mut self.log, tables, out, link);
    }

    /// Takes note that the link cannot get beyond `sent`, so that an operator may drop the rest
    /// again.
    pub(super) fn sending_stuck_at(&mut self, tables: &mut OriginTables, sent: Tally) {
        self.mark.move_back(&mut self.log, tables, sent);
    }

    /// Marks the whole log as possibly sent, because the record of what was sent has been lost.
    /// `is_meshed` says that the host may also be reached through relays or bundles.
    pub(crate) fn mark_all_as_sent(
        &mut self,
        tables: &mut OriginTables,
        out: &mut Effects,
        is_meshed: bool,
    ) {
        self.mark.cover_all(&mut self.log, tables, out, is_meshed);
    }

    /// Reads up to `limit` batches after `offset` for a relay or a bundle, for as long as `takes`
    /// accepts a batch's end offset and length. They may leave only after the next sync.
    pub(crate) fn export_batches(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        offset: u64,
        limit: usize,
        takes: impl FnMut(u64, u64) -> bool,
    ) -> Result<Vec<ExportedBatch>> {
        let page = ExportPage::read(&self.log, tables, env, offset, limit, takes)?;
        self.mark.cover_export(&mut self.log, tables, out, page.end_bytes);
        Ok(page.batches)
    }

    /// Takes a relay's report that it has the log on its disk through `offset`. The report is
    /// ignored unless a batch that may have been sent ends there.
    pub(crate) fn relayed(&mut self, tables: &mut OriginTables, offset: u64) -> Result<()> {
        if offset > self.log.cursors.relayed
            && let Some(sent) = self.log.batch_ending(tables, offset)?
            && self.log.cursors.may_have_sent(&sent)
        {
            self.log.cursors.relayed = offset;
            self.log.save(tables);
        }
        Ok(())
    }
}

/// Background work: the search of [`OldestSearch`], and the timer of [`KeptExpiry`].
impl Outbox {
    /// Takes one step of the search for the oldest outbound delta.
    pub(crate) fn find_oldest(&mut self, store: &Store, out: &mut Effects) -> Result<()> {
        self.oldest.step(&self.log, store, out)
    }

    /// When the oldest outbound delta was accepted, if there is one and it has been found.
    pub(crate) fn oldest_outbound(&self, store: &Store) -> Result<Option<SteadyTime>> {
        self.oldest.accepted_at(&self.log, store)
    }

    /// Indexes one more block of the kept batches by stream. Returns whether all are indexed now.
    pub(super) fn index_kept(&mut self, tables: &mut OriginTables) -> Result<bool> {
        let SentLog { host, cursors, .. } = &mut self.log;
        if self.kept_index.backlog(cursors) > 0 {
            tables.index_kept_block(host, cursors, &mut self.kept_index)?;
        }
        Ok(self.kept_index.backlog(cursors) == 0)
    }

    /// Takes one step of erasing, and returns how many of `erasures` are finished. All kept batches
    /// must be indexed.
    pub(super) fn erase_kept(
        &mut self,
        tables: &mut OriginTables,
        erasures: &[Erasure],
        room: u64,
    ) -> Result<usize> {
        tables.erase_kept(&self.log.host, &mut self.log.cursors, erasures, room)
    }

    /// Erases the deltas that did not commit from the batch that ends at `end`, which has just been
    /// settled with `outcomes`. No recovery needs them, and they may repeat records that are
    /// trimmed.
    pub(crate) fn erase_uncommitted(
        &mut self,
        tables: &mut OriginTables,
        end: u64,
        outcomes: &Outcomes,
    ) -> Result<()> {
        let SentLog { host, cursors, .. } = &mut self.log;
        let mut numbers = Vec::new();
        for (number, run, outcome) in outcomes.iter() {
            if outcome.is_duplicate() && tables.may_lack_records(&run.stream.at(host))? {
                tables.request_erasure();
            }
            if !matches!(outcome, Outcome::Committed(_)) {
                numbers.push(number);
            }
        }
        if numbers.is_empty() {
            return Ok(());
        }
        let sent = tables.sent_batch_ending(host, end)?;
        tables.erase_in_kept_batch(host, cursors, &sent, |_, number| {
            numbers.binary_search(&number).is_ok()
        })
    }

    /// Takes one step in keeping the index of kept batches level with both ends of the log. The
    /// sync of one step brings the turn for the next.
    pub(crate) fn maintain_kept_index(&mut self, tables: &mut OriginTables) -> Result<()> {
        if self.kept_index.has_expired_block(&self.log.cursors) {
            tables.drop_kept_block(&self.log.host, &mut self.kept_index)?;
        }
        if self.kept_index.backlog(&self.log.cursors) >= UNINDEXED_DELTAS {
            self.index_kept(tables)?;
        }
        Ok(())
    }

    /// When [`Outbox::drop_expired`] next has work, on the monotonic clock.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.kept.due(&self.log)
    }

    /// Has the age of the settled batches checked at once, because the setting `keep_sent` may have
    /// changed.
    pub(crate) fn reconsider_kept(&mut self) {
        self.kept.hurry();
    }

    /// Removes some of the settled batches that have been kept for `keep_sent`.
    pub(crate) fn drop_expired(&mut self, tables: &mut OriginTables, env: &Env) -> Result<()> {
        self.kept.drop_expired(&mut self.log, tables, env)
    }

    /// The size of the settled batches that are still kept.
    pub(crate) fn kept_bytes(&self) -> u64 {
        self.log.cursors.kept().bytes
    }

    /// When the oldest delta that is still kept was accepted.
    pub(crate) fn oldest_kept(&self, store: &Store) -> Result<Option<SteadyTime>> {
        let OutboxCursors { floor, settled, .. } = self.log.cursors;
        if floor.deltas == settled.deltas {
            return Ok(None);
        }
        Ok(Some(store.sent_batch_after(&self.log.host, floor.deltas)?.time))
    }

    /// Removes the oldest kept batch to make room for new data, and returns its size.
    pub(crate) fn give_up_oldest_kept(&mut self, tables: &mut OriginTables) -> Result<u64> {
        self.kept.give_up_oldest(&mut self.log, tables)
    }

    /// Whether the kept deltas reach back less far than `keep_sent`, for lack of space.
    pub(crate) fn is_kept_cut_short(&self, env: &Env) -> bool {
        self.kept.is_cut_short(env)
    }

    /// Removes the oldest settled batches, whatever their age. Returns whether there were any.
    pub(crate) fn drop_oldest_kept(&mut self, tables: &mut OriginTables) -> Result<bool> {
        drop_kept_early(&mut self.log, tables)
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{
        BatchHeader, Change, ContentType, Delta, Hash, LaneId, Outcome, Records, Run, RunOutcomes,
        Slot, Tail, Timestamp,
    };

    use super::*;
    use crate::server::core::base::testing::Fixture;
    use crate::server::core::base::{Milestone, Released};

    const LANE: LaneId = LaneId(7);

    /// A server with an outbox for north.
    struct Origin {
        server: Fixture,
        outbox: Outbox,
    }

    impl Origin {
        /// An origin whose log has this many batches of two deltas each, all on disk.
        fn with_batches(count: u64) -> Self {
            let mut server = Fixture::new("south");
            let outbox = Outbox::load(
                &server.store,
                &server.env,
                &mut server.out,
                &"north".parse().unwrap(),
            )
            .unwrap();
            let mut origin = Self { server, outbox };
            for _ in 0..count {
                origin.enqueue(1);
            }
            origin.sync();
            origin
        }

        /// Appends a batch of two deltas, each with a record of this size.
        fn enqueue(&mut self, record_bytes: usize) {
            let Fixture { store, env, out, .. } = &mut self.server;
            let change =
                Change::Append { content_type: ContentType::binary(), create: true, close: false };
            let delta = Delta::new(
                change,
                Vec::new(),
                Records::whole(vec![7; record_bytes].into()).unwrap(),
            );
            let first = self.outbox.cursors().end.deltas + 1;
            let run = Run {
                stream: "a".parse().unwrap(),
                first,
                slots: vec![Slot::Delta(delta.into()); 2],
            };
            let host = self.outbox.host.clone();
            let header = BatchHeader {
                origin: env.name().clone(),
                host,
                lane: LANE,
                follows: None,
                lamport: 0,
            };
            let batch = Batch::seal(header, vec![run], &env.key);
            self.outbox.enqueue(&mut store.origin(), env, out, &batch).unwrap();
        }

        fn sync(&mut self) {
            for released in self.server.sync() {
                if let Released::Reached(Milestone::Queued(_, marks)) = released {
                    self.outbox.synced(marks);
                }
            }
        }

        fn batches(&self) -> Vec<SentBatch> {
            self.server
                .store
                .sent_batches(&self.outbox.host, 0, self.outbox.cursors().end.deltas, 100)
                .unwrap()
        }

        fn ack(&mut self, end: Tally) -> u64 {
            self.outbox.acked(&mut self.server.store.origin(), &self.server.env, end).unwrap()
        }

        fn settle(&mut self, batch: &SentBatch) -> u64 {
            self.outbox.settled(&mut self.server.store.origin(), &self.server.env, batch).unwrap()
        }

        /// Takes a welcome from a host that has this many deltas, and gives the offset to send
        /// from.
        fn welcome(&mut self, admitted: u64) -> u64 {
            let offers = self.outbox.offers(&self.server.store).unwrap();
            let tables = &mut self.server.store.origin();
            self.outbox.welcomed(tables, &self.server.env, &offers, &[admitted]).unwrap().deltas
        }

        fn start_sending(&mut self) {
            let link = SendPosition { sent: Tally::default(), window_bytes: 0 };
            self.outbox.set_sending(
                &mut self.server.store.origin(),
                &mut self.server.out,
                Some(link),
            );
        }

        /// The stored cursors, as "floor settled acked end".
        fn cursors(&self) -> String {
            let stored = self.server.store.outbox_cursors(&self.outbox.host).unwrap();
            assert_eq!(stored, *self.outbox.cursors());
            let OutboxCursors { floor, settled, acked, end, .. } = stored;
            format!("{} {} {} {}", floor.deltas, settled.deltas, acked.deltas, end.deltas)
        }
    }

    fn outcomes(first: u64, count: usize, stream: &str) -> Outcomes {
        let outcomes = vec![Outcome::Committed(Tail::default()); count];
        let runs = vec![RunOutcomes { stream: stream.parse().unwrap(), index: 0, outcomes }];
        Outcomes { lane: LANE, first, time: Timestamp(0), lamport: 1, digest: Hash::of(&[]), runs }
    }

    #[test]
    fn an_ack_only_moves_forward_and_an_outcome_implies_one() {
        let mut origin = Origin::with_batches(3);
        let batches = origin.batches();
        assert_eq!(origin.settle(&batches[0]), 2);
        assert_eq!(origin.cursors(), "0 2 2 6");
        assert_eq!(origin.ack(batches[2].end), 4);
        assert_eq!(origin.ack(batches[1].end), 0);
        assert_eq!(origin.settle(&batches[1]), 0);
        assert_eq!(origin.cursors(), "0 4 6 6");
    }

    #[test]
    fn a_welcome_resumes_at_a_whole_batch_and_never_before_what_is_settled() {
        let mut origin = Origin::with_batches(3);
        origin.settle(&origin.batches()[0]);
        assert_eq!(origin.welcome(100), 6);
        assert_eq!(origin.cursors(), "0 2 6 6");
        assert_eq!(origin.welcome(5), 4);
        assert_eq!(origin.cursors(), "0 2 4 6");
        assert_eq!(origin.welcome(0), 2);
        assert_eq!(origin.cursors(), "0 2 2 6");
    }

    #[test]
    fn outcomes_must_be_for_exactly_the_next_batches() {
        let origin = Origin::with_batches(2);
        let matched = |outcomes| {
            origin.outbox.batches_for(&origin.server.store, outcomes).ok().map(|all| all.len())
        };
        assert_eq!(matched(outcomes(1, 2, "a")), Some(1));
        assert_eq!(matched(outcomes(1, 4, "a")), Some(2));
        assert_eq!(matched(outcomes(3, 2, "a")), None, "the first batch is skipped");
        assert_eq!(matched(outcomes(1, 1, "a")), None, "a batch is settled only in part");
        assert_eq!(matched(outcomes(1, 2, "b")), None, "the stream is another");
        assert_eq!(matched(outcomes(1, 6, "a")), None, "this start's lane was never that long");
    }

    #[test]
    fn a_batch_may_be_sent_only_once_the_mark_that_covers_it_is_on_disk() {
        let mut origin = Origin::with_batches(1);
        let batch = origin.batches().remove(0);
        assert!(!origin.outbox.cursors().may_have_sent(&batch));
        origin.start_sending();
        assert!(origin.outbox.cursors().may_have_sent(&batch));
        assert!(!origin.outbox.send_mark().covers(&batch));
        origin.sync();
        assert!(origin.outbox.send_mark().covers(&batch));
    }

    #[test]
    fn only_batches_that_cannot_have_been_sent_are_gathered() {
        let mut origin = Origin::with_batches(2);
        origin.outbox.mark_all_as_sent(
            &mut origin.server.store.origin(),
            &mut origin.server.out,
            false,
        );
        for _ in 0..5 {
            origin.enqueue(1);
        }
        origin.enqueue(64 << 10);
        let sizes: Vec<_> = origin.batches().iter().map(|batch| batch.deltas).collect();
        assert_eq!(sizes, [2, 2, 10, 2]);
    }

    #[test]
    fn only_settled_batches_expire_and_only_after_their_time() {
        let mut origin = Origin::with_batches(2);
        origin.server.env.settings.keep_sent = Duration::from_secs(60);
        assert_eq!(origin.outbox.due(), None);
        origin.settle(&origin.batches()[0]);
        for (seconds, cursors) in [(59, "0 2 2 4"), (1, "2 2 2 4"), (1000, "2 2 2 4")] {
            origin.server.advance(Duration::from_secs(seconds));
            origin
                .outbox
                .drop_expired(&mut origin.server.store.origin(), &origin.server.env)
                .unwrap();
            assert_eq!(origin.cursors(), cursors);
        }
    }
}
