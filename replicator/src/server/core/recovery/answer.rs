//! Answering a peer that has lost something. It is given its own streams and deltas, and what it may read of ours.

use tidepost_queues::{BatchReceipt, FollowerTables, Result, Store, StoreError};
use tidepost_wire::{
    Answer, AppliedRun, KeptLane, CommittedRun, Place, Question, ServerName, ResumePoint, StreamRef, StreamRuns, limits,
};

use crate::api::PeerSettings;
use crate::server::core::base::Env;
use crate::server::core::follower::FollowerFifo;
use crate::server::core::origin::Outbox;

/// Each item of an answer counts for this much besides its bytes.
const ITEM_BYTES: u64 = 512;

/// The peer that asks, with this server's queues for it.
pub(crate) struct AskingPeer<'a> {
    pub(crate) peer: &'a ServerName,
    pub(crate) settings: &'a PeerSettings,
    pub(crate) outbox: &'a Outbox,
    pub(crate) inbound: &'a mut FollowerFifo,
}

/// What an answer holds so far, and the length beyond which it takes no item but its first.
struct Filled {
    bytes: u64,
    items: usize,
    target: u64,
}

impl Filled {
    fn takes(&mut self, bytes: u64) -> bool {
        (self.bytes, self.items) = (self.bytes + bytes + ITEM_BYTES, self.items + 1);
        self.items == 1 || !self.is_full()
    }

    fn is_full(&self) -> bool {
        self.bytes > self.target || self.items > limits::ANSWER_RUNS
    }
}

/// Marks are given only once nothing of the asker's is left in the FIFO, since it may not stand by what is tentative.
pub(crate) fn answer_when_ready(
    tables: &mut FollowerTables,
    env: &Env,
    queues: AskingPeer<'_>,
    question: &Question,
    target: u64,
) -> Result<Option<Answer>> {
    if matches!(question, Question::Marks { .. }) && !queues.inbound.discard_tentative(tables)? {
        return Ok(None);
    }
    answer(tables, env, &queues, question.clone(), Filled { bytes: 0, items: 0, target }).map(Some)
}

fn answer(store: &Store, env: &Env, queues: &AskingPeer<'_>, question: Question, mut filled: Filled) -> Result<Answer> {
    let (store, peer, cursors) = (store, queues.peer, queues.outbox.cursors());
    Ok(match question {
        Question::Marks { after } => {
            let rows = store.streams_of(peer, after.as_ref(), limits::PAGE_MARKS)?;
            Answer::Marks(rows.into_iter().map(|row| (row.stream.name, row.state.mark)).collect())
        }
        Question::Runs { host, after } => {
            let mut streams = Vec::new();
            for (name, place) in after {
                let may_have = host == *peer
                    || (host == *env.name() && queues.settings.grants.may_read(&name) && store.is_ordering());
                streams.push(if may_have {
                    runs_of(store, env, &name.at(&host), place, &mut filled)?
                } else {
                    StreamRuns::default()
                });
                if filled.is_full() {
                    break;
                }
            }
            Answer::Runs(streams)
        }
        Question::Lanes { from } => {
            let own = store.own_lanes(peer, from, limits::HELLO_LANES + 1)?;
            let ends = own.iter().skip(1).map(|next| next.start).chain([u64::MAX]);
            let exposed = queues.outbox.may_have_sent_through(store)?;
            let lanes = own.iter().zip(ends).take(limits::HELLO_LANES).filter_map(|(own, end)| {
                let [floor, settled, sent] = [cursors.floor.deltas, cursors.settled.deltas, exposed]
                    .map(|offset| offset.clamp(own.start, end) - own.start);
                (sent > floor).then_some(KeptLane { lane: own.lane, start: own.start, settled, sent })
            });
            Answer::Lanes { lanes: lanes.collect(), next: own.get(limits::HELLO_LANES).map(|next| next.start) }
        }
        Question::Kept { after, through } => {
            let (end, mut batches) = (through.min(cursors.settled.deltas), Vec::new());
            let kept = store.sent_batches(peer, after.max(cursors.floor.deltas).min(end), end, limits::BATCH_RUNS)?;
            let (mut reached, mut receipts) = (through, Vec::new().into_iter().peekable());
            for sent in kept.iter().take_while(|sent| filled.takes(sent.payload.length())) {
                reached = sent.end.deltas;
                while receipts.next_if(|(last, _)| *last < sent.last.number).is_some() {}
                if receipts.peek().is_none() {
                    receipts = unless_damaged(store.batch_receipts_from(sent.last, kept.len()))?
                        .unwrap_or_default()
                        .into_iter()
                        .peekable();
                }
                if let Some((_, BatchReceipt::Settled(sealed))) = receipts.peek() {
                    batches.extend(unless_damaged(store.payload(&sent.payload))?.map(|bytes| (bytes, sealed.clone())));
                }
            }
            Answer::Kept { batches, reached }
        }
    })
}

fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(StoreError::Damaged(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// What cannot be read is passed over like a gap. Only what is on disk is given, since it goes with its notice.
fn runs_of(store: &Store, env: &Env, stream: &StreamRef, mut place: Place, filled: &mut Filled) -> Result<StreamRuns> {
    let (store, state, missing) = (store, store.stream_state(stream)?, store.missing(stream)?);
    let (mut answer, mut follows_damage) = (StreamRuns { head: state.mark.place, ..StreamRuns::default() }, false);
    while place < state.mark.place
        && let positions @ [_, ..] = &store.history_after(stream, missing.skip(place), limits::BATCH_RUNS)?[..]
    {
        for position in positions {
            let Some(entry) = unless_damaged(store.history_entry(*position))?.flatten() else {
                let section = store.sections_after(stream, missing.skip(place), 1)?.pop();
                (place, follows_damage) = (section.map_or(state.mark.place, |section| section.after.place), true);
                break;
            };
            let stored = &entry.run;
            if stored.after.place > state.mark.place || (stream.host == *env.name() && *position > env.committed()) {
                return Ok(answer);
            }
            place = stored.after.place;
            let Some(run) = unless_damaged(store.read_run_bytes(stored))?.filter(|_| !missing.hides(stored)) else {
                follows_damage = true;
                continue;
            };
            if !filled.takes(run.len() as u64) {
                return Ok(StreamRuns { more: true, ..answer });
            }
            let (life, floor) = (stored.life_before(&state), missing.missing_before(stored));
            let floor = floor.or(std::mem::take(&mut follows_damage).then_some(stored.placement.before.place.version));
            let start = floor.map(|floor| ResumePoint { life: life.clone(), floor, is_chosen: false });
            answer.runs.push(CommittedRun {
                applied: AppliedRun { placement: entry.run.placement, start, run },
                life,
                notice: entry.notice,
            });
        }
    }
    Ok(answer)
}
