//! Answering the questions of a peer that has lost data, or that repairs a stream.
//!
//! The peer is given three things: this server's copies of the streams that the peer hosts (orders
//! the writes of), the deltas (writes) that this server has sent to it and still keeps in its sent
//! log (the stored queue for that peer), and those of this server's own streams that the peer's
//! grants let it read. History goes in runs, which are consecutive deltas, each with its host's
//! signature that it has committed.
//!
//! Answering only reads, with one exception: before this server says how far its copies go, it
//! drops the runs that the peer has not confirmed as committed. An answer's size is limited. Runs,
//! batches and receipts that are damaged here are left out of it. Any other damage fails the
//! answer, and if the question came over a link, ends that link.

use std::mem;

use tidepost_queues::{BatchReceipt, FollowerTables, Result, SteadyTime, Store, unless_damaged};
use tidepost_wire::{
    Ages, Answer, AppliedRun, Batch, CommittedRun, KeptLane, Place, Question, ResumePoint, Run,
    ServerName, StreamName, StreamRef, StreamRuns, limits,
};

use crate::api::PeerSettings;
use crate::server::core::base::Env;
use crate::server::core::follower::FollowerFifo;
use crate::server::core::origin::Outbox;

/// The allowance for an item's header and signature, on top of its payload.
const ITEM_OVERHEAD_BYTES: u64 = 512;

/// The peer that asks, with this server's queues for it.
pub(crate) struct AskingPeer<'a> {
    pub(crate) peer: &'a ServerName,
    pub(crate) settings: &'a PeerSettings,
    /// Whether the peer's release can decode erased deltas.
    pub(crate) knows_erasing: bool,
    /// The sent log of the deltas for the peer's streams.
    pub(crate) outbox: &'a Outbox,
    /// The runs from the peer that have not yet committed here.
    pub(crate) inbound: &'a mut FollowerFifo,
}

/// The size of an answer that is being filled. It counts a refused item too, and so stays full.
struct Budget {
    bytes: u64,
    items: usize,
    target_bytes: u64,
    /// The age of each item that has been put in the answer.
    ages: Ages,
}

impl Budget {
    fn new(target_bytes: u64) -> Self {
        Self { bytes: 0, items: 0, target_bytes, ages: Ages::default() }
    }

    /// Counts an item, and tells whether it fits. The first always does, so the asker makes
    /// progress.
    fn try_add(&mut self, payload_bytes: u64) -> bool {
        self.bytes += payload_bytes + ITEM_OVERHEAD_BYTES;
        self.items += 1;
        self.items == 1 || !self.is_full()
    }

    /// Notes that an item has been put in the answer, which has been here since `time`.
    fn note_age(&mut self, env: &Env, time: SteadyTime) {
        self.ages.0.push(env.steady().since(time).as_secs());
    }

    fn is_full(&self) -> bool {
        self.bytes > self.target_bytes || self.items > limits::ANSWER_RUNS
    }
}

/// The result of trying to answer a question.
pub(crate) enum Answering {
    Ready(Answer, Ages),
    /// The answer must be asked for again in a later turn.
    NotYet,
    /// The asker's release could not decode the answer. This says so to an operator.
    NeedsUpgrade(String),
}

/// The answer to `question`, of about `target_bytes` at most.
///
/// Marks, which say where the copies here end, wait until nothing from the asker is left in the
/// inbound queue. The asker may have lost the unconfirmed runs there, and will then never commit
/// them.
pub(crate) fn answer_when_ready(
    tables: &mut FollowerTables,
    env: &Env,
    asker: AskingPeer<'_>,
    question: &Question,
    target_bytes: u64,
) -> Result<Answering> {
    let mut budget = Budget::new(target_bytes);
    let answer = match question {
        Question::Marks { after } => {
            let is_queue_empty = asker.inbound.discard_tentative(tables)?;
            if !is_queue_empty {
                return Ok(Answering::NotYet);
            }
            let rows = tables.streams_of(asker.peer, after.as_ref(), limits::PAGE_MARKS)?;
            Answer::Marks(rows.into_iter().map(|row| (row.stream.name, row.state.mark)).collect())
        }
        Question::Runs { host, after } => {
            answer_runs(tables, env, &asker, host, after, &mut budget)?
        }
        Question::Lanes { from } => answer_lanes(tables, &asker, *from)?,
        Question::Kept { after, through } => {
            answer_kept(tables, env, &asker, *after, *through, &mut budget)?
        }
    };
    // To leave out what the peer cannot decode would lose the records that are stored with it.
    if !asker.knows_erasing && has_erased(&answer) {
        let peer = asker.peer;
        return Ok(Answering::NeedsUpgrade(format!(
            "{peer} asks for history in which {} has erased trimmed records, and its release \
             cannot read that; upgrade {peer}",
            env.name()
        )));
    }
    Ok(Answering::Ready(answer, budget.ages))
}

/// Whether any run or batch in `answer` has an erased delta.
fn has_erased(answer: &Answer) -> bool {
    match answer {
        Answer::Runs(streams) => streams.iter().flat_map(|stream| &stream.runs).any(|committed| {
            Run::from_bytes(&committed.applied.run).is_ok_and(|run| run.has_erased())
        }),
        Answer::Kept { batches, .. } => batches.iter().any(|(bytes, _)| {
            Batch::from_bytes(bytes.clone())
                .is_ok_and(|batch| batch.runs().iter().any(Run::has_erased))
        }),
        Answer::Marks(_) | Answer::Lanes { .. } => false,
    }
}

/// The runs after the given place in each of `host`'s streams, for as many streams as fit.
fn answer_runs(
    store: &Store,
    env: &Env,
    asker: &AskingPeer<'_>,
    host: &ServerName,
    after: &[(StreamName, Place)],
    budget: &mut Budget,
) -> Result<Answer> {
    let mut streams = Vec::new();
    for (name, place) in after {
        // A host that is recovering gives nothing, since its own history may still be incomplete.
        let may_read = host == asker.peer
            || (host == env.name() && asker.settings.grants.may_read(name) && store.is_ordering());
        if may_read {
            streams.push(runs_after(store, env, &name.at(host), *place, budget)?);
        } else {
            streams.push(StreamRuns::default());
        }
        if budget.is_full() {
            break;
        }
    }
    Ok(Answer::Runs(streams))
}

/// One page of the lanes in the sent log, from the offset `from`. A lane is the deltas that were
/// submitted between one start of this server and the next. Only lanes that still keep a delta
/// which may have been sent are listed.
fn answer_lanes(store: &Store, asker: &AskingPeer<'_>, from: u64) -> Result<Answer> {
    let cursors = asker.outbox.cursors();
    let own_lanes = store.own_lanes(asker.peer, from, limits::HELLO_LANES + 1)?;
    let sent_through = asker.outbox.may_have_sent_through(store)?;
    let mut lanes = Vec::new();
    for (index, own) in own_lanes.iter().enumerate().take(limits::HELLO_LANES) {
        let end = own_lanes.get(index + 1).map_or(u64::MAX, |next| next.start);
        let number_in_lane = |offset: u64| offset.clamp(own.start, end) - own.start;
        let sent = number_in_lane(sent_through);
        if sent > number_in_lane(cursors.floor.deltas) {
            let settled = number_in_lane(cursors.settled.deltas);
            lanes.push(KeptLane { lane: own.lane, start: own.start, settled, sent });
        }
    }
    let next = own_lanes.get(limits::HELLO_LANES).map(|next| next.start);
    Ok(Answer::Lanes { lanes, next })
}

/// The batches between two offsets of the sent log, each with the outcomes that the asker signed.
fn answer_kept(
    store: &Store,
    env: &Env,
    asker: &AskingPeer<'_>,
    after: u64,
    through: u64,
    budget: &mut Budget,
) -> Result<Answer> {
    let cursors = asker.outbox.cursors();
    let end = through.min(cursors.settled.deltas);
    let start = after.max(cursors.floor.deltas).min(end);
    let kept = store.sent_batches(asker.peer, start, end, limits::BATCH_RUNS)?;

    let mut batches = Vec::new();
    let mut reached = through;
    // Receipts are read a page at a time. One receipt may cover several batches, and is keyed by
    // the last number that it covers.
    let mut receipts = Vec::new().into_iter().peekable();
    for sent in &kept {
        if !budget.try_add(sent.payload.length()) {
            break;
        }
        reached = sent.end.deltas;
        while receipts.next_if(|(last, _)| *last < sent.last.number).is_some() {}
        if receipts.peek().is_none() {
            let page = unless_damaged(store.batch_receipts_from(sent.last, kept.len()))?;
            receipts = page.unwrap_or_default().into_iter().peekable();
        }
        if let Some((_, BatchReceipt::Settled(sealed))) = receipts.peek()
            && let Some(bytes) = unless_damaged(store.payload(&sent.payload))?
        {
            batches.push((bytes, sealed.clone()));
            budget.note_age(env, sent.settled_at.unwrap_or(env.steady()));
        }
    }
    Ok(Answer::Kept { batches, reached })
}

/// The committed runs of `stream` after `place`. A run that cannot be read is passed over, and the
/// next one says that history is missing before it.
fn runs_after(
    store: &Store,
    env: &Env,
    stream: &StreamRef,
    mut place: Place,
    budget: &mut Budget,
) -> Result<StreamRuns> {
    let state = store.stream_state(stream)?;
    let head = state.mark.place;
    let missing = store.missing(stream)?;
    let mut answer = StreamRuns { head, ..StreamRuns::default() };
    let mut follows_damage = false;
    while place < head {
        let positions = store.history_after(stream, missing.skip(place), limits::BATCH_RUNS)?;
        if positions.is_empty() {
            break;
        }
        for position in positions {
            let Some(entry) = unless_damaged(store.history_entry(position))?.flatten() else {
                // The entry's whole section of the archive is unreadable, so the search goes on
                // after it.
                let section = store.sections_after(stream, missing.skip(place), 1)?.pop();
                place = section.map_or(head, |section| section.after.place);
                follows_damage = true;
                break;
            };
            let stored = &entry.run;
            // A run goes with its commit notice, so a host gives only what is synced.
            let is_unsynced = stream.host == *env.name() && position > env.committed();
            if stored.after.place > head || is_unsynced {
                return Ok(answer);
            }
            place = stored.after.place;
            let Some(run) =
                unless_damaged(store.read_run_bytes(stored))?.filter(|_| !missing.hides(stored))
            else {
                follows_damage = true;
                continue;
            };
            if !budget.try_add(run.len() as u64) {
                return Ok(StreamRuns { more: true, ..answer });
            }
            let life = stored.life_before(&state);
            let damaged_through =
                mem::take(&mut follows_damage).then_some(stored.placement.before.place.version);
            let floor = missing.missing_before(stored).or(damaged_through);
            let start =
                floor.map(|floor| ResumePoint { life: life.clone(), floor, is_chosen: false });
            let applied = AppliedRun { placement: entry.run.placement, start, run };
            answer.runs.push(CommittedRun { applied, life, notice: entry.notice });
            budget.note_age(env, entry.time);
        }
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_item_may_pass_the_target() {
        let mut budget = Budget::new(1000);
        assert!(budget.try_add(5000));
        assert!(!budget.try_add(0));
    }

    #[test]
    fn no_small_item_follows_one_that_was_refused() {
        let mut budget = Budget::new(10_000);
        assert!(budget.try_add(0));
        assert!(!budget.try_add(10_000));
        assert!(!budget.try_add(0));
    }

    #[test]
    fn an_answer_has_no_more_items_than_its_receiver_decodes() {
        let mut budget = Budget::new(u64::MAX);
        let added = (0..2 * limits::ANSWER_RUNS).filter(|_| budget.try_add(1)).count();
        assert_eq!(added, limits::ANSWER_RUNS);
    }
}
